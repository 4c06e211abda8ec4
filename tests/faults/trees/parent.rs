//! One turn of a parent on a worker.

use a2ad::proto::{Message, Task};
use tokio::sync::mpsc::UnboundedReceiver;

use super::plan::{Awaited, Plan};
use super::{Checkpoint, Journal, ParentTurn, now};
use crate::history::View;
use crate::support::worker::protocol::query::Subject;
use crate::support::worker::protocol::report::Action;
use crate::support::worker::protocol::wait::Children;
use crate::support::worker::protocol::{Call, ChildAnswer, Query, Report, Turn, Wait, WokenBy};
use crate::support::worker::{Order, action, chunk, finished};

/// The output of a parent that completes.
pub const SUMMARY: &str = "done";

/// Every turn makes all of the plan's calls again, so only their keys keep the children single.
pub async fn play(
    plan: Plan,
    turn: &Turn,
    report: impl Fn(Report),
    mut inbox: UnboundedReceiver<Order>,
    journal: &Journal,
) {
    let Turn { wakes, attempt, .. } = *turn;
    let (began, by_timer) = (now(), turn.woken_by() == WokenBy::Timer);
    let checkpoint: Checkpoint = serde_json::from_str(&turn.checkpoint).unwrap_or_default();
    let save = |checkpoint: Checkpoint, action| {
        let checkpoint = serde_json::to_string(&checkpoint).unwrap();
        report(Report { checkpoint, action, ..Report::default() });
    };
    let answer = |key| {
        report(action(Action::AnswerChild(ChildAnswer { key, message: Some("yes".into()) })));
    };

    for (key, child) in plan.children.into_iter().enumerate() {
        let (key, message) = (key.to_string(), Some(Message::user(child.text)));
        let call = Call { key, agent: child.agent, message, detached: child.detached };
        report(action(Action::Call(call)));
    }
    save(Checkpoint { attempt, ..checkpoint }, None);

    for key in (0..plan.in_place).map(|key| key.to_string()) {
        loop {
            report(action(Action::AwaitChild(key.clone())));
            let Some(Order::SettledChild(settled)) = inbox.recv().await else { return };
            if settled.task.unwrap().state().is_terminal() {
                break;
            }
            answer(settled.key);
        }
    }

    report(action(Action::Query(Query { subject: Some(Subject::Children(true)) })));
    let Some(Order::Answer(found)) = inbox.recv().await else { return };
    assert_eq!(found.error, "");
    let count = |is: fn(&Task) -> bool| found.children.values().filter(|it| is(it)).count();
    let (children, ended) = (found.children.len(), count(|it| it.state().is_terminal()));
    let asked =
        count(|it| it.state().is_interrupted() || !View::from(it.clone()).answers.is_empty());
    let read = now();
    let next = Checkpoint { waits: checkpoint.waits + 1, parked: read, attempt: 0 };
    let seen =
        ParentTurn { began, wakes, attempt, by_timer, checkpoint, read, children, ended, asked };
    journal.parents.lock().entry(turn.task_id.clone()).or_default().push(seen);

    if by_timer || (wakes > 0 && ended >= plan.needs) {
        report(chunk(SUMMARY, false));
        return report(finished());
    }
    let asking = found.children.into_iter().filter(|(_, child)| child.state().is_interrupted());
    asking.for_each(|(key, _)| answer(key));
    let children = match plan.awaited {
        Awaited::Time => Children::Unspecified,
        Awaited::Any => Children::Any,
        Awaited::All => Children::All,
    };
    let seconds = plan.millis.map(|millis| millis as f64 / 1000.0);
    save(next, Some(Action::Wait(Wait { children: children.into(), seconds })));
}
