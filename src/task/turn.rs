//! The state of a task's current turn, and the one function that changes it.
//!
//! [`TurnState::next`] alone decides whether a turn may start, write or end. It is pure: the
//! runtime calls it under the task's lock, and performs the effects that it returns. Of two inputs
//! that race on one replica, such as a cancel and a completion, the first to take that lock wins,
//! and the second finds the turn [`Done`](TurnState::Done).

use std::sync::Arc;
use std::time::Duration;

use super::rerun::{enqueue, give_up, requeue, run_again};
use super::{
    Asking, Change, Interruption, Losses, Phase, Position, Refusal, Rerun, Status, StopReason,
    TurnRequest, WaitChange,
};
use crate::proto::{Message, TaskState};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum TurnState {
    /// The task has an id and nothing else. Its first message comes next.
    New,
    /// The agent has the first message, and may still reply without a task.
    Undecided { request: Arc<TurnRequest>, attempt: u32 },
    /// The turn waits in the store's queue for any replica to acquire it. It has been started this
    /// often before.
    Queued { attempts: u32 },
    /// This replica has taken the turn out of the queue, and is about to start it.
    Acquired { attempts: u32 },
    /// The agent is at work. Attempts are counted from 1.
    Running { attempt: u32 },
    /// The agent has asked for input or credentials, and no turn runs until the client answers.
    AwaitingClient,
    /// The turn waits in the store for its children, a time, a rerun or its question's deadline, and is
    /// then queued.
    Parked { attempts: u32 },
    /// The task has ended, or the first message was answered without one.
    Done,
    /// One of this replica's writes has lost. The stored task says what happens next.
    Lost,
}

/// What the store keeps of an unfinished turn's state.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TurnRecord {
    pub(crate) phase: Phase,
    pub(crate) attempts: u32,
    pub(crate) is_owned: bool,
}

/// Something that happens to a turn.
#[derive(Clone)]
pub(crate) enum Input {
    /// A client or a parent sends a first message or an answer, having seen the task up to event `after`.
    Message { request: Arc<TurnRequest>, after: i64, has_slot: bool },
    /// A client cancels the task.
    Cancel,
    /// A later message cancels the turn of this request, which may have no task yet.
    Interrupt(Arc<TurnRequest>),
    /// The agent accepts the message.
    Accept,
    /// The agent answers with a message.
    Reply(Box<Message>),
    /// The agent changes the task's status or an artifact.
    Output(Change),
    /// The agent stores only what clients never see, such as its usage. That needs no task.
    Record,
    /// The agent has finished a step, so whatever cut its earlier attempts short is behind it.
    FinishStep,
    /// All the agent's steps are between tries, so the turn runs again from the top after this long.
    Pause(Duration),
    /// The agent ends its turn by waiting. The turn that wakes the task will have this request, and is
    /// resumable from its start if this one `has_steps`.
    Park { request: Arc<TurnRequest>, wait: WaitChange, has_steps: bool },
    /// The agent cannot take the message of this request now. If that is an answer, the task asks its
    /// `question` again.
    Unavailable { reason: String, request: Arc<TurnRequest>, question: Option<Box<Message>> },
    /// The agent answers with an error. If there is a task, it goes to the state `then`, in which it
    /// either has failed or asks its `question` again.
    Refuse { refusal: Box<Refusal>, then: TaskState, question: Option<Box<Message>> },
    /// The input asks a question, for the first time or again, on these terms.
    Ask(Box<Input>, Box<Asking>),
    /// The agent has lost its work, and gives the attempt up.
    CutShort { reason: String, cause: Interruption, rerun: Rerun },
    /// The attempt has outlasted its server's drain. One that may not run again is left for a takeover.
    Drained(Rerun),
    /// No worker has confirmed the attempt, so it is given back unused.
    Requeue { awaits_worker: bool },
    /// This replica takes over from an owner that is gone. A turn that has no task yet comes with
    /// its request, and stays undecided if it `has_slot`.
    Takeover { undecided: Option<Arc<TurnRequest>>, has_slot: bool, rerun: Rerun },
    /// The agent has had its time to reply without a task, and no client is willing to wait longer.
    DecisionOverdue,
    /// An acquired turn has its slot. If its task was waiting, `wait` says whether that is over.
    Start { wait: Option<WaitChange>, rejoins: bool },
    /// The server fails the task, with this message for the client.
    Fail(StopReason, String),
    /// An acquired turn cannot start here after all, and keeps its place in the queue.
    PutBack,
    /// An acquired turn is a suspect, and each worker that has room is busy with another.
    Postpone,
    /// A write was not committed, usually because another replica changed the task first.
    WriteLost(StopReason),
}

