//! Holds one story against promises 1 to 6 and 12. The log as read after the last fault is the truth, and
//! all that a client saw earlier must be a part of it.

use a2ad::proto::TaskState;

use crate::history::{AGAIN, Call, End, Event, Op, Owed, Status, Story, View};

/// A promise's number, and how it was broken.
pub type Violation = (u8, &'static str);

pub fn check(story: &Story) -> Vec<Violation> {
    let mut checker = Checker { story, stages: stages(&story.log), found: Vec::new() };
    checker.outcomes();
    checker.messages();
    match &story.stored {
        Some(stored) if stored.status.state.is_terminal() => {
            checker.ending(stored);
            checker.races(stored);
            story.calls.iter().for_each(|call| checker.sight(call, stored));
            checker.freshness();
            checker.webhook();
        }
        Some(_) => checker.found.push((4, "the task never ended")),
        None => checker.no_task(),
    }
    checker.found.sort_unstable();
    checker.found.dedup();
    checker.found
}

/// The status and the output after each event.
fn stages(log: &[Event]) -> Vec<(Status, String)> {
    let mut stage = (Status::default(), String::new());
    let apply = |event: &Event| {
        match event {
            Event::Status(status) => stage.0 = status.clone(),
            Event::Output { append: true, text } => stage.1.push_str(text),
            Event::Output { append: false, text } => stage.1.clone_from(text),
        }
        stage.clone()
    };
    log.iter().map(apply).collect()
}

fn shows(view: &View, (status, output): &(Status, String)) -> bool {
    view.status == *status && view.output == *output
}

struct Checker<'a> {
    story: &'a Story,
    stages: Vec<(Status, String)>,
    found: Vec<Violation>,
}

