//! What programs, workers and upstreams send takes bounded memory, as what clients send does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use a2ad::proto::*;
use a2ad::{AgentResult, Turn};
use futures_util::future::join_all;
use serde_json::json;

use crate::support::worker::protocol::{Hello, Report};
use crate::support::worker::{Worker, finished};
use crate::support::*;
use crate::upstream::mock::{self, Mock};

/// One caller's share of this budget is 24 MiB.
const SMALL_BUDGET: [&str; 6] =
    ["--memory-budget", "32MiB", "--max-task-size", "16MiB", "--max-request-size", "2MiB"];

/// An object that holds `count` small ones, in 29 bytes each.
fn small_objects(count: usize) -> String {
    format!(r#"{{"items":[{}]}}"#, vec![r#"{"role":"user","text":"hi!"}"#; count].join(","))
}

#[track_caller]
fn assert_peak_below(server: &Daemon, mib: usize) {
    assert!(server.peak_mib() < mib, "the server took {} MiB", server.peak_mib());
}

async fn with_worker(slots: u32) -> (Daemon, Client, Worker) {
    let setup = Setup::new(&["--api-keys", "keys", "--allow-worker", "key:fleet"]);
    let server = setup.file("keys", "fleet fleet-key\nalice alice-key\n").start().await;
    let overlap = crate::support::worker::protocol::Overlap::Parallel.into();
    let hello = Hello { slots, overlap, ..Default::default() };
    let worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    let alice = server.client().header("x-api-key", "alice-key");
    (server, alice, worker)
}

#[tokio::test]
async fn many_turns_read_and_replace_a_memory_of_small_objects_as_text() {
    let memory = small_objects(70_000);
    let (server, alice, mut worker) = with_worker(64).await;
    let messages = async {
        alice.run(in_context("talk", "first")).await;
        join_all((0..64).map(|_| alice.run(in_context("talk", "more")))).await
    };
    let work = async {
        for number in 0..65 {
            let turn = worker.turn().await;
            assert!(number == 0 || turn.memory == memory);
            let memory = if number % 8 == 0 { memory.clone() } else { String::new() };
            worker.report(&turn, [Report { memory, ..finished() }]);
        }
    };
    let (tasks, ()) = tokio::join!(messages, work);
    assert!(tasks.iter().all(|task| task.state() == TaskState::Completed));
    assert_peak_below(&server, 512);
}

#[tokio::test]
async fn a_workers_turns_hold_their_memories_within_their_callers_share() {
    let memory = json!({"text": "a".repeat(2_000_000)}).to_string();
    let setup = Setup::new(&["--api-keys", "keys", "--allow-worker", "key:fleet"]);
    let setup = setup.file("keys", "fleet fleet-key\nalice alice-key\n").args(&SMALL_BUDGET);
    let server = setup.start().await;
    let overlap = crate::support::worker::protocol::Overlap::Parallel.into();
    let hello = Hello { slots: 16, overlap, ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    let alice = server.client().header("x-api-key", "alice-key");
    let remember = async {
        let turn = worker.turn().await;
        worker.report(&turn, [Report { memory, ..finished() }]);
    };
    tokio::join!(alice.run(in_context("talk", "first")), remember);

    let messages = join_all((0..14).map(|_| alice.run(in_context("talk", "more"))));
    // Each memory is charged 4 MB. Six fit into the share, and a seventh overdraws it.
    let work = async {
        for _ in 0..2 {
            let mut turns = Vec::new();
            for _ in 0..7 {
                turns.push(worker.turn().await);
            }
            let eighth = tokio::time::timeout(Duration::from_millis(500), worker.turn()).await;
            assert!(eighth.is_err());
            for turn in turns {
                worker.report(&turn, [finished()]);
            }
        }
    };
    let (tasks, ()) = tokio::join!(messages, work);
    assert!(tasks.iter().all(|task| task.state() == TaskState::Completed));
}

#[tokio::test]
async fn a_workers_checkpoint_of_small_objects_is_never_a_tree() {
    let (server, alice, mut worker) = with_worker(1).await;
    let work = async {
        let turn = worker.turn().await;
        worker.report(&turn, [Report { checkpoint: small_objects(415_000), ..finished() }]);
    };
    let (task, ()) = tokio::join!(alice.run("go"), work);
    assert_eq!(task.state(), TaskState::Completed);
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn a_programs_checkpoint_of_small_objects_is_never_a_tree() {
    let line = format!("{{\"checkpoint\":{}}}\n", small_objects(415_000));
    let server = Setup::new(&["--exec-json", "cat line"]).file("line", line).start().await;
    assert_eq!(server.client().run("go").await.state(), TaskState::Completed);
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn long_lines_of_many_programs_take_turns() {
    let line = format!("{{\"checkpoint\":\"{}\"}}\n", "a".repeat(2_000_000));
    let setup = Setup::new(&["--exec-json", "cat line", "--concurrency", "16"]).args(&SMALL_BUDGET);
    let server = setup.file("line", line).start().await;
    let client = server.client();
    for task in join_all((0..16).map(|_| client.run("go"))).await {
        assert_eq!(task.state(), TaskState::Completed);
    }
}

/// A command that says that its program has written its output, and then waits for the file `go`.
const PAUSE: &str = "touch $A2A_TASK_ID; until [ -e go ]; do sleep 0.1; done";

/// Runs 16 programs up to their [`PAUSE`], sends a large message meanwhile, and returns all the tasks.
async fn run_with_a_pause(setup: Setup) -> Vec<Task> {
    let server = setup.args(&["--concurrency", "32"]).args(&SMALL_BUDGET).start().await;
    let client = server.client();
    let mut tasks = join_all((0..16).map(|_| client.start("go"))).await;
    let all_written = async || tasks.iter().all(|it| server.setup.path(&it.id).exists());
    eventually("every program's output", async || all_written().await.then_some(())).await;
    tasks.push(client.start(&*"x".repeat(100_000)).await);
    std::fs::write(server.setup.path("go"), "").unwrap();
    for task in &mut tasks {
        let read = async || client.get(&task.id).await.ok().filter(|it| it.state().is_settled());
        *task = eventually("the task's end", read).await;
        assert_eq!(task.state(), TaskState::Completed);
    }
    tasks
}

#[tokio::test]
async fn the_files_of_slow_programs_never_wait_for_memory_and_leave_room_for_messages() {
    let command = format!("head -c 1900000 /dev/zero; {PAUSE}");
    let file =
        Part::raw(vec![0; 1_900_000]).with_media_type("video/mp4").with_filename("output.mp4");
    let setup = Setup::new(&["--exec", &command, "--output-type", "video/mp4"]);
    for task in run_with_a_pause(setup).await {
        assert!(task.artifacts[0].parts == std::slice::from_ref(&file));
    }
}

#[tokio::test]
async fn the_unfinished_lines_of_slow_programs_are_charged_once() {
    let command = format!(r#"echo '{{"checkpoint":1}}'; cat start; {PAUSE}; echo '"}}'"#);
    let start = format!(r#"{{"checkpoint":"{}"#, "a".repeat(1_000_000));
    run_with_a_pause(Setup::new(&["--exec-json", &command]).file("start", start)).await;
}

#[tokio::test]
async fn a_rust_agents_parsed_memories_are_held_to_its_callers_share() {
    let running = Arc::new(AtomicUsize::new(0));
    let agent = move |turn: Turn| {
        let running = running.clone();
        async move {
            if turn.memory().await?.is_empty() {
                turn.remember(serde_json::from_str(&small_objects(14_000))?);
            }
            let at_once = running.fetch_add(1, Ordering::Relaxed) + 1;
            // This stands for the agent's work.
            tokio::time::sleep(Duration::from_millis(300)).await;
            running.fetch_sub(1, Ordering::Relaxed);
            let task = turn.accept();
            task.add_artifact(Artifact::new("turns", at_once.to_string())).await?;
            AgentResult::Ok(task.complete())
        }
    };
    let agent = a2ad::AgentConfig::new(agent).overlap(a2ad::Overlap::Parallel);
    let limits = in_memory(agent).max_task_size(16 << 20).max_request_size(2 << 20);
    let server = Embedded::start(limits.memory_budget(32 << 20)).await;
    let client = server.client();
    client.run(in_context("talk", "first")).await;
    // Each tree takes 10 MB. At most two fit into the share, and a third may overdraw it.
    for task in join_all((0..8).map(|_| client.run(in_context("talk", "more")))).await {
        assert!(output(&task).parse::<usize>().unwrap() <= 3, "{} at once", output(&task));
    }
}

/// An upstream that gives the same answer to every call.
async fn answering(media_type: &'static str, body: String) -> Mock {
    let answer =
        move || http::Response::builder().header("content-type", media_type).body(body.clone());
    Mock::start(move |_, _| answer().unwrap()).await
}

async fn assert_all_too_large(server: &Daemon, tasks: usize) {
    let client = server.client();
    for task in join_all((0..tasks).map(|_| client.run("go"))).await {
        assert_eq!(task.state(), TaskState::Failed);
        assert_has(&said(&task), "answer is too large");
    }
}

#[tokio::test]
async fn an_upstreams_small_objects_are_weighed_before_they_are_parsed() {
    let parts = format!(r#"[{{"data":{}}}]"#, small_objects(520_000));
    let answer = format!(r#"{{"result":{{"message":{{"messageId":"m","parts":{parts}}}}}}}"#);
    let upstream = answering("application/json", answer).await;
    let server = Daemon::start(&["--upstream", &upstream.url]).await;
    assert_all_too_large(&server, 4).await;
    assert_peak_below(&server, 256);
}

#[tokio::test]
async fn an_upstreams_lines_that_never_end_are_cut_off() {
    let upstream = answering("text/event-stream", format!("data: {}", "a".repeat(12 << 20))).await;
    let server = Setup::new(&["--upstream", &upstream.url]).args(&SMALL_BUDGET).start().await;
    assert_all_too_large(&server, 16).await;
    assert_peak_below(&server, 160);
}

#[tokio::test]
async fn what_a_turn_keeps_of_an_upstreams_stream_is_charged() {
    let data: serde_json::Value = serde_json::from_str(&small_objects(2000)).unwrap();
    for (append, state) in [(true, TaskState::Failed), (false, TaskState::Completed)] {
        let artifact = json!({"artifactId": "a", "parts": [{"data": data}]});
        let chunk =
            json!({"artifactUpdate": {"taskId": "1", "append": append, "artifact": artifact}});
        let results =
            [vec![mock::opening()], vec![chunk; 20], vec![mock::status("COMPLETED")]].concat();
        let mut stored = mock::task("COMPLETED", &[]);
        let parts = vec![json!({"data": data}); if append { 20 } else { 1 }];
        stored["artifacts"] = json!([{"artifactId": "a", "parts": parts}]);
        let upstream = Mock::streaming(results, stored).await;
        let server = Setup::new(&["--upstream", &upstream.url]).args(&SMALL_BUDGET).start().await;
        assert_eq!(server.client().run("go").await.state(), state);
    }
}

#[tokio::test]
async fn an_upstreams_tokens_are_charged_as_the_text_that_they_make() {
    // As parts of their own, these 120,000 tokens would take more than the caller's share.
    let text = "word".repeat(120_000);
    let mut chunk = mock::chunk("");
    chunk["artifactUpdate"]["artifact"]["parts"] = json!(vec![Part::text("word"); 40]);
    let tokens = vec![chunk; 3_000];
    let results = [vec![mock::opening()], tokens, vec![mock::status("COMPLETED")]].concat();
    let upstream = Mock::streaming(results, mock::task("COMPLETED", &[&text])).await;
    let limits = ["--max-request-size", "1MiB", "--max-task-size", "8MiB"];
    let setup = Setup::new(&["--upstream", &upstream.url, "--memory-budget", "16MiB"]);
    let server = setup.args(&limits).start().await;
    let task = server.client().run("go").await;
    assert_eq!(task.state(), TaskState::Completed, "{}", said(&task));
    assert!(output(&task) == text);
}

/// Answers with as many small objects as its message says, or else with a text of 1.5 MB.
async fn bulky(turn: Turn) -> AgentResult {
    let part = match turn.text().parse() {
        Ok(count) => serde_json::from_str(&format!(r#"{{"data":{}}}"#, small_objects(count)))?,
        Err(_) => Part::text("a".repeat(1_500_000)),
    };
    Ok(turn.reply(Message { parts: vec![part], ..Message::default() }))
}

#[tokio::test]
async fn a_grpc_upstreams_answers_take_turns_on_one_connection_and_are_weighed() {
    let (upstream, _) = Embedded::of(bulky).await;
    let finder = answering("text/plain", String::new()).await;
    *finder.card.lock() = mock::card(&[("GRPC", &upstream.url(""))]);
    let server = Setup::new(&["--upstream", &finder.url]).args(&SMALL_BUDGET).start().await;
    let client = server.client();
    for answer in join_all((0..24).map(|_| client.send("text"))).await {
        let length = match answer.unwrap() {
            send_message_response::Payload::Message(reply) => reply.text().len(),
            send_message_response::Payload::Task(task) => said(&task).len(),
            _ => 0,
        };
        assert_eq!(length, 1_500_000);
    }
    assert_has(&said(&client.run("20000").await), "answer is too large");
}
