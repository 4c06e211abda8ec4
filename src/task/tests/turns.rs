//! The turn's state machine, under random sequences of inputs.

use std::collections::HashSet;
use std::mem::discriminant;
use std::sync::Arc;

use super::*;

const MAX_ATTEMPTS: u32 = 3;

fn request() -> Arc<TurnRequest> {
    Arc::new(TurnRequest { message: Message::user("hi"), ..Default::default() })
}

fn status(state: TaskState, keeps_running: bool) -> Input {
    Input::Output(Change::Status(Status { keeps_running, ..Status::new(state, None) }))
}

fn any_input(rng: &mut StdRng, at: Position) -> Input {
    match rng.random_range(0..44) {
        0..8 => {
            let after = at.seq - i64::from(rng.random_bool(0.2));
            let parent = rng.random_bool(0.2).then(Box::default);
            let request = Arc::new(TurnRequest { parent, ..(*request()).clone() });
            Input::Message { request, after, has_slot: rng.random_bool(0.7) }
        }
        8..10 => Input::DecisionOverdue,
        10..13 => Input::Accept,
        13..17 => Input::Output(chunk("a", "x", true)),
        17..20 => status(TaskState::InputRequired, false),
        20..23 => status(TaskState::AuthRequired, rng.random()),
        23 => status(TaskState::Working, false),
        24..28 => Input::Takeover {
            undecided: None,
            max_attempts: MAX_ATTEMPTS,
            rejoins: false,
            has_slot: rng.random(),
        },
        28 => Input::CutShort { reason: "lost".into(), max_attempts: MAX_ATTEMPTS },
        29..33 => Input::Slot { rejoins: rng.random() },
        33 => status(TaskState::Completed, false),
        34 => Input::Reply(Box::new("said".into())),
        35 => {
            let answers = [TaskState::Unspecified, TaskState::InputRequired].choose(rng).unwrap();
            let request = TurnRequest { answers: (*answers).into(), ..Default::default() }.into();
            Input::Unavailable { reason: "later".into(), request, question: None }
        }
        36 => Input::Cancel,
        37 => Input::Fail(StopReason::TimedOut, "late".into()),
        38 => Input::Drain,
        39 => Input::Requeue,
        40 => Input::AwaitWorker,
        41..43 => Input::Park(request(), Wait::all_children()),
        _ => Input::WriteLost(StopReason::Superseded),
    }
}

/// A turn and its task, with the effects performed as the runtime performs them.
struct Model {
    turn: TurnState,
    progress: Progress,
    /// Why the current turn was stopped, if it was.
    stopped: Option<StopReason>,
    abandoned: usize,
}

impl Model {
    fn after(inputs: impl IntoIterator<Item = Input>) -> Self {
        let mut model =
            Self { turn: TurnState::New, progress: fresh(usize::MAX), stopped: None, abandoned: 0 };
        inputs.into_iter().for_each(|input| assert!(model.apply(input)));
        model
    }

    fn running() -> Self {
        Self::after([
            Input::Message { request: request(), after: 0, has_slot: true },
            Input::Accept,
        ])
    }

    fn apply(&mut self, input: Input) -> bool {
        let Some((turn, effects)) = self.turn.next(self.progress.at, input) else { return false };
        let mut may_be_refused = true;
        for effect in effects {
            let is_append = matches!(effect, Effect::Append(_));
            assert!(
                may_be_refused || !is_append,
                "an append follows an effect that cannot be undone"
            );
            may_be_refused = is_append;
            match effect {
                Effect::Append(change) => {
                    let event = self.progress.advance(change, 1).expect("the task's rules agree");
                    assert!(!event.ends_turn || turn.attempts().is_none());
                }
                Effect::Stop(reason) => drop(self.stopped.get_or_insert(reason)),
                Effect::StoreRequest(_) => {
                    let replaces = self.turn != TurnState::New;
                    assert_eq!(self.stopped.take().is_some(), replaces, "two turns run at once");
                }
                Effect::Abandon => self.abandoned += 1,
                Effect::Park(..) => assert_eq!(turn, TurnState::Parked),
                Effect::AddWebhook(_)
                | Effect::LogFailure(_)
                | Effect::LogEnding(_)
                | Effect::ForgetMessage(_)
                | Effect::UncountAttempt => {}
            }
        }
        self.turn = turn;
        true
    }
}

