//! What an agent can read during a turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use serde_json::{Map, Value as Json};

use super::Stopped;
use crate::basics::allowance::Allowance;
use crate::error::{BoxError, Error};
use crate::proto::{JsonText, Message, Struct, Task};
use crate::runtime::attempt::{Attempt, PriorState};
use crate::runtime::{LogReader, Staged, TaskWriter};

/// The message of a turn and all around it. [`Turn`](super::Turn) and
/// [`TaskHandle`](super::TaskHandle) both give access to it.
///
/// Lookups see only the caller's own tasks with this agent, and this task's children. They wait
/// through an outage of PostgreSQL, for as long as the turn lasts.
pub struct Incoming {
    pub(in crate::runtime) attempt: Arc<Attempt>,
    pub(in crate::runtime) prior: PriorState,
    /// The turn's extensions, if the card has gained one of them since the message came.
    pub(in crate::runtime) extensions: Option<Box<[String]>>,
    pub(in crate::runtime) staged: Mutex<Staged>,
    /// The name of each file stream that has begun and is not finished, by its artifact's id.
    pub(in crate::runtime) unfinished_files: Mutex<BTreeMap<String, String>>,
}

impl Incoming {
    /// The client's message, with its `context_id` filled in.
    pub fn message(&self) -> &Message {
        &self.attempt.request.message
    }

    /// The message's text parts, one per line.
    pub fn text(&self) -> String {
        self.message().text()
    }

    /// The metadata of the request, as opposed to the message's own.
    pub fn metadata(&self) -> Option<&Struct> {
        self.attempt.request.metadata.as_ref()
    }

    /// The media types that the client can use; empty if it did not say.
    pub fn accepted_output_modes(&self) -> &[String] {
        &self.attempt.request.accepted_output_modes
    }

    /// The card's extensions that the client turned on.
    pub fn extensions(&self) -> &[String] {
        self.extensions.as_deref().unwrap_or(&self.attempt.request.extensions)
    }

    /// Who is calling, such as `key:alice`, or `anonymous` without authentication.
    pub fn caller(&self) -> &str {
        &self.attempt.turn.writer.scope.caller
    }

    /// The name that this agent is served under; empty for the default agent.
    pub fn tenant(&self) -> &str {
        &self.attempt.turn.writer.scope.agent
    }

    /// The id that the task has, or will have if the message is accepted.
    pub fn task_id(&self) -> &str {
        &self.attempt.task_id
    }

    /// The conversation's id.
    pub fn context_id(&self) -> &str {
        &self.message().context_id
    }

    /// The task as this turn found it, when the turn is a follow-up, a wake or a rerun.
    pub fn task(&self) -> Option<&Task> {
        self.prior.task.as_deref()
    }

    /// 1, or more when the turn runs again. It also rises with reruns that use up no attempt, so it can
    /// pass the [limit](crate::AgentConfig::max_attempts).
    pub fn attempt(&self) -> u32 {
        self.attempt.number
    }

    /// How many events the task had before the message. It is 0 for a first message, and the same in
    /// every rerun and wake, so it tells a task's messages apart even if their ids repeat.
    pub fn message_position(&self) -> u64 {
        self.attempt.request.after.unsigned_abs()
    }

    /// The last checkpoint that an earlier attempt or turn of this task saved.
    pub fn checkpoint(&self) -> Option<&Json> {
        self.checkpoint_text().map(JsonText::value)
    }

    /// As [`checkpoint`](Self::checkpoint), but as it was written.
    pub fn checkpoint_text(&self) -> Option<&JsonText> {
        self.prior.checkpoint.as_ref()
    }

    /// Saves a checkpoint together with whatever the agent does to the task next: after a crash
    /// both are there or neither is. Clients never see it. From then on, the turn runs again after a crash.
    pub fn checkpoint_next(&self, checkpoint: impl Into<Json>) {
        self.checkpoint_text_next(checkpoint.into().into());
    }

    /// As [`checkpoint_next`](Self::checkpoint_next), but the text is stored as it is.
    pub fn checkpoint_text_next(&self, checkpoint: JsonText) {
        self.staged.lock().checkpoint = Some(String::from(checkpoint).into_bytes());
    }

