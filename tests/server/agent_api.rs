//! What a Rust agent can read and do, and what happens when it misbehaves.

use std::sync::Arc;
use std::time::Duration;

use a2ad::agents::Demo;
use a2ad::proto::*;
use a2ad::{Agent, AgentConfig, AgentResult, JsonText, ProtocolError, Turn};
use serde_json::json;
use tokio::sync::{Notify, mpsc};
use tonic::Code;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::util::SubscriberInitExt;

use crate::support::*;

fn chunk(id: &str, text: &str, metadata: (&str, i32), append: bool) -> TaskArtifactUpdateEvent {
    let artifact = Artifact {
        artifact_id: id.into(),
        metadata: Some(Struct::from_iter([metadata])),
        ..Artifact::new(id, text)
    };
    TaskArtifactUpdateEvent { artifact: Some(artifact), append, ..Default::default() }
}

#[tokio::test]
async fn chunks_extend_an_artifact_and_the_same_id_replaces_it() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        for update in [
            chunk("a", "1", ("x", 1), true),
            chunk("b", "old", ("x", 1), false),
            chunk("a", "2", ("y", 2), true),
            chunk("b", "new", ("z", 3), false),
        ] {
            task.update_artifact(update).await?;
        }
        let mut text = task.stream_artifact("c");
        text.write("3").await?;
        text.finish("4").await?;
        task.set_metadata(Struct::from_iter([("m", 1)])).await?;
        task.set_metadata(Struct::from_iter([("n", 2)])).await?;
        Ok(task.complete())
    }
    let (_server, client) = Embedded::of(agent).await;
    let events = client.stream("go").await.unwrap().rest().await;
    // Appending to an unknown id shows as a creation.
    assert_eq!(
        events[2..8],
        ["artifact 1", "artifact old", "append 2", "artifact new", "artifact 3", "append 4"]
    );
    let task = json!(client.run("go").await);
    assert_eq!(
        task["artifacts"][0],
        json!({"artifactId": "a", "name": "a", "parts": [{"text": "12"}], "metadata": {"x": 1, "y": 2}})
    );
    assert_eq!(
        task["artifacts"][1],
        json!({"artifactId": "b", "name": "b", "parts": [{"text": "new"}], "metadata": {"z": 3}})
    );
    assert_eq!(
        (&task["artifacts"][2]["name"], &task["metadata"]),
        (&json!("c"), &json!({"m": 1, "n": 2}))
    );
}

#[tokio::test]
async fn output_that_breaks_a_rule_fails_the_task_and_names_the_rule() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let artifact = match &*task.text() {
            "empty" => Artifact::default(),
            "deep" => {
                Artifact::new("a", Part::data((0..29).fold(json!(1), |inner, _| json!([inner]))))
            }
            "id" => Artifact { artifact_id: "a\nb".into(), ..Artifact::new("a", "x") },
            "large" => Artifact::new("a", "x".repeat(5000)),
            _ => loop {
                task.progress("more").await?;
            },
        };
        assert!(task.add_artifact(artifact).await.is_err());
        Ok(task.complete())
    }
    let server =
        Embedded::start(in_memory(agent).max_request_size(4096).max_task_size(16 << 10)).await;
    for (text, rule) in [
        ("empty", "artifact.parts: needs at least one part"),
        ("deep", "depth limit of 28"),
        ("id", "artifact.artifactId: must not contain control characters"),
        ("large", "request size limit of 4.0 KiB"),
        ("endless", "task size limit of 16.0 KiB"),
    ] {
        let task = server.client().run(text).await;
        assert_eq!((task.state(), task.artifacts.len()), (TaskState::Failed, 0));
        assert!(said(&task).contains(rule), "{}", said(&task));
    }
}

#[tokio::test]
async fn an_error_or_a_panic_fails_the_task_and_only_the_log_says_why() {
    async fn agent(turn: Turn) -> AgentResult {
        match &*turn.text() {
            "early" => Err("secret-early".into()),
            "late" => Err((turn.accept(), "secret-late").1.into()),
            _ => panic!("secret-panic"),
        }
    }
    // While there is only one subscriber, tracing turns a span or an event off for good if another
    // test's thread is the first to reach it. With two, it asks both.
    let silent = tracing_subscriber::fmt().with_max_level(LevelFilter::OFF).finish();
    let _second = tracing::Dispatch::new(silent);
    let log = tempfile::NamedTempFile::new().unwrap();
    let _logging = tracing_subscriber::fmt()
        .with_writer(Arc::new(log.reopen().unwrap()))
        .finish()
        .set_default();
    let (_server, client) = Embedded::of(agent).await;
    for text in ["early", "late", "panic"] {
        let task = client.run(text).await;
        assert_eq!(task.state(), TaskState::Failed);
        assert!(!json!(task).to_string().contains("secret"));
        let log = std::fs::read_to_string(log.path()).unwrap();
        assert!(
            log.lines()
                .any(|line| line.contains(&format!("secret-{text}")) && line.contains(&task.id)),
            "{log}"
        );
    }
}

