//! The agent card, built from what is really served.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, header};
use parking_lot::Mutex;
use prost::Message as _;
use url::Url;

use super::{A2a, headers};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};
use crate::proto::{
    self, AgentCard, AgentInterface, GetExtendedAgentCardRequest, SecurityRequirement, StringList,
};
use crate::runtime::{ServedAgent, fill_skills, overlay};
use crate::tasks::{BaseUrl, Caller, digest};
use crate::transport::Response;
use crate::transport::response::{refuse, respond, wrong_method};

/// The card without its gRPC interface, for clients that refuse an address that is not a URL.
const HTTP_CARD: &str = "agent-card.http.json";

/// The names of the card in `/.well-known/`.
pub(super) const FILES: [&str; 3] = ["agent-card.json", "agent.json", HTTP_CARD];

/// A binding that a card can list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CardBinding {
    JsonRpc,
    Rest,
    Grpc,
}

impl CardBinding {
    /// Clients take the first that they know, and JSON-RPC passes every proxy.
    pub(crate) const DEFAULT_ORDER: [Self; 3] = [Self::JsonRpc, Self::Rest, Self::Grpc];

    pub(crate) fn named(name: &str) -> Option<Self> {
        match &*name.trim().to_ascii_lowercase() {
            "jsonrpc" | "json-rpc" => Some(Self::JsonRpc),
            "http+json" | "rest" => Some(Self::Rest),
            "grpc" => Some(Self::Grpc),
            _ => None,
        }
    }
}

/// Which of its forms a client gets the public card in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CardForm {
    with_grpc: bool,
    /// It also has what the clients of the older version need.
    with_older: bool,
}

/// An agent's name, and a form of its card.
type CardKey = (Arc<str>, CardForm);

/// How the server presents itself in cards.
pub(crate) struct Publisher {
    bindings: Vec<CardBinding>,
    #[cfg(feature = "jwt")]
    key: Option<super::SigningKey>,
    /// The last card of each agent in each form.
    published: Mutex<HashMap<CardKey, Arc<Published>>>,
}

/// A public card, ready to send.
struct Published {
    base: Url,
    description: Arc<AgentCard>,
    json: Bytes,
    etag: String,
    modified: SystemTime,
}

impl Publisher {
    pub(crate) fn new(bindings: Vec<CardBinding>) -> Self {
        Self {
            bindings,
            #[cfg(feature = "jwt")]
            key: None,
            published: Mutex::default(),
        }
    }

    #[cfg(feature = "jwt")]
    pub(crate) fn with_key(self, key: Option<super::SigningKey>) -> Self {
        Self { key, ..self }
    }

    pub(crate) fn signs(&self) -> bool {
        #[cfg(feature = "jwt")]
        return self.key.is_some();
        #[cfg(not(feature = "jwt"))]
        false
    }
}

fn parse(base: &BaseUrl) -> Result<Url> {
    base.to_url().ok_or_else(|| Error::invalid("Host", "is not a host and port"))
}

