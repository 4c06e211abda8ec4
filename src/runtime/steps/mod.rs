//! Runs one attempt's steps, for every kind of agent.
//!
//! A step's beginning is on disk before its call is made, and its outcome before the agent goes on. So
//! a rerun finds every call that may have had an effect, under the idempotency key that it had.

mod claim;
mod limit;
mod open;
mod running;
mod span;
mod usage;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::pin::pin;
use std::sync::Weak;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::time::Instant;

pub(crate) use open::{Next, OpenStep, StepOutcome};
pub(crate) use running::{RunningTry, TryPlace};

use super::attempt::Attempt;
use super::limits::LimitPermit;
use super::{Staged, StagedStep, Stopped};
use crate::basics::allowance::Allowance;
use crate::error::{Error, Result};
use crate::store::{ANY_POSITION, StepRow, UsageRow};
use crate::task::{Input, Ledger, StepBody, StepHeader};

/// The memory of the headers is charged for this many at a time.
const CHARGED_TOGETHER: usize = 256;

/// What one attempt knows of its message's steps. It is read from the store on first use.
pub(super) struct Steps {
    state: Mutex<State>,
    allowance: Allowance,
}

struct State {
    ledger: Ledger,
    /// The steps that open calls have claimed.
    held: HashSet<u32>,
    /// The steps that are under way and not between tries.
    working: HashSet<u32>,
    /// How many calls are open inside each step that has any.
    open_inside: HashMap<u32, usize>,
    /// The permits of the open steps that run under a limit.
    permits: HashMap<u32, Weak<LimitPermit>>,
    /// When the steps that are between tries are due, with their numbers.
    pauses: BTreeSet<(i64, u32)>,
    /// The calls that have no step yet, by their groups and in the order in which they came.
    waiting: BTreeSet<(u128, u64)>,
    calls: u64,
    /// A call has waited in vain for another to claim a step with other hints, so later ones do not.
    has_guessed: bool,
    /// When a call last claimed a step that an earlier run has left.
    last_claim: Instant,
    /// When a call was last opened or closed.
    last_change: Instant,
}

impl Steps {
    async fn load(attempt: &Attempt) -> Result<Box<Self>> {
        let writer = &attempt.turn.writer;
        let reader = &writer.replica.reader;
        let allowance = attempt.allowances().memory.another();
        let has_earlier_run = attempt.has_past || attempt.number > 1;
        let last = if has_earlier_run { reader.count_steps(writer.id).await?.last } else { 0 };
        let mut ledger = Ledger::new(last);
        for position in [attempt.request.after, ANY_POSITION].into_iter().filter(|_| last > 0) {
            let mut headers = pin!(reader.step_headers(writer.id, Some(position)));
            while let Some((number, header)) = headers.try_next().await? {
                ledger.restore(number, header);
                charge(&allowance, ledger.count()).await?;
            }
        }
        let state = State {
            ledger,
            held: HashSet::new(),
            working: HashSet::new(),
            open_inside: HashMap::new(),
            permits: HashMap::new(),
            pauses: BTreeSet::new(),
            waiting: BTreeSet::new(),
            calls: 0,
            has_guessed: false,
            last_claim: Instant::now(),
            last_change: Instant::now(),
        };
        Ok(Box::new(Self { state: state.into(), allowance }))
    }

    /// Whether the attempt has made any call to a step.
    pub(super) fn has_calls(&self) -> bool {
        self.state.lock().calls > 0
    }
}

async fn charge(allowance: &Allowance, headers: usize) -> Result<()> {
    if headers == 0 || !headers.is_multiple_of(CHARGED_TOGETHER) {
        return Ok(());
    }
    allowance.wait_for(headers * StepHeader::OVERHEAD).await
}

/// A new header for a step, with what is stored beside it.
struct StepChange<'a> {
    number: u32,
    header: StepHeader,
    body: Option<&'a StepBody>,
    usage: Option<UsageRow>,
}

impl Attempt {
    /// Returns the steps once there is memory for one more.
    async fn steps_with_room(&self) -> Result<&Steps, Stopped> {
        let load = || async {
            self.turn.retry_or_fail(|| Steps::load(self)).await.ok_or_else(|| self.stopped())
        };
        let steps = self.steps.get_or_try_init(load).await?;
        let headers = steps.state.lock().ledger.count();
        let charged = self.turn.retry_or_fail(|| charge(&steps.allowance, headers)).await;
        charged.map(|()| &**steps).ok_or_else(|| self.stopped())
    }

    /// The state of the steps, for a call that has been opened.
    fn step_state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.steps.get().expect("a call is opened only once the steps are read").state.lock()
    }

    /// Queues a change to a step, and applies it to the ledger.
    fn write_step(
        &self,
        ledger: &mut Ledger,
        input: Input,
        change: StepChange,
    ) -> Result<(), Stopped> {
        let StepChange { number, mut header, body, usage } = change;
        if let Some(body) = body {
            header.body_size = body.encoded_len() as u64;
        }
        let row = StepRow::new(self.turn.writer.id, number, self.request.after, &header, body);
        let is_resumable = !header.is_only_usage;
        ledger.set(number, header);
        let step = Some(Box::new(StagedStep { row, usage }));
        self.write(input, Staged { step, is_resumable, ..Staged::default() })
    }

    /// Refuses a new step once the message's steps are as large as a task. The outcome of one that has
    /// begun is always stored, since its call has been made.
    fn check_room_for_step(&self, ledger: &Ledger) -> Result<()> {
        let limit = self.turn.replica().writer.task_size_limit;
        if ledger.size() >= limit {
            return Err(Error::too_large("task", limit));
        }
        Ok(())
    }
}
