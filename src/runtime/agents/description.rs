//! What an agent declares about itself, and the checks of a message against that.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::{WorkerHost, modes};
use crate::basics::supervise::catch_panic;
use crate::error::{BoxError, Kind, Result, chain};
use crate::proto::{AgentCapabilities, AgentCard, AgentExtension, AgentSkill, Message};
use crate::runtime::DynAgent;
use crate::store::{Store, Subject};

/// The extension that puts sequence numbers into metadata, under this same key.
pub(crate) const SEQUENCE_EXTENSION: &str = "urn:a2ad:extension:sequence:v1";

/// How long an agent may take to give its card, which covers the cold start of an upstream.
const CARD_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a call that can do without the card, or with an older one, waits for it.
const SHORT_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Description {
    name: Arc<str>,
    agent: Arc<dyn DynAgent>,
    workers: Option<Arc<dyn WorkerHost>>,
    store: Arc<dyn Store>,
    /// The card fields that the operator set, which override the agent's own.
    overrides: AgentCard,
    pub(crate) extended: Option<AgentCard>,
    /// The card, and when the agent was last asked for it.
    known: OnceCell<Mutex<(Arc<AgentCard>, Instant)>>,
    /// The workers' card that this replica last stored for the others.
    stored: Mutex<Option<AgentCard>>,
}

impl Description {
    pub(crate) fn new(
        name: Arc<str>,
        agent: Arc<dyn DynAgent>,
        workers: Option<Arc<dyn WorkerHost>>,
        store: Arc<dyn Store>,
        overrides: AgentCard,
        extended: Option<AgentCard>,
    ) -> Self {
        let known = OnceCell::new();
        Self { name, agent, workers, store, overrides, extended, known, stored: Mutex::default() }
    }

    /// Whether this has the same agent and the same fields from the operator, and so the same card.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.agent, &other.agent)
            && self.overrides == other.overrides
            && self.extended == other.extended
    }

    fn offers(&self, capability: impl Fn(&AgentCapabilities) -> Option<bool>) -> bool {
        self.overrides.capabilities.as_ref().and_then(capability).unwrap_or(true)
    }

    pub(crate) fn check_streaming(&self) -> Result<()> {
        let refusal = || {
            Kind::UnsupportedOperation
                .because("this agent does not stream; use SendMessage and GetTask")
        };
        self.offers(|it| it.streaming).then_some(()).ok_or_else(refusal)
    }

    pub(crate) fn check_push(&self) -> Result<()> {
        let refusal =
            || Kind::PushNotSupported.because("this agent does not send push notifications");
        self.offers(|it| it.push_notifications).then_some(()).ok_or_else(refusal)
    }

    /// The card without its addresses, credentials and signature. Calls are checked against it.
    pub(crate) async fn card(self: &Arc<Self>) -> Result<Arc<AgentCard>> {
        if let Some(known) = self.known.get() {
            self.refresh_if_due();
            return Ok(known.lock().0.clone());
        }
        let ask = || async { self.ask().await.map(|card| Mutex::new((card, Instant::now()))) };
        let known = Box::pin(self.in_time(self.known.get_or_try_init(ask))).await?;
        Ok(known.lock().0.clone())
    }

    /// As [`card`](Self::card), but waits briefly for a refresh that is due.
    pub(crate) async fn latest_card(self: &Arc<Self>) -> Result<Arc<AgentCard>> {
        if let Some(refresh) = self.refresh_if_due() {
            let _ = timeout(SHORT_WAIT, refresh).await;
        }
        self.card().await
    }

    /// Asks the agent again if its card may have changed. The old card stays in use meanwhile.
    fn refresh_if_due(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        let max_age = self.agent.card_max_age()?;
        let asked = &mut self.known.get()?.lock().1;
        if asked.elapsed() <= max_age {
            return None;
        }
        *asked = Instant::now();
        let description = self.clone();
        Some(tokio::spawn(async move {
            if let Ok(card) = description.in_time(description.ask()).await
                && let Some(mut known) = description.known.get().map(Mutex::lock)
                && known.0 != card
            {
                tracing::info!(tenant = &*description.name, "the agent has a new card");
                known.0 = card;
            }
        }))
    }

    /// Limits the wait for the agent's card, and logs a failure.
    async fn in_time<T>(&self, asking: impl Future<Output = Result<T, BoxError>>) -> Result<T> {
        let answer = timeout(CARD_TIMEOUT, asking).await;
        answer.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
            tracing::warn!(
                tenant = &*self.name,
                cause = chain(&*cause),
                "the agent cannot describe itself"
            );
            Kind::Unavailable.because("the agent is unavailable; try again")
        })
    }

    async fn ask(&self) -> Result<Arc<AgentCard>, BoxError> {
        let own = catch_panic(self.agent.card()).await??;
        let Some(host) = &self.workers else { return Ok(self.complete(own).into()) };
        let shared = timeout(SHORT_WAIT, self.share(&**host, &own)).await;
        let shared = shared.unwrap_or_else(|late| Err(late.into())).unwrap_or_else(|cause| {
            tracing::debug!(%cause, "cannot store or read the card of an agent's workers");
            None
        });
        Ok(self.complete(shared.unwrap_or(own)).into())
    }

    /// Stores the card that a worker has brought here. If none is connected, returns the card that a
    /// worker last brought to any replica.
    async fn share(
        &self,
        host: &dyn WorkerHost,
        own: &AgentCard,
    ) -> Result<Option<AgentCard>, BoxError> {
        let subject = Subject::Card(&self.name);
        let is_connected = !host.connected().is_empty();
        let is_declared = is_connected || *own != AgentCard::default();
        if is_declared && self.stored.lock().as_ref() != Some(own) {
            let body = subject.with_checksum(&own.encode_to_vec());
            self.store.status().put_card(&self.name, body).await.map_err(|it| it.to_string())?;
            *self.stored.lock() = Some(own.clone());
        }
        if is_connected {
            return Ok(None);
        }
        let body = self.store.status().card(&self.name).await.map_err(|it| it.to_string())?;
        let Some(body) = body else { return Ok(None) };
        Ok(Some(AgentCard::decode(subject.checked(&body)?)?))
    }

    /// Stored tasks stay readable while the agent is away, so this does not fail with it.
    pub(crate) async fn extension_uris(self: &Arc<Self>) -> Vec<String> {
        let Ok(Ok(card)) = timeout(SHORT_WAIT, self.card()).await else {
            return vec![SEQUENCE_EXTENSION.into()];
        };
        card.capabilities.iter().flat_map(|it| &it.extensions).map(|it| it.uri.clone()).collect()
    }

    /// Checks a message against the card's required extensions and its input modes.
    pub(crate) fn check_message(
        &self,
        card: &AgentCard,
        message: &Message,
        extensions: &[String],
    ) -> Result<()> {
        let mut declared = card.capabilities.iter().flat_map(|it| &it.extensions);
        if let Some(missing) = declared.find(|it| it.required && !extensions.contains(&it.uri)) {
            let refusal = format!(
                "this agent requires the extension {}; name it in A2A-Extensions",
                missing.uri
            );
            return Err(Kind::ExtensionRequired.because(refusal));
        }
        match self.agent.judges_input_modes() {
            true if self.overrides.default_input_modes.is_empty() => Ok(()),
            true => modes::check(&self.overrides, &message.parts),
            false => modes::check(card, &message.parts),
        }
    }

    /// Checks a parent's message. A child waits for an agent that is away, so without the card only the
    /// operator's fields count.
    pub(crate) async fn check_call(self: &Arc<Self>, message: &Message) -> Result<()> {
        let card = match self.agent.judges_input_modes() {
            true => None,
            false => self.card().await.ok(),
        };
        let card = card.unwrap_or_else(|| self.complete(AgentCard::default()).into());
        self.check_message(&card, message, &message.extensions)
    }

    fn complete(&self, own: AgentCard) -> AgentCard {
        let defaults = AgentCard {
            name: if self.name.is_empty() { "a2ad" } else { &self.name }.into(),
            description: "An agent served by a2ad.".into(),
            version: "1.0.0".into(),
            default_input_modes: vec!["*/*".into()],
            default_output_modes: vec!["*/*".into()],
            ..AgentCard::default()
        };
        let mut card = overlay(overlay(defaults, own), self.overrides.clone());
        let mut extensions = card.capabilities.take().unwrap_or_default().extensions;
        extensions.retain(|extension| extension.uri != SEQUENCE_EXTENSION);
        extensions.push(sequence_extension());
        card.capabilities = Some(AgentCapabilities {
            streaming: Some(self.check_streaming().is_ok()),
            push_notifications: Some(self.check_push().is_ok()),
            extended_agent_card: Some(self.extended.is_some()),
            extensions,
        });
        if card.skills.is_empty() {
            let name = card.name.clone();
            let description = card.description.clone();
            card.skills =
                vec![AgentSkill { id: "default".into(), name, description, ..Default::default() }];
        }
        fill_skills(card)
    }
}

