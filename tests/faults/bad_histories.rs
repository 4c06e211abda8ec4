//! The checker passes a small good history, a good tree and good steps, and names each way of spoiling them.

use std::time::Duration;

use a2ad::proto::TaskState::{self, *};

use crate::checker::check;
use crate::history::{Call, End, Event, Op, Owed, Sent, Status, Story, View};
use crate::steps::{self, Entry, Fact, Run};
use crate::trees::plan::{Awaited, Child, Plan};
use crate::trees::{self, Checkpoint, Node, ParentTurn};

const SEND: usize = 0;
const ANSWER: usize = 1;
const STREAM: usize = 2;
const CANCEL: usize = 3;
const GET: usize = 4;

fn status(state: TaskState) -> Status {
    Status { state, mark: 0 }
}

fn view(state: TaskState, output: &str, answers: &[&str]) -> Option<View> {
    let answers = answers.iter().map(ToString::to_string).collect();
    Some(View {
        id: "t".into(),
        status: status(state),
        output: output.into(),
        answers,
        ..View::default()
    })
}

fn refused(reason: &str) -> End {
    End::Refused(reason.into())
}

/// A question, its answer, a resumed stream, a late cancel and a read, one after the other.
fn good() -> Story {
    let mut log =
        [Submitted, InputRequired, Working, Completed].map(status).map(Event::Status).to_vec();
    log.insert(3, Event::Output { append: false, text: "a".into() });
    let numbered: Vec<_> = (1..).zip(log.clone()).collect();
    let (asking, done) = (view(InputRequired, "", &[]), view(Completed, "a", &["a"]));
    let call = |op, task| Call { op, task, ..Call::default() };
    let mut calls = vec![
        call(Op::Send, asking.clone()),
        call(Op::Answer("a".into()), view(Working, "", &["a"])),
        Call { seq: Some(2), events: numbered[2..].into(), ..call(Op::Resume(2), asking) },
        Call { end: refused("TASK_NOT_CANCELABLE"), ..call(Op::Cancel, None) },
        call(Op::Get, done.clone()),
    ];
    for (call, at) in calls.iter_mut().zip((0..).map(Duration::from_secs)) {
        (call.began, call.ended) = (at, at);
    }
    let (ending, webhook) = (Completed, Owed::All);
    let sent = Sent { was_acknowledged: true, copies: 1, runs: Some(1), ..Sent::default() };
    let messages = vec![sent];
    Story {
        ending,
        output: None,
        reruns: false,
        messages,
        calls,
        webhook,
        deliveries: numbered,
        stored: done,
        log,
        ..Story::default()
    }
}

fn cancel(story: &mut Story) {
    story.stored = view(Canceled, "a", &["a"]);
    story.log[4] = Event::Status(status(Canceled));
}

#[test]
fn a_good_history_passes() {
    assert_eq!(check(&good()), []);
}

#[test]
fn broken_connections_and_repeated_deliveries_pass() {
    let mut story = good();
    story.calls[STREAM].events.pop();
    story.calls[STREAM].end = End::Unknown;
    story.calls[CANCEL].end = End::Unknown;
    story.deliveries.insert(3, story.deliveries[1].clone());
    assert_eq!(check(&story), []);
}

