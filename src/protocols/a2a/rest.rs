//! The HTTP+JSON binding.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use http::Method;
use http::request::Parts;
use serde_json::Value as Json;
use tokio_stream::StreamExt;
use tonic::body::Body;

use super::json::{Answer, JsonRequest, Params, set_agent};
use super::print::Printer;
use super::{A2a, Operation, headers};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};
use crate::tasks::{EventStream, Output};
use crate::transport::observe::observe;
use crate::transport::response::{failure, refuse, respond, wrong_method};
use crate::transport::{Received, RequestHandler, Response};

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

impl A2a {
    pub(super) async fn rest(
        self: &Arc<Self>,
        head: &Parts,
        body: Body,
        peer: &Peer,
        agent: Option<&str>,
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
        let mut received = match self.handler.receive(head, body, peer, 0).await {
            Ok(received) => received,
            Err(error) => return refuse(head, &error),
        };
        let (mut answer, extensions) =
            match self.params(head, &mut received, agent, &resource).await {
                Ok(params) => {
                    let request = JsonRequest { operation, params, id: None, translation: None };
                    self.dispatch_while_allowed("rest", head, received, request).await
                }
                Err(error) => (Err(error), None),
            };
        // A browser's EventSource reconnects whenever a stream ends, until it is answered with 204.
        if head.method == Method::GET
            && headers::resume(head).is_some()
            && headers::accepts_only_events(head)
            && let Ok((Answer::Stream(events), _)) = &mut answer
            && has_nothing_left(events)
        {
            return respond(&head.headers, 204, "");
        }
        let response = async { self.answer(head, answer?, Printer::default(), failure).await };
        let mut response = response.await.unwrap_or_else(|error| refuse(head, &error));
        if let Some(active) = extensions {
            response.headers_mut().insert(&headers::EXTENSIONS, active);
        }
        response
    }

    /// Answers `GET /tasks/{id}/artifacts/{artifactId}` with the artifact's bytes, as a file.
    pub(super) async fn download(
        &self,
        head: &Parts,
        body: Body,
        peer: &Peer,
        [agent, task, artifact]: [&str; 3],
    ) -> Response {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return wrong_method(head, "GET, HEAD");
        }
        let handler = &self.handler;
        let response = async {
            let Received { caller, reserved, .. } = handler.receive(head, body, peer, 0).await?;
            let find = pin!(async {
                let selection = RequestHandler::selection(head, artifact)?;
                handler.tasks.download(&caller, agent, task, selection).await
            });
            let download = observe("DownloadArtifact", "rest", tracing::Span::none(), find).await?;
            let file = handler.send_file(head, download, reserved);
            Ok(handler.send_while_allowed(&caller.access, file))
        };
        response.await.unwrap_or_else(|error| refuse(head, &error))
    }

    /// The request's fields, from its body or else its query, and from its path.
    async fn params(
        &self,
        head: &Parts,
        received: &mut Received,
        agent: Option<&str>,
        resource: &Resource<'_>,
    ) -> Result<Params> {
        let mut params = match received.body.trim_ascii() {
            [] => query(head.uri.query().unwrap_or_default()),
            _ => match self.parse(head, received).await? {
                Json::Object(params) => params,
                _ => return Err(Error::invalid("body", "must be a JSON object")),
            },
        };
        set_agent(&mut params, agent)?;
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
    let opening = first.iter().flatten().find(|item| item.ends_turn).map(|item| &item.output);
    let has_ended = matches!(opening, Some(Output::Task(task)) if task.state().is_terminal());
    let rest = std::mem::replace(events, Box::pin(tokio_stream::empty()));
    *events = Box::pin(tokio_stream::iter(first).chain(rest));
    has_ended
}
