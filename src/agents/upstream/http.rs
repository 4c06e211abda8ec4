//! An upstream over JSON-RPC, in A2A 1.0 or 0.3, or over REST.

use http::{HeaderMap, HeaderValue, Method, header};
use serde_json::{Value as Json, json};
use tonic::async_trait;
use url::Url;

use super::answer;
use super::answer_memory::AnswerMemory;
use super::binding::{Binding, Events, UpstreamError};
use crate::proto::v0_3::downgrade::Downgrade;
use crate::proto::v0_3::{set, take};
use crate::proto::{SendMessageRequest, Task};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    JsonRpc,
    OldJsonRpc,
    Rest,
}

pub(super) struct Http {
    pub(super) client: reqwest::Client,
    pub(super) url: Url,
    pub(super) tenant: String,
    pub(super) dialect: Dialect,
}

/// One operation by its method in JSON-RPC 1.0, its method in 0.3, and its REST method and path.
struct Operation<'a>(&'a str, &'a str, Method, &'a [&'a str]);

impl Http {
    async fn call(
        &self,
        mut headers: HeaderMap,
        Operation(name, old_name, method, path): Operation<'_>,
        mut params: Json,
    ) -> Result<reqwest::Response, UpstreamError> {
        let mut url = self.url.clone();
        let tenant = Some(&*self.tenant).filter(|it| !it.is_empty());
        if let Some(tenant) = tenant {
            set(&mut params, "tenant", tenant);
        }
        let json_rpc = |name| json!({"jsonrpc": "2.0", "id": 1, "method": name, "params": params});
        let (method, body) = match self.dialect {
            Dialect::JsonRpc => (Method::POST, json_rpc(name)),
            Dialect::OldJsonRpc => {
                headers.insert("a2a-version", HeaderValue::from_static("0.3"));
                if let Some(extensions) = headers.get("a2a-extensions").cloned() {
                    headers.insert("x-a2a-extensions", extensions);
                }
                (Method::POST, json_rpc(old_name))
            }
            Dialect::Rest => {
                if let Ok(mut segments) = url.path_segments_mut() {
                    segments.pop_if_empty().extend(tenant).extend(path);
                }
                (method, params)
            }
        };
        let mut request = self.client.request(method.clone(), url).headers(headers);
        if method == Method::POST {
            request =
                request.header(header::CONTENT_TYPE, "application/json").body(body.to_string());
        }
        Ok(request.header(header::ACCEPT, "application/json, text/event-stream").send().await?)
    }
}

#[async_trait]
impl Binding for Http {
    async fn send(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        request: SendMessageRequest,
        streaming: bool,
    ) -> Result<Events, UpstreamError> {
        let operation = match streaming {
            true => Operation(
                "SendStreamingMessage",
                "message/stream",
                Method::POST,
                &["message:stream"],
            ),
            false => Operation("SendMessage", "message/send", Method::POST, &["message:send"]),
        };
        let mut params =
            serde_json::to_value(request).map_err(|it| UpstreamError::Broken(it.to_string()))?;
        if self.dialect == Dialect::OldJsonRpc {
            Downgrade::default().message(&mut params["message"]);
            // Servers of 0.2 require the list of modes, even if it is empty.
            let modes =
                take(&mut params["configuration"], "acceptedOutputModes").unwrap_or(json!([]));
            params["configuration"] = json!({"blocking": false, "acceptedOutputModes": modes});
        }
        answer::events(self.call(headers, operation, params).await?, answer_memory).await
    }

    async fn get(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Task, UpstreamError> {
        let operation = Operation("GetTask", "tasks/get", Method::GET, &["tasks", id]);
        answer::task(self.call(headers, operation, json!({"id": id})).await?, answer_memory).await
    }

    async fn subscribe(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Events, UpstreamError> {
        let path = ["tasks", &format!("{id}:subscribe")];
        let operation = Operation("SubscribeToTask", "tasks/resubscribe", Method::POST, &path);
        answer::events(self.call(headers, operation, json!({"id": id})).await?, answer_memory).await
    }

    async fn cancel(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<(), UpstreamError> {
        let path = ["tasks", &format!("{id}:cancel")];
        let operation = Operation("CancelTask", "tasks/cancel", Method::POST, &path);
        answer::result(self.call(headers, operation, json!({"id": id})).await?, answer_memory)
            .await
            .map(drop)
    }
}

impl From<reqwest::Error> for UpstreamError {
    fn from(cause: reqwest::Error) -> Self {
        // A URL's query can hold a secret.
        let cause = cause.without_url();
        if cause.is_connect() { Self::down(cause) } else { Self::interrupted(cause) }
    }
}
