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

fn rerun(max_attempts: u32) -> Rerun {
    Rerun { max_attempts: Some(max_attempts), rejoins: false, awaits_worker: false }
}

fn any_input(rng: &mut StdRng, at: Position) -> Input {
    let rerun = Rerun { awaits_worker: rng.random(), ..rerun(MAX_ATTEMPTS) };
    let begin = WaitState::default().begin(Awaited { children: AwaitedChildren::All, until: None });
    let end = WaitChange::End { woken_by: WokenBy::Timer, seen: News::default() };
    match rng.random_range(0..46) {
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
        24..28 => Input::Takeover { undecided: None, has_slot: rng.random(), rerun },
        28 => {
            let is_excused = rng.random();
            let causes =
                [Interruption::Drain, Interruption::Crash, Interruption::WorkerLost { is_excused }];
            Input::CutShort { reason: "lost".into(), cause: *causes.choose(rng).unwrap(), rerun }
        }
        43 => Input::Drained(rerun),
        44 => Input::Postpone,
        29..33 | 40 => {
            let wait = *[None, None, Some(begin), Some(end)].choose(rng).unwrap();
            Input::Start { wait, rejoins: rng.random() }
        }
        33 => status(TaskState::Completed, false),
        34 => Input::Reply(Box::new("said".into())),
        35 => {
            let answers = [TaskState::Unspecified, TaskState::InputRequired].choose(rng).unwrap();
            let request = TurnRequest { answers: (*answers).into(), ..Default::default() }.into();
            Input::Unavailable { reason: "later".into(), request, question: None }
        }
        36 => Input::Cancel,
        37 => Input::Fail(StopReason::TimedOut, "late".into()),
        38 => Input::PutBack,
        39 => Input::Requeue { awaits_worker: rng.random() },
        41..43 => Input::Park { request: request(), wait: begin, has_steps: false },
        _ => Input::WriteLost(StopReason::Superseded),
    }
}

/// A turn and its task, with the effects performed as the runtime performs them.
struct Model {
    turn: TurnState,
    progress: Progress,
    losses: Losses,
    /// Why the current turn was stopped, if it was.
    stopped: Option<StopReason>,
    abandoned: usize,
    /// A wait has begun, and has not ended.
    is_waiting: bool,
}

impl Model {
    fn after(inputs: impl IntoIterator<Item = Input>) -> Self {
        let mut model = Self {
            turn: TurnState::New,
            progress: fresh(usize::MAX),
            losses: Losses::default(),
            stopped: None,
            abandoned: 0,
            is_waiting: false,
        };
        inputs.into_iter().for_each(|input| assert!(model.apply(input)));
        model
    }

    fn running() -> Self {
        Self::after([
            Input::Message { request: request(), after: 0, has_slot: true },
            Input::Accept,
        ])
    }

    /// Does what the store and the dispatcher do to a turn that waits.
    fn acquire(&mut self) {
        if let TurnState::Queued { attempts } | TurnState::Parked { attempts } = self.turn {
            self.turn = TurnState::Acquired { attempts };
            self.stopped = None;
        }
    }

    fn apply(&mut self, input: Input) -> bool {
        // The driver looks at a task's wait exactly when it has one.
        if matches!(&input, Input::Start { wait, .. } if wait.is_some() != self.is_waiting) {
            return false;
        }
        let Some((turn, effects)) = self.turn.next(self.progress.at, self.losses, input) else {
            return false;
        };
        let mut may_be_refused = true;
        for effect in effects {
            let is_append = matches!(effect, Effect::Append(_));
            assert!(
                may_be_refused || !is_append,
                "an append follows an effect that cannot be undone"
            );
            may_be_refused = is_append;
            if let Effect::ChangeWait(change) = &effect {
                self.is_waiting = matches!(change, WaitChange::Begin { .. });
            }
            match effect {
                Effect::Append(change) => {
                    let event = self.progress.advance(change, 1).expect("the task's rules agree");
                    assert!(!event.ends_turn || turn.attempts().is_none());
                }
                Effect::Stop(reason) => drop(self.stopped.get_or_insert(reason)),
                Effect::StoreRequest(_) => {
                    let replaces = self.turn != TurnState::New;
                    assert_eq!(self.stopped.take().is_some(), replaces, "two turns run at once");
                    // A turn that is queued has no driver to be stopped.
                    self.stopped = (!turn.is_owned()).then_some(StopReason::Superseded);
                }
                Effect::SetLosses(losses) => self.losses = losses,
                Effect::Abandon => self.abandoned += 1,
                Effect::StoreWakeRequest(_)
                | Effect::Delay(_)
                | Effect::DueAt(_)
                | Effect::BackOff(_)
                | Effect::ChangeWait(WaitChange::Begin { .. }) => {
                    assert!(matches!(turn, TurnState::Parked { .. }));
                }
                Effect::ChangeWait(WaitChange::End { .. }) => {
                    assert_eq!(turn, TurnState::Running { attempt: 1 })
                }
                Effect::AddWebhook(_)
                | Effect::LogFailure(_)
                | Effect::LogEnding(_)
                | Effect::ForgetMessage(_) => {}
            }
        }
        self.turn = turn;
        true
    }
}

