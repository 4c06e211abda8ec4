//! The remote task that one of ours stands for: recognising it, reading it and canceling it.

use std::collections::BTreeMap;
use std::time::Duration;

use http::HeaderMap;
use prost::Message as _;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::binding::{CALL_TIMEOUT, UpstreamError};
use super::translate::{fingerprint, is_fingerprint};
use super::{Upstream, reconcile};
use crate::basics::backoff::Backoff;
use crate::proto::stream_response::Payload;
use crate::proto::{Artifact, Role, Task, TaskStatus};

/// How long a task's upstream may stay down before the task fails.
pub(super) const OUTAGE_LIMIT: Duration = Duration::from_secs(300);

/// The checkpoint of our task. Its JSON is a stored format.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Remote {
    /// This is empty if there is no remote task, because the upstream has forgotten it.
    pub(super) task_id: String,
    pub(super) context_id: String,
    /// The id of the message that began the remote task, if the upstream keeps it in the history.
    pub(super) first_message_id: Option<String>,
    /// Fingerprints of the remote status that is waiting for our answer: of its id, and of its parts.
    question: Option<String>,
    question_parts: Option<String>,
    /// Our artifacts that a forgotten remote task left unfinished. New ones replace them in order.
    pub(super) stale_artifacts: Vec<String>,
    /// For each remote artifact that has replaced one of those, the id that it has here.
    pub(super) artifact_ids: BTreeMap<String, String>,
}

impl Remote {
    /// Makes this stand for the task that `event` belongs to, which message `sent_id` went to.
    pub(super) fn adopt(&mut self, event: &Payload, sent_id: &str) {
        let (task_id, context_id) = match event {
            Payload::Task(task) => (&task.id, &task.context_id),
            Payload::StatusUpdate(update) => (&update.task_id, &update.context_id),
            Payload::ArtifactUpdate(update) => (&update.task_id, &update.context_id),
            Payload::Message(message) => (&message.task_id, &message.context_id),
        };
        if !task_id.is_empty() && *task_id != self.task_id {
            let is_kept = matches!(event, Payload::Task(task) if has_message(task, sent_id));
            let first_message_id = is_kept.then(|| sent_id.into());
            let stale_artifacts = std::mem::take(&mut self.stale_artifacts);
            *self = Self { first_message_id, stale_artifacts, ..Self::default() };
            self.task_id = task_id.clone();
            self.context_id = context_id.clone();
        }
    }

    /// Whether `task`, which has our remote task's id, is another. Ids repeat on some upstreams, as
    /// when they count from 1 again after a restart.
    fn is_another(&self, task: &Task) -> bool {
        let Some(ours) = &self.first_message_id else {
            let contexts = [&self.context_id, &task.context_id];
            return contexts[0] != contexts[1] && contexts.iter().all(|id| !id.is_empty());
        };
        // A history that starts with the agent's message has been trimmed, and proves nothing.
        let opening = task.history.first().filter(|message| message.role() == Role::User);
        let is_foreign = |id: &str| is_fingerprint(id) || task.context_id != self.context_id;
        !has_message(task, ours) && opening.is_some_and(|message| is_foreign(&message.message_id))
    }

    /// Gives the artifacts of a remote task the ids that they have here.
    pub(super) fn name_artifacts(&mut self, artifacts: &mut Vec<Artifact>) {
        reconcile::separate_artifacts(artifacts);
        for artifact in artifacts {
            self.take_stale_id(artifact);
        }
    }

    /// Gives a remote artifact the id that it has here. Returns true if it now replaces a stale one.
    pub(super) fn take_stale_id(&mut self, artifact: &mut Artifact) -> bool {
        let Self { stale_artifacts: stale, artifact_ids: ids, .. } = self;
        let replaces = !stale.is_empty() && !ids.contains_key(&artifact.artifact_id);
        if replaces {
            let same = stale.iter().position(|id| *id == artifact.artifact_id);
            ids.insert(artifact.artifact_id.clone(), stale.remove(same.unwrap_or(0)));
        }
        if let Some(id) = ids.get(&artifact.artifact_id) {
            artifact.artifact_id.clone_from(id);
        }
        replaces
    }

    /// Records which question is open, if `status` is one.
    pub(super) fn set_question(&mut self, status: Option<&TaskStatus>) {
        (self.question, self.question_parts) = question(status).unzip();
    }

    /// Whether `status` is the question that this turn's message answers.
    pub(super) fn still_asks(&self, status: Option<&TaskStatus>) -> bool {
        question(status).is_some_and(|(id, parts)| {
            self.question == Some(id) && self.question_parts.as_ref().is_none_or(|it| *it == parts)
        })
    }
}