fn sequence_extension() -> AgentExtension {
    AgentExtension {
        uri: SEQUENCE_EXTENSION.into(),
        description:
            "Puts each streamed event's sequence number in its metadata, for use as Last-Event-ID."
                .into(),
        ..AgentExtension::default()
    }
}

/// Gives every skill the fields that the protocol requires.
pub(crate) fn fill_skills(mut card: AgentCard) -> AgentCard {
    for skill in &mut card.skills {
        skill.id = or(skill.id.clone(), skill.name.clone());
        skill.name = or(skill.name.clone(), skill.id.clone());
        skill.description = or(skill.description.clone(), skill.name.clone());
        skill.tags = or(skill.tags.clone(), vec![skill.id.clone()]);
    }
    card
}

/// Merges two cards: each descriptive field comes from `top` if it is set there, or else from
/// `base`.
pub(crate) fn overlay(base: AgentCard, top: AgentCard) -> AgentCard {
    let mut capabilities = base.capabilities.unwrap_or_default();
    capabilities.extensions =
        or(top.capabilities.unwrap_or_default().extensions, capabilities.extensions);
    AgentCard {
        name: or(top.name, base.name),
        description: or(top.description, base.description),
        version: or(top.version, base.version),
        provider: top.provider.or(base.provider),
        documentation_url: top.documentation_url.or(base.documentation_url),
        icon_url: top.icon_url.or(base.icon_url),
        default_input_modes: or(top.default_input_modes, base.default_input_modes),
        default_output_modes: or(top.default_output_modes, base.default_output_modes),
        skills: or(top.skills, base.skills),
        capabilities: Some(capabilities),
        ..AgentCard::default()
    }
}

fn or<T: Default + PartialEq>(value: T, fallback: T) -> T {
    if value == T::default() { fallback } else { value }
}
