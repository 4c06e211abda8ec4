//! The HTTP+JSON binding.

use std::sync::Arc;

use futures_util::FutureExt;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, header};
use serde_json::{Value as Json, json};
use tokio_stream::StreamExt;
use tonic::body::Body;

use super::json::{Answer, Params, details, respond, set_tenant};
use super::operation::{Operation, code_name};
use super::print::Printer;
use super::{Received, RequestHandler, Response, headers};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};
use crate::service::{EventStream, Reply};

const CONFIGS: &str = "pushNotificationConfigs";

/// The operations that a path offers, and the request fields that are taken from the path.
struct Resource<'a> {
    methods: &'static [(Method, Operation)],
    fields: Vec<(&'static str, &'a str)>,
}

fn resource<'a>(path: &[&'a str]) -> Option<Resource<'a>> {
    use Operation::*;
    let (methods, fields): (&[_], _) = match *path {
        ["message:send"] => (&[(Method::POST, SendMessage)], vec![]),
        ["message:stream"] => (&[(Method::POST, SendStreamingMessage)], vec![]),
        ["extendedAgentCard"] => (&[(Method::GET, GetExtendedAgentCard)], vec![]),
        ["tasks"] => (&[(Method::GET, ListTasks)], vec![]),
        ["tasks", task] => match task.rsplit_once(':') {
            Some((id, "cancel")) => (&[(Method::POST, CancelTask)], vec![("id", id)]),
            Some((id, "subscribe")) => (
                &[(Method::GET, SubscribeToTask), (Method::POST, SubscribeToTask)],
                vec![("id", id)],
            ),
            _ => (&[(Method::GET, GetTask)], vec![("id", task)]),
        },
        ["tasks", task, CONFIGS] => (
            &[
                (Method::GET, ListTaskPushNotificationConfigs),
                (Method::POST, CreateTaskPushNotificationConfig),
            ],
            vec![("taskId", task)],
        ),
        ["tasks", task, CONFIGS, id] => (
            &[
                (Method::GET, GetTaskPushNotificationConfig),
                (Method::DELETE, DeleteTaskPushNotificationConfig),
            ],
            vec![("taskId", task), ("id", id)],
        ),
        _ => return None,
    };
    Some(Resource { methods, fields })
}

impl RequestHandler {
    pub(super) async fn rest(
        self: &Arc<Self>,
        head: &Parts,
        body: Body,
        peer: &Peer,
        tenant: Option<&str>,
        path: &[&str],
    ) -> Response {
        let Some(resource) = resource(path) else {
            let advice = "there is no such path; the agent card is at /.well-known/agent-card.json";
            return refuse(head, &Kind::NoSuchMethod.because(advice));
        };
        let Some(&(_, operation)) =
            resource.methods.iter().find(|(method, _)| *method == head.method)
        else {
            let methods: Vec<_> =
                resource.methods.iter().map(|(method, _)| method.as_str()).collect();
            return wrong_method(head, &methods.join(", "));
        };
        let mut received = match self.receive(head, body, peer, 0).await {
            Ok(received) => received,
            Err(error) => return refuse(head, &error),
        };
        let resumes = received.call.options.resume_after.is_some();
        let (mut answer, extensions) =
            match self.params(head, &mut received, tenant, &resource).await {
                Ok(params) => {
                    self.dispatch_while_allowed("rest", head, received, operation, params).await
                }
                Err(error) => (Err(error), None),
            };
        // A browser's EventSource reconnects whenever a stream ends, until it is answered with 204.
        if resumes
            && head.method == Method::GET
            && headers::accepts_only_events(head)
            && let Ok((Answer::Stream(events), _)) = &mut answer
            && has_nothing_left(events)
        {
            return respond(&head.headers, 204, "");
        }
        let response = async { self.answer(head, answer?, Printer::default(), failure).await };
        let mut response = response.await.unwrap_or_else(|error| refuse(head, &error));
        response
            .headers_mut()
            .extend(extensions.map(|it| (HeaderName::from_static("a2a-extensions"), it)));
        response
    }

    /// The request's fields, from its body or else its query, and from its path.
    async fn params(
        &self,
        head: &Parts,
        received: &mut Received,
        tenant: Option<&str>,
        resource: &Resource<'_>,
    ) -> Result<Params> {
        let mut params = match received.body.trim_ascii() {
            [] => query(head.uri.query().unwrap_or_default()),
            _ => match self.parse(head, received).await? {
                Json::Object(params) => params,
                _ => return Err(Error::invalid("body", "must be a JSON object")),
            },
        };
        set_tenant(&mut params, tenant)?;
        params.remove("task_id");
        params.extend(resource.fields.iter().map(|&(name, value)| (name.into(), value.into())));
        Ok(params)
    }
}

/// Converts a query string to JSON. Numbers may stay strings, but booleans and enum numbers may
/// not.
fn query(text: &str) -> Params {
    let typed = |name: &str, value: &str| match name {
        "includeArtifacts" | "include_artifacts" => {
            value.to_ascii_lowercase().parse().map(Json::Bool).ok()
        }
        "status" => value.parse::<i32>().map(Json::from).ok(),
        // The `+` of an offset arrives as a space unless the client escaped it.
        "statusTimestampAfter" | "status_timestamp_after" => {
            let (time, offset) = value.rsplit_once(' ').filter(|(time, _)| time.contains(':'))?;
            Some(format!("{time}+{offset}").into())
        }
        _ => None,
    };
    let pairs = url::form_urlencoded::parse(text.as_bytes()).filter(|(_, value)| !value.is_empty());
    pairs
        .map(|(name, value)| {
            (name.to_string(), typed(&name, &value).unwrap_or_else(|| value.into()))
        })
        .collect()
}

/// Whether a resumed subscription opens with a task that has ended. Its first item is put back.
fn has_nothing_left(events: &mut EventStream) -> bool {
    let first = events.next().now_or_never().flatten();
    let opening = first.iter().flatten().find(|item| item.ends_turn).map(|item| &item.reply);
    let has_ended = matches!(opening, Some(Reply::WrappedTask(task)) if task.state().is_terminal());
    let rest = std::mem::replace(events, Box::pin(tokio_stream::empty()));
    *events = Box::pin(tokio_stream::iter(first).chain(rest));
    has_ended
}

fn failure(error: &Error) -> Json {
    let mapping = error.kind.mapping();
    let status = code_name(mapping.grpc);
    json!({"error": {"code": mapping.http, "status": status, "message": error.message, "details": details(error)}})
}

pub(crate) fn refuse(head: &Parts, error: &Error) -> Response {
    respond(&head.headers, error.kind.mapping().http, failure(error).to_string())
}

pub(super) fn wrong_method(head: &Parts, allowed: &str) -> Response {
    let mut response =
        refuse(head, &Kind::WrongHttpMethod.because(format!("this path takes only {allowed}")));
    response
        .headers_mut()
        .extend(HeaderValue::try_from(allowed).map(|allowed| (header::ALLOW, allowed)));
    response
}
