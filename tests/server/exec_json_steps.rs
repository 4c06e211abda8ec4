//! The steps and the usage of `--exec-json` programs, through crashes and with default settings.

use std::fs;

use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::replicas::Database;
use crate::support::*;

/// `ask` prints a line and saves its reply. `once NAME` succeeds only the first time.
const PRELUDE: &str = r#"
cat > input
say() { printf '%s\n' "$1"; }
hear() { read -r reply <&3; say "$reply" >> replies; }
ask() { say "$1"; hear; }
runs() { case $reply in *'"run"'*) ;; *) false ;; esac; }
once() { mkdir "$1" 2>/dev/null; }
"#;

fn program(script: &str) -> Setup {
    Setup::new(&["--exec-json", "sh ./script"]).file("script", format!("{PRELUDE}{script}"))
}

fn reply_lines(server: &Daemon) -> Vec<String> {
    fs::read_to_string(server.setup.path("replies")).unwrap().lines().map(Into::into).collect()
}

fn replies(server: &Daemon) -> Vec<Json> {
    reply_lines(server).iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn reached(server: &Daemon, place: &str) {
    eventually(place, async || server.setup.path(place).exists().then_some(())).await;
}

const REFUND_AND_MAIL: &str = r#"
if once first; then input='{"a":1,"b":2}'; else input='{"b": 2, "a": 1}'; fi
ask '{"step":{"name":"refund","input":'"$input"'}}'
runs && ask '{"stepResult":{"output":{"z":18446744073709551615, "a":1.10}}}'
once between && sleep 600
ask '{"step":{"name":"mail"}}'
once inside && sleep 600
ask '{"stepResult":{"output":null}}'
"#;

async fn a_killed_server_costs_at_most_one_try(setup: Setup) {
    let mut server = setup.start().await;
    let task = server.client().start("hi").await;
    for place in ["between", "inside"] {
        reached(&server, place).await;
        server = server.crash_and_restart().await;
    }
    assert_eq!(server.client().settled(&task.id).await.state(), TaskState::Completed);
    let lines = reply_lines(&server);
    let replayed = r#"{"step":1,"output":{"z":18446744073709551615, "a":1.10}}"#;
    assert_eq!([&lines[2], &lines[4]], [replayed; 2]);
    let [refund, _, _, mail, _, again, recorded] = &replies(&server)[..] else {
        panic!("{lines:?}")
    };
    assert_ne!(refund["run"]["idempotencyKey"], mail["run"]["idempotencyKey"]);
    assert_eq!(again["run"]["idempotencyKey"], mail["run"]["idempotencyKey"]);
    assert_eq!([&mail["run"]["try"], &again["run"]["try"]], [1, 2]);
    assert_eq!(*recorded, json!({"step": 2, "recorded": true}));
}

#[tokio::test]
async fn a_killed_server_costs_at_most_one_try_on_sqlite() {
    a_killed_server_costs_at_most_one_try(program(REFUND_AND_MAIL)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_killed_server_costs_at_most_one_try_on_postgres() {
    let database = Database::new().await;
    let setup = program(REFUND_AND_MAIL).args(&["--store", &database.url, "--lease", "3s"]);
    a_killed_server_costs_at_most_one_try(setup).await;
}

#[tokio::test]
async fn a_killed_program_runs_again_only_if_its_turn_is_resumable() {
    let step = r#"ask '{"step":{"name":"a"}}'"#;
    let declare = r#"say '{"resumable":true}'"#;
    let usage = r#"say '{"usage":{"model":"m","inputTokens":1}}'"#;
    let server = program("").start().await;
    for (index, (first, ending, state)) in [
        (step, "kill -9 $$", TaskState::Completed),
        (step, r#"printf '{"stepRes'; kill -9 $$"#, TaskState::Completed),
        (declare, "kill -9 $$", TaskState::Completed),
        (r#"say '{"checkpoint":1}'"#, "sh -c 'kill -9 $$'; exit", TaskState::Completed),
        (usage, "kill -9 $$", TaskState::Failed),
        (step, "exit 1", TaskState::Failed),
    ]
    .into_iter()
    .enumerate()
    {
        let script = format!("{first}\nif once {index}; then {ending}; fi");
        fs::write(server.setup.path("script"), format!("{PRELUDE}{script}")).unwrap();
        assert_eq!(server.client().run("hi").await.state(), state, "{script}");
    }
}

#[tokio::test]
async fn an_error_is_retried_until_it_is_final_and_is_then_replayed() {
    let script = r#"
ask '{"step":{"name":"charge","attempts":5,"backoff":0.01}}'
runs || exit 0
ask '{"stepResult":{"error":"busy","retryAfter":0.02}}'
ask '{"stepResult":{"output":null,"error":"declined","errorType":"Card","retry":false}}'
say '{"wait":{"seconds":0}}'
"#;
    let server = program(script).start().await;
    assert_eq!(server.client().run("hi").await.state(), TaskState::Completed);
    let replies = replies(&server);
    assert_eq!(replies[1]["run"]["try"], 2);
    let replayed = json!({"step": 1, "error": "declined", "errorType": "Card"});
    assert_eq!(replies[2..], [json!({"step": 1, "recorded": true}), replayed]);
}

#[tokio::test]
async fn steps_with_ids_run_at_once_and_find_their_outputs_in_any_order() {
    let script = r#"
step() { ask '{"step":{"id":'$1',"name":"charge","input":1000000000000000000000'$1'}}'; }
once first || { step 1; step 0; exit; }
step 0; step 1
ask '{"stepResult":{"id":1,"output":"one"}}'
ask '{"stepResult":{"id":0,"output":null}}'
say '{"wait":{"seconds":0}}'
"#;
    let server = program(script).start().await;
    assert_eq!(server.client().run("hi").await.state(), TaskState::Completed);
    let expected = [r#"{"step":2,"id":1,"output":"one"}"#, r#"{"step":1,"id":0,"output":null}"#];
    assert_eq!(reply_lines(&server)[4..], expected);
}

#[tokio::test]
async fn usage_counts_for_each_try_of_a_step_and_once_outside_steps() {
    let script = r#"
say '{"usage":{"model":"outside","inputTokens":1,"outputTokens":2}}'
ask '{"step":{"name":"think","kind":"model"}}'
say '{"usage":{"model":"inside","inputTokens":10,"outputTokens":20}}'
once first && kill -9 $$
ask '{"stepResult":{"output":1}}'
"#;
    let server = program(script).start().await;
    assert_eq!(server.client().run("hi").await.state(), TaskState::Completed);
    let setup = server.kill().await;
    let store = rusqlite::Connection::open(setup.path("a2ad.db")).unwrap();
    let sql = "SELECT sum(input_tokens), sum(output_tokens) FROM usage";
    let sums: (i64, i64) = store.query_row(sql, [], |row| row.try_into()).unwrap();
    assert_eq!(sums, (21, 42));
}

#[tokio::test]
async fn a_program_that_closes_its_replies_or_leaves_them_unread_still_ends() {
    for start in ["exec 3<&-", ":"] {
        let script = format!(
            r#"{start}
for id in $(seq 1000); do say '{{"step":{{"name":"a","id":'$id'}}}}'; done
echo 'stderr can be opened' > /dev/stderr || exit 1
say '{{"checkpoint":1}}'
say '{{"message":{{"parts":[{{"text":"done"}}]}}}}'"#
        );
        let server = program(&script).start().await;
        assert_eq!(said(&server.client().run("hi").await), "done");
    }
}

#[tokio::test]
async fn the_log_says_what_is_wrong_with_a_steps_line() {
    let server = program("cat line").start().await;
    for (line, problem) in [
        (r#"{"step":{"name":"a","atempts":2}}"#, "unknown field `atempts`"),
        (r#"{"step":"a"}"#, "step: must be an object"),
        (r#"{"step":{"name":"a","backoff":-1}}"#, "backoff: must be a finite number"),
        (r#"{"stepResult":{"ouput":1}}"#, "unknown field `ouput`"),
        (r#"{"stepResult":{}}"#, "one of output, error and abandoned"),
        (r#"{"stepResult":{"output":1}}"#, "no step without an id is running"),
        (r#"{"stepresult":{"output":1}}"#, "stepResult, usage and resumable"),
        (r#"{"step":{"name":"a"},"wait":{"seconds":1}}"#, "needs one of"),
        (r#"{"usage":{"model":"m","input_tokens":1}}"#, "unknown field `input_tokens`"),
        (r#"{"resumable":false}"#, "resumable: must be true"),
    ] {
        fs::write(server.setup.path("line"), line).unwrap();
        let task = server.client().run("hi").await;
        assert_has(&said(&task), "is not a valid event");
        assert_has(&server.logged(&task.id).await, problem);
    }
}

#[tokio::test]
async fn the_keys_for_steps_are_ignored_beside_an_event() {
    let script = r#"say '{"message":{"parts":[{"text":"hello"}]},"step":3,"usage":{"total":9}}'"#;
    let server = program(script).start().await;
    assert_eq!(server.client().stream("hi").await.unwrap().rest().await, ["message hello"]);
    server.logged("is unknown, and is ignored").await;
}
