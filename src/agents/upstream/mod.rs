//! A durable proxy for another A2A agent, of version 1.0 or 0.3.

mod answer;
mod answer_memory;
mod binding;
mod card;
mod connection;
mod follow;
mod grpc;
mod grpc_frames;
mod http;
mod reconcile;
mod remote;
mod start;
mod surrogates;
mod task_copy;
mod translate;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ::http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use url::{Origin, Url};

use answer_memory::AnswerMemory;
use binding::{CALL_TIMEOUT, CONNECTION_WINDOW, STREAM_WINDOW, UpstreamError};
use connection::Connection;
use remote::Remote;

use crate::basics::net::parse_http_url;
use crate::proto::{self, AgentCard};
use crate::{Abandoned, Agent, AgentResult, BoxError, SetupError, Turn};

const MOST_REDIRECTS: usize = 5;

/// An agent that passes each turn to another A2A server and keeps a durable copy of its task.
///
/// It adopts the upstream's card, and uses the first interface there that it can reach: any binding
/// of A2A 1.0, or JSON-RPC of 0.3. After a restart it rejoins the remote task where it left off.
pub struct Upstream {
    settings: UpstreamSettings,
    /// This is forgotten when the upstream goes down, since it may come back at other addresses.
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
    /// Each turn works on a copy of the agent that charges answers to that turn.
    answer_memory: AnswerMemory,
}

#[derive(Clone)]
struct UpstreamSettings {
    url: Url,
    headers: HeaderMap,
    /// The origins besides the URL's that may be sent the operator's headers.
    allowed_origins: Vec<Origin>,
    /// The client for the URL's origin.
    client: reqwest::Client,
}

impl UpstreamSettings {
    fn may_call(&self, url: &Url) -> bool {
        let origin = url.origin();
        let has_secret = self.headers.values().any(HeaderValue::is_sensitive);
        !has_secret || origin == self.url.origin() || self.allowed_origins.contains(&origin)
    }

    fn client(&self, url: &Url) -> Result<reqwest::Client, UpstreamError> {
        if url.origin() == self.url.origin() {
            return Ok(self.client.clone());
        }
        new_client(url).map_err(UpstreamError::down)
    }
}

/// A client that follows redirects only within an origin, so that the token goes nowhere else.
fn new_client(url: &Url) -> reqwest::Result<reqwest::Client> {
    crate::basics::outbound::client_for(url, |client| {
        let origin = url.origin();
        let policy = reqwest::redirect::Policy::custom(move |redirect| {
            let stays =
                redirect.url().origin() == origin && redirect.previous().len() <= MOST_REDIRECTS;
            if stays { redirect.follow() } else { redirect.stop() }
        });
        client
            .connect_timeout(CALL_TIMEOUT)
            .redirect(policy)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
    })
}

impl Upstream {
    /// `url` is the agent's base URL, or any URL that returns its card. Nothing is fetched yet.
    pub fn new(url: &str) -> Result<Self, SetupError> {
        let url = parse_http_url(url.trim())
            .ok_or_else(|| SetupError::new("an upstream is a URL such as http://127.0.0.1:9999"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(SetupError::new(
                "an upstream's credentials belong in its token, not in its URL",
            ));
        }
        let client = new_client(&url)
            .map_err(|cause| SetupError::caused("cannot set up an HTTP client", cause))?;
        let version =
            (HeaderName::from_static("a2a-version"), HeaderValue::from_static(proto::VERSION));
        let settings = UpstreamSettings {
            url,
            headers: HeaderMap::from_iter([version]),
            allowed_origins: Vec::new(),
            client,
        };
        Ok(Self { settings, connection: Arc::default(), answer_memory: AnswerMemory::default() })
    }

    /// Sends a header, such as `Authorization`, with every call. An interface at another origin than
    /// the URL's is then used only if [`allow_origin`](Self::allow_origin) names it.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, SetupError> {
        let name: HeaderName =
            name.parse().map_err(|_| SetupError::new(format!("{name:?} is not a header name")))?;
        let mut value: HeaderValue = value.parse().map_err(|_| {
            SetupError::new(format!("the upstream's {name} header must be one line of text"))
        })?;
        value.set_sensitive(true);
        self.settings.headers.insert(name, value);
        Ok(self)
    }

    /// Lets the [headers](Self::header) go to this origin too, if the upstream's card names it.
    pub fn allow_origin(mut self, origin: &str) -> Result<Self, SetupError> {
        let refusal = || {
            SetupError::new(format!(
                "{origin:?} is not an origin such as https://agent.example:8443"
            ))
        };
        let url =
            parse_http_url(origin.trim()).filter(|_| !origin.contains('*')).ok_or_else(refusal)?;
        self.settings.allowed_origins.push(url.origin());
        Ok(self)
    }

    /// Reads the upstream's card, and says in one line how it would be called, or why it cannot be.
    pub async fn describe(&self) -> Result<String, BoxError> {
        let connection = self.connect().await?;
        connection
            .probe(&self.settings)
            .await
            .map_err(|cause| format!("{}: {cause}", connection.interface))?;
        let manner = if connection.streams() { "streamed" } else { "polled" };
        Ok(format!("{:?} speaks {}, and is {manner}", connection.card.name, connection.interface))
    }

    /// Reads the card again, and keeps the connection unless the card has changed.
    async fn connect(&self) -> Result<Arc<Connection>, UpstreamError> {
        let (card, card_url) = card::fetch(&self.settings, &self.answer_memory).await?;
        if let Some(known) = self.connection.lock().clone().filter(|known| known.card == card) {
            return Ok(known);
        }
        let connection = Arc::new(Connection::open(&self.settings, card, &card_url).await?);
        Ok(self.connection.lock().insert(connection).clone())
    }

    /// Makes calls over the connection, and forgets it if the upstream turns out to be down.
    async fn with_connection<T, F>(
        &self,
        calls: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<T, UpstreamError>
    where
        F: Future<Output = Result<T, UpstreamError>>,
    {
        let known = self.connection.lock().clone();
        let connection = match known {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let result = calls(connection).await;
        if result.as_ref().is_err_and(UpstreamError::is_outage) {
            *self.connection.lock() = None;
        }
        result
    }

    /// A copy that shares the connection, and charges answers to `answer_memory`.
    fn with_answer_memory(&self, answer_memory: AnswerMemory) -> Self {
        Self { settings: self.settings.clone(), connection: self.connection.clone(), answer_memory }
    }
}

impl Agent for Upstream {
    /// Its memory only names the upstream's context, which needs no order of turns.
    fn uses_memory(&self) -> Option<bool> {
        Some(false)
    }

    async fn run(&self, turn: Turn) -> AgentResult {
        start::run(&self.with_answer_memory(AnswerMemory::new(turn.allowance())), turn).await
    }

    async fn card(&self) -> Result<AgentCard, BoxError> {
        Ok(self.with_answer_memory(AnswerMemory::default()).connect().await?.card.clone())
    }

    fn card_max_age(&self) -> Option<Duration> {
        Some(Duration::from_secs(5))
    }

    fn judges_input_modes(&self) -> bool {
        true
    }

    fn rejoins(&self) -> bool {
        true
    }

    async fn abandon(&self, task: Abandoned) -> Result<(), BoxError> {
        let Some(checkpoint) = task.checkpoint else { return Ok(()) };
        Ok(self
            .with_answer_memory(AnswerMemory::default())
            .cancel(&serde_json::from_value::<Remote>(checkpoint)?)
            .await?)
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.settings.url.origin().ascii_serialization();
        formatter.debug_struct("Upstream").field("origin", &origin).finish_non_exhaustive()
    }
}
