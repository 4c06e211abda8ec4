//! What is stored so that any replica can run a turn or call a webhook.
//! The protobuf encoding of these types is the stored format.

use serde_json::json;

use super::{AnswerDetails, Awaited, AwaitedChildren};
use crate::basics::trace::Trace;
use crate::proto::{Message, Struct, TaskPushNotificationConfig, TaskState};

/// The keys in a task's metadata that name its parent and its children.
pub(crate) const PARENT_KEY: &str = "a2ad/parent";
pub(crate) const CHILD_KEY_PREFIX: &str = "a2ad/child/";

/// The key in a response's metadata which says that its message had been sent before.
pub(crate) const REPEAT_KEY: &str = "a2ad/repeat";

/// Whether only the server may write this key of a task's metadata.
pub(crate) fn is_servers_key(key: &str) -> bool {
    [PARENT_KEY, REPEAT_KEY].contains(&key) || key.starts_with(CHILD_KEY_PREFIX)
}

/// The request that a turn works on.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TurnRequest {
    #[prost(message, required, tag = "1")]
    pub(crate) message: Message,
    #[prost(message, optional, tag = "2")]
    pub(crate) metadata: Option<Struct>,
    #[prost(string, repeated, tag = "3")]
    pub(crate) accepted_output_modes: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub(crate) extensions: Vec<String>,
    #[prost(message, required, tag = "5")]
    pub(crate) trace: Trace,
    #[prost(message, optional, boxed, tag = "6")]
    pub(crate) webhook: Option<Box<TaskPushNotificationConfig>>,
    /// The interrupted state that the message answers. It is unspecified for a first message and a wake.
    #[prost(enumeration = "TaskState", tag = "7")]
    pub(crate) answers: i32,
    /// The key by which a client's message is found again. A parent's message has none.
    #[prost(bytes = "vec", optional, tag = "8")]
    pub(crate) dedupe_key: Option<Vec<u8>>,
    #[prost(enumeration = "WebhookDialect", tag = "9")]
    pub(crate) webhook_dialect: i32,
    /// Extensions that the client asked for and the card lacked. A worker may yet declare them.
    #[prost(string, repeated, tag = "10")]
    pub(crate) other_extensions: Vec<String>,
    /// The task that sent the message, if no client did.
    #[prost(message, optional, boxed, tag = "11")]
    pub(crate) parent: Option<Box<Parent>>,
    /// How many events the task had before the message.
    #[prost(int64, tag = "12")]
    pub(crate) after: i64,
    /// How often the task has parked since the message.
    #[prost(uint32, tag = "13")]
    pub(crate) wakes: u32,
    /// The agent's URL as the client knows it, if the message has a webhook.
    #[prost(string, tag = "14")]
    pub(crate) agent_url: String,
    /// When the client's call came, in microseconds. It tells that call's own record from a repeat's.
    #[prost(int64, tag = "15")]
    pub(crate) received: i64,
    /// The wait that comes before this turn, if it is a wake.
    #[prost(message, optional, boxed, tag = "16")]
    pub(crate) wait: Option<Box<LastWait>>,
    /// Who sent the message, if it is an answer. It is empty from a question's deadline on.
    #[prost(string, tag = "60")]
    pub(crate) answered_by: String,
    /// The turn is the one at a question's deadline.
    #[prost(bool, tag = "61")]
    pub(crate) has_timed_out: bool,
    #[prost(message, optional, boxed, tag = "62")]
    pub(crate) answer: Option<Box<AnswerDetails>>,
    /// The task that first had the message, if this one is a retry of that.
    #[prost(string, tag = "17")]
    pub(crate) first_task_id: String,
    /// Every task that this one is a retry of, oldest first.
    #[prost(string, repeated, tag = "30")]
    pub(crate) retried_task_ids: Vec<String>,
    /// The tick that sent the message, if a schedule did.
    #[prost(message, optional, boxed, tag = "70")]
    pub(crate) tick: Option<Box<Tick>>,
}

/// A schedule's claim to one run. The task's first write moves the schedule on in the same commit, and
/// loses if anything else has changed the schedule first.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Tick {
    #[prost(string, tag = "1")]
    pub(crate) schedule: String,
    /// The version that the stored schedule must have.
    #[prost(int64, tag = "2")]
    pub(crate) version: i64,
    /// The time that the run is for, in seconds.
    #[prost(int64, tag = "3")]
    pub(crate) time: i64,
    /// The schedule's new position. A run that an operator has asked for leaves it where it was.
    #[prost(int64, tag = "4")]
    pub(crate) position: i64,
}

/// A wait as its agent asked for it, so that a retry can wait for the same.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct LastWait {
    #[prost(int32, tag = "1")]
    children: i32,
    #[prost(int64, tag = "2")]
    pub(crate) began: i64,
    #[prost(int64, optional, tag = "3")]
    pub(crate) until: Option<i64>,
}

impl LastWait {
    pub(crate) fn new(Awaited { children, until }: Awaited, began: i64) -> Self {
        Self { children: children as i32, began, until }
    }

    pub(crate) fn awaited(&self) -> Awaited {
        let children = AwaitedChildren::numbered(self.children).unwrap_or(AwaitedChildren::All);
        Awaited { children, until: self.until }
    }
}