impl Checker<'_> {
    fn require(&mut self, holds: bool, promise: u8, otherwise: &'static str) {
        self.found.extend((!holds).then_some((promise, otherwise)));
    }

    fn logged(&self, (seq, event): &(i64, Event)) -> bool {
        self.story.log.get((seq - 1) as usize) == Some(event)
    }

    fn outcomes(&mut self) {
        for call in &self.story.calls {
            self.found.extend(match (&call.op, &call.end) {
                (Op::Subscribe | Op::Resume(_), End::Hung) => Some((3, "a subscriber hung")),
                (_, End::Hung) => Some((4, "a call hung")),
                (op, End::Refused(reason)) => match (op, reason.as_str()) {
                    (Op::Cancel, "TASK_NOT_CANCELABLE") => None,
                    (Op::Answer(_) | Op::Subscribe, "UNSUPPORTED_OPERATION") => None,
                    (_, "TASK_NOT_FOUND") => Some((6, "a replica did not find the task")),
                    _ => Some((5, "a valid call was refused")),
                },
                _ => None,
            });
        }
    }

    fn messages(&mut self) {
        let Story { messages, reruns, stored, .. } = self.story;
        let was_stopped =
            |task: &View| task.was_cut_short || task.status.state == TaskState::Canceled;
        for message in messages {
            self.require(message.copies <= 1, 12, "a message was taken twice");
            let is_kept = message.copies > 0 || !message.was_acknowledged;
            self.require(is_kept, 12, "an acknowledged message is gone");
            let Some(runs) = message.runs else { continue };
            let may_run_again = *reruns || !message.steps.is_empty();
            self.require(runs <= 1 || may_run_again, 12, "a message was run twice");
            let is_excused = !message.was_acknowledged || stored.as_ref().is_some_and(was_stopped);
            self.require(runs > 0 || is_excused, 12, "an acknowledged message was never run");
        }
    }

    fn no_task(&mut self) {
        let calls = &self.story.calls;
        self.require(calls.iter().all(|call| call.task.is_none()), 1, "the task is gone");
        let replies: Vec<_> = calls.iter().filter_map(|call| call.reply.as_ref()).collect();
        self.require(replies.windows(2).all(|two| two[0] == two[1]), 1, "a direct reply changed");
    }

    fn ending(&mut self, stored: &View) {
        let Story { ending, output, calls, log, reruns, .. } = self.story;
        let same = self.stages.last().is_some_and(|last| shows(stored, last));
        self.require(same, 5, "the task and its log differ");
        let endings = log.iter().filter_map(Event::state).filter(|state| state.is_terminal());
        self.require(endings.count() <= 1, 2, "the task ended twice");

        let output = output.as_ref().or(stored.answers.last()).map_or("", String::as_str);
        if stored.status.state == TaskState::Canceled {
            self.require(calls.iter().any(|call| call.op == Op::Cancel), 4, "nobody canceled it");
            self.require(output.starts_with(&stored.output), 3, "output was lost or doubled");
        } else if stored.was_cut_short && !reruns {
            self.require(output.starts_with(&stored.output), 3, "output was lost or doubled");
        } else {
            // A reply completes the task of a message that had to queue.
            let ending =
                if *ending == TaskState::Unspecified { TaskState::Completed } else { *ending };
            self.require(stored.status.state == ending, 4, "the task was not carried on");
            self.require(stored.output == output, 3, "output was lost or doubled");
        }
    }

    fn races(&mut self, stored: &View) {
        let canceled = stored.status.state == TaskState::Canceled;
        let last_answers = stored.answers.iter().filter(|text| *text != AGAIN);
        self.require(last_answers.count() <= 1, 2, "two answers were taken");
        for call in &self.story.calls {
            match (&call.op, &call.end) {
                (Op::Cancel, End::Done) => self.require(canceled, 2, "a losing cancel won"),
                (Op::Cancel, End::Refused(_)) => {
                    self.require(!canceled, 2, "a winning cancel lost")
                }
                (Op::Answer(text), End::Refused(_)) => {
                    self.require(!stored.answers.contains(text), 2, "a refused answer was taken");
                }
                (Op::Answer(text), _) if call.task.is_some() => {
                    self.require(stored.answers.contains(text), 1, "an accepted answer is gone");
                }
                (Op::Subscribe, End::Refused(_)) => {
                    let live = |later: &Call| {
                        later.began > call.ended
                            && later.op == Op::Get
                            && later.task.is_some()
                            && !later.state().is_terminal()
                    };
                    self.require(!self.story.calls.iter().any(live), 2, "an ended task came back");
                }
                _ => {}
            }
        }
    }

    fn sight(&mut self, call: &Call, stored: &View) {
        let Some(task) = &call.task else { return };
        self.require(task.id == stored.id, 1, "one message became two tasks");
        let staged = match call.seq {
            Some(seq) => self.stages.get((seq - 1) as usize).is_some_and(|it| shows(task, it)),
            None => self.stages.iter().any(|stage| shows(task, stage)),
        };
        let kept = staged && stored.answers.starts_with(&task.answers);
        self.require(kept, 1, "a task that was shown is not in the log");
        let kept = call.events.iter().all(|event| self.logged(event));
        self.require(kept, 1, "an event that was streamed is not in the log");
        let fixed = !task.status.state.is_terminal() || task == stored;
        let state = call.state();
        let fixed = fixed && (!state.is_terminal() || state == stored.status.state);
        self.require(fixed, 2, "a terminal task changed");

        let Some(first) = call.seq else { return };
        let in_order = call.events.iter().zip(first + 1..).all(|((seq, _), due)| *seq == due);
        self.require(in_order, 3, "a stream skipped or repeated an event");
        if let Op::Resume(after) = call.op {
            self.require(first == after, 3, "a stream resumed at another place");
        }
        let sent = matches!(call.op, Op::Send | Op::Answer(_));
        let over = state.is_terminal() || (sent && state.is_interrupted());
        self.require(over || call.end != End::Done, 3, "a stream ended early with no error");
    }

    /// A read shows no less than any call that had ended before it began, on whichever replica.
    fn freshness(&mut self) {
        let calls = &self.story.calls;
        let reached = |call: &Call| match call.cursor() {
            Some(seq) => Some((seq - 1) as usize),
            None => self.stages.iter().position(|it| call.task.iter().any(|task| shows(task, it))),
        };
        let stale = |read: &Call| {
            let at =
                self.stages.iter().rposition(|it| read.task.iter().any(|task| shows(task, it)));
            at.is_some() && calls.iter().any(|call| call.ended < read.began && reached(call) > at)
        };
        let mut reads = calls.iter().filter(|call| matches!(call.op, Op::Get | Op::Subscribe));
        let fresh = !reads.any(stale);
        self.require(fresh, 6, "a read went back in time");
    }

    /// Delivery is at least once, so a webhook may go back, but it never jumps ahead.
    fn webhook(&mut self) {
        let Story { webhook, deliveries, log, .. } = self.story;
        let kept = deliveries.iter().all(|event| self.logged(event));
        self.require(kept, 1, "an event that a webhook got is not in the log");
        let first = deliveries.first().filter(|_| *webhook != Owed::All);
        let mut highest = first.map_or(0, |(seq, _)| *seq);
        for (seq, _) in deliveries {
            self.require(*seq <= highest + 1, 3, "a webhook skipped an event");
            highest = highest.max(*seq);
        }
        let whole = *webhook == Owed::Nothing || highest == log.len() as i64;
        self.require(whole, 3, "a webhook never got the last event");
    }
}