#[test]
fn each_bad_history_is_named() {
    type Spoil = fn(&mut Story);
    #[rustfmt::skip]
    let cases: [(u8, &str, Spoil); _] = [
        (1, "the task is gone", |it| it.stored = None),
        (1, "a direct reply changed", |it| {
            let calls = ["x", "y"].map(|text| Call { reply: Some(text.into()), ..Call::default() });
            *it = Story { calls: calls.into(), ..Story::default() };
        }),
        (1, "one message became two tasks", |it| it.calls[SEND].task.as_mut().unwrap().id = "u".into()),
        (1, "a task that was shown is not in the log", |it| it.calls[SEND].task.as_mut().unwrap().status.mark = 1),
        (1, "a task that was shown is not in the log", |it| it.calls[STREAM].task = view(Submitted, "", &[])),
        (1, "a task that was shown is not in the log", |it| it.calls[ANSWER].task = view(Working, "", &["b"])),
        (1, "an event that was streamed is not in the log", |it| it.calls[STREAM].events[0].1 = it.log[0].clone()),
        (1, "an event that a webhook got is not in the log", |it| it.deliveries[1].1 = it.log[0].clone()),
        (1, "an accepted answer is gone", |it| it.calls[ANSWER].op = Op::Answer("b".into())),
        (2, "a terminal task changed", |it| it.calls[GET].task = view(Completed, "", &["a"])),
        (2, "a terminal task changed", |it| it.calls[STREAM].events[2].1 = Event::Status(status(Failed))),
        (2, "the task ended twice", |it| it.log.push(it.log[4].clone())),
        (2, "a losing cancel won", |it| it.calls[CANCEL].end = End::Done),
        (2, "a winning cancel lost", cancel),
        (2, "two answers were taken", |it| it.stored = view(Completed, "a", &["a", "b"])),
        (2, "a refused answer was taken", |it| it.calls[ANSWER].end = refused("UNSUPPORTED_OPERATION")),
        (2, "an ended task came back", |it| {
            (it.calls[CANCEL].op, it.calls[CANCEL].end) = (Op::Subscribe, refused("UNSUPPORTED_OPERATION"));
            it.calls[GET].task = view(Working, "a", &["a"]);
        }),
        (3, "a stream skipped or repeated an event", |it| drop(it.calls[STREAM].events.remove(1))),
        (3, "a stream skipped or repeated an event", |it| it.calls[STREAM].events.insert(0, it.deliveries[2].clone())),
        (3, "a stream resumed at another place", |it| it.calls[STREAM].op = Op::Resume(1)),
        (3, "a stream ended early with no error", |it| it.calls[STREAM].events.clear()),
        (3, "a subscriber hung", |it| it.calls[STREAM].end = End::Hung),
        (3, "output was lost or doubled", |it| it.output = Some("ab".into())),
        (3, "output was lost or doubled", |it| { cancel(it); it.output = Some("b".into()) }),
        (3, "a webhook skipped an event", |it| drop(it.deliveries.remove(0))),
        (3, "a webhook skipped an event", |it| { it.webhook = Owed::TheRest; it.deliveries.remove(2); }),
        (3, "a webhook never got the last event", |it| drop(it.deliveries.pop())),
        (4, "the task never ended", |it| it.stored = view(Working, "", &[])),
        (4, "the task was not carried on", |it| it.stored = view(Failed, "a", &["a"])),
        (4, "nobody canceled it", |it| { cancel(it); it.calls.remove(CANCEL); }),
        (4, "a call hung", |it| it.calls[SEND].end = End::Hung),
        (4, "the task was not carried on", |it| {
            it.reruns = true;
            it.stored = Some(View { was_cut_short: true, ..view(Failed, "a", &["a"]).unwrap() });
        }),
        (5, "the task and its log differ", |it| drop(it.log.pop())),
        (5, "a valid call was refused", |it| it.calls[GET].end = refused("Internal")),
        (6, "a replica did not find the task", |it| it.calls[CANCEL].end = refused("TASK_NOT_FOUND")),
        (6, "a read went back in time", |it| it.calls[GET].task = view(Working, "a", &["a"])),
        (12, "a message was taken twice", |it| it.messages[0].copies = 2),
        (12, "an acknowledged message is gone", |it| it.messages[0].copies = 0),
        (12, "a message was run twice", |it| it.messages[0].runs = Some(2)),
        (12, "an acknowledged message was never run", |it| it.messages[0].runs = Some(0)),
    ];
    for (promise, name, spoil) in cases {
        let mut story = good();
        spoil(&mut story);
        let found = check(&story);
        assert!(found.contains(&(promise, name)), "{name} is not among {found:?}");
    }
}

const PARENT: usize = 0;
const ASKER: usize = 1;
const ORPHAN: usize = 2;
const DETACHED: usize = 3;

/// A parent is woken by a question, runs that turn again, and is then woken by its timer and ends.
fn good_tree() -> Vec<Node> {
    let calls = [("ask", false), ("sleep 900", false), ("sleep 900", true)];
    let children =
        calls.map(|(text, detached)| Child { text: text.into(), detached, ..Child::default() });
    let (children, awaited) = (children.into(), Awaited::All);
    let plan = Plan { children, needs: 3, in_place: 0, awaited, millis: Some(100) };
    let turn = |began, wakes, parked, earlier: u32| ParentTurn {
        began,
        wakes,
        attempt: earlier + 1,
        by_timer: wakes == 2,
        checkpoint: Checkpoint { waits: wakes, parked, attempt: earlier },
        read: began,
        children: 3,
        ended: 0,
        asked: 1,
    };
    let turns = vec![turn(0, 0, 0, 0), turn(20, 1, 10, 0), turn(40, 1, 10, 1), turn(150, 2, 50, 0)];
    let (id, text, state) = ("p".into(), plan.text(), Completed);
    let mut tree = vec![Node { id, text, state, changed: 160, turns, ..Node::default() }];
    for (key, state) in [Completed, Canceled, Completed].into_iter().enumerate() {
        let (id, key) = (format!("c{key}"), key.to_string());
        tree[PARENT].named.insert(key.clone(), id.clone());
        let parent = Some(("p".into(), key));
        tree.push(Node { id, state, changed: 170, parent, ..Node::default() });
    }
    tree
}

#[test]
fn a_good_tree_passes() {
    assert!(trees::checker::check(&good_tree()).is_empty());
}

