//! The admin port: its settings, who may use it, and its listener.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;

use super::listener::Routes;
use super::{Builder, Server};
use crate::admin::{Admin, AdminRouter};
use crate::auth::{check_entry, strip_scheme};
use crate::error::SetupError;
use crate::runtime::StatusReporter;
use crate::transport::{BrowserPolicy, RequestHandler};

#[derive(Clone, Default)]
pub(super) struct AdminSettings {
    address: Option<SocketAddr>,
    operators: Vec<String>,
}

/// A port that is bound, and is served once the main one is.
pub(super) struct AdminPort {
    pub(super) listener: TcpListener,
    pub(super) routes: Arc<Routes>,
}

impl Builder {
    /// Makes [`Server::serve`] also serve the admin service and the console on this address, with
    /// the same authentication and TLS. They are off by default.
    pub fn admin_listen(mut self, address: SocketAddr) -> Self {
        self.admin.address = Some(address);
        self
    }

    /// Lets a caller, such as `key:root`, use the admin port. Only a loopback port on a server without
    /// authentication needs none.
    pub fn operator(mut self, caller: impl Into<String>) -> Self {
        self.admin.operators.push(caller.into());
        self
    }
}

impl Server {
    /// The address of the [admin port](Builder::admin_listen), if there is one.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin.as_ref()?.listener.local_addr().ok()
    }
}

impl AdminSettings {
    pub(super) fn check(&self, schemes: &[&str]) -> Result<(), SetupError> {
        let is_anonymous = schemes.is_empty();
        let check_operator = |name: &String| match strip_scheme(name) {
            Some("*") => Err(format!("the operator {name:?} must be one caller, as in key:root")),
            _ => check_entry(name, schemes).map_err(|problem| format!("operator: {problem}")),
        };
        let is_local = self.address.map(|it| it.ip().to_canonical().is_loopback());
        let problem = match (is_local, is_anonymous, self.operators.is_empty()) {
            (None, _, true) | (Some(true), true, true) => return Ok(()),
            (None, _, false) => "operator is only for admin-listen".into(),
            (Some(false), true, _) => {
                "anyone who can reach admin-listen could read and erase every task; \
                use a loopback address, or set up authentication and name an operator"
                    .into()
            }
            (Some(true), true, false) => {
                "an operator is named, but the server has no authentication".into()
            }
            (Some(_), false, true) => {
                "admin-listen needs at least one operator, as in --operator key:root".into()
            }
            (Some(_), false, false) => match self.operators.iter().try_for_each(check_operator) {
                Err(problem) => problem,
                Ok(()) => return Ok(()),
            },
        };
        Err(SetupError::new(problem))
    }

    /// Binds the port. This comes before the store is opened, so that a taken port changes nothing.
    pub(super) async fn bind(&self) -> Result<Option<TcpListener>, SetupError> {
        let Some(address) = self.address else { return Ok(None) };
        let bound = TcpListener::bind(address).await.map(Some);
        bound.map_err(|cause| SetupError::caused(format!("cannot listen on {address}"), cause))
    }

    pub(super) fn port(
        self,
        listener: TcpListener,
        handler: &Arc<RequestHandler>,
        reporter: &Arc<StatusReporter>,
        browsers: &BrowserPolicy,
        #[cfg(feature = "schedules")] scheduler: &Arc<crate::schedules::Scheduler>,
    ) -> Result<Box<AdminPort>, SetupError> {
        let admin = Admin::new(
            handler.clone(),
            reporter.clone(),
            self.operators,
            #[cfg(feature = "schedules")]
            scheduler.clone(),
        );
        let routes = Routes::Admin(AdminRouter::new(admin, browsers.clone())?).into();
        Ok(Box::new(AdminPort { listener, routes }))
    }
}
