//! Listing webhooks without their secrets, and retrying those that fail.

use std::sync::Arc;

use url::Url;
use uuid::Uuid;

use super::{Admin, Operator, bad_page_token, page_size, time_of};
use crate::error::{Kind, Result};
use crate::proto::admin::*;
use crate::store::{WEBHOOKS_PER_TASK, WebhookStatus, Webhooks};
use crate::task::check;

impl Admin {
    pub(super) async fn list_webhooks(
        self: &Arc<Self>,
        _: &Operator,
        request: ListWebhooksRequest,
    ) -> Result<ListWebhooksResponse> {
        let size = page_size(request.page_size)?;
        let after = match &*request.page_token {
            "" => (Uuid::nil(), ""),
            token => position(token).ok_or_else(bad_page_token)?,
        };
        let which = if request.only_failing { Webhooks::Failing } else { Webhooks::Unfinished };
        let found = self.store().search_webhooks(which, after, size as i64 + 1).await?;
        let next = found.get(size - 1).filter(|_| found.len() > size).map(|it| &it.webhook.key);
        Ok(ListWebhooksResponse {
            next_page_token: next.map(|key| format!("{}_{}", key.task, key.id)).unwrap_or_default(),
            webhooks: found.into_iter().take(size).map(describe).collect(),
        })
    }

    pub(super) async fn retry_webhooks(
        self: &Arc<Self>,
        operator: &Operator,
        request: RetryWebhooksRequest,
    ) -> Result<RetryWebhooksResponse> {
        check::id("id", &request.id)?;
        let task = self.head(operator, &request.task_id).await?.id;
        let ids = self
            .store()
            .retry_webhooks(task, Some(&*request.id).filter(|id| !id.is_empty()))
            .await?;
        if ids.is_empty() {
            return Err(Kind::UnsupportedOperation
                .because("the task has no such webhook that is failing or was given up"));
        }
        tracing::info!(operator = &*operator.name, %task, webhooks = ?ids, "an operator retried webhooks");
        Ok(RetryWebhooksResponse { ids })
    }

    pub(super) async fn webhooks_of(&self, task: Uuid) -> Result<Vec<Webhook>> {
        // Release 1 could store more than the limit.
        let found = self.store().search_webhooks(
            Webhooks::OfTask(task),
            (Uuid::nil(), ""),
            8 * WEBHOOKS_PER_TASK,
        );
        Ok(found.await?.into_iter().map(describe).collect())
    }
}

fn position(token: &str) -> Option<(Uuid, &str)> {
    let (task, id) = token.split_once('_')?;
    check::id("pageToken", id).ok().and(Some((task.parse().ok()?, id)))
}

fn describe(WebhookStatus { webhook, head, failure }: WebhookStatus) -> Webhook {
    let state = match (webhook.owner, &failure) {
        (Some(_), None) => WebhookState::Delivering,
        (Some(_), Some(_)) => WebhookState::Failing,
        (None, Some(_)) => WebhookState::GivenUp,
        // Release 1 recorded no failure when it gave a webhook up.
        (None, None) if webhook.cursor < head.at.seq => WebhookState::GivenUp,
        (None, None) => WebhookState::Finished,
    };
    let url = webhook.config().ok().and_then(|it| Url::parse(&it.config.url).ok());
    let mut described = Webhook {
        task_id: head.id.to_string(),
        id: webhook.key.id,
        agent: head.scope.agent.to_string(),
        caller: head.scope.caller.to_string(),
        origin: url.map(|url| url.origin().ascii_serialization()).unwrap_or_default(),
        state: state.into(),
        lag_events: (head.at.seq - webhook.cursor).max(0),
        ..Webhook::default()
    };
    if let Some(failure) = failure {
        described.failed_attempts = failure.attempts.unsigned_abs();
        described.failing_since = time_of(failure.since);
        described.last_error = failure.error;
    }
    described
}
