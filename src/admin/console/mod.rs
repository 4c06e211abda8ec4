//! The web console: pages rendered on the server from the same operations as the gRPC service.
//!
//! Every path is one segment long and every link is relative, so a proxy may add any prefix.

mod actions;
mod assets;
mod compose;
mod context;
mod fields;
mod files;
mod graph;
mod guard;
mod layout;
mod links;
mod list;
mod overview;
mod parts;
mod reply;
mod seal;
mod session;
mod steps;
mod task;
mod timeline;
mod widgets;

use std::sync::Arc;

use http::Method;
use http::request::Parts;
use tonic::body::Body;

use self::fields::Fields;
use self::reply::Response;
use super::{Admin, Operator, tasks};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};
use crate::proto::admin::{GetTaskRequest, TaskDetails};

/// Among other tasks, a larger one is named by its id, since its first message may be slow to read.
const LARGEST_WITH_TITLE: i64 = 8 << 20;

/// A request from an operator.
struct Visit<'a> {
    admin: &'a Arc<Admin>,
    operator: Operator,
    /// The operator was identified by a session, and so can sign out.
    has_session: bool,
    head: &'a Parts,
    query: Fields,
}

impl Visit<'_> {
    /// Whether the script is asking again for a page that the browser already shows.
    fn is_refresh(&self) -> bool {
        guard::is_from_script(self.head)
    }

    async fn task(&self, id: &str) -> Result<TaskDetails> {
        self.admin.get_task_without_steps(&self.operator, GetTaskRequest { id: id.into() }).await
    }

    /// As [`Self::task`], for a task that may have been removed or damaged since it was named.
    async fn task_if_readable(&self, id: &str) -> Result<Option<TaskDetails>> {
        if_readable(self.task(id).await)
    }

    /// As [`Self::task_if_readable`], for a page of many tasks. Of a large task this gives only
    /// the summary, the parent and the children.
    async fn outline(&self, id: &str) -> Result<Option<TaskDetails>> {
        let read = async {
            let head = self.admin.head(&self.operator, id).await?;
            if head.at.size <= LARGEST_WITH_TITLE {
                return self.task(id).await;
            }
            let task = self.admin.tasks(&self.operator).read(&head).await?;
            Ok(TaskDetails {
                summary: Some(tasks::summary(&head)),
                title: id.into(),
                parent_id: tasks::parent_id(task.metadata.as_ref()),
                children: tasks::children(task.metadata.as_ref()),
                ..TaskDetails::default()
            })
        };
        if_readable(read.await)
    }
}

fn if_readable(read: Result<TaskDetails>) -> Result<Option<TaskDetails>> {
    match read {
        Err(error) if error.is_transient() => Err(error),
        found => Ok(found.ok()),
    }
}

pub(super) async fn handle(
    admin: &Arc<Admin>,
    request: http::Request<Body>,
    peer: &Peer,
    is_host_known: bool,
) -> Response {
    let (head, body) = request.into_parts();
    let routed = Box::pin(route(admin, &head, body, peer, is_host_known)).await;
    let mut response = routed.unwrap_or_else(|error| refuse(&head, None, &error));
    guard::add_headers(response.headers_mut());
    response
}

async fn route(
    admin: &Arc<Admin>,
    head: &Parts,
    body: Body,
    peer: &Peer,
    is_host_known: bool,
) -> Result<Response> {
    guard::check(head)?;
    let is_post = head.method == Method::POST;
    let path = head.uri.path().strip_prefix('/').unwrap_or_default();
    match path {
        "sign-in" if is_post => return session::sign_in(admin, head, body, peer).await,
        "sign-out" if is_post => return Ok(session::sign_out(head)),
        _ if is_post => {}
        _ => {
            if let Some(asset) = assets::serve(head, path) {
                return Ok(asset);
            }
        }
    }
    let (operator, has_session) = match session::identify(admin, head, peer).await {
        Err(error) if !is_post && !error.is_transient() => return Ok(session::page(head, &error)),
        identified => identified?,
    };
    guard::check_host(&operator, is_host_known)?;
    let visit = Visit { admin, operator, has_session, head, query: Fields::from_query(head) };
    let response = if is_post { post(&visit, path, body).await } else { get(&visit, path).await };
    Ok(response.unwrap_or_else(|error| refuse(head, Some(&visit), &error)))
}

async fn get(visit: &Visit<'_>, path: &str) -> Result<Response> {
    match path {
        "" => overview::page(visit).await,
        "tasks" => list::page(visit).await,
        "search" => list::search(visit).await,
        "task" => task::page(visit).await,
        "context" => context::page(visit).await,
        "try" => compose::page(visit).await,
        "timeline" => timeline::continuation(visit).await,
        "artifact" => files::artifact(visit).await,
        "part" => files::message_part(visit).await,
        "event" => files::event(visit).await,
        _ => Err(Kind::NoSuchMethod.because("the console has no such page")),
    }
}

async fn post(visit: &Visit<'_>, path: &str, body: Body) -> Result<Response> {
    if path == "send" {
        return compose::send(visit, body).await;
    }
    let form = Fields::from_body(visit.admin, body, fields::SMALL_FORM_BYTES).await?;
    actions::perform(visit, path, &form).await
}

/// A form shows its error in place. Anything else gets a page.
fn refuse(head: &Parts, visit: Option<&Visit<'_>>, error: &Error) -> Response {
    let response = match head.method {
        Method::POST => reply::html(widgets::problem(&error.message)),
        _ => layout::error_page(visit, error),
    };
    reply::failing(response, error)
}