#[test]
fn any_sequence_of_inputs_keeps_the_turn_and_its_task_in_step() {
    let mut transitions = HashSet::new();
    for seed in 0..10_000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut model = Model::after([]);
        for _ in 0..40 {
            if rng.random_bool(0.5) {
                model.acquire();
            }
            let before = model.turn.clone();
            let was_at = model.progress.at;
            let input = any_input(&mut rng, was_at);
            let from_agent = matches!(
                input,
                Input::Accept
                    | Input::Reply(_)
                    | Input::Output(_)
                    | Input::Park { .. }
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
            if matches!(before, TurnState::Done | TurnState::Lost) {
                assert_eq!((turn, at), (&TurnState::Lost, was_at), "seed {seed}");
            }
            assert_eq!(model.stopped.is_none(), turn.is_owned(), "seed {seed}: {turn:?}");
            let counted = model.losses.counted;
            assert!(counted < MAX_ATTEMPTS, "seed {seed}: {turn:?}");
            assert!(turn.attempts().is_none_or(|it| counted <= it), "seed {seed}: {turn:?}");
            assert!(model.abandoned <= usize::from(at.state.is_terminal()), "seed {seed}");
            let in_step = match turn {
                TurnState::New => false,
                TurnState::Undecided { .. } => at.seq == 0,
                TurnState::Queued { .. }
                | TurnState::Acquired { .. }
                | TurnState::Parked { .. } => at.seq > 0 && !at.state.is_terminal(),
                TurnState::Running { .. } => {
                    matches!(at.state, TaskState::Working | TaskState::AuthRequired)
                }
                TurnState::AwaitingClient => at.state.is_interrupted(),
                TurnState::Done => at.state.is_terminal() || (at.seq, at.state as i32) == (1, 0),
                TurnState::Lost => true,
            };
            assert!(in_step, "seed {seed}: {turn:?} with a task in {:?}", at.state);
            if !matches!(turn, TurnState::Undecided { .. } | TurnState::Lost) {
                let phase = turn.record().map(|record| record.phase);
                let stored =
                    TurnState::stored(at, phase, turn.attempts().unwrap_or(1), turn.is_owned());
                assert_eq!(&stored, turn, "seed {seed}: another replica would read another state");
            }
        }
    }
    assert_eq!(
        transitions.len(),
        34,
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
        has_slot,
        rerun: rerun(max_attempts),
    };
    for (input, state, attempts) in [
        (takeover(2, true), TaskState::Unspecified, Some(2)),
        (takeover(2, false), TaskState::Submitted, Some(1)),
        (takeover(1, true), TaskState::Failed, None),
        (Input::Fail(StopReason::Failed, "damaged".into()), TaskState::Failed, None),
    ] {
        let turn = TurnState::stored(Position::default(), Some(Phase::Running), 1, true);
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
            has_slot: false,
            rerun: Rerun { rejoins, ..rerun(1) }
        }));
        assert_eq!(model.turn, turn);
    }
}

#[test]
fn only_losses_that_may_be_the_turns_fault_count_and_a_limit_of_one_allows_no_rerun() {
    let lost = |is_excused| Interruption::WorkerLost { is_excused };
    let parked = TurnState::Parked { attempts: 1 };
    for (cause, max_attempts, before, turn, counted) in [
        (Interruption::Drain, 3, 2, TurnState::Queued { attempts: 1 }, 2),
        (Interruption::Drain, 1, 0, TurnState::Done, 0),
        (Interruption::Crash, 3, 1, parked.clone(), 2),
        (Interruption::Crash, 3, 2, TurnState::Done, 2),
        (lost(false), 3, 0, parked.clone(), 1),
        (lost(true), 3, 2, parked, 2),
        (lost(true), 1, 0, TurnState::Done, 0),
    ] {
        let mut model = Model::running();
        model.losses.counted = before;
        let rerun = rerun(max_attempts);
        assert!(model.apply(Input::CutShort { reason: "lost".into(), cause, rerun }));
        assert_eq!((model.turn, model.losses.counted), (turn, counted), "{cause:?}");
    }
}

#[test]
fn an_answer_and_a_wait_each_clear_the_losses() {
    let begin = WaitState::default().begin(Awaited { children: AwaitedChildren::All, until: None });
    let answer = Input::Message { request: request(), after: 3, has_slot: true };
    for inputs in [
        vec![status(TaskState::InputRequired, false), answer],
        vec![Input::Park { request: request(), wait: begin, has_steps: false }],
    ] {
        let mut model = Model {
            losses: Losses { counted: 2, is_suspect: true, is_resumable: false },
            ..Model::running()
        };
        assert!(inputs.into_iter().all(|input| model.apply(input)));
        assert_eq!(model.losses, Losses::default());
    }
}

#[test]
fn a_drain_leaves_a_message_that_has_just_been_taken_over_for_the_next_takeover() {
    let taken_over = TurnState::Running { attempt: 1 };
    let drained = taken_over.next(Position::default(), Losses::default(), Input::Drained(rerun(3)));
    assert!(drained.is_none());
}
