//! What a worker can do with a turn.

use super::*;
use crate::support::worker::protocol::query::Subject;
use crate::support::worker::protocol::{Call, ChildAnswer, Refusal, StopReason, Wait};

#[tokio::test]
async fn appended_text_streams_in_chunks_and_reads_back_joined_unless_that_is_turned_off() {
    let data = || Part::data(json!(1));
    let joined = vec!["ab".into(), data(), "c".into()];
    let apart = vec!["a".into(), "b".into(), data(), "c".into()];
    for (args, parts) in [(&[][..], joined), (&["--join-text=false"], apart)] {
        let server = setup(args).start().await;
        let (alice, mut worker) = (caller(&server, "alice"), connect(&server, 1).await);
        let work = async {
            let turn = worker.turn().await;
            let chunks = ["a".into(), "b".into(), data(), "c".into()].map(|it| chunk(it, true));
            worker.report(&turn, chunks.into_iter().chain([finished()]));
            turn.task_id
        };
        let (events, id) =
            tokio::join!(async { alice.stream("hi").await.unwrap().rest().await }, work);
        assert_eq!(events[2..4], ["artifact a", "append b"]);
        let restarted = server.crash_and_restart().await;
        assert_eq!(caller(&restarted, "alice").get(&id).await.unwrap().artifacts[0].parts, parts);
    }
}

