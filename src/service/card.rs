//! The agent card, built from what is really served.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use http::uri::Authority;
use parking_lot::Mutex;
use prost::Message as _;
use url::Url;

use super::{Call, Service, digest};
use crate::error::{Error, Kind, Result};
use crate::proto::{
    self, AgentCard, AgentInterface, GetExtendedAgentCardRequest, SecurityRequirement, StringList,
    v0_3,
};
use crate::runtime::{ServedAgent, fill_skills, or, overlay};

/// Where a request was sent.
pub(crate) struct Address {
    /// The host and port as the client wrote them.
    pub(crate) named: Option<Authority>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) tls: bool,
}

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
pub(crate) struct CardForm {
    pub(crate) with_grpc: bool,
    /// It also has what the clients that name no version need.
    pub(crate) with_v0_3: bool,
}

/// How the server presents itself in cards.
pub(crate) struct Publisher {
    pub(crate) public_url: Option<Url>,
    pub(crate) bindings: Vec<CardBinding>,
    #[cfg(feature = "jwt")]
    pub(crate) key: Option<super::SigningKey>,
    /// The last card of each agent in each form.
    pub(crate) published: Mutex<HashMap<(Arc<str>, CardForm), Arc<Published>>>,
}

/// A public card, ready to send.
pub(crate) struct Published {
    base: Url,
    description: Arc<AgentCard>,
    pub(crate) json: Bytes,
    pub(crate) etag: String,
    pub(crate) modified: SystemTime,
}

impl Publisher {
    pub(super) fn base(&self, address: &Address) -> Result<Url> {
        if let Some(url) = &self.public_url {
            return Ok(url.clone());
        }
        let named = address.named.as_ref().map(ToString::to_string);
        // A signature must not vouch for a host that the client made up.
        #[cfg(feature = "jwt")]
        let named = named.filter(|_| self.key.is_none());
        let authority =
            named.or_else(|| address.local.map(|local| local.to_string())).unwrap_or_default();
        let scheme = if address.tls { "https" } else { "http" };
        Url::parse(&format!("{scheme}://{authority}"))
            .map_err(|_| Error::invalid("Host", "is not a host and port"))
    }
}

impl Service {
    pub(crate) async fn public_card(
        &self,
        name: &str,
        address: &Address,
        form: CardForm,
    ) -> Result<Arc<Published>> {
        let agent = self.agent(name).map_err(|error| Kind::NoSuchMethod.because(error.message))?;
        let base = self.publisher.base(address)?;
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
        let tag = digest(&[&unsigned, signer.as_bytes(), &[form.with_v0_3.into()]]);
        let etag = format!("W/\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(tag));
        let mut json = serde_json::to_value(&card).map_err(Error::internal)?;
        if form.with_v0_3 {
            v0_3::card::add_fields(&mut json);
        }
        let json = json.to_string().into();
        let modified = SystemTime::now();
        let published = Arc::new(Published { base, description, json, etag, modified });
        self.publisher.published.lock().insert(key, published.clone());
        Ok(published)
    }

    pub(crate) async fn extended_card(
        &self,
        call: &Call,
        request: GetExtendedAgentCardRequest,
    ) -> Result<AgentCard> {
        let agent = self.target(call, &request.tenant).await?.agent;
        let Some(extended) = agent.description.extended.clone() else {
            return Err(Kind::UnsupportedOperation.because("this agent has no extended card"));
        };
        let public = AgentCard::clone(&*agent.description.latest_card().await?);
        let card =
            AgentCard { capabilities: public.capabilities.clone(), ..overlay(public, extended) };
        let form = CardForm { with_grpc: true, with_v0_3: call.options.is_v0_3 };
        self.finish(&agent, fill_skills(card), &self.publisher.base(&call.options.address)?, form)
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
        // fasta2a's client, which names no version, requires each skill to repeat the default modes.
        for skill in card.skills.iter_mut().filter(|_| form.with_v0_3) {
            skill.input_modes =
                or(std::mem::take(&mut skill.input_modes), card.default_input_modes.clone());
            skill.output_modes =
                or(std::mem::take(&mut skill.output_modes), card.default_output_modes.clone());
        }
        card.security_schemes = self.authenticator.declared();
        let alone = |name: &String| SecurityRequirement {
            schemes: [(name.clone(), StringList::default())].into(),
        };
        card.security_requirements = card.security_schemes.keys().map(alone).collect();
        // An upstream agent's skills may name security schemes that this server does not have.
        card.skills.iter_mut().for_each(|skill| skill.security_requirements.clear());
        #[cfg(feature = "jwt")]
        if let Some(key) = &self.publisher.key {
            card.signatures = vec![key.sign(&card).map_err(Error::internal)?];
        }
        Ok(card)
    }
}
