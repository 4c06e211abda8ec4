//! Delivering one webhook's events: in order, and at least once.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::CONTENT_TYPE;
use metrics::counter;
use tracing::Instrument;

use super::encoder::PrintTask;
use super::{WebhookBody, WebhookDispatcher, WebhookEncoder, credentials};
use crate::basics::backoff::Backoff;
use crate::basics::budget::{MemoryWait, Reservation};
use crate::basics::offload::{HEAVY_BYTES, compute_if, offload_if};
use crate::basics::supervise::supervise;
use crate::error::{BoxError, Error, Result, chain};
use crate::proto::{TaskIds, TaskState, Update};
use crate::runtime::{Follower, QuotaPermit, Read, Replica, clock};
use crate::store::{Cursor, Head, Webhook, WebhookFailure, WebhookKey};
use crate::task::{Event, InlineLimit, View, WebhookConfig};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// How long one event is tried by default, counted from its first failure on any replica.
const RETRY_TIME: Duration = Duration::from_secs(3 * 24 * 3600);

/// A sender tries this often however old the first failure is, which takes about 24 minutes. So an
/// operator's retry, or a restart after days, does not give up at once.
const LEAST_ATTEMPTS: u32 = 15;

/// Delivers a webhook until it is finished, removed, replaced or taken over, and returns its key.
pub(super) async fn run(
    dispatcher: Arc<WebhookDispatcher>,
    key: WebhookKey,
    permit: Option<QuotaPermit>,
) -> WebhookKey {
    let sender =
        WebhookSender { dispatcher, key, permit: permit.map(OnceLock::from).unwrap_or_default() };
    supervise("webhook sender", || sender.follow_through_outages()).await;
    sender.key
}

struct WebhookSender {
    dispatcher: Arc<WebhookDispatcher>,
    key: WebhookKey,
    /// A webhook that was taken over gets its permit only once its task is read, which names the
    /// caller.
    permit: OnceLock<QuotaPermit>,
}

/// A webhook with what its deliveries need to know of its task.
struct Subscription {
    webhook: WebhookConfig,
    /// The task's head when the sender began to follow it.
    head: Head,
    ids: TaskIds,
    inline_limit: Option<InlineLimit>,
}

impl Subscription {
    async fn print_event(
        &self,
        seq: i64,
        event: Event,
        print: fn(Update) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let is_heavy = event.size() > HEAVY_BYTES;
        let work = || {
            let mut update = event.into_update()?;
            if let Some(limit) = &self.inline_limit {
                update = limit.apply(&self.head.id.to_string(), seq, update)?;
            }
            print(update.with_ids(&self.ids))
        };
        compute_if(is_heavy, work).await
    }
}

/// A webhook that is sent the whole task each time skips chunks and progress messages, which would
/// make its deliveries quadratic.
fn is_minor(event: &Event, last_state: &mut Option<TaskState>) -> bool {
    if event.is_artifact() {
        return true;
    }
    let repeats_state = event.state().is_some_and(|it| last_state.replace(it) == Some(it));
    repeats_state && !event.ends_turn
}

enum Sent {
    Delivered,
    Failed,
    GivenUp,
    NoLongerOurs,
}

/// This sender's failed attempts at its next event.
struct Failures {
    count: u32,
    backoff: Backoff,
}

impl Failures {
    fn none() -> Self {
        Self { count: 0, backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE) }
    }
}

fn gives_up(most_attempts: Option<u32>, attempts: u32, failing_for: Duration) -> bool {
    match most_attempts {
        Some(most) => attempts >= most,
        None => attempts >= LEAST_ATTEMPTS && failing_for >= RETRY_TIME,
    }
}

impl WebhookSender {
    async fn follow_through_outages(&self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        while let Err(error) = self.follow().await {
            if !error.is_transient() {
                tracing::warn!(task = %self.key.task, webhook = self.key.id, %error, "giving up on a webhook");
                let seq = self.stored().await.ok().flatten().map_or(0, |it| it.cursor) + 1;
                let since = clock();
                self.record(WebhookFailure { seq, attempts: 1, since, error: error.to_string() })
                    .await;
                return self.save(0, true);
            }
            backoff.wait().await;
        }
    }

