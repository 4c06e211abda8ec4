//! The four operations on push notification configs.

use prost::Message as _;

use super::caller::Target;
use super::{Caller, Tasks};
use crate::error::{Error, Result};
use crate::proto::{
    DeleteTaskPushNotificationConfigRequest, GetTaskPushNotificationConfigRequest,
    ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse, Message,
    TaskPushNotificationConfig as Config, new_id,
};
use crate::runtime::QuotaPermit;
use crate::store::{Head, Subject, Version, WEBHOOKS_PER_TASK, Webhook, WebhookKey};
use crate::task::{WebhookConfig, WebhookDialect, check};

/// How a protocol treats the webhook that comes with a message.
pub(crate) struct WebhookStyle {
    pub(crate) dialect: WebhookDialect,
    /// Where the protocol's request has the webhook, for an error to name.
    pub(crate) field: &'static str,
    /// Whether a webhook without an id takes that of its task, and not a new one.
    pub(crate) takes_task_id: bool,
}

impl WebhookStyle {
    /// The style of the generated types.
    pub(crate) const DEFAULT: Self = Self {
        dialect: WebhookDialect::A2a,
        field: "configuration.taskPushNotificationConfig",
        takes_task_id: false,
    };
}

impl Tasks {
    pub(crate) async fn create_webhook(
        &self,
        caller: &Caller,
        config: Config,
        dialect: WebhookDialect,
    ) -> Result<Config> {
        let target = self.push_target(caller, &config.tenant).await?;
        let head = self.head(&target, "taskId", &config.task_id).await?;
        let (config, permit) = self.check_webhook(&target, config)?;
        self.replica.health().check_writable()?;
        let webhook = Webhook {
            key: WebhookKey { task: head.id, id: config.id.clone(), version: Version::random() },
            body: Subject::Webhook(head.id).with_checksum(
                &WebhookConfig {
                    config: config.clone(),
                    trace: caller.trace.clone(),
                    dialect: dialect.into(),
                    agent_url: caller.base_url.of_agent(&head.scope.agent),
                }
                .encode_to_vec(),
            ),
            cursor: head.at.seq,
            owner: if head.at.state.is_terminal() {
                None
            } else {
                Some(self.replica.store.replica())
            },
        };
        // This is spawned, so that a client that disconnects cannot cancel it between storing the
        // webhook and starting its deliveries.
        let replica = self.replica.clone();
        let stored = tokio::spawn(async move {
            let key = webhook.key.clone();
            let has_room = replica.store.put_webhook(webhook).await;
            if has_room.is_err() {
                // The webhook may have been stored all the same.
                replica.request_rescan();
            }
            if !has_room? {
                return Err(Error::too_many_webhooks(WEBHOOKS_PER_TASK));
            }
            // If this replaces a webhook, wake the old webhook's sender so that it stops.
            replica.followers.wake(key.task, 0);
            replica.start_webhook(key, Some(permit));
            Ok(without_secrets(config))
        });
        stored.await.map_err(Error::internal)?
    }

    pub(crate) async fn get_webhook(
        &self,
        caller: &Caller,
        request: GetTaskPushNotificationConfigRequest,
    ) -> Result<Config> {
        let target = self.push_target(caller, &request.tenant).await?;
        check::required_id("id", &request.id)?;
        let configs = self.configs(&self.head(&target, "taskId", &request.task_id).await?).await?;
        let found = configs.into_iter().find(|config| config.id == request.id);
        found.ok_or_else(Error::no_such_webhook)
    }

    pub(crate) async fn list_webhooks(
        &self,
        caller: &Caller,
        request: ListTaskPushNotificationConfigsRequest,
    ) -> Result<ListTaskPushNotificationConfigsResponse> {
        let target = self.push_target(caller, &request.tenant).await?;
        let size = usize::try_from(request.page_size)
            .map_err(|_| Error::invalid("pageSize", "must not be negative"))?;
        let mut configs =
            self.configs(&self.head(&target, "taskId", &request.task_id).await?).await?;
        // The token is the id of the page's first config.
        configs.retain(|config| config.id >= request.page_token);
        let rest =
            configs.split_off(if size == 0 { configs.len() } else { size.min(configs.len()) });
        let next_page_token = rest.into_iter().next().unwrap_or_default().id;
        Ok(ListTaskPushNotificationConfigsResponse { configs, next_page_token })
    }

    pub(crate) async fn delete_webhook(
        &self,
        caller: &Caller,
        request: DeleteTaskPushNotificationConfigRequest,
    ) -> Result<()> {
        let target = self.push_target(caller, &request.tenant).await?;
        check::required_id("id", &request.id)?;
        let head = self.head(&target, "taskId", &request.task_id).await?;
        self.replica.store.delete_webhook(head.id, &request.id).await?;
        self.replica.followers.wake(head.id, 0);
        Ok(())
    }

    /// Checks the config that comes with `message`.
    pub(super) async fn webhook_for(
        &self,
        style: &WebhookStyle,
        target: &Target,
        message: &Message,
        mut config: Config,
    ) -> Result<(Box<Config>, QuotaPermit)> {
        target.agent.description.check_push()?;
        let head = match message.task_id.as_str() {
            "" => None,
            id => Some(self.head(target, "message.taskId", id).await?),
        };
        // A first message has no task yet, so its webhook's id stays empty until it is stored.
        let takes_task_id = style.takes_task_id && config.id.is_empty();
        // SDKs resend the same config with every turn, so one without an id replaces the webhook
        // that has its URL.
        if let Some(head) = head.as_ref().filter(|_| config.id.is_empty()) {
            let same = self.configs(head).await?.into_iter().find(|it| it.url == config.url);
            config.id = same.unwrap_or_default().id;
        }
        let within = |error: Error| error.within(style.field);
        let (mut config, permit) = self.check_webhook(target, config).map_err(within)?;
        if takes_task_id {
            config.id.clone_from(&message.task_id);
        }
        Ok((Box::new(config), permit))
    }

    /// Checks and completes a config, and counts it against its caller's quota.
    fn check_webhook(&self, target: &Target, mut config: Config) -> Result<(Config, QuotaPermit)> {
        config.tenant = target.scope.agent.to_string();
        self.push.check(&config)?;
        if config.id.is_empty() {
            config.id = new_id();
        }
        Ok((config, self.replica.webhook_quota.take(&target.scope.caller)?))
    }

    async fn push_target(&self, caller: &Caller, agent: &str) -> Result<Target> {
        let target = self.target(caller, agent).await?;
        target.agent.description.check_push().map(|()| target)
    }

    async fn configs(&self, head: &Head) -> Result<Vec<Config>> {
        let read = |webhook: &Webhook| Ok(without_secrets(webhook.config()?.config));
        self.replica.store.webhooks(head.id).await?.iter().map(read).collect()
    }
}

fn without_secrets(mut config: Config) -> Config {
    config.token.clear();
    if let Some(auth) = &mut config.authentication {
        auth.credentials.clear();
    }
    config
}