    /// What earlier turns have [remembered](Self::remember) of this conversation. Each agent has one
    /// memory for each caller and context. Clients never see it. Every read in one turn gives the same.
    pub async fn memory(&self) -> Result<Map<String, Json>, BoxError> {
        let Some(memory) = self.memory_text().await? else { return Ok(Map::new()) };
        match Box::pin(self.reader().parse(memory, &self.attempt.allowances().memory)).await? {
            Json::Object(memory) => Ok(memory),
            _ => Err("the stored memory is not an object".into()),
        }
    }

    /// As [`memory`](Self::memory), but as it was written. It is `None` if there is none.
    pub async fn memory_text(&self) -> Result<Option<JsonText>, Stopped> {
        self.note_memory_use();
        self.memory_for_input().await
    }

    /// Records that the agent has read or written its memory.
    pub(crate) fn note_memory_use(&self) {
        self.attempt.turn.agent.habits.note_memory_use(true);
    }

    /// Reads the memory for an outside agent, which may never look at it.
    pub(crate) async fn memory_for_input(&self) -> Result<Option<JsonText>, Stopped> {
        let given = self.attempt.given_memory().await.ok_or_else(|| self.attempt.stopped())?;
        Ok(given.text().map(JsonText::copy))
    }

    /// Saves the conversation's memory when the agent ends this turn, in the same commit. A turn that is
    /// stopped or cut short saves nothing.
    ///
    /// What differs from the [memory](Self::memory) that this turn was given is merged with what other turns
    /// have saved since. If it cannot be, the task fails. A turn that has not read the memory is given it now.
    pub fn remember(&self, memory: Map<String, Json>) {
        self.remember_text(Json::Object(memory).into());
    }

    /// As [`remember`](Self::remember), but the text is stored as it is. Anything but an object fails
    /// the task.
    pub fn remember_text(&self, memory: JsonText) {
        self.note_memory_use();
        if !memory.as_str().trim_ascii_start().starts_with('{') {
            self.attempt.refuse("output", Error::invalid("memory", "must be an object"));
            return;
        }
        self.attempt.remember(memory.into());
    }

    /// As [`remember`](Self::remember), for a memory that may give way to another turn's.
    #[cfg(feature = "upstream")]
    pub(crate) fn remember_unless_changed(&self, memory: Map<String, Json>) {
        self.attempt.memory.is_dispensable.store(true, std::sync::atomic::Ordering::Relaxed);
        self.remember(memory);
    }

    /// The `traceparent` and `tracestate` headers that carry the trace on, if there is one.
    pub fn trace_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.attempt.trace.headers()
    }

    /// The most bytes that one message, artifact update, checkpoint or memory may have.
    pub fn size_limit(&self) -> usize {
        self.attempt.turn.replica().reader.event_size_limit
    }

    /// An empty [`Allowance`], by which the agent counts memory of its own against its caller's share
    /// of the server's budget.
    pub fn allowance(&self) -> Allowance {
        self.attempt.allowances().memory.another()
    }

    /// Completes when the turn is over, and says why.
    pub fn stopped(&self) -> impl Future<Output = Stopped> + Send + use<> {
        let signal = self.attempt.turn.stop.clone();
        async move {
            signal.stopped().await;
            Stopped::by(&signal)
        }
    }

    /// Completes once the server has been told to stop. The turn may still finish within the drain.
    /// Work that fails after this may have got the same signal, and is best
    /// [cut short](super::TaskHandle::cut_short).
    pub fn server_stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.attempt.turn.replica().shutdown.stopping.clone().cancelled_owned()
    }

    /// A place for text that explains a failure, such as a traceback or a process's stderr. If the task
    /// fails, operators see the last 16 KiB as its cause. Clients never do. A write never blocks or fails.
    pub fn diagnostics(&self) -> impl io::Write + Send + Sync + use<> {
        Diagnostics(self.attempt.turn.writer.clone())
    }

    pub(super) fn reader(&self) -> &LogReader {
        &self.attempt.turn.replica().reader
    }
}

struct Diagnostics(Arc<TaskWriter>);

impl io::Write for Diagnostics {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.add_diagnostics(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Incoming").field("task_id", &self.task_id()).finish_non_exhaustive()
    }
}