    async fn follow(&self) -> Result<()> {
        let Some((mut follower, subscription)) = self.resume().await? else { return Ok(()) };
        let Subscription { webhook, head, .. } = &subscription;
        let mut last_state = None;
        let mut failures = Failures::none();
        while let Some(event) = self.next_event(&mut follower).await? {
            let seq = follower.cursor();
            let last = event.ends_task();
            let (body, reserved) = match self.encoder(webhook).body {
                WebhookBody::Event(print) => {
                    (subscription.print_event(seq, event, print).await?, None)
                }
                WebhookBody::Task(_)
                    if failures.count == 0 && is_minor(&event, &mut last_state) =>
                {
                    self.save(seq, false);
                    continue;
                }
                WebhookBody::Task(print) => {
                    follower.release();
                    let (body, reserved) =
                        Box::pin(self.print_task(&subscription, seq, print)).await?;
                    (body, Some(reserved))
                }
            };
            let task = head.id.to_string();
            let context = &*head.context_id;
            let caller = &*head.scope.caller;
            let span = tracing::info_span!(parent: None, "webhook", task, context, caller, webhook = self.key.id);
            let delivery = self.deliver(webhook, seq, body.into(), failures.count + 1);
            match Box::pin(delivery.instrument(span)).await? {
                Sent::Failed => {
                    // A receiver may be down for days, and must not hold its caller's memory that long.
                    drop(reserved);
                    follower.step_back();
                    failures.count += 1;
                    failures.backoff.wait().await;
                }
                Sent::Delivered if !last => {
                    self.save(seq, false);
                    failures = Failures::none();
                }
                Sent::Delivered => {
                    self.save(seq, true);
                    break;
                }
                Sent::GivenUp => {
                    self.save(seq - 1, true);
                    break;
                }
                Sent::NoLongerOurs => break,
            }
        }
        Ok(())
    }

    /// Follows the task from the stored cursor. Returns `None` if this sender has nothing left to deliver.
    async fn resume(&self) -> Result<Option<(Follower, Subscription)>> {
        let Replica { reader, followers, webhook_quota, .. } = &*self.dispatcher.replica;
        let read_head =
            || async { reader.store.head(self.key.task).await?.ok_or_else(Error::task_not_found) };
        let mut follower = followers.follow(self.key.task, &read_head().await?.scope.caller);
        let Some(stored) = self.stored().await? else { return Ok(None) };
        // The head is read again, since an event may have come before the follower.
        let head = read_head().await?;
        if head.at.state.is_terminal() && stored.cursor >= head.at.seq {
            self.save(stored.cursor, true);
            return Ok(None);
        }
        let webhook = stored.config()?;
        self.permit.get_or_init(|| webhook_quota.force(&head.scope.caller));
        follower.seek(stored.cursor, head.at.seq);
        let ids = TaskIds::new(head.id.to_string(), head.context_id.clone());
        let limit = self.dispatcher.inline_limit.filter(|_| !webhook.agent_url.is_empty());
        let inline_limit =
            limit.map(|bytes| InlineLimit { bytes, agent_url: webhook.agent_url.clone() });
        Ok(Some((follower, Subscription { webhook, head, ids, inline_limit })))
    }

    /// Waits for the next event. Returns `None` once the webhook is no longer this sender's.
    async fn next_event(&self, follower: &mut Follower) -> Result<Option<Event>> {
        loop {
            if let Some(event) = follower.ready() {
                return Ok(Some(event));
            }
            follower.wait().await?;
            // Removing a webhook wakes its task's followers without an event.
            if !follower.is_behind() && self.stored().await?.is_none() {
                return Ok(None);
            }
        }
    }

    /// The stored webhook, if it is this sender's to deliver. One that awaits a claim is not, since
    /// the claim starts another sender.
    async fn stored(&self) -> Result<Option<Webhook>> {
        self.dispatcher.replica.reader.health.check_reachable()?;
        let store = &self.dispatcher.replica.reader.store;
        let all = store.webhooks(self.key.task).await?;
        let me = Some(store.replica());
        Ok(all.into_iter().find(|stored| stored.key == self.key && stored.owner == me))
    }

    fn encoder(&self, webhook: &WebhookConfig) -> WebhookEncoder {
        (self.dispatcher.encoder_of)(webhook.dialect())
    }

