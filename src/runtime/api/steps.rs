//! How an agent runs steps, and reports what its models use.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;
use uuid::Uuid;

use super::{Incoming, Stopped, TaskHandle};
use crate::basics::trace::Trace;
use crate::error::{BoxError, Error, chain};
use crate::runtime::Staged;
use crate::runtime::steps::{Next, OpenStep, RunningTry, StepOutcome};
use crate::task::{Input, RetryPolicy, StepCall, StepFailure, StepKind, TryOutcome, Usage};

tokio::task_local! {
    /// The task and the number of the step whose try is being polled.
    static CURRENT_STEP: (Uuid, u32);
}

/// Gives the least pause before the next try, or `None` if the error is not worth another.
type RetryRule = dyn Fn(&BoxError) -> Option<Duration> + Send + Sync;

/// The name and the options of a [step](TaskHandle::step). A plain name converts into one.
#[derive(Clone)]
#[must_use]
pub struct Step {
    name: String,
    key: String,
    retries: RetryPolicy,
    retry_rule: Option<Arc<RetryRule>>,
    timeout: Option<Duration>,
    limit: String,
    kind: StepKind,
}

impl Step {
    /// A step that is tried once, for as long as it takes.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            key: String::new(),
            retries: RetryPolicy::default(),
            retry_rule: None,
            timeout: None,
            limit: String::new(),
            kind: StepKind::Other,
        }
    }

    /// Tells this call from others of its name, in place of its input. Use it if the input may differ in a rerun.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Tries again after an error, until this many tries have failed.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.retries.attempts = attempts;
        self
    }

    /// Sets the first pause between tries, which doubles up to the longest. They default to 1 and 60 seconds.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.retries.first_pause = first;
        self.retries.longest_pause = longest;
        self
    }

    /// Tries again only after the errors for which `rule` gives a pause, and waits at least that long.
    /// A try that timed out is always worth another.
    pub fn retry_when(
        self,
        rule: impl Fn(&BoxError) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        Self { retry_rule: Some(Arc::new(rule)), ..self }
    }

    /// Drops a try that takes longer than this, which counts as an error.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Runs each try under the server's shared limit of this name.
    pub fn limit(self, name: impl Into<String>) -> Self {
        Self { limit: name.into(), ..self }
    }

    /// Marks the step's spans as calls to a language model.
    pub fn calls_model(self) -> Self {
        Self { kind: StepKind::Model, ..self }
    }

    /// Marks the step's spans as calls to a tool that a model has asked for.
    pub fn calls_tool(self) -> Self {
        Self { kind: StepKind::Tool, ..self }
    }

    fn call(&self, input: &str, parent: u32) -> StepCall {
        let mut call = StepCall::new(self.name.clone(), self.key.clone(), input, input);
        call.parent = parent;
        call.retries = self.retries;
        call.limit.clone_from(&self.limit);
        call.kind = self.kind;
        call
    }

    /// Makes one try.
    async fn run<T: Serialize + DeserializeOwned>(
        &self,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<(T, String), (StepFailure, Option<Duration>)> {
        let failure = |error_type: &str, message| StepFailure {
            error_type: error_type.into(),
            message,
            details: String::new(),
        };
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let Ok(result) = tokio::time::timeout(timeout, work).await else {
            let message = format!("it ran past its timeout of {timeout:?}");
            return Err((failure("Timeout", message), Some(Duration::ZERO)));
        };
        let value = result.map_err(|error| {
            let pause = self.retry_rule.as_ref().map_or(Some(Duration::ZERO), |rule| rule(&error));
            (failure("Error", chain(&*error)), pause)
        })?;
        // The first run gets the value as it reads back too, so that it takes the same path as a rerun.
        let stored =
            serde_json::to_string(&value).and_then(|json| Ok((serde_json::from_str(&json)?, json)));
        stored.map_err(|cause| {
            (failure("Unstorable", format!("its result cannot be stored: {cause}")), None)
        })
    }
}

impl<T: Into<String>> From<T> for Step {
    fn from(name: T) -> Self {
        Self::new(name)
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Step").field("name", &self.name).finish_non_exhaustive()
    }
}

/// What a step's function knows of its try.
#[derive(Clone, Debug)]
pub struct StepTry {
    idempotency_key: String,
    number: u32,
    trace: Trace,
}

impl StepTry {
    /// The same in every try, rerun and retry of this step, and in no other step. A crash during the call
    /// repeats the call, so give this to whatever must act only once.
    pub fn idempotency_key(&self) -> &str {
        &self.idempotency_key
    }

    /// Counts the step's tries from 1, those that a crash cut short included.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The `traceparent` and `tracestate` headers that carry the trace on from the try's span.
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.trace.headers()
    }
}

/// Why a step has no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StepError {
    /// The last try failed. A rerun gets this same error without the call.
    #[error("the step {name:?} failed: {message}")]
    #[non_exhaustive]
    Failed {
        /// The step's name.
        name: String,
        /// The step's number in its task.
        number: u32,
        /// The text of the function's error, with its sources.
        message: String,
    },
    /// The turn is over.
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

