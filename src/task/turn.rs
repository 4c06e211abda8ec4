//! The state of a task's current turn, and the one function that changes it.
//!
//! [`TurnState::next`] alone decides whether a turn may start, write or end. It is pure: the
//! runtime calls it under the task's lock, and performs the effects that it returns. Of two inputs
//! that race on one replica, such as a cancel and a completion, the first to take that lock wins,
//! and the second finds the turn [`Done`](TurnState::Done).

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Change, Position, Refusal, Status, TurnRequest, Wait};
use crate::proto::{Message, TaskState};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum TurnState {
    /// The task has an id and nothing else. Its first message comes next.
    New,
    /// The agent has the first message, and may still reply without a task.
    Undecided { request: Arc<TurnRequest>, attempt: u32 },
    /// The turn waits for a concurrency slot. It has been started this often before.
    Queued { attempts: u32 },
    /// The agent is at work. Attempts are counted from 1.
    Running { attempt: u32 },
    /// The agent has asked for input or credentials, and no turn runs until the client answers.
    AwaitingClient,
    /// The task waits in the store for its children or a time, or as a new child for a slot. The store
    /// wakes it by giving it to a replica as a queued turn.
    Parked,
    /// The task has ended, or the first message was answered without one.
    Done,
    /// This replica has given the turn up or lost it. The stored task says what happens next.
    Released,
}

/// Something that happens to a turn.
pub(crate) enum Input {
    /// A client or a parent sends a first message or an answer, having seen the task up to event `after`.
    Message { request: Arc<TurnRequest>, after: i64, has_slot: bool },
    /// A client cancels the task.
    Cancel,
    /// The agent accepts the message.
    Accept,
    /// The agent answers with a message.
    Reply(Box<Message>),
    /// The agent changes the task's status or an artifact.
    Output(Change),
    /// The agent ends its turn by waiting. The turn that wakes the task will have this request.
    Park(Arc<TurnRequest>, Wait),
    /// The agent cannot take the message of this request now. If that is an answer, the task asks its
    /// `question` again.
    Unavailable { reason: String, request: Arc<TurnRequest>, question: Option<Box<Message>> },
    /// The agent answers with an error. If there is a task, it goes to the state `then`, in which it
    /// either has failed or asks its `question` again.
    Refuse { refusal: Box<Refusal>, then: TaskState, question: Option<Box<Message>> },
    /// The agent has lost its work, and gives the attempt up.
    CutShort { reason: String, max_attempts: u32 },
    /// No worker has confirmed the attempt, so it is given back unused.
    Requeue,
    /// A turn that was taken over has to wait for a worker, and clients are to see that.
    AwaitWorker,
    /// This replica takes over from an owner that is gone. An agent that `rejoins` carries on
    /// with work that went on elsewhere, and so needs no attempt left. A turn that has no task yet
    /// comes with its request.
    Takeover {
        undecided: Option<Arc<TurnRequest>>,
        max_attempts: u32,
        rejoins: bool,
        has_slot: bool,
    },
    /// The agent has had its time to reply without a task, and no client is willing to wait longer.
    DecisionOverdue,
    /// A queued turn gets its concurrency slot.
    Slot { rejoins: bool },
    /// The server fails the task, with this message for the client.
    Fail(StopReason, String),
    /// The server is shutting down, and starts no more turns.
    Drain,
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
    /// Stores a wait, and the request of the turn that follows it.
    Park(Arc<TurnRequest>, Wait),
    /// Takes the current attempt off the stored count.
    UncountAttempt,
    /// Logs why the server failed the task.
    LogFailure(String),
    /// Logs that a client or the agent ended the task without success.
    LogEnding(&'static str),
    /// Asks the agent to call off work elsewhere, since it did not end the task itself.
    Abandon,
}

/// Why a turn can write no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// A client canceled the task.
    Canceled,
    /// The turn ran past its [timeout](crate::AgentConfig::timeout), and the task failed.
    TimedOut,
    /// The task goes on without this run: the client sent another message, or this server lost
    /// the task and it is being recovered.
    Superseded,
    /// The server is shutting down, and the task will be recovered.
    Draining,
    /// The agent's output passed a size limit, and the task failed.
    OverLimit,
    /// The server failed the task for another reason, such as invalid output or damaged data.
    Failed,
    /// The agent ended the turn itself.
    Ended,
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Canceled => "canceled",
            Self::TimedOut => "timed out",
            Self::Superseded => "superseded",
            Self::Draining => "draining",
            Self::OverLimit => "over a limit",
            Self::Failed => "failed",
            Self::Ended => "ended",
        })
    }
}