    /// Prints the task as it was after event `seq`.
    async fn print_task(
        &self,
        subscription: &Subscription,
        seq: i64,
        print: PrintTask,
    ) -> Result<(Vec<u8>, Reservation)> {
        let reader = &self.dispatcher.replica.reader;
        let view = View { inline_limit: subscription.inline_limit.clone(), ..View::default() };
        let (head, rows) = reader.find(&subscription.head.scope, self.key.task).await?;
        let read = Read { head: &head, seq, view: &view, memory_wait: MemoryWait::Unlimited, rows };
        let task = reader.task(read).await?;
        let size = task.encoded_len();
        let mut reserved = task.reserved.another();
        let printing = pin!(print(task).try_concat());
        let body = offload_if(size > HEAVY_BYTES, printing).await?;
        reserved.force(body.len());
        Ok((body, reserved))
    }

    /// Stores a failure, and returns for how long its event has been failing, if the store can say.
    async fn record(&self, failure: WebhookFailure) -> Option<Duration> {
        let store = self.dispatcher.replica.store.status();
        let since =
            store.record_webhook_failure(&self.key, failure).await.unwrap_or_else(|cause| {
                tracing::debug!(%cause, "cannot store a webhook's failure");
                None
            })?;
        u64::try_from(clock().saturating_sub(since)).ok().map(Duration::from_micros)
    }

    fn save(&self, seq: i64, finished: bool) {
        self.dispatcher.replica.writer.save_cursor(Cursor { key: self.key.clone(), seq, finished });
    }

    /// Makes one attempt, whose number is counted from 1.
    async fn deliver(
        &self,
        webhook: &WebhookConfig,
        seq: i64,
        body: Bytes,
        attempt: u32,
    ) -> Result<Sent> {
        if self.stored().await?.is_none() {
            return Ok(Sent::NoLongerOurs);
        }
        let trace = webhook.trace.through(&tracing::Span::current());
        let count =
            |result| counter!("a2ad_webhook_deliveries_total", "result" => result).increment(1);
        let since = clock();
        let Err(cause) = self.post(webhook, trace.headers(), seq, body).await else {
            count("delivered");
            return Ok(Sent::Delivered);
        };
        let cause = chain(&*cause);
        let error = format!("{cause:.1000}");
        let failure = WebhookFailure { seq, attempts: attempt as i32, since, error };
        let failing_for = self.record(failure).await.unwrap_or_default();
        if gives_up(self.dispatcher.attempts, attempt, failing_for) {
            count("given_up");
            tracing::warn!(seq, attempt, cause, "giving up on a webhook");
            return Ok(Sent::GivenUp);
        }
        count("failed");
        tracing::info!(seq, attempt, cause, "a webhook delivery failed");
        Ok(Sent::Failed)
    }

    async fn post(
        &self,
        webhook: &WebhookConfig,
        trace: impl Iterator<Item = (&'static str, &str)>,
        seq: i64,
        body: Bytes,
    ) -> Result<(), BoxError> {
        // The URL is checked again, since the allowed targets may have changed with a restart.
        let request = self
            .dispatcher
            .client()
            .await?
            .post(self.dispatcher.allowlist.check(&webhook.config.url)?);
        let request = trace.fold(request, |request, (name, value)| request.header(name, value));
        let request = request
            .headers(credentials(&webhook.config)?)
            .header(CONTENT_TYPE, self.encoder(webhook).media_type)
            .header("x-a2a-sequence", seq);
        // A URL can be a secret in itself, so it stays out of the log.
        let status = request.body(body).send().await.map_err(reqwest::Error::without_url)?.status();
        if status.is_success() {
            Ok(())
        } else {
            Err(format!("the receiver answered {status}").into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhook_is_tried_for_three_days_unless_its_attempts_are_limited() {
        let hours = |hours: u64| Duration::from_secs(hours * 3600);
        assert!(!gives_up(None, 10_000, hours(71)));
        assert!(gives_up(None, 900, hours(72)));
        assert!(!gives_up(None, 1, hours(100)), "a retry or a restart gets several attempts");
        assert!(gives_up(Some(2), 2, Duration::ZERO));
        assert!(!gives_up(Some(5000), 4999, hours(100)));
    }
}