impl TaskHandle {
    /// Calls `work` and stores its outcome, so that a rerun, a wake or a retry gets that without the call.
    /// From its first step on, a turn runs again after a crash.
    ///
    /// A rerun's call finds its step by the name and the `input`, so the input must hold whatever tells
    /// one call from another. If it differs in a rerun, the task fails.
    ///
    /// ```
    /// # use a2ad::{AgentResult, BoxError, Step, Turn};
    /// # async fn charge(card: &str, key: &str) -> Result<String, BoxError> { Ok(key.into()) }
    /// async fn order(turn: Turn) -> AgentResult {
    ///     let task = turn.accept();
    ///     let card = &task.text();
    ///     let step = Step::new("charge").attempts(3);
    ///     let receipt =
    ///         task.step(step, card, |it| async move { charge(card, it.idempotency_key()).await }).await?;
    ///     Ok(task.complete_with(receipt))
    /// }
    /// ```
    pub async fn step<T, F>(
        &self,
        step: impl Into<Step>,
        input: impl Serialize,
        mut work: impl FnMut(StepTry) -> F,
    ) -> Result<T, StepError>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, BoxError>>,
    {
        let step: Step = step.into();
        let refuse = |field, cause| {
            self.attempt.refuse(&format!("step {:?}", step.name), Error::invalid(field, cause))
        };
        let mut input = serde_json::to_value(input).map_err(|cause| refuse("input", cause))?;
        input.sort_all_objects();
        let mut open = self.open_step(step.call(&input.to_string(), self.current_step())).await?;
        let mut last_try = Err(StepFailure::default());
        let outcome = loop {
            match open.next().await? {
                Next::Run(running) => last_try = self.make_try(&step, running, &mut work).await?,
                Next::Finish(StepOutcome::Recorded) => break last_try,
                Next::Finish(StepOutcome::Replayed(Err(failure), _)) => break Err(failure),
                Next::Finish(StepOutcome::Replayed(Ok(json), _reserved)) => {
                    let value = serde_json::from_str(&json);
                    break Ok(value.map_err(|cause| refuse("stored result", cause))?);
                }
            }
        };
        let number = open.number();
        outcome.map_err(|it| StepError::Failed { name: step.name, number, message: it.message })
    }

    async fn make_try<T, F>(
        &self,
        step: &Step,
        running: RunningTry,
        work: impl FnOnce(StepTry) -> F,
    ) -> Result<Result<T, StepFailure>, Stopped>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, BoxError>>,
    {
        let work = work(StepTry {
            idempotency_key: running.idempotency_key.clone(),
            number: running.number,
            trace: running.trace.clone(),
        });
        let current = (self.attempt.turn.writer.id, running.step);
        let tried = CURRENT_STEP.scope(current, step.run(work)).instrument(running.span()).await;
        let (result, outcome) = match tried {
            Ok((value, json)) => (Ok(value), TryOutcome::Output(json)),
            Err((error, retry_after)) => {
                (Err(error.clone()), TryOutcome::Error { error, retry_after })
            }
        };
        running.end(outcome, &[]).map(|()| result)
    }

    /// Opens a call whose tries run elsewhere. Any staged checkpoint is stored no later than its beginning.
    pub(crate) async fn open_step(&self, call: StepCall) -> Result<OpenStep, Stopped> {
        self.write(Input::Accept)?;
        Box::pin(self.attempt.open_step(call)).await
    }
}

impl Incoming {
    /// Records the tokens of one call to a model. Inside a step they belong to that step. Outside, the
    /// same numbers from a rerun are counted once.
    pub async fn add_usage(
        &self,
        model: impl Into<String>,
        input_tokens: u64,
        output_tokens: u64,
    ) -> Result<(), Stopped> {
        let usage = Usage { model: model.into(), input_tokens, output_tokens };
        self.add_usage_to_step(usage, self.current_step()).await
    }

    pub(crate) async fn add_usage_to_step(&self, usage: Usage, step: u32) -> Result<(), Stopped> {
        Box::pin(self.attempt.add_usage(usage, step)).await?;
        self.attempt.turn.writer.wait_for_room().await;
        Ok(())
    }

    /// Says that this turn is safe to run again from the top, and waits until that is on disk.
    /// [`Agent::is_resumable`](super::Agent::is_resumable) says so of every turn.
    pub async fn declare_resumable(&self) -> Result<(), Stopped> {
        if self.is_resumable() {
            return Ok(());
        }
        self.attempt.write(Input::Record, Staged { is_resumable: true, ..Staged::default() })?;
        self.attempt.flush().await
    }

    pub(crate) fn is_resumable(&self) -> bool {
        self.attempt.turn.writer.read(|it| it.losses.is_resumable)
    }

    pub(crate) fn retried_task_ids(&self) -> &[String] {
        &self.attempt.request.retried_task_ids
    }

    /// Names the step whose error is the cause, if the task fails. 0 says that no step's is.
    pub(crate) fn blame_step(&self, number: u32) {
        self.attempt.turn.writer.blame_step(number);
    }

    /// The number of the step inside which this is called, or 0.
    fn current_step(&self) -> u32 {
        let current = CURRENT_STEP.try_with(|it| *it).ok();
        current.filter(|(task, _)| *task == self.attempt.turn.writer.id).map_or(0, |(_, step)| step)
    }
}