impl A2a {
    /// Answers a request for one of the [`FILES`].
    pub(super) async fn card(
        &self,
        head: &Parts,
        peer: &Peer,
        agent: &str,
        file: &str,
    ) -> Response {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return wrong_method(head, "GET, HEAD");
        }
        let form = CardForm {
            with_grpc: file != HTTP_CARD,
            with_older: self.older.shares_card(headers::version(head).as_deref()),
        };
        let card =
            match self.public_card(agent, &self.handler.address.base_url(head, peer), form).await {
                Ok(card) => card,
                Err(error) => return refuse(head, &error),
            };
        let modified = httpdate::HttpDate::from(card.modified);
        let condition = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let unchanged =
            match (condition(header::IF_NONE_MATCH), condition(header::IF_MODIFIED_SINCE)) {
                (Some(tags), _) => tags == "*" || tags.contains(card.etag.trim_start_matches("W/")),
                (None, since) => {
                    since.and_then(|it| it.parse().ok()).is_some_and(|since| modified <= since)
                }
            };
        let mut response = match unchanged {
            true => respond(&head.headers, 304, ""),
            false => respond(&head.headers, 200, card.json.clone()),
        };
        let headers = [
            (header::CACHE_CONTROL, "public, max-age=300".into()),
            (header::VARY, "A2A-Version".into()),
            (header::ETAG, card.etag.clone()),
            (header::LAST_MODIFIED, modified.to_string()),
        ];
        let headers = headers
            .into_iter()
            .filter_map(|(name, value)| Some((name, HeaderValue::try_from(value).ok()?)));
        response.headers_mut().extend(headers);
        response
    }

    async fn public_card(
        &self,
        name: &str,
        base: &BaseUrl,
        form: CardForm,
    ) -> Result<Arc<Published>> {
        let agent = self
            .handler
            .tasks
            .agent(name)
            .map_err(|error| Kind::NoSuchMethod.because(error.message))?;
        let base = parse(base)?;
        let description = agent.description.latest_card().await?;
        let is_current =
            |it: &&Arc<Published>| it.base == base && Arc::ptr_eq(&it.description, &description);
        let key = (agent.name.clone(), form);
        if let Some(published) = self.publisher.published.lock().get(&key).filter(is_current) {
            return Ok(published.clone());
        }
        let card = self.finish(&agent, AgentCard::clone(&description), &base, form)?;
        // The tag is weak and leaves out the signature, which may differ between replicas that say the same.
        let unsigned = AgentCard { signatures: Vec::new(), ..card.clone() }.encode_to_vec();
        let signer = card.signatures.first().map_or("", |signature| &signature.protected);
        let tag = digest(&[&unsigned, signer.as_bytes(), &[form.with_older.into()]]);
        let etag = format!("W/\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(tag));
        let mut json = serde_json::to_value(&card).map_err(Error::internal)?;
        if form.with_older {
            self.older.add_card_fields(&mut json);
        }
        let json = json.to_string().into();
        let modified = SystemTime::now();
        let published = Arc::new(Published { base, description, json, etag, modified });
        self.publisher.published.lock().insert(key, published.clone());
        Ok(published)
    }

    pub(super) async fn extended_card(
        &self,
        caller: &Caller,
        request: GetExtendedAgentCardRequest,
        with_older: bool,
    ) -> Result<AgentCard> {
        let agent = self.handler.tasks.agent_for(caller, &request.tenant).await?;
        let Some(extended) = agent.description.extended.clone() else {
            return Err(Kind::UnsupportedOperation.because("this agent has no extended card"));
        };
        let public = AgentCard::clone(&*agent.description.latest_card().await?);
        let card =
            AgentCard { capabilities: public.capabilities.clone(), ..overlay(public, extended) };
        let form = CardForm { with_grpc: true, with_older };
        self.finish(&agent, fill_skills(card), &parse(&caller.base_url)?, form)
    }

    fn finish(
        &self,
        agent: &ServedAgent,
        mut card: AgentCard,
        base: &Url,
        form: CardForm,
    ) -> Result<AgentCard> {
        let host = base.host_str();
        let port = base.port_or_known_default();
        let grpc = format!("{}:{}", host.unwrap_or_default(), port.unwrap_or_default());
        let http = base.as_str().trim_end_matches('/');
        let interface = |binding: &CardBinding| {
            let (binding, url) = match binding {
                CardBinding::JsonRpc => ("JSONRPC", http),
                CardBinding::Rest => ("HTTP+JSON", http),
                CardBinding::Grpc => ("GRPC", form.with_grpc.then_some(&*grpc)?),
            };
            Some(AgentInterface {
                url: url.into(),
                protocol_binding: binding.into(),
                tenant: agent.name.to_string(),
                protocol_version: proto::VERSION.into(),
            })
        };
        card.supported_interfaces = self.publisher.bindings.iter().filter_map(interface).collect();
        if card.supported_interfaces.is_empty() {
            return Err(Kind::NoSuchMethod.because("this server's cards list only gRPC"));
        }
        // The card without gRPC is for Google ADK, which keeps only the last chunk of a streamed artifact.
        if !form.with_grpc {
            card.capabilities.get_or_insert_default().streaming = Some(false);
        }
        if form.with_older {
            self.older.prepare_card(&mut card);
        }
        card.security_schemes = self.handler.authenticator.declared();
        let alone = |name: &String| SecurityRequirement {
            schemes: [(name.clone(), StringList::default())].into(),
        };
        card.security_requirements = card.security_schemes.keys().map(alone).collect();
        // An upstream agent's skills may name security schemes that this server does not have.
        for skill in &mut card.skills {
            skill.security_requirements.clear();
        }
        #[cfg(feature = "jwt")]
        if let Some(key) = &self.publisher.key {
            card.signatures = vec![key.sign(&card).map_err(Error::internal)?];
        }
        Ok(card)
    }
}