/// What the runtime must do for a transition. The effects of one are committed together.
pub(crate) enum Effect {
    /// Adds an event to the log. Appends come first, since a full task can refuse one.
    Append(Change),
    /// Stores the request's webhook, if it has one.
    AddWebhook(Arc<TurnRequest>),
    /// Tells the running agent, if there is one, that it can write no more.
    Stop(StopReason),
    /// Stores the request of a new turn, so that another replica could run it.
    StoreRequest(Arc<TurnRequest>),
    /// Removes the request's deduplication key.
    ForgetMessage(Arc<TurnRequest>),
    /// Stores the request of the turn that will follow a wait.
    StoreWakeRequest(Arc<TurnRequest>),
    /// Stores the beginning or the end of a wait. The turn is due when the wait's time is up.
    ChangeWait(WaitChange),
    /// Makes a parked turn due after this long.
    Delay(Duration),
    /// Makes a parked turn due at this time.
    DueAt(i64),
    /// Makes a parked turn due after the pause that follows this many lost attempts.
    BackOff(u32),
    /// Replaces the turn's record of lost attempts.
    SetLosses(Losses),
    /// Logs why the server failed the task.
    LogFailure(String),
    /// Logs that a client or the agent ended the task without success.
    LogEnding(&'static str),
    /// Asks the agent to call off work elsewhere, since it did not end the task itself.
    Abandon,
}

pub(super) type Transition = (TurnState, Vec<Effect>);

impl TurnState {
    /// The state that a task's stored head stands for.
    pub(crate) fn stored(
        at: Position,
        phase: Option<Phase>,
        attempts: u32,
        is_owned: bool,
    ) -> Self {
        match phase {
            Some(Phase::Queued) if is_owned => Self::Acquired { attempts },
            Some(Phase::Queued) => Self::Queued { attempts },
            Some(Phase::Running | Phase::Canceling) => Self::Running { attempt: attempts },
            Some(Phase::Parked) => Self::Parked { attempts },
            None if at.state.is_terminal() || at.state == TaskState::Unspecified => Self::Done,
            None => Self::AwaitingClient,
        }
    }

    /// This is `None` if there is no unfinished turn to store.
    pub(crate) fn record(&self) -> Option<TurnRecord> {
        let (phase, attempts, is_owned) = match *self {
            Self::Undecided { attempt, .. } | Self::Running { attempt } => {
                (Phase::Running, attempt, true)
            }
            Self::Queued { attempts } => (Phase::Queued, attempts, false),
            Self::Acquired { attempts } => (Phase::Queued, attempts, true),
            Self::Parked { attempts } => (Phase::Parked, attempts, false),
            Self::New | Self::AwaitingClient | Self::Done | Self::Lost => return None,
        };
        Some(TurnRecord { phase, attempts, is_owned })
    }

    /// How often the unfinished turn has been started.
    pub(crate) fn attempts(&self) -> Option<u32> {
        self.record().map(|record| record.attempts)
    }

    /// Whether a replica has the turn, as opposed to the store alone.
    pub(crate) fn is_owned(&self) -> bool {
        self.record().is_some_and(|record| record.is_owned)
    }