fn has_message(task: &Task, id: &str) -> bool {
    task.history.iter().any(|message| message.message_id == id)
}

/// What tells one interrupted status from the next.
fn question(status: Option<&TaskStatus>) -> Option<(String, String)> {
    let status = status.filter(|status| status.state().is_interrupted())?;
    let message = status.message.clone().unwrap_or_default();
    let id = if message.message_id.is_empty() {
        status.encode_to_vec()
    } else {
        message.message_id.into()
    };
    let parts: Vec<_> = message.parts.iter().flat_map(|part| part.encode_to_vec()).collect();
    Some((fingerprint(&id), fingerprint(&parts)))
}

/// The pauses between tries while an upstream is down.
pub(super) fn backoff() -> Backoff {
    Backoff::new(Duration::from_millis(250), Duration::from_secs(2))
}

impl Upstream {
    pub(super) async fn read(
        &self,
        headers: &HeaderMap,
        remote: &Remote,
    ) -> Result<Task, UpstreamError> {
        let read = self.with_connection(async |connection| {
            let read =
                connection.binding.get(headers.clone(), &self.answer_memory, &remote.task_id);
            timeout(CALL_TIMEOUT, read).await.map_err(UpstreamError::interrupted)?
        });
        Some(read.await?).filter(|task| !remote.is_another(task)).ok_or(UpstreamError::NotFound)
    }

    /// Reads the remote task, trying for up to `limit`. Only the upstream's own word that it does not
    /// know the task is final, and a task that is too large. Any other error may come from a gateway, or
    /// from a bad moment.
    pub(super) async fn read_through_outage(
        &self,
        headers: &HeaderMap,
        remote: &Remote,
        limit: Duration,
    ) -> Result<Task, UpstreamError> {
        let began = Instant::now();
        let mut backoff = backoff();
        let mut logged = false;
        loop {
            match self.read(headers, remote).await {
                Err(error @ (UpstreamError::NotFound | UpstreamError::TooLarge(_))) => {
                    return Err(error);
                }
                Err(error) if began.elapsed() < limit => {
                    if !std::mem::replace(&mut logged, true) {
                        tracing::warn!(%error, "cannot read the remote task; trying again");
                    }
                    backoff.wait().await;
                }
                result => return result,
            }
        }
    }

    /// Reads a task whose stream has ended, through an outage of up to `limit`. A server may store
    /// the ending after it sends it, so an unsettled task is read again for `grace_period`, or for longer
    /// if it moves.
    pub(super) async fn read_settled(
        &self,
        headers: &HeaderMap,
        remote: &Remote,
        (limit, grace_period): (Duration, Duration),
    ) -> Result<Task, UpstreamError> {
        let mut task = match self.read(headers, remote).await {
            Err(
                error @ (UpstreamError::NotFound
                | UpstreamError::Refused(_)
                | UpstreamError::TooLarge(_)),
            ) => {
                return Err(error);
            }
            Err(_) => self.read_through_outage(headers, remote, limit).await?,
            Ok(task) => task,
        };
        let mut deadline = Instant::now() + grace_period;
        let mut backoff = Backoff::short();
        while !task.state().is_settled() && Instant::now() < deadline {
            backoff.wait().await;
            let later = self.read_through_outage(headers, remote, limit).await?;
            if later.artifacts != task.artifacts || later.history.len() != task.history.len() {
                deadline = Instant::now() + limit;
            }
            task = later;
        }
        Ok(task)
    }

    /// Keeps trying while the upstream is down. The caller sets the time limit.
    pub(super) async fn cancel(&self, remote: &Remote) -> Result<(), UpstreamError> {
        let headers = &self.settings.headers;
        let mut backoff = backoff();
        while !remote.task_id.is_empty() {
            // The task is read first, so that another one with the same id is left alone.
            let canceled = match self.read(headers, remote).await {
                Err(error) if error.is_outage() || matches!(error, UpstreamError::NotFound) => {
                    Err(error)
                }
                _ => {
                    self.with_connection(async |it| {
                        it.binding
                            .cancel(headers.clone(), &self.answer_memory, &remote.task_id)
                            .await
                    })
                    .await
                }
            };
            match canceled {
                Err(error) if error.is_outage() => backoff.wait().await,
                // It has ended already.
                Err(UpstreamError::NotFound | UpstreamError::Refused(_)) => break,
                // The cancel was answered, though with more than can be read.
                Err(UpstreamError::TooLarge(_)) => break,
                other => return other,
            }
        }
        Ok(())
    }
}