#[tokio::test]
async fn an_agent_reads_its_request_its_references_and_its_context() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let ids = |tasks: Vec<Task>| tasks.into_iter().map(|task| task.id).collect::<Vec<_>>();
        let seen = json!({
            "caller": task.caller(),
            "metadata": task.metadata(),
            "modes": task.accepted_output_modes(),
            "referenced": ids(task.referenced_tasks().await?),
            "context": ids(task.context_tasks(2).await?),
            "named": task.artifacts_named("seen").await?.len(),
        });
        task.add_artifact(Artifact::new("seen", Part::data(seen))).await?;
        Ok(task.complete())
    }
    let (_server, client) = Embedded::of(agent).await;
    let mut earlier = vec![client.run("elsewhere").await.id];
    for _ in 0..3 {
        earlier.push(client.run(in_context("c", "here")).await.id);
    }
    let message = Message {
        reference_task_ids: vec!["unknown".into(), earlier[0].clone()],
        ..in_context("c", "now")
    };
    let request = json!({"message": message, "metadata": {"k": "v"}, "configuration": {"acceptedOutputModes": ["text/html"]}});
    let answer: serde_json::Value = client.call("SendMessage", request).await.unwrap();
    let expected = json!({
        "caller": "anonymous", "metadata": {"k": "v"}, "modes": ["text/html"],
        "referenced": [earlier[0]], "context": [earlier[3], earlier[2]], "named": 3,
    });
    assert_eq!(answer["task"]["artifacts"][0]["parts"][0]["data"], expected);
}

#[tokio::test]
async fn a_turn_can_wait_for_credentials_until_they_arrive_or_a_message_replaces_it() {
    let (credentials, (stopped, mut replaced)) =
        (Arc::new(Notify::new()), mpsc::unbounded_channel());
    let arrival = credentials.clone();
    let (_server, client) = Embedded::of(move |turn: Turn| {
        let (arrival, stopped) = (arrival.clone(), stopped.clone());
        async move {
            if turn.task().is_some() {
                return Ok(turn.reply("By message."));
            }
            let task = turn.accept();
            task.await_auth("Approve it.").await?;
            tokio::select! {
                () = arrival.notified() => {}
                _ = task.stopped() => stopped.send(())?,
            }
            Ok(task.complete_with("Another way."))
        }
    })
    .await;
    let mut events = client.stream("go").await.unwrap();
    for expected in ["task Submitted", "Working", "AuthRequired: Approve it."] {
        assert_eq!(brief(&events.next().await), expected);
    }
    credentials.notify_one();
    assert_eq!(events.rest().await, ["Completed: Another way."]);

    let waiting = client.run("go").await;
    assert_eq!(waiting.state(), TaskState::AuthRequired);
    assert_eq!(said(&client.run(answer_to(&waiting, "token")).await), "By message.");
    within("the first turn to stop", replaced.recv()).await.unwrap();
    assert_eq!(said(&client.get(&waiting.id).await.unwrap()), "By message.");
}

#[tokio::test]
async fn an_agent_past_its_timeout_fails_and_is_dropped() {
    let (alive, mut dropped) = mpsc::unbounded_channel::<()>();
    let alive = std::sync::Mutex::new(Some(alive));
    let agent = move |turn: Turn| {
        let held = (alive.lock().unwrap().take(), turn);
        async move { (std::future::pending::<AgentResult>().await, held).0 }
    };
    let (_server, client) =
        Embedded::of(AgentConfig::new(agent).timeout(Duration::from_millis(50))).await;
    let task = client.run("go").await;
    assert_eq!(
        (task.state(), &*said(&task)),
        (TaskState::Failed, "The agent ran past its timeout of 50ms.")
    );
    assert_eq!(within("the agent to be dropped", dropped.recv()).await, None);
}

#[tokio::test]
async fn an_unavailable_agent_leaves_no_task_and_a_waiting_task_waiting() {
    async fn agent(turn: Turn) -> AgentResult {
        Ok(match &*turn.text() {
            "ask" => turn.accept().input_required("Well?"),
            "now" => turn.reply("Done."),
            _ => turn.unavailable("not now"),
        })
    }
    let (_server, client) = Embedded::of(agent).await;
    let refusal = client.send("later").await.unwrap_err();
    assert_eq!((refusal.code, &*refusal.message), (Code::Unavailable, "not now"));
    assert_eq!(client.list(json!({})).await.unwrap().total_size, 0);

    let task = client.run("ask").await;
    for _ in 0..2 {
        assert_eq!(client.send(answer_to(&task, "later")).await.unwrap_err(), refusal);
    }
    let waiting = client.get(&task.id).await.unwrap();
    assert_eq!(history(&waiting), ["ask", "Well?", "later", "later"]);
    assert_eq!(waiting.status.unwrap().message, task.status.clone().unwrap().message);
    assert_eq!(client.run(answer_to(&task, "now")).await.state(), TaskState::Completed);
}