    /// What `input` does to the turn of a task whose log is `at`. `None` if it is not allowed now.
    pub(crate) fn next(&self, at: Position, losses: Losses, input: Input) -> Option<Transition> {
        use TurnState::*;
        let is_open = !matches!(self, New | Done | Lost);
        Some(match (self, input) {
            // Inputs from clients.
            (New, Input::Message { request, has_slot, .. }) => first_message(request, has_slot),
            (_, Input::Message { request, after, has_slot })
                if is_open && at.state.is_interrupted() && at.seq == after =>
            {
                answer(request, has_slot)
            }
            (_, Input::Cancel | Input::Interrupt(_)) if is_open && at.seq > 0 => cancel(),
            (_, Input::Interrupt(request)) if is_open => with_task(&request, cancel()),

            // Inputs from the agent.
            (Undecided { request, attempt }, Input::Accept | Input::DecisionOverdue) => {
                let working = vec![append_status(TaskState::Working, None)];
                with_task(request, (Running { attempt: *attempt }, working))
            }
            (Running { .. }, Input::Accept) => (self.clone(), Vec::new()),
            (Running { .. }, Input::Output(change)) => self.output(change),
            (Undecided { .. } | Running { .. }, Input::Record) => (self.clone(), Vec::new()),
            (Running { .. }, Input::FinishStep) => {
                let afresh = Losses { is_resumable: true, ..Losses::default() };
                (self.clone(), vec![Effect::SetLosses(afresh)])
            }
            (&Running { attempt }, Input::Pause(pause)) => {
                enqueue(at.state, attempt, Some(Effect::Delay(pause)), false)
            }
            (&Running { attempt }, Input::Park { request, wait, has_steps }) => {
                let (parked, mut effects) = park(at.state, attempt, wait);
                effects.push(Effect::StoreWakeRequest(request));
                let afresh = Losses { is_resumable: has_steps, ..Losses::default() };
                effects.push(Effect::SetLosses(afresh));
                (parked, effects)
            }
            (Undecided { .. }, Input::Reply(message)) => self.output(Change::Reply(message)),
            (Running { .. }, Input::Reply(message)) => {
                self.output(Change::Status(Status::new(TaskState::Completed, Some(*message))))
            }
            (Undecided { .. }, Input::Unavailable { reason, request, .. }) => {
                forgetting(request, self.output(Change::Decline(reason)))
            }
            (Running { .. }, Input::Unavailable { reason, request, question })
                if request.answers().is_interrupted() =>
            {
                let mut waiting_again = Status::asking_again(request.answers(), question);
                waiting_again.declined = Some(reason.into());
                forgetting(request, self.output(Change::Status(waiting_again)))
            }
            (Running { .. }, Input::Unavailable { reason, .. }) => fail(StopReason::Failed, reason),
            (Undecided { .. }, Input::Refuse { refusal, .. }) => {
                self.output(Change::Refuse(refusal))
            }
            (Running { .. }, Input::Refuse { refusal, then, question }) => {
                let status = match then.is_interrupted() {
                    true => Status::asking_again(then, question),
                    false => Status::new(then, Some(refusal.text.as_str().into())),
                };
                self.output(Change::Status(Status { refusal: Some(refusal), ..status }))
            }
            (&Running { attempt }, Input::Ask(input, asking)) => {
                asking.add_to(attempt, self.next(at, losses, *input)?)
            }
            (&Running { attempt }, Input::CutShort { reason, cause, rerun }) => {
                run_again(at.state, attempt, losses, cause, rerun)
                    .unwrap_or_else(|| fail(StopReason::Failed, reason))
            }
            (Undecided { request, attempt }, Input::Requeue { awaits_worker }) => {
                with_task(request, requeue(at.state, *attempt, awaits_worker))
            }
            (&Running { attempt }, Input::Requeue { awaits_worker }) => {
                requeue(at.state, attempt, awaits_worker)
            }

            // Inputs from the server.
            (&Acquired { attempts }, Input::Start { wait, rejoins }) => {
                start(at.state, attempts, wait, rejoins)
            }
            (&Acquired { attempts }, Input::PutBack) => enqueue(at.state, attempts, None, false),
            (&Acquired { attempts }, Input::Postpone) => {
                enqueue(at.state, attempts, Some(Effect::BackOff(1)), false)
            }
            // A first message that was taken over has no task until its request has been read back.
            (&Running { attempt }, Input::Drained(rerun)) if at.seq > 0 => {
                run_again(at.state, attempt, losses, Interruption::Drain, rerun)?
            }
            (Undecided { request, attempt }, Input::Drained(rerun)) => with_task(
                request,
                run_again(at.state, *attempt, losses, Interruption::Drain, rerun)?,
            ),
            (&Acquired { attempts }, Input::Takeover { rerun, .. }) => {
                enqueue(at.state, attempts, None, rerun.awaits_worker)
            }
            (&Running { attempt }, Input::Takeover { undecided, has_slot, rerun }) => {
                let again = run_again(at.state, attempt, losses, Interruption::Crash, rerun);
                let may_start = has_slot && again.is_some();
                let transition = again.unwrap_or_else(|| give_up(at.state, losses, rerun));
                match undecided {
                    None => transition,
                    // Only a task can be parked, and a pause would cost the turn its direct reply.
                    Some(request) if may_start => (
                        Undecided { request, attempt: attempt.saturating_add(1) },
                        vec![Effect::SetLosses(losses.after(Interruption::Crash))],
                    ),
                    Some(request) => with_task(&request, transition),
                }
            }
            (Undecided { request, .. }, Input::Fail(why, text)) => {
                with_task(request, fail(why, text))
            }
            (_, Input::Fail(why, text)) if is_open && at.seq > 0 => fail(why, text),
            // The stored request of an undecided turn is damaged, so its task has no history.
            (_, Input::Fail(why, text)) if is_open => with_task(&Arc::default(), fail(why, text)),
            (_, Input::WriteLost(why)) => (Lost, vec![Effect::Stop(why)]),
            _ => return None,
        })
    }

