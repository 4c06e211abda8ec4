//! The four operations on push notification configs.

use prost::Message as _;

use super::call::Target;
use super::{Call, Service};
use crate::error::{Error, Result};
use crate::proto::{
    DeleteTaskPushNotificationConfigRequest, GetTaskPushNotificationConfigRequest,
    ListTaskPushNotificationConfigsRequest, ListTaskPushNotificationConfigsResponse, Message,
    TaskPushNotificationConfig as Config, new_id,
};
use crate::runtime::QuotaPermit;
use crate::store::{Head, Subject, Version, WEBHOOKS_PER_TASK, Webhook, WebhookKey};
use crate::task::{WebhookConfig, check};

impl Service {
    pub(crate) async fn create_webhook(&self, call: &Call, config: Config) -> Result<Config> {
        let target = self.push_target(call, &config.tenant).await?;
        let head = self.head(&target, "taskId", &config.task_id).await?;
        let (config, permit) = self.check_webhook(&target, config)?;
        self.reader.health.check_writable()?;
        let webhook = Webhook {
            key: WebhookKey { task: head.id, id: config.id.clone(), version: Version::random() },
            body: Subject::Webhook(head.id).with_checksum(
                &WebhookConfig {
                    config: config.clone(),
                    trace: call.options.trace.clone(),
                    is_v0_3: call.options.is_v0_3,
                    agent_url: self.agent_url(call, &head.scope),
                }
                .encode_to_vec(),
            ),
            cursor: head.at.seq,
            owner: (!head.at.state.is_terminal()).then(|| self.replica.store.replica()),
        };
        // This is spawned, so that a client that disconnects cannot cancel it between storing the
        // webhook and starting its deliveries.
        let replica = self.replica.clone();
        let stored = tokio::spawn(async move {
            let key = webhook.key.clone();
            if !replica
                .store
                .put_webhook(webhook)
                .await
                .inspect_err(|_| replica.request_rescan())?
            {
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
        call: &Call,
        request: GetTaskPushNotificationConfigRequest,
    ) -> Result<Config> {
        let target = self.push_target(call, &request.tenant).await?;
        check::required_id("id", &request.id)?;
        let configs = self.configs(&self.head(&target, "taskId", &request.task_id).await?).await?;
        let found = configs.into_iter().find(|config| config.id == request.id);
        found.ok_or_else(Error::no_such_webhook)
    }

    pub(crate) async fn list_webhooks(
        &self,
        call: &Call,
        request: ListTaskPushNotificationConfigsRequest,
    ) -> Result<ListTaskPushNotificationConfigsResponse> {
        let target = self.push_target(call, &request.tenant).await?;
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
        call: &Call,
        request: DeleteTaskPushNotificationConfigRequest,
    ) -> Result<()> {
        let target = self.push_target(call, &request.tenant).await?;
        check::required_id("id", &request.id)?;
        let head = self.head(&target, "taskId", &request.task_id).await?;
        self.replica.store.delete_webhook(head.id, &request.id).await?;
        self.replica.followers.wake(head.id, 0);
        Ok(())
    }

    /// Checks the config that comes with `message`.
    pub(super) async fn webhook_for(
        &self,
        call: &Call,
        target: &Target,
        message: &Message,
        mut config: Config,
    ) -> Result<(Box<Config>, QuotaPermit)> {
        target.agent.description.check_push()?;
        let head = match message.task_id.as_str() {
            "" => None,
            id => Some(self.head(target, "message.taskId", id).await?),
        };
        // In 0.3 a config without an id takes its task's, which a first message does not have yet.
        let takes_task_id = call.options.is_v0_3 && config.id.is_empty();
        // SDKs resend the same config with every turn, so one without an id replaces the webhook
        // that has its URL.
        if let Some(head) = head.as_ref().filter(|_| config.id.is_empty()) {
            let same = self.configs(head).await?.into_iter().find(|it| it.url == config.url);
            config.id = same.unwrap_or_default().id;
        }
        let within = |error: Error| {
            error.within(match call.options.is_v0_3 {
                true => "configuration.pushNotificationConfig",
                false => "configuration.taskPushNotificationConfig",
            })
        };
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

    async fn push_target(&self, call: &Call, tenant: &str) -> Result<Target> {
        let target = self.target(call, tenant).await?;
        target.agent.description.check_push().map(|()| target)
    }

    async fn configs(&self, head: &Head) -> Result<Vec<Config>> {
        let read = |webhook: &Webhook| Ok(without_secrets(webhook.config()?.config));
        self.reader.store.webhooks(head.id).await?.iter().map(read).collect()
    }
}

fn without_secrets(mut config: Config) -> Config {
    config.token.clear();
    if let Some(auth) = &mut config.authentication {
        auth.credentials.clear();
    }
    config
}