type Transition = (TurnState, Vec<Effect>);

impl TurnState {
    /// The state that a task's stored head stands for.
    pub(crate) fn stored(at: Position, attempts: u32, has_owner: bool) -> Self {
        match (has_owner, attempts) {
            (true, 0) => Self::Queued { attempts },
            (true, attempt) => Self::Running { attempt },
            (false, _) if at.state.is_interrupted() => Self::AwaitingClient,
            (false, _) if matches!(at.state, TaskState::Submitted | TaskState::Working) => {
                Self::Parked
            }
            (false, _) => Self::Done,
        }
    }

    /// How often the turn has been started. `None` if this replica owns no turn of the task.
    pub(crate) fn attempts(&self) -> Option<u32> {
        match self {
            Self::Undecided { attempt, .. } => Some(*attempt),
            Self::Queued { attempts: count } | Self::Running { attempt: count } => Some(*count),
            Self::New | Self::AwaitingClient | Self::Parked | Self::Done | Self::Released => None,
        }
    }

    /// What `input` does to the turn of a task whose log is `at`. `None` if it is not allowed now.
    pub(crate) fn next(&self, at: Position, input: Input) -> Option<Transition> {
        use TurnState::*;
        let is_open = !matches!(self, New | Done | Released);
        Some(match (self, input) {
            // Inputs from clients.
            (New, Input::Message { request, has_slot, .. }) => first_message(request, has_slot),
            (_, Input::Message { request, after, has_slot })
                if is_open && at.state.is_interrupted() && at.seq == after =>
            {
                answer(request, has_slot)
            }
            (_, Input::Cancel) if is_open && at.seq > 0 => {
                let canceled = append_status(TaskState::Canceled, None);
                let log = Effect::LogEnding("the task was canceled");
                (Done, vec![canceled, Effect::Stop(StopReason::Canceled), log, Effect::Abandon])
            }

            // Inputs from the agent.
            (Undecided { request, attempt }, Input::Accept | Input::DecisionOverdue) => {
                let working = vec![append_status(TaskState::Working, None)];
                with_task(request, (Running { attempt: *attempt }, working))
            }
            (Running { .. }, Input::Accept) => (self.clone(), Vec::new()),
            (Running { .. }, Input::Output(change)) => self.output(change),
            (Running { .. }, Input::Park(request, wait)) => {
                let working = || append_status(TaskState::Working, None);
                park(Vec::from_iter((at.state != TaskState::Working).then(working)), request, wait)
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
            (Running { attempt }, Input::CutShort { max_attempts, .. })
                if *attempt < max_attempts =>
            {
                (Released, vec![Effect::Stop(StopReason::Superseded)])
            }
            (Running { .. }, Input::CutShort { reason, .. }) => fail(StopReason::Failed, reason),

            (Undecided { request, .. }, Input::Requeue) => with_task(request, requeue()),
            (Running { .. }, Input::Requeue) => requeue(),

            // Inputs from the server.
            (Queued { .. }, Input::AwaitWorker) if at.state == TaskState::Working => {
                (self.clone(), vec![append_status(TaskState::Submitted, None)])
            }
            (
                &(Queued { attempts } | Running { attempt: attempts }),
                Input::Takeover { undecided, max_attempts, rejoins, has_slot },
            ) => match (undecided, takeover(at.state, attempts, max_attempts, rejoins)) {
                (None, transition) => transition,
                // Like a first message, the turn stays undecided only if it runs at once.
                (Some(request), (Queued { .. }, _)) if has_slot => {
                    (Undecided { request, attempt: attempts.saturating_add(1) }, Vec::new())
                }
                (Some(request), transition) => with_task(&request, transition),
            },
            (Queued { attempts }, Input::Slot { rejoins }) => {
                // Work that went on elsewhere is still waiting for its credentials.
                let keeps_status = at.state == TaskState::Working
                    || (at.state == TaskState::AuthRequired && rejoins);
                let working = (!keeps_status).then(|| append_status(TaskState::Working, None));
                (Running { attempt: attempts.saturating_add(1) }, Vec::from_iter(working))
            }
            (Undecided { request, .. }, Input::Fail(why, text)) => {
                with_task(request, fail(why, text))
            }
            (_, Input::Fail(why, text)) if is_open && at.seq > 0 => fail(why, text),
            // The stored request of an undecided turn is damaged, so its task has no history.
            (_, Input::Fail(why, text)) if is_open => with_task(&Arc::default(), fail(why, text)),
            (Queued { .. }, Input::Drain) => (Released, vec![Effect::Stop(StopReason::Draining)]),
            (_, Input::WriteLost(why)) => (Released, vec![Effect::Stop(why)]),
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

/// A child is a task from the start. Without a slot it waits in the store, and so takes no memory
/// and no place in the queue.
fn first_message(request: Arc<TurnRequest>, has_slot: bool) -> Transition {
    let store = Effect::StoreRequest(request.clone());
    let transition = match (has_slot, request.parent.is_some()) {
        (true, false) => return (TurnState::Undecided { request, attempt: 1 }, vec![store]),
        (false, false) => (TurnState::Queued { attempts: 0 }, vec![store]),
        (true, true) => (
            TurnState::Running { attempt: 1 },
            vec![append_status(TaskState::Working, None), store],
        ),
        (false, true) => park(Vec::new(), request.clone(), Wait::time(Duration::ZERO)),
    };
    with_task(&request, transition)
}

fn park(mut effects: Vec<Effect>, request: Arc<TurnRequest>, wait: Wait) -> Transition {
    effects.extend([Effect::Stop(StopReason::Ended), Effect::Park(request, wait)]);
    (TurnState::Parked, effects)
}

/// An answer also replaces a turn that kept running while it waited for credentials.
fn answer(request: Arc<TurnRequest>, has_slot: bool) -> Transition {
    let (state, shown) = match has_slot {
        true => (TurnState::Running { attempt: 1 }, TaskState::Working),
        false => (TurnState::Queued { attempts: 0 }, TaskState::Submitted),
    };
    let effects = vec![
        Effect::Append(Change::Answer(request.message.clone().into(), shown)),
        Effect::AddWebhook(request.clone()),
        Effect::Stop(StopReason::Superseded),
        Effect::StoreRequest(request),
    ];
    (state, effects)
}

fn takeover(task: TaskState, attempts: u32, max_attempts: u32, rejoins: bool) -> Transition {
    if attempts < max_attempts || rejoins {
        (TurnState::Queued { attempts }, Vec::new())
    } else if task.is_interrupted() {
        // The turn was waiting for credentials, and the client's next message carries it on.
        (TurnState::AwaitingClient, vec![Effect::Stop(StopReason::Ended)])
    } else {
        let text = format!(
            "The server stopped while the task was running, and no attempts are left ({attempts} of {max_attempts} used)."
        );
        fail(StopReason::Failed, text)
    }
}

/// The client is told to send its message again, which must then count as new.
fn forgetting(request: Arc<TurnRequest>, (state, mut effects): Transition) -> Transition {
    effects.push(Effect::ForgetMessage(request));
    (state, effects)
}

fn requeue() -> Transition {
    (TurnState::Released, vec![Effect::UncountAttempt, Effect::Stop(StopReason::Superseded)])
}

fn fail(why: StopReason, text: String) -> Transition {
    let failed = append_status(TaskState::Failed, Some(text.as_str().into()));
    (TurnState::Done, vec![failed, Effect::Stop(why), Effect::LogFailure(text), Effect::Abandon])
}

/// Makes the first message a submitted task, and then does what `transition` does.
fn with_task(request: &Arc<TurnRequest>, (state, effects): Transition) -> Transition {
    let create = Effect::Append(Change::Create(request.clone()));
    let add_webhook = Effect::AddWebhook(request.clone());
    (state, [create].into_iter().chain(effects).chain([add_webhook]).collect())
}

fn append_status(state: TaskState, message: Option<Message>) -> Effect {
    Effect::Append(Change::Status(Status::new(state, message)))
}
