//! The JSON-RPC methods of A2A 0.3, each as an operation of 1.0.

use serde_json::Value as Json;

use super::json::Params;
use super::operation::Operation;
use crate::error::{Error, Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::v0_3::downgrade::{self, Downgrade};
use crate::proto::v0_3::{card, rename, set, take, upgrade};
use crate::proto::{TaskStatusUpdateEvent, Update};
use crate::service::{EventStream, Reply, StreamItem};

/// A call in 0.3, which knows how to put its answer into that version's form.
#[derive(Clone, Copy)]
pub(super) struct OldCall {
    /// The operation that the method's name stands for.
    named: Operation,
    pub(super) downgrade: Downgrade,
}

impl OldCall {
    /// Returns `None` if 0.3 has no such method.
    pub(super) fn named(method: &str, id: &Json, params: &Json) -> Option<Self> {
        use Operation::*;
        let named = match method {
            "message/send" => SendMessage,
            "message/stream" => SendStreamingMessage,
            "tasks/get" => GetTask,
            "tasks/cancel" => CancelTask,
            "tasks/resubscribe" => SubscribeToTask,
            "tasks/pushNotificationConfig/set" => CreateTaskPushNotificationConfig,
            "tasks/pushNotificationConfig/get" => GetTaskPushNotificationConfig,
            "tasks/pushNotificationConfig/list" => ListTaskPushNotificationConfigs,
            "tasks/pushNotificationConfig/delete" => DeleteTaskPushNotificationConfig,
            "agent/getAuthenticatedExtendedCard" => GetExtendedAgentCard,
            _ => return None,
        };
        // fasta2a's client uses 0.3's names and enums with 1.0's wrappers and parts. It is known by
        // a message that has no `kind` anywhere, and by a `tasks/get` whose id is null.
        let lacks_kind = |object: &Json| object.get("kind").is_none();
        let keeps_new_fields = match params.get("message") {
            Some(message) => lacks_kind(message) && lacks_kind(&message["parts"][0]),
            None => id.is_null(),
        };
        Some(Self { named, downgrade: Downgrade { keeps_new_fields } })
    }

    pub(super) fn operation(self) -> Operation {
        self.named
    }

    /// The operation to run, and its request.
    pub(super) fn request(self, params: Params) -> Result<(Operation, Params)> {
        use Operation::*;
        let mut operation = self.named;
        let mut params = Json::Object(params);
        match operation {
            SendMessage | SendStreamingMessage => {
                check_part_kinds(&params["message"])?;
                if let Some(message) = params.get_mut("message") {
                    upgrade::content(message);
                }
                if let Some(configuration) = params.get_mut("configuration") {
                    drop_zero_history_length(configuration);
                }
            }
            GetTask => drop_zero_history_length(&mut params),
            CreateTaskPushNotificationConfig => {
                let task = take(&mut params, "taskId");
                let config = take(&mut params, "pushNotificationConfig").filter(Json::is_object);
                params = config
                    .ok_or_else(|| Error::invalid("pushNotificationConfig", "is required"))?;
                upgrade::webhook(&mut params);
                // A config without an id takes its task's, so that setting it again replaces it.
                let id = take(&mut params, "id").filter(|id| id != "").or(task.clone());
                set(&mut params, "id", id);
                set(&mut params, "taskId", task);
            }
            GetTaskPushNotificationConfig
            | ListTaskPushNotificationConfigs
            | DeleteTaskPushNotificationConfig => {
                if operation == DeleteTaskPushNotificationConfig
                    && params["pushNotificationConfigId"].is_null()
                {
                    return Err(Error::invalid("pushNotificationConfigId", "is required"));
                }
                rename(&mut params, "id", "taskId");
                rename(&mut params, "pushNotificationConfigId", "id");
                if operation == GetTaskPushNotificationConfig && params["id"].is_null() {
                    operation = ListTaskPushNotificationConfigs;
                }
            }
            _ => {}
        }
        Ok((operation, params.as_object_mut().map(std::mem::take).unwrap_or_default()))
    }

    pub(super) fn result(self, mut result: Json) -> Result<Json> {
        use Operation::*;
        let mut configs = || match take(&mut result, "configs") {
            Some(Json::Array(configs)) => configs,
            _ => Vec::new(),
        };
        Ok(match self.named {
            ListTaskPushNotificationConfigs => {
                configs().into_iter().map(downgrade::webhook).collect()
            }
            GetTaskPushNotificationConfig => {
                // Without an id, the config that was set without one is meant, or else the first.
                let listed = configs().into_iter().min_by_key(|it| it["id"] != it["taskId"]);
                let found = listed.or_else(|| result.get("url").is_some().then_some(result));
                downgrade::webhook(found.ok_or_else(Error::no_such_webhook)?)
            }
            CreateTaskPushNotificationConfig => downgrade::webhook(result),
            DeleteTaskPushNotificationConfig => Json::Null,
            GetExtendedAgentCard => {
                card::add_fields(&mut result);
                result
            }
            _ => {
                self.downgrade.task(&mut result);
                result
            }
        })
    }

    /// The JSON-RPC code of an error, where it is not the one that 1.0 has.
    pub(super) fn code(self, error: &Error) -> Option<i32> {
        match (error.kind, self.named) {
            (Kind::UnsupportedOperation, Operation::GetExtendedAgentCard) => Some(-32007),
            (Kind::ExtensionRequired, _) => Some(-32600),
            _ => None,
        }
    }
}

/// Before 0.2, a part's `kind` was called `type`.
fn check_part_kinds(message: &Json) -> Result<()> {
    let mut kinds = message["parts"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|part| part["kind"].as_str().or(part["type"].as_str()));
    match kinds.position(|kind| !matches!(kind, None | Some("text" | "file" | "data"))) {
        Some(at) => {
            Err(Error::invalid(format!("message.parts[{at}].kind"), "must be text, file or data"))
        }
        None => Ok(()),
    }
}

/// In 0.3 a history length of 0 means no limit.
fn drop_zero_history_length(request: &mut Json) {
    if request["historyLength"].as_f64() == Some(0.0) {
        take(request, "historyLength");
    }
}

/// Ends a stream with its turn, and always on a status, since only a status can be marked `final`.
pub(super) fn until_final(events: EventStream) -> EventStream {
    Box::pin(async_stream::try_stream! {
        for await item in events {
            let item = item?;
            let seq = item.seq;
            let ends_turn = item.ends_turn;
            let last = match &item.reply {
                Reply::WrappedTask(task) if ends_turn => Some(task.decode_header()?),
                _ => None,
            };
            yield item;
            if let Some(task) = last {
                let task_id = task.id;
                let context_id = task.context_id;
                let status = task.status;
                let status = TaskStatusUpdateEvent { task_id, context_id, status, metadata: None };
                let reply = Reply::Update(Update::from(&Payload::StatusUpdate(status)));
                yield StreamItem { seq, reply, ends_turn };
            }
            if ends_turn {
                break;
            }
        }
    })
}