    fn output(&self, change: Change) -> Transition {
        let state = match &change {
            Change::Status(status) if status.state.is_terminal() => Self::Done,
            Change::Status(status) if status.ends_turn() => Self::AwaitingClient,
            Change::Reply(_) | Change::Decline(_) | Change::Refuse(_) => Self::Done,
            _ => return (self.clone(), vec![Effect::Append(change)]),
        };
        let log = match &change {
            Change::Status(status) => match status.state {
                TaskState::Failed => Some("the agent declared that the task has failed"),
                TaskState::Rejected => Some("the agent rejected the task"),
                TaskState::Canceled => Some("the agent canceled the task"),
                _ => None,
            },
            _ => None,
        };
        let effects = [Effect::Append(change), Effect::Stop(StopReason::Ended)];
        (state, effects.into_iter().chain(log.map(Effect::LogEnding)).collect())
    }
}

/// A message that has to queue is a task from the start, and so are a child and a scheduled run.
fn first_message(request: Arc<TurnRequest>, has_slot: bool) -> Transition {
    let store = Effect::StoreRequest(request.clone());
    let transition = match (has_slot, request.parent.is_some() || request.tick.is_some()) {
        (true, false) => return (TurnState::Undecided { request, attempt: 1 }, vec![store]),
        (false, _) => (TurnState::Queued { attempts: 0 }, vec![store]),
        (true, true) => (
            TurnState::Running { attempt: 1 },
            vec![append_status(TaskState::Working, None), store],
        ),
    };
    with_task(&request, transition)
}

/// Starts an acquired turn, unless its task has to go on waiting.
fn start(task: TaskState, attempts: u32, wait: Option<WaitChange>, rejoins: bool) -> Transition {
    let attempt = match wait {
        Some(again @ WaitChange::Begin { .. }) => return park(task, attempts, again),
        Some(WaitChange::End { .. }) => 1,
        // The deadline of a question has passed, which begins a new turn.
        None if task == TaskState::InputRequired => 1,
        None => attempts.saturating_add(1),
    };
    // Work that went on elsewhere is still waiting for its credentials.
    let keeps_status = task == TaskState::Working || (task == TaskState::AuthRequired && rejoins);
    let mut effects = Vec::new();
    if !keeps_status {
        effects.push(append_status(TaskState::Working, None));
    }
    effects.extend(wait.map(Effect::ChangeWait));
    (TurnState::Running { attempt }, effects)
}

fn park(task: TaskState, attempts: u32, wait: WaitChange) -> Transition {
    let mut effects = Vec::new();
    if task != TaskState::Working {
        effects.push(append_status(TaskState::Working, None));
    }
    effects.extend([Effect::Stop(StopReason::Ended), Effect::ChangeWait(wait)]);
    (TurnState::Parked { attempts }, effects)
}

/// An answer also replaces a turn that kept running while it waited for credentials.
fn answer(request: Arc<TurnRequest>, has_slot: bool) -> Transition {
    let (state, shown) = match has_slot {
        true => (TurnState::Running { attempt: 1 }, TaskState::Working),
        false => (TurnState::Queued { attempts: 0 }, TaskState::Submitted),
    };
    let effects = vec![
        Effect::Append(Change::Answer(request.clone(), shown)),
        Effect::AddWebhook(request.clone()),
        Effect::Stop(StopReason::Superseded),
        Effect::StoreRequest(request),
        Effect::SetLosses(Losses::default()),
    ];
    (state, effects)
}

/// The client is told to send its message again, which must then count as new.
fn forgetting(request: Arc<TurnRequest>, (state, mut effects): Transition) -> Transition {
    effects.push(Effect::ForgetMessage(request));
    (state, effects)
}

fn cancel() -> Transition {
    let canceled = append_status(TaskState::Canceled, None);
    let log = Effect::LogEnding("the task was canceled");
    (TurnState::Done, vec![canceled, Effect::Stop(StopReason::Canceled), log, Effect::Abandon])
}

pub(super) fn fail(why: StopReason, text: String) -> Transition {
    let failed = append_status(TaskState::Failed, Some(text.as_str().into()));
    (TurnState::Done, vec![failed, Effect::Stop(why), Effect::LogFailure(text), Effect::Abandon])
}

/// Makes the first message a submitted task, and then does what `transition` does.
fn with_task(request: &Arc<TurnRequest>, (state, effects): Transition) -> Transition {
    let create = Effect::Append(Change::Create(request.clone()));
    let add_webhook = Effect::AddWebhook(request.clone());
    (state, [create].into_iter().chain(effects).chain([add_webhook]).collect())
}

pub(super) fn append_status(state: TaskState, message: Option<Message>) -> Effect {
    Effect::Append(Change::Status(Status::new(state, message)))
}
