//! What a call was admitted on, which is kept so that it can be checked again while the call lasts.

use std::sync::{Arc, OnceLock};

use http::HeaderMap;

use super::Peer;

/// The default is that of an anonymous call, whose access cannot be withdrawn.
#[derive(Clone, Default)]
pub(crate) struct Access(pub(crate) Option<Arc<Credentials>>);

pub(crate) struct Credentials {
    pub(crate) caller: Arc<str>,
    pub(super) headers: HeaderMap,
    pub(super) peer: Peer,
    /// The agent that has let the caller in, once the call has reached one.
    pub(crate) agent: OnceLock<Arc<str>>,
}

impl Access {
    pub(super) fn new(caller: Arc<str>, headers: HeaderMap, peer: Peer) -> Self {
        Self(Some(Arc::new(Credentials { caller, headers, peer, agent: OnceLock::new() })))
    }

    /// Makes the access depend on this agent's list of callers too.
    pub(crate) fn tie_to(&self, agent: &Arc<str>) {
        if let Some(credentials) = &self.0 {
            credentials.agent.get_or_init(|| agent.clone());
        }
    }
}
