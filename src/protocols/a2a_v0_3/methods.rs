//! The JSON-RPC methods of A2A 0.3, each as an operation of 1.0.

use futures_util::StreamExt;
use serde_json::Value as Json;

use super::{WEBHOOK_STYLE, card};
use crate::error::{Error, Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::v0_3::downgrade::{self, Downgrade};
use crate::proto::v0_3::{rename, set, take, upgrade};
use crate::proto::{TaskStatusUpdateEvent, Update};
use crate::protocols::a2a::{OlderMethod, Operation, Params, Pieces, Translation};
use crate::task::PackedTask;
use crate::tasks::{EventStream, Output, StreamItem, WebhookStyle};

/// How many times its decoded size a task takes when it is printed whole, in both versions at once.
const MIXED_FORM_COPIES: usize = 8;

/// Returns `None` if 0.3 has no such method.
pub(super) fn named(method: &str, id: &Json, params: &Json) -> Option<OlderMethod> {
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
    let translation = match keeps_new_fields {
        true => &Downgrade { keeps_new_fields: true },
        false => &Downgrade { keeps_new_fields: false },
    };
    Some(OlderMethod { named, translation })
}

impl Translation for Downgrade {
    fn request(&self, named: Operation, params: Params) -> Result<(Operation, Params)> {
        use Operation::*;
        let mut operation = named;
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

    fn result(&self, named: Operation, mut result: Json) -> Result<Json> {
        use Operation::*;
        let mut configs = || match take(&mut result, "configs") {
            Some(Json::Array(configs)) => configs,
            _ => Vec::new(),
        };
        Ok(match named {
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
                self.task(&mut result);
                result
            }
        })
    }

    fn event(&self, response: Json, is_final: bool) -> Json {
        Downgrade::event(*self, response, is_final)
    }

    fn stream(&self, events: EventStream) -> EventStream {
        until_final(events)
    }

    /// The mixed form repeats the task within itself, so it cannot be printed in one pass.
    fn size_printed_whole(&self, task: &PackedTask) -> Option<usize> {
        if self.keeps_new_fields { Some(MIXED_FORM_COPIES * task.decoded_size()) } else { None }
    }

    fn task_in_pieces(&self, task: PackedTask) -> Pieces {
        task.into_json(Some(*self)).boxed()
    }

    fn webhook_style(&self) -> &'static WebhookStyle {
        &WEBHOOK_STYLE
    }

    fn code(&self, named: Operation, error: &Error) -> Option<i32> {
        match (error.kind, named) {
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
fn until_final(events: EventStream) -> EventStream {
    Box::pin(async_stream::try_stream! {
        for await item in events {
            let item = item?;
            let seq = item.seq;
            let ends_turn = item.ends_turn;
            let last = match &item.output {
                Output::Task(task) if ends_turn => Some(task.decode_header()?),
                _ => None,
            };
            yield item;
            if let Some(task) = last {
                let task_id = task.id;
                let context_id = task.context_id;
                let status = task.status;
                let status = TaskStatusUpdateEvent { task_id, context_id, status, metadata: None };
                let output = Output::Update(Update::from(&Payload::StatusUpdate(status)));
                yield StreamItem { seq, output, ends_turn };
            }
            if ends_turn {
                break;
            }
        }
    })
}
