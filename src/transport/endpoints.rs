//! The gRPC services that libraries provide: reflection and health.

use std::convert::Infallible;

use parking_lot::Mutex;
use tonic::Status;
use tonic::server::NamedService;
use tower::ServiceExt;
use tower::util::BoxCloneService;

use super::{Request, Response};
use crate::error::SetupError;

type Endpoint = BoxCloneService<Request, Response, Infallible>;

/// Services by their names.
#[derive(Default)]
pub(crate) struct Endpoints(Mutex<Vec<(&'static str, Endpoint)>>);

impl Endpoints {
    /// Both versions of reflection, for these encoded `FileDescriptorSet`s.
    pub(crate) fn reflection(descriptors: &[&'static [u8]]) -> Result<Self, SetupError> {
        let builder = || {
            let empty = tonic_reflection::server::Builder::configure();
            descriptors.iter().fold(empty, |it, set| it.register_encoded_file_descriptor_set(set))
        };
        let broken = |cause| SetupError::caused("cannot set up reflection", cause);
        Ok(Self::default()
            .with(builder().build_v1().map_err(broken)?)
            .with(builder().build_v1alpha().map_err(broken)?))
    }

    pub(crate) fn with<S>(mut self, service: S) -> Self
    where
        S: tower::Service<Request, Response = Response, Error = Infallible, Future: Send>,
        S: NamedService + Clone + Send + 'static,
    {
        self.0.get_mut().push((S::NAME, BoxCloneService::new(service)));
        self
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.lock().iter().any(|it| it.0 == name)
    }

    /// Passes a request to the service that its path names.
    pub(crate) async fn call(&self, request: Request) -> Response {
        let name = request.uri().path().split('/').nth(1).unwrap_or_default();
        let service = self.0.lock().iter().find(|it| it.0 == name).map(|it| it.1.clone());
        let Some(service) = service else {
            return Status::unimplemented("there is no such service").into_http();
        };
        let Ok(response) = service.oneshot(request).await;
        response
    }
}
