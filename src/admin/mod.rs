//! What operators can see and do. Each operation lives here once, and the gRPC service and the
//! console only translate to it.

mod changes;
mod cluster;
mod console;
mod grpc;
mod purge;
mod questions;
mod router;
#[cfg(feature = "schedules")]
mod schedules;
#[cfg(not(feature = "schedules"))]
#[path = "no_schedules.rs"]
mod schedules;
mod steps;
mod tasks;
mod usage;
mod webhooks;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;

pub(crate) use router::AdminRouter;

use crate::auth::{Access, Peer, is_listed};
use crate::error::{Error, Kind, Result};
use crate::proto::Timestamp;
use crate::runtime::{Replica, StatusReporter, parse_task_id};
use crate::store::{Head, OperatorStore};
use crate::tasks::OperatorTasks;
use crate::transport::RequestHandler;

const DEFAULT_PAGE: u32 = 50;

/// The most tasks or webhooks in one request or response.
const LARGEST_PAGE: u32 = 1000;

pub(crate) struct Admin {
    handler: Arc<RequestHandler>,
    reporter: Arc<StatusReporter>,
    /// This is empty only on a server without authentication, whose admin port is on loopback.
    operators: Vec<String>,
    #[cfg(feature = "schedules")]
    scheduler: Arc<crate::schedules::Scheduler>,
}

/// A caller who has been found to be an operator.
#[derive(Clone)]
struct Operator {
    name: Arc<str>,
    access: Access,
}

impl Admin {
    pub(crate) fn new(
        handler: Arc<RequestHandler>,
        reporter: Arc<StatusReporter>,
        operators: Vec<String>,
        #[cfg(feature = "schedules")] scheduler: Arc<crate::schedules::Scheduler>,
    ) -> Arc<Self> {
        Arc::new(Self {
            handler,
            reporter,
            operators,
            #[cfg(feature = "schedules")]
            scheduler,
        })
    }

    fn needs_sign_in(&self) -> bool {
        !self.operators.is_empty()
    }

    /// The limit on a caller's rate does not apply, so that a busy caller's key still works here.
    async fn operator(&self, headers: &HeaderMap, peer: &Peer) -> Result<Operator> {
        let name = self.handler.authenticator.identify(headers, peer).await?;
        if self.needs_sign_in() && !is_listed(&self.operators, &name) {
            return Err(Kind::PermissionDenied.because(format!(
                "{name} is not an operator; the server lists them with --operator"
            )));
        }
        let access = self.handler.authenticator.access(&name, headers, peer);
        Ok(Operator { name, access })
    }

    fn request_size_limit(&self) -> usize {
        self.handler.size_limit
    }

    /// The task API, as it acts for this operator.
    fn tasks<'a>(&'a self, operator: &'a Operator) -> OperatorTasks<'a> {
        self.handler.tasks.for_operator(&operator.name)
    }

    fn replica(&self) -> &Arc<Replica> {
        &self.handler.tasks.replica
    }

    fn store(&self) -> &dyn OperatorStore {
        self.replica().store.operator()
    }

    /// Finds a task of any caller, by its id as an operator may have pasted it.
    async fn head(&self, operator: &Operator, id: &str) -> Result<Head> {
        let id = parse_task_id(&id.trim().to_lowercase()).map_err(|_| Error {
            field: Some("id".into()),
            ..Kind::TaskNotFound
                .because("the task was not found; give its whole id, which has 36 characters")
        })?;
        self.tasks(operator).find(id).await
    }
}

/// Runs a change to its end, even if the operator who asked for it leaves.
async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(change).await.map_err(Error::internal)?
}

fn page_size(asked: u32) -> Result<usize> {
    match asked {
        0 => Ok(DEFAULT_PAGE as usize),
        1..=LARGEST_PAGE => Ok(asked as usize),
        _ => Err(Error::invalid("pageSize", format!("must be at most {LARGEST_PAGE}"))),
    }
}

fn bad_page_token() -> Error {
    Error::invalid("pageToken", "is not from a page of this list")
}

/// A stamp in microseconds, to the millisecond that clients see.
fn time_of(stamp: i64) -> Option<Timestamp> {
    let time = Timestamp::from(
        UNIX_EPOCH.checked_add(Duration::from_millis(u64::try_from(stamp).ok()? / 1000))?,
    );
    time.is_valid().then_some(time)
}
