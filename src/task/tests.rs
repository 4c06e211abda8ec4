use prost::Message as _;
use rand::prelude::*;

use super::*;
use crate::proto::stream_response::Payload;
use crate::proto::{Artifact, Message, Role, TaskArtifactUpdateEvent, TaskState};

mod turns;
mod wakes;

fn fresh(size_limit: usize) -> Progress {
    Progress::new("task".into(), "context".into(), Position::default(), size_limit)
}

fn create() -> Change {
    Change::Create(TurnRequest { message: Message::user("first"), ..Default::default() }.into())
}

fn chunk(id: &str, text: &str, append: bool) -> Change {
    let artifact = Artifact { artifact_id: id.into(), ..Artifact::new("", text) };
    Change::Artifact(Box::new(TaskArtifactUpdateEvent {
        artifact: Some(artifact),
        append,
        ..Default::default()
    }))
}

fn any_change(rng: &mut StdRng) -> Change {
    match rng.random_range(0..20) {
        0..4 => create(),
        4 => Change::Reply(Box::new("direct".into())),
        5..8 => {
            let request = TurnRequest { message: Message::user("answer"), ..Default::default() };
            Change::Answer(request.into(), TaskState::Working)
        }
        8..12 => {
            let state = TaskState::try_from(rng.random_range(0..9)).unwrap();
            Change::Status(Status::new(state, rng.random_bool(0.5).then(|| "said".into())))
        }
        _ => chunk(["a", "b", "c"].choose(rng).unwrap(), "x", rng.random()),
    }
}

fn folded(events: &[Event]) -> crate::proto::Task {
    let mut fold = TaskFold::default();
    events.iter().for_each(|event| fold.apply(event.clone()).unwrap());
    let reserved = crate::basics::budget::Budget::new(0).open(&"".into());
    fold.finish(&View::default(), reserved).decode().unwrap().0
}

#[test]
fn any_sequence_of_changes_keeps_the_lifecycle_rules() {
    let mut ended = 0;
    for seed in 0..500 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut progress = fresh(usize::MAX);
        let mut events = Vec::new();
        for _ in 0..40 {
            let before = progress.at;
            // The clock jumps both ways.
            let Ok(event) = progress.advance(any_change(&mut rng), rng.random_range(0..1 << 40))
            else {
                assert_eq!(progress.at, before, "seed {seed}: a refusal changed the task");
                continue;
            };
            assert!(!before.state.is_terminal(), "seed {seed}: a terminal task changed");
            assert_eq!(progress.at.seq, before.seq + 1);
            assert!(progress.at.stamp >= before.stamp, "seed {seed}: time went back");
            assert!(event.answer.is_none() || before.state.is_interrupted());
            if let Some(Payload::ArtifactUpdate(update)) = event.update.payload().unwrap() {
                let id = &update.artifact.as_ref().unwrap().artifact_id;
                let known = folded(&events).artifacts.iter().any(|a| &a.artifact_id == id);
                assert!(known || !update.append, "seed {seed}: appended to nothing");
            }
            events.push(event);
            let task = folded(&events);
            assert_eq!(task.state(), progress.at.state);
            assert_eq!(task.artifacts.len(), progress.artifact_ids.len());
            assert!(task.history.iter().all(|message| message.task_id == "task"
                && message.context_id == "context"
                && message.role() != Role::Unspecified));
        }
        ended += usize::from(progress.at.state.is_terminal());
    }
    assert!(ended > 100, "only {ended} of the sequences reached an end");
}

#[test]
fn a_full_task_takes_no_more_but_can_still_end() {
    let mut progress = fresh(1000);
    progress.advance(create(), 1).unwrap();
    let refusal = progress.advance(chunk("a", &"x".repeat(1000), false), 2).unwrap_err();
    assert_eq!(refusal.message, "the task size limit of 1000 B is exceeded");
    assert!(progress.artifact_ids.is_empty());
    let reason = Some("y".repeat(1000).into());
    progress.advance(Change::Status(Status::new(TaskState::Failed, reason)), 3).unwrap();
}

#[test]
fn a_slice_encodes_as_a_run_does() {
    let event = fresh(1000).advance(create(), 1).unwrap();
    let run = Run { first: 7, events: vec![event.clone(), event] };
    assert_eq!(Run::encode_slice(7, &run.events), run.encode_to_vec());
}

#[test]
fn an_empty_last_chunk_closes_its_artifact_and_adds_no_part() {
    let mut progress = fresh(1000);
    let Change::Artifact(mut closing) = chunk("a", "", true) else { unreachable!() };
    closing.last_chunk = true;
    let changes =
        [create(), chunk("a", "x", true), chunk("a", "", true), Change::Artifact(closing.clone())];
    let events = changes.map(|change| progress.advance(change, 1).unwrap());
    let sent = events[3].clone().into_update().unwrap().payload().unwrap();
    assert_eq!(sent, Some(Payload::ArtifactUpdate(*closing)));
    assert_eq!(folded(&events).artifacts[0].parts, ["x".into(), "".into()]);
}