#[tokio::test]
async fn the_service_mounts_in_the_users_own_tonic_server() {
    let a2a = in_memory(Demo::default()).build().await.unwrap();
    let incoming =
        tonic::transport::server::TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = Client::new(incoming.local_addr().unwrap(), Binding::Grpc);
    let serving = tonic::transport::Server::builder()
        .add_service(a2a.grpc_service())
        .serve_with_incoming(incoming);
    let _serving = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(serving));

    let task = client.run("ask").await;
    let events = client.subscribe(&task.id).await.unwrap();
    a2a.shutdown().await;
    assert_eq!(events.try_rest().await.unwrap_err().code, Code::Unavailable);
}

#[tokio::test]
async fn a_checkpoint_and_a_memory_pass_through_as_text() {
    const TEXT: &str = r#"{"b": 1.50, "a": 18446744073709551615}"#;
    async fn agent(turn: Turn) -> AgentResult {
        if turn.text() == "list" {
            turn.remember_text(JsonText::new("[1]".into())?);
            return Ok(turn.reply("unseen"));
        }
        if let Some(checkpoint) = turn.checkpoint_text() {
            let memory = turn.memory_text().await?.ok_or("no memory")?;
            let reply = format!("{} {}", checkpoint.as_str(), memory.as_str());
            return Ok(turn.reply(reply));
        }
        let task = turn.accept();
        task.checkpoint_text_next(JsonText::new(TEXT.into())?);
        task.flush().await?;
        let saved = task.checkpoint_text_of(task.task_id()).await?.ok_or("not on disk")?;
        task.remember_text(saved);
        Ok(task.input_required("More?"))
    }
    let (_server, client) = Embedded::of(agent).await;
    let asked = client.run("go").await;
    assert_eq!(said(&client.run(answer_to(&asked, "yes")).await), format!("{TEXT} {TEXT}"));
    assert_has(&said(&client.run("list").await), "memory: must be an object");
}

#[tokio::test]
async fn an_agent_refuses_a_message_and_takes_back_what_it_wrote_for_an_answer() {
    async fn agent(turn: Turn) -> AgentResult {
        if turn.text() == "nonsense" {
            assert!(!turn.has_task());
            return Ok(turn.refuse(ProtocolError::InvalidParams, "Say more."));
        }
        let task = turn.accept();
        task.update_artifact(chunk("draft", &task.text(), ("x", 1), true)).await?;
        if task.message_position() == 0 {
            return Ok(task.input_required("Which city?"));
        }
        if task.text() == "fatal" {
            return Ok(task.fail_with_error(ProtocolError::UnsupportedOperation, "Never."));
        }
        let note = task.add_artifact(Artifact::new("note", "unwanted")).await?;
        assert_eq!(task.written_artifact_ids().await?, ["draft", &note]);
        task.undo_artifacts().await?;
        Ok(task.into_turn().refuse(ProtocolError::InvalidParams, "No such city."))
    }
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(client.send("nonsense").await.unwrap_err().code, Code::InvalidArgument);

    let asked = client.run("go").await;
    let refusal = client.send(answer_to(&asked, "Atlantis")).await.unwrap_err();
    assert_eq!((refusal.code, &*refusal.message), (Code::InvalidArgument, "No such city."));
    let task = client.get(&asked.id).await.unwrap();
    assert_eq!((task.state(), &task.artifacts), (TaskState::InputRequired, &asked.artifacts));

    let refusal = client.send(answer_to(&asked, "fatal")).await.unwrap_err();
    assert_eq!(refusal.reason, "UNSUPPORTED_OPERATION");
    assert_eq!(client.get(&asked.id).await.unwrap().state(), TaskState::Failed);
}

#[tokio::test]
async fn an_agent_that_is_not_given_the_past_reads_it_as_it_is_and_as_it_was() {
    struct Forgetful;
    impl Agent for Forgetful {
        async fn run(&self, turn: Turn) -> AgentResult {
            let task = turn.accept();
            task.update_artifact(chunk("draft", &task.text(), ("x", 1), true)).await?;
            let given = task.task().cloned();
            let seen = [given, task.task_before_message().await?, task.task_with_past().await?];
            let seen = seen.map(|it| it.map(|it| (history(&it).len(), output(&it))));
            Ok(task.input_required(json!(seen).to_string()))
        }

        fn reads_past(&self) -> bool {
            false
        }
    }
    let (_server, client) = Embedded::of(Forgetful).await;
    let asked = client.run("a").await;
    assert_eq!(said(&asked), "[null,null,null]");
    let before = history(&asked).len();
    let seen = json!([[0, ""], [before, "a"], [before + 1, "ab"]]);
    assert_eq!(said(&client.run(answer_to(&asked, "b")).await), seen.to_string());
}
