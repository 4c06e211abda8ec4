//! Whether a request on the admin port is for the gRPC service, its reflection or the console.

use std::sync::Arc;

use http::request::Parts;
use http::{Method, header};
use tonic::Status;
use tower::ServiceExt;

use super::grpc::AdminEndpoint;
use super::{Admin, console};
use crate::auth::Peer;
use crate::error::{Kind, Result, SetupError};
use crate::proto::admin::DESCRIPTORS;
use crate::proto::admin::admin_service_server::{AdminServiceServer, SERVICE_NAME};
use crate::transport::response::{refuse, without_body};
use crate::transport::{BrowserPolicy, Endpoints, Request, Response};

pub(crate) struct AdminRouter {
    admin: Arc<Admin>,
    browsers: BrowserPolicy,
    reflection: Endpoints,
}

impl AdminRouter {
    pub(crate) fn new(admin: Arc<Admin>, browsers: BrowserPolicy) -> Result<Self, SetupError> {
        Ok(Self { admin, browsers, reflection: Endpoints::reflection(&[DESCRIPTORS])? })
    }

    pub(crate) async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let (head, body) = request.into_parts();
        let media_type = head.headers.get(header::CONTENT_TYPE);
        let is_grpc = media_type.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let is_head = head.method == Method::HEAD;
        let response = match (self.check(&head, peer, is_grpc), is_grpc) {
            (Err(error), true) => Status::from(error).into_http(),
            (Err(error), false) => refuse(&head, &error),
            (Ok(()), true) => self.grpc(Request::from_parts(head, body), peer).await,
            (Ok(()), false) => {
                let is_host_known = self.browsers.knows_host(&head);
                let request = Request::from_parts(head, body);
                console::handle(&self.admin, request, peer, is_host_known).await
            }
        };
        if is_head { without_body(response) } else { response }
    }

    fn check(&self, head: &Parts, peer: &Peer, is_grpc: bool) -> Result<()> {
        if let Some(limit) = peer.over_limit {
            return Err(
                Kind::TooMany.because(format!("the limit of {limit} connections is reached"))
            );
        }
        // A browser sends `Origin` with every POST, and gRPC uses no other method.
        if is_grpc && (head.headers.contains_key(header::ORIGIN) || head.method != Method::POST) {
            return Err(Kind::PermissionDenied.because("web pages may not call the admin service"));
        }
        if self.admin.needs_sign_in() { Ok(()) } else { self.browsers.check_host(head) }
    }

    async fn grpc(&self, request: Request, peer: &Peer) -> Response {
        let name = request.uri().path().split('/').nth(1).unwrap_or_default();
        if self.reflection.has(name) {
            return self.reflection.call(request).await;
        }
        if name != SERVICE_NAME {
            let advice = format!("this is the admin port, whose service is {SERVICE_NAME}");
            return Status::unimplemented(advice).into_http();
        }
        match self.admin.operator(request.headers(), peer).await {
            Ok(operator) => {
                let Ok(response) =
                    AdminServiceServer::new(AdminEndpoint(self.admin.clone(), operator))
                        .oneshot(request)
                        .await;
                response
            }
            Err(error) => Status::from(error).into_http(),
        }
    }
}