#[test]
fn each_bad_tree_is_named() {
    type Spoil = fn(&mut Vec<Node>);
    #[rustfmt::skip]
    let cases: [(&str, Spoil); _] = [
        ("a child was doubled", |it| it.push(Node { id: "twin".into(), ..it[ASKER].clone() })),
        ("a child was lost", |it| drop(it.remove(ASKER))),
        ("a child was lost", |it| { it.remove(ASKER); it[PARENT].named.remove("0"); }),
        ("a child was lost", |it| it[PARENT].turns[1].children = 2),
        ("a child has no parent", |it| drop(it.remove(PARENT))),
        ("a parent does not name its child", |it| it[PARENT].named.clear()),
        ("a child took two answers", |it| it[ASKER].answers = 2),
        ("a child was not carried on", |it| it[ASKER].state = Failed),
        ("a child was left running", |it| it[ORPHAN].state = Working),
        ("a child was left running", |it| it[ASKER].state = InputRequired),
        ("a child was canceled for no reason", |it| it[ORPHAN].changed = 159),
        ("a child was canceled for no reason", |it| it[DETACHED].state = Canceled),
        ("a detached child never ended", |it| it[DETACHED].state = Submitted),
        ("a parent is asleep for good", |it| it[PARENT].state = Working),
        ("a wait was woken twice", |it| it[PARENT].turns[2].attempt = 1),
        ("wakes and waits differ in number", |it| it[PARENT].turns[3].wakes = 3),
        ("a timer fired early", |it| it[PARENT].turns[3].began = 149),
        ("a parent was woken for no reason", |it| it[PARENT].turns[1].asked = 0),
        ("a parent was woken for no reason", |it| it[PARENT].turns[3].by_timer = false),
    ];
    for (name, spoil) in cases {
        let mut tree = good_tree();
        spoil(&mut tree);
        let found = trees::checker::check(&tree);
        assert!(found.iter().any(|(how, _)| *how == name), "{name} is not among {found:?}");
    }
}

fn tried(key: &str, outcome: Result<&str, &str>) -> Fact {
    Fact::Tried { key: key.into(), outcome: outcome.map(Into::into).map_err(Into::into) }
}

fn entry(call: usize, attempt: u32, fact: Fact) -> Entry {
    Entry { call, run: Run { wakes: 0, attempt }, fact, ..Entry::default() }
}

const REPLAY: usize = 3;
const SECOND_TRY: usize = 4;

/// A crash falls inside a message's second step, whose next try fails. An answer then takes a step.
fn good_steps() -> Vec<Sent> {
    let first = vec![
        entry(0, 1, tried("k0", Ok("a"))),
        entry(0, 1, Fact::Recorded(Ok("a".into()))),
        entry(1, 1, tried("k1", Ok("b"))),
        entry(0, 2, Fact::Replayed(Ok("a".into()))),
        entry(1, 2, tried("k1", Err("c"))),
        entry(1, 2, Fact::Recorded(Err("c".into()))),
    ];
    let answer = vec![entry(0, 1, tried("k2", Ok("d")))];
    let sent = |(id, steps): (&str, _)| Sent { id: id.into(), steps, ..Sent::default() };
    [("m", first), ("n", answer)].map(sent).into()
}

#[test]
fn good_steps_pass_with_a_frozen_workers_late_try_and_with_all_attempts_used() {
    let mut messages = good_steps();
    messages[0].steps.push(entry(1, 1, tried("k1", Ok("e"))));
    messages[1].failed_after = Some(5);
    assert!(steps::checker::check(&messages).is_empty());
}

#[test]
fn a_message_with_steps_may_run_twice_with_default_settings() {
    let mut story = good();
    story.messages[0].runs = Some(2);
    story.messages[0].steps = good_steps().remove(0).steps;
    assert_eq!(check(&story), []);
}

#[test]
fn each_bad_step_is_named() {
    type Spoil = fn(&mut Vec<Sent>);
    #[rustfmt::skip]
    let cases: [(&str, Spoil); _] = [
        ("a finished step ran again", |it| it[0].steps[REPLAY].fact = tried("k0", Ok("e"))),
        ("a finished step ran again", |it| it[0].steps.push(entry(1, 2, tried("k1", Ok("e"))))),
        ("a call was given another's outcome", |it| it[0].steps[REPLAY].fact = Fact::Replayed(Ok("b".into()))),
        ("a call was given another's outcome", |it| it[0].steps[REPLAY].fact = Fact::Replayed(Err("a".into()))),
        ("a call was given another's outcome", |it| it[1].steps[0].fact = Fact::Replayed(Ok("a".into()))),
        ("a step's outcome changed", |it| it[0].steps.push(entry(1, 3, Fact::Replayed(Ok("b".into()))))),
        ("a step's idempotency key changed", |it| it[0].steps[SECOND_TRY].fact = tried("k3", Err("c"))),
        ("two steps share an idempotency key", |it| it[0].steps.push(entry(2, 2, tried("k0", Ok("e"))))),
        ("two steps share an idempotency key", |it| it[1].steps[0].fact = tried("k0", Ok("d"))),
        ("a turn that had begun a step was failed by one crash", |it| it[1].failed_after = Some(1)),
    ];
    for (name, spoil) in cases {
        let mut messages = good_steps();
        spoil(&mut messages);
        let found = steps::checker::check(&messages);
        assert!(found.iter().any(|(how, _)| *how == name), "{name} is not among {found:?}");
    }
}