/// The numbers of the fields that hold free-form data, which is weighed before it is decoded.
impl TurnRequest {
    pub(super) const MESSAGE: u32 = 1;
    pub(super) const METADATA: u32 = 2;
}

/// What a task's first request had beside its message. It is kept so that a retry can send the same.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct RequestOptions {
    #[prost(message, optional, tag = "1")]
    pub(crate) metadata: Option<Struct>,
    #[prost(string, repeated, tag = "2")]
    pub(crate) accepted_output_modes: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub(crate) extensions: Vec<String>,
}

/// A child's parent, and the child's place in their tree of tasks.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Parent {
    #[prost(string, tag = "1")]
    pub(crate) task_id: String,
    #[prost(string, tag = "2")]
    pub(crate) agent: String,
    /// The key by which the parent knows the child.
    #[prost(string, tag = "3")]
    pub(crate) key: String,
    /// The id of the task at the top of the tree.
    #[prost(string, tag = "4")]
    pub(crate) root_id: String,
    /// How many ancestors the child has.
    #[prost(uint32, tag = "5")]
    pub(crate) depth: u32,
    /// The contexts of those ancestors.
    #[prost(string, repeated, tag = "20")]
    pub(crate) context_ids: Vec<String>,
}

impl Parent {
    /// The parent of the child that a task calls under `key`, in the turn of `request`.
    pub(crate) fn below(request: &TurnRequest, task_id: &str, agent: &str, key: &str) -> Self {
        let own = request.parent.as_deref();
        let mut context_ids = own.map(|it| it.context_ids.clone()).unwrap_or_default();
        context_ids.push(request.message.context_id.clone());
        Self {
            task_id: task_id.into(),
            agent: agent.into(),
            key: key.into(),
            root_id: own.map_or(task_id, |it| &it.root_id).into(),
            depth: own.map_or(0, |it| it.depth) + 1,
            context_ids,
        }
    }

    /// The metadata by which the child names its parent.
    pub(crate) fn metadata_of_child(&self) -> Struct {
        let parent = json!({"taskId": self.task_id, "agent": self.agent, "key": self.key});
        Struct::from_iter([(PARENT_KEY, parent)])
    }

    /// The metadata by which the parent names its child. Each child has a top-level key of its own,
    /// since clients merge metadata at that level.
    pub(crate) fn metadata_of_parent(&self, child_id: &str, child_agent: &str) -> Struct {
        let child = json!({"taskId": child_id, "agent": child_agent});
        Struct::from_iter([(format!("{CHILD_KEY_PREFIX}{}", self.key), child)])
    }
}

impl TurnRequest {
    pub(crate) fn is_first_message(&self) -> bool {
        self.answers() == TaskState::Unspecified && self.wakes == 0
    }

    /// This is `None` if the request has nothing but its message.
    pub(crate) fn options(&self) -> Option<Box<RequestOptions>> {
        let options = RequestOptions {
            metadata: self.metadata.clone(),
            accepted_output_modes: self.accepted_output_modes.clone(),
            extensions: [&*self.extensions, &*self.other_extensions].concat(),
        };
        (options != RequestOptions::default()).then(|| options.into())
    }

    /// The webhook that came with the message, as it is stored for the task.
    pub(crate) fn webhook_for(&self, task_id: &str) -> Option<WebhookConfig> {
        let config = self.webhook.as_deref()?.clone();
        let id = if config.id.is_empty() { task_id.into() } else { config.id };
        let config = TaskPushNotificationConfig { task_id: task_id.into(), id, ..config };
        let trace = self.trace.clone();
        let agent_url = self.agent_url.clone();
        Some(WebhookConfig { config, trace, dialect: self.webhook_dialect, agent_url })
    }

    /// The request of the turn that will wake the task, if it parks now.
    pub(crate) fn for_wake(&self) -> Self {
        let wakes = self.wakes.saturating_add(1);
        let request = Self { has_timed_out: false, answer: None, ..self.clone() };
        Self { wakes, answers: 0, dedupe_key: None, webhook: None, tick: None, ..request }
    }
}

/// The protocol in which a webhook was registered, and so is called. Format 2 stored a boolean, which
/// is encoded as the first two numbers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum WebhookDialect {
    A2a = 0,
    A2aV0_3 = 1,
}

/// The body of a stored webhook.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct WebhookConfig {
    #[prost(message, required, tag = "1")]
    pub(crate) config: TaskPushNotificationConfig,
    /// The trace of the call that registered it.
    #[prost(message, required, tag = "2")]
    pub(crate) trace: Trace,
    #[prost(enumeration = "WebhookDialect", tag = "3")]
    pub(crate) dialect: i32,
    /// The agent's URL as the client knew it, for links to large parts. It is empty in format 1.
    #[prost(string, tag = "4")]
    pub(crate) agent_url: String,
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;

    #[test]
    fn a_stored_boolean_is_read_as_a_webhooks_dialect() {
        let set_field = |tag: u8| [tag << 3, 1];
        let request = TurnRequest::decode(&set_field(9)[..]).unwrap();
        assert_eq!(request.webhook_dialect(), WebhookDialect::A2aV0_3);
        let webhook = WebhookConfig::decode(&set_field(3)[..]).unwrap();
        assert_eq!(webhook.dialect(), WebhookDialect::A2aV0_3);
        assert_eq!(WebhookConfig::decode(&[][..]).unwrap().dialect(), WebhookDialect::A2a);
    }
}