#[test]
fn any_sequence_of_inputs_keeps_the_turn_and_its_task_in_step() {
    let mut transitions = HashSet::new();
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut model = Model::after([]);
        for _ in 0..40 {
            let before = model.turn.clone();
            let was_at = model.progress.at;
            let input = any_input(&mut rng, was_at);
            let from_agent = matches!(
                input,
                Input::Accept
                    | Input::Reply(_)
                    | Input::Output(_)
                    | Input::Park(..)
                    | Input::Unavailable { .. }
            );
            if !model.apply(input) {
                continue;
            }
            let turn = &model.turn;
            let at = model.progress.at;
            transitions.insert((discriminant(&before), discriminant(turn)));
            let agent_runs =
                matches!(before, TurnState::Undecided { .. } | TurnState::Running { .. });
            assert!(agent_runs || !from_agent, "seed {seed}: an agent wrote in {before:?}");
            if matches!(before, TurnState::Done | TurnState::Released) {
                assert_eq!((turn, at), (&TurnState::Released, was_at), "seed {seed}");
            }
            assert_eq!(model.stopped.is_some(), turn.attempts().is_none(), "seed {seed}: {turn:?}");
            assert!(turn.attempts() <= Some(MAX_ATTEMPTS), "seed {seed}: {turn:?}");
            assert!(model.abandoned <= usize::from(at.state.is_terminal()), "seed {seed}");
            let in_step = match turn {
                TurnState::New => false,
                TurnState::Undecided { .. } => at.seq == 0,
                TurnState::Queued { .. } => at.seq > 0 && !at.state.is_terminal(),
                TurnState::Running { .. } => {
                    matches!(at.state, TaskState::Working | TaskState::AuthRequired)
                }
                TurnState::AwaitingClient => at.state.is_interrupted(),
                TurnState::Parked => matches!(at.state, TaskState::Submitted | TaskState::Working),
                TurnState::Done => at.state.is_terminal() || (at.seq, at.state as i32) == (1, 0),
                TurnState::Released => true,
            };
            assert!(in_step, "seed {seed}: {turn:?} with a task in {:?}", at.state);
            if matches!(
                turn,
                TurnState::Running { .. }
                    | TurnState::AwaitingClient
                    | TurnState::Parked
                    | TurnState::Done
            ) {
                let stored =
                    TurnState::stored(at, turn.attempts().unwrap_or(1), turn.attempts().is_some());
                assert_eq!(&stored, turn, "seed {seed}: another replica would read another state");
            }
        }
    }
    assert_eq!(
        transitions.len(),
        26,
        "the sequences must reach every pair of states that has a transition"
    );
}

#[test]
fn of_a_cancel_and_a_completion_the_first_wins() {
    let cancel = || Input::Cancel;
    let complete = || status(TaskState::Completed, false);
    for (first, second, state, reason) in [
        (cancel(), complete(), TaskState::Canceled, StopReason::Canceled),
        (complete(), cancel(), TaskState::Completed, StopReason::Ended),
    ] {
        let mut model = Model::running();
        assert!(model.apply(first) && !model.apply(second));
        assert_eq!((model.progress.at.state, model.stopped), (state, Some(reason)));
    }
}

#[test]
fn only_an_answer_to_the_latest_event_starts_a_turn() {
    let mut model = Model::running();
    let answer = |after| Input::Message { request: request(), after, has_slot: true };
    assert!(!model.apply(answer(2)) && model.apply(status(TaskState::InputRequired, false)));
    assert!(!model.apply(answer(2)) && model.apply(answer(3)) && !model.apply(answer(3)));
}

#[test]
fn an_undecided_turn_that_is_taken_over_stays_undecided_only_if_it_runs_at_once() {
    let takeover = |max_attempts, has_slot| Input::Takeover {
        undecided: Some(request()),
        max_attempts,
        rejoins: false,
        has_slot,
    };
    for (input, state, attempts) in [
        (takeover(2, true), TaskState::Unspecified, Some(2)),
        (takeover(2, false), TaskState::Submitted, Some(1)),
        (takeover(1, true), TaskState::Failed, None),
        (Input::Fail(StopReason::Failed, "damaged".into()), TaskState::Failed, None),
    ] {
        let turn = TurnState::stored(Position::default(), 1, true);
        let mut model = Model { turn, ..Model::after([]) };
        assert!(model.apply(input));
        assert_eq!((model.progress.at.state, model.turn.attempts()), (state, attempts));
    }
}

#[test]
fn a_turn_with_no_attempts_left_goes_on_only_if_its_agent_rejoins() {
    for (rejoins, turn) in [(true, TurnState::Queued { attempts: 1 }), (false, TurnState::Done)] {
        let mut model = Model::running();
        assert!(model.apply(Input::Takeover {
            undecided: None,
            max_attempts: 1,
            rejoins,
            has_slot: true
        }));
        assert_eq!(model.turn, turn);
    }
}
