//! The checkers pass a good conversation, question and schedule, and name each way of spoiling them.

use std::time::Duration;

use a2ad::proto::TaskState::*;

use crate::conversations::{self, Conversation, Memory, Note};
use crate::deadlines::{self, Deadline, TimeoutTurn};
use crate::history::{Call, End, Op, Status, Story, View};
use crate::ticks::{self, Ticks};

fn memory(ids: &[&str]) -> Option<Memory> {
    Some(Memory { count: ids.len(), messages: ids.iter().map(ToString::to_string).collect() })
}

/// `a` and `b` are sent at once and run in the other order. `c` is canceled, and `d` comes last.
fn good_conversation() -> Conversation {
    let note = |id: &str, sent, state, saw| Note {
        id: id.into(),
        sent: Duration::from_secs(sent),
        acknowledged: Some(Duration::from_secs(sent + 2)),
        state,
        saw,
    };
    let notes = vec![
        note("a", 0, Completed, memory(&["b"])),
        note("b", 1, Completed, memory(&[])),
        note("c", 4, Canceled, None),
        note("d", 7, Completed, memory(&["b", "a"])),
    ];
    Conversation { notes, memory: memory(&["b", "a", "d"]) }
}

#[test]
fn a_good_conversation_passes() {
    assert!(conversations::checker::check(&good_conversation()).is_empty());
}

#[test]
fn each_bad_conversation_is_named() {
    type Spoil = fn(&mut Conversation);
    #[rustfmt::skip]
    let cases: [(&str, Spoil); _] = [
        ("a message waits in line for ever", |it| it.notes[2].state = Submitted),
        ("a completed turn's reply is gone", |it| it.notes[0].saw = None),
        ("two turns saw the same count", |it| it.notes[0].saw = memory(&[])),
        ("a completed turn's write is gone", |it| it.memory = memory(&["b", "a"])),
        ("a write was saved twice", |it| it.memory = memory(&["b", "a", "d", "d"])),
        ("a turn that did not complete left its write", |it| it.memory = memory(&["b", "a", "d", "c"])),
        ("a turn that did not complete left its write", |it| it.notes[3].state = Failed),
        ("a write was saved in part", |it| it.memory.as_mut().unwrap().count = 2),
        ("a turn did not see just the writes before its own", |it| it.notes[3].saw = memory(&["b", "c"])),
        ("a message overtook one that was acknowledged before", |it| it.notes[1].sent = Duration::from_secs(3)),
    ];
    for (name, spoil) in cases {
        let mut conversation = good_conversation();
        spoil(&mut conversation);
        let found = conversations::checker::check(&conversation);
        assert!(found.contains(name), "{name} is not among {found:?}");
    }
}

/// The deadline wins, its turn runs twice, and a late answer is refused.
fn timed_out() -> Story {
    let timeouts = [100, 700].map(|began| TimeoutTurn { began, wakes: 1 }).into();
    let end = End::Refused("UNSUPPORTED_OPERATION".into());
    Story {
        deadline: Some(Deadline { due: 100, timeouts }),
        calls: vec![Call { op: Op::Answer("yes".into()), end, ..Call::default() }],
        stored: Some(View { status: Status { state: Completed, mark: 0 }, ..View::default() }),
        ..Story::default()
    }
}

fn timeouts(story: &mut Story) -> &mut Vec<TimeoutTurn> {
    &mut story.deadline.as_mut().unwrap().timeouts
}

fn store_answer(story: &mut Story) {
    story.stored.as_mut().unwrap().answers.push("yes".into());
}

fn acknowledge_answer(story: &mut Story) {
    story.calls[0].end = End::Done;
    story.calls[0].task = story.stored.clone();
}

#[test]
fn a_question_passes_whether_its_deadline_or_its_answer_wins() {
    let mut story = timed_out();
    assert!(deadlines::check(&story).is_empty());
    timeouts(&mut story).clear();
    store_answer(&mut story);
    acknowledge_answer(&mut story);
    assert!(deadlines::check(&story).is_empty());
}

#[test]
fn each_bad_deadline_is_named() {
    type Spoil = fn(&mut Story);
    let cases: [(&str, Spoil); _] = [
        ("an answer and the deadline both won", store_answer),
        ("a timeout turn followed an acknowledged answer", acknowledge_answer),
        ("neither an answer nor the deadline won", |it| timeouts(it).clear()),
        ("a deadline did not count as one wake", |it| timeouts(it)[1].wakes = 2),
        ("a deadline passed early", |it| timeouts(it)[0].began = 99),
    ];
    for (name, spoil) in cases {
        let mut story = timed_out();
        spoil(&mut story);
        assert_eq!(deadlines::check(&story), [name].into());
    }
}

#[test]
fn ticks_may_be_missed_but_may_not_be_doubled_or_stop() {
    let waits = vec![4500..=5100, 8500..=9100];
    let check = |times: &[u64]| ticks::check(&Ticks { times: times.into(), waits: waits.clone() });
    assert!(check(&[1000, 5000, 9000]).is_empty());
    assert_eq!(check(&[1000, 1000, 5000, 9000]), [(12, "a tick made two tasks")].into());
    assert_eq!(check(&[1000, 9000]), [(4, "the ticks did not go on after the faults")].into());
}