#[tokio::test]
async fn memory_is_saved_with_a_reply_for_one_caller_and_context_and_outlives_a_crash() {
    let mut server = setup(&[]).start().await;
    for (name, context, remembered) in
        [("alice", "c", ""), ("alice", "c", r#"{"n":1}"#), ("bob", "c", ""), ("alice", "d", "")]
    {
        let (client, mut worker) = (caller(&server, name), connect(&server, 1).await);
        let work = async {
            let turn = worker.turn().await;
            assert_eq!(turn.memory, remembered);
            let reply = event(Payload::Message("noted".into()));
            worker.report(&turn, [Report { memory: r#"{"n":1}"#.into(), ..reply }]);
        };
        let (answer, ()) = tokio::join!(client.send(in_context(context, "hi")), work);
        assert!(matches!(answer.unwrap(), send_message_response::Payload::Message(_)));
        server = server.crash_and_restart().await;
    }
}

#[tokio::test]
async fn a_checkpoint_and_a_memory_come_back_as_they_were_written() {
    let text = r#"{"pear": 9, "fig": 123456789012345678901234567890, "apple": 1.50}"#;
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    let _done = send(&caller(&server, "alice"), in_context("c", "one"));
    let turn = worker.turn().await;
    let wait = action(Action::Wait(Wait { seconds: Some(0.0), ..Wait::default() }));
    worker.report(&turn, [Report { checkpoint: text.into(), memory: text.into(), ..wait }]);
    let woken = worker.turn().await;
    assert_eq!([woken.checkpoint, woken.memory], [text; 2]);
}

#[tokio::test]
async fn queries_see_only_the_tasks_of_the_turns_caller() {
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    let earlier = send(&caller(&server, "alice"), in_context("c", "one"));
    let turn = worker.turn().await;
    worker.report(&turn, [Report { checkpoint: "7".into(), ..chunk("x", false) }, finished()]);
    let id = earlier.await.unwrap().id;
    for (name, found) in [("bob", 0), ("alice", 1)] {
        let message = Message { reference_task_ids: vec![id.clone()], ..in_context("c", "two") };
        let done = send(&caller(&server, name), message);
        let turn = worker.turn().await;
        for subject in [
            Subject::ReferencedTasks(true),
            Subject::ContextTasks(5),
            Subject::ArtifactsNamed("out".into()),
            Subject::TaskId(id.clone()),
        ] {
            let checkpoint =
                if found == 1 && matches!(subject, Subject::TaskId(_)) { "7" } else { "" };
            worker.report(&turn, [action(Action::Query(Query { subject: Some(subject) }))]);
            let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
            assert_eq!((answer.tasks.len(), &*answer.checkpoint), (found, checkpoint));
        }
        worker.report(&turn, [finished()]);
        done.await.unwrap();
    }
}

#[tokio::test]
async fn a_query_that_fails_is_answered_with_a_code() {
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    let done = send(&caller(&server, "alice"), Message::user("one"));
    let turn = worker.turn().await;
    worker.report(&turn, [Report { checkpoint: "7".into(), ..chunk("x", false) }, finished()]);
    let damaged = done.await.unwrap().id;
    let setup = server.kill().await;
    let store = rusqlite::Connection::open(setup.path("a2ad.db")).unwrap();
    store.execute("UPDATE notes SET body = x'ff'", []).unwrap();
    drop(store);

    let server = setup.start().await;
    let mut worker = connect(&server, 1).await;
    caller(&server, "alice").start("two").await;
    let turn = worker.turn().await;
    worker
        .report(&turn, [action(Action::Query(Query { subject: Some(Subject::TaskId(damaged)) }))]);
    let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
    assert_eq!(Code::from(answer.error_code), Code::DataLoss, "{answer:?}");
}

#[tokio::test]
async fn a_stopped_turn_is_told_why_and_what_it_sends_later_is_dropped() {
    // Each turn's chunk, and the cancel, must come before the timeout.
    let server = setup(&["--timeout", "3s"]).start().await;
    let (alice, mut worker) = (caller(&server, "alice"), connect(&server, 1).await);
    for reason in [StopReason::Canceled, StopReason::TimedOut] {
        let done = send(&alice, Message::user("hi"));
        let turn = worker.turn().await;
        worker.report(&turn, [Report { checkpoint: "1".into(), ..chunk("a", false) }]);
        alice.until(&turn.task_id, |task| !task.artifacts.is_empty()).await;
        if reason == StopReason::Canceled {
            alice.cancel(&turn.task_id).await.unwrap();
        }
        let mut orders = [worker.next().await, worker.next().await];
        orders.sort_by_key(|order| matches!(order, Order::Abandoned(_)));
        let [Order::Stop(stop), Order::Abandoned(abandoned)] = orders else { panic!("{orders:?}") };
        assert_eq!((stop.turn, stop.reason(), &*abandoned.checkpoint), (turn.id, reason, "1"));
        worker.report(&turn, [chunk("b", true), finished()]);
        assert_eq!(output(&done.await.unwrap()), "a");
    }
}

#[tokio::test]
async fn nonsense_or_an_error_fails_its_own_turn_with_a_plain_message() {
    let server = setup(&["--max-request-size", "64KiB"]).start().await;
    let (alice, mut worker) = (caller(&server, "alice"), connect(&server, 2).await);
    let bystander = send(&alice, Message::user("hi"));
    let bystanders_turn = worker.turn().await;
    let deep = (0..60).fold(json!(1), |inner, _| json!([inner]));
    let message = Some(Message::user(Part::data(deep.clone())));
    for report in [
        action(Action::Error("Traceback: s3cret".into())),
        action(Action::Event(StreamResponse::default())),
        event(Payload::StatusUpdate(Default::default())),
        Report { memory: "[1]".into(), ..finished() },
        Report { checkpoint: "{".into(), ..finished() },
        chunk(Part::data(deep), false),
        action(Action::Call(Call {
            key: "a".into(),
            message: message.clone(),
            ..Default::default()
        })),
        action(Action::AnswerChild(ChildAnswer { key: "a".into(), message })),
        action(Action::Wait(Wait { children: 9, seconds: Some(600.0) })),
        chunk("x".repeat(70_000), false),
    ] {
        let done = send(&alice, Message::user("hi"));
        let turn = worker.turn().await;
        worker.report(&turn, [report]);
        assert!(matches!(worker.next().await, Order::Stop(stop) if stop.turn == turn.id));
        let task = done.await.unwrap();
        assert!(task.state() == TaskState::Failed && !said(&task).contains("s3cret"), "{task:?}");
    }
    server.logged("Traceback: s3cret").await;
    worker.report(&bystanders_turn, [finished()]);
    assert_eq!(bystander.await.unwrap().state(), TaskState::Completed);
}

fn refusal(code: i32, text: &str) -> Report {
    let refusal = Some(Refusal { code, text: text.into() });
    Report { refusal, ..action(Action::Error("the traceback".into())) }
}

fn question(text: &str) -> Report {
    let status = TaskStatus {
        state: TaskState::InputRequired.into(),
        message: Some(text.into()),
        timestamp: None,
    };
    event(Payload::StatusUpdate(TaskStatusUpdateEvent {
        status: Some(status),
        ..Default::default()
    }))
}

/// Runs the worker's next turn with these reports.
async fn play(worker: &mut Worker, reports: Vec<Report>) -> protocol::Turn {
    let turn = worker.turn().await;
    worker.report(&turn, reports);
    turn
}

#[tokio::test]
async fn a_refusal_reaches_the_sender_and_its_repeats_on_every_binding() {
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    for binding in BINDINGS {
        let alice = server.over(binding).header("x-api-key", "alice-key");
        for (has_task, number, code, reason) in [
            (false, -32602, Code::InvalidArgument, ""),
            (true, -32602, Code::InvalidArgument, ""),
            (false, -32004, Code::FailedPrecondition, "UNSUPPORTED_OPERATION"),
        ] {
            let message = Message::user("hi");
            let mut reports = Vec::from_iter(has_task.then(|| chunk("a", false)));
            reports.push(refusal(number, "city is required"));
            let (first, turn) =
                tokio::join!(alice.try_run(message.clone()), play(&mut worker, reports));
            let error = first.unwrap_err();
            assert_eq!((error.code, &*error.reason), (code, reason));
            assert_eq!(error.message, "city is required");

            let repeat = alice.try_run(message.clone()).await.unwrap_err();
            assert_eq!((repeat.code, &*repeat.reason), (code, reason));
            assert_eq!(
                repeat.message,
                "city is required (a2ad/repeat: the message was not run again)"
            );
            // This client takes only UNAVAILABLE in the middle of a REST stream.
            if !(has_task && binding == Binding::Rest) {
                let streamed = async { alice.stream(message).await?.try_rest().await };
                assert_eq!(streamed.await.unwrap_err(), if has_task { error } else { repeat });
            }
            let stored = alice.get(&turn.task_id).await.ok().map(|it| (it.state(), said(&it)));
            assert_eq!(stored, has_task.then(|| (TaskState::Failed, "city is required".into())));
        }
    }
}

#[tokio::test]
async fn a_refusal_too_long_for_grpc_is_shortened() {
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    let alice = server.over(Binding::Grpc).header("x-api-key", "alice-key");
    let reports = vec![refusal(-32602, &"城".repeat(100_000))];
    let (sent, _) = tokio::join!(alice.try_run("hi"), play(&mut worker, reports));
    assert_eq!(sent.unwrap_err().message, "城".repeat(500) + "…");
}

#[tokio::test]
async fn a_refused_answer_leaves_its_task_waiting_for_a_better_one() {
    let server = setup(&[]).start().await;
    let mut worker = connect(&server, 1).await;
    let alice = caller(&server, "alice");
    let first = Message::user("book");
    let (asked, _) =
        tokio::join!(alice.run(first.clone()), play(&mut worker, vec![question("Where?")]));
    let answer = answer_to(&asked, "nowhere");
    let reports = vec![refusal(-32602, "no such city")];
    let (sent, _) = tokio::join!(alice.try_run(answer.clone()), play(&mut worker, reports));
    assert_eq!(sent.unwrap_err().message, "no such city");
    assert_has(&alice.try_run(answer).await.unwrap_err().message, "no such city (a2ad/repeat");

    // The first message was not refused, so its repeat gets the task.
    let waiting = alice.run(first).await;
    assert_eq!(waiting.state(), TaskState::InputRequired);
    assert_eq!(history(&waiting), ["book", "Where?", "nowhere"]);
    assert_eq!(waiting.status.unwrap().message, asked.status.clone().unwrap().message);
    let (task, _) =
        tokio::join!(alice.run(answer_to(&asked, "Oslo")), play(&mut worker, vec![finished()]));
    assert_eq!(task.state(), TaskState::Completed);
}

#[tokio::test]
async fn a_rerun_is_told_which_artifacts_have_been_written() {
    let server = setup(&["--max-attempts", "2"]).start().await;
    let mut worker = connect(&server, 1).await;
    let alice = caller(&server, "alice");
    let attempts = async {
        let lost = vec![chunk("a", false), action(Action::CutShort("lost".into()))];
        [play(&mut worker, lost).await, play(&mut worker, vec![finished()]).await]
    };
    let (task, [first, second]) = tokio::join!(alice.run("write"), attempts);
    assert!(first.written_artifact_ids.is_empty());
    assert_eq!(second.written_artifact_ids, [&*task.artifacts[0].artifact_id]);
}

#[tokio::test]
async fn a_worker_that_starts_afresh_reruns_from_the_task_as_it_was_before_the_message() {
    let write = |id: &str, text: &str, append| {
        let artifact = Some(Artifact { artifact_id: id.into(), ..Artifact::new(id, text) });
        let update = TaskArtifactUpdateEvent { artifact, append, ..Default::default() };
        event(Payload::ArtifactUpdate(update))
    };
    let contents = |task: &Task| {
        Vec::from_iter(task.artifacts.iter().map(|it| (it.name.clone(), it.parts.clone())))
    };
    let named = |name: &str, text: &str| (name.to_owned(), vec![Part::text(text)]);
    let server = setup(&["--max-attempts", "2", "--max-request-size", "1MiB"]).start().await;
    let alice = caller(&server, "alice");
    let hello = Hello { slots: 1, start_afresh: true, ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    // The long draft is read through the indexes, and is more than one event can hold.
    for piece in ["é".to_owned(), "é".repeat(200_000)] {
        let mut reports = vec![write("draft", &piece, true); 3];
        reports.extend([write("notes", "kept", false), question("Good?")]);
        let (asked, _) = tokio::join!(alice.run("write"), play(&mut worker, reports));

        let mut events = alice.stream(answer_to(&asked, "yes")).await.unwrap();
        events.task().await;
        let lost = vec![
            write("one", "lost", false),
            write("draft", "lost", true),
            write("two", "lost", false),
            action(Action::CutShort("lost".into())),
        ];
        let first = play(&mut worker, lost).await;
        let reports = vec![write("three", "new", false), write("one", "again", true), finished()];
        let second = play(&mut worker, reports).await;
        assert!(first.task.as_ref() == Some(&asked) && second.task.as_ref() == Some(&asked));

        let seen = events.rest().await;
        assert_eq!(seen.iter().filter(|it| *it == "artifact ").count(), 2);
        let expected = [
            named("draft", &piece.repeat(3)),
            named("notes", "kept"),
            named("three", "new"),
            named("one", "again"),
        ];
        assert!(contents(&alice.get(&asked.id).await.unwrap()) == expected);
    }
}
