//! One of the server's agents, and what it declares about itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tonic::async_trait;

use super::card::{CardForm, Published};
use super::{SEQUENCE_EXTENSION, modes};
use crate::auth::AllowedCallers;
use crate::basics::supervise::catch_panic;
use crate::error::{BoxError, Kind, Result, chain};
use crate::proto::{AgentCapabilities, AgentCard, AgentExtension, AgentSkill, Message};
use crate::runtime::{AgentRunner, Callee};

/// How long an agent may take to give its card, which covers the cold start of an upstream.
const CARD_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a call that can do without the card, or with an older one, waits for it.
const SHORT_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Tenant {
    pub(super) name: Arc<str>,
    pub(crate) runner: Arc<AgentRunner>,
    pub(super) callers: AllowedCallers,
    /// The card fields that the operator set, which override the agent's own.
    overrides: AgentCard,
    pub(super) extended: Option<AgentCard>,
    /// The card, and when the agent was last asked for it.
    description: OnceCell<Mutex<(Arc<AgentCard>, Instant)>>,
    pub(super) published: Mutex<HashMap<CardForm, Arc<Published>>>,
}

impl Tenant {
    pub(crate) fn new(
        name: &str,
        runner: Arc<AgentRunner>,
        callers: AllowedCallers,
        overrides: AgentCard,
        extended: Option<AgentCard>,
    ) -> Self {
        let description = OnceCell::new();
        let published = Mutex::default();
        Self { name: name.into(), runner, callers, overrides, extended, description, published }
    }

    /// Takes over the card that `earlier` has learned, if the agent and the operator's fields are the same.
    pub(crate) fn keep_card_of(&self, earlier: &Self) {
        let is_same = Arc::ptr_eq(&self.runner.agent, &earlier.runner.agent)
            && (&self.overrides, &self.extended) == (&earlier.overrides, &earlier.extended);
        if let Some(known) = earlier.description.get().filter(|_| is_same) {
            let _ = self.description.set(Mutex::new(known.lock().clone()));
        }
    }

    fn offers(&self, capability: impl Fn(&AgentCapabilities) -> Option<bool>) -> bool {
        self.overrides.capabilities.as_ref().and_then(capability).unwrap_or(true)
    }

    pub(super) fn check_streaming(&self) -> Result<()> {
        let refusal = || {
            Kind::UnsupportedOperation
                .because("this agent does not stream; use SendMessage and GetTask")
        };
        self.offers(|it| it.streaming).then_some(()).ok_or_else(refusal)
    }

    pub(super) fn check_push(&self) -> Result<()> {
        let refusal =
            || Kind::PushNotSupported.because("this agent does not send push notifications");
        self.offers(|it| it.push_notifications).then_some(()).ok_or_else(refusal)
    }

    /// The card without its addresses, credentials and signature. Calls are checked against it.
    pub(crate) async fn description(self: &Arc<Self>) -> Result<Arc<AgentCard>> {
        if let Some(known) = self.description.get() {
            self.refresh_if_due();
            return Ok(known.lock().0.clone());
        }
        let ask = || async { self.ask().await.map(|card| Mutex::new((card, Instant::now()))) };
        let known = Box::pin(self.in_time(self.description.get_or_try_init(ask))).await?;
        Ok(known.lock().0.clone())
    }

    /// As [`description`](Self::description), but waits briefly for a refresh that is due.
    pub(super) async fn latest_description(self: &Arc<Self>) -> Result<Arc<AgentCard>> {
        if let Some(refresh) = self.refresh_if_due() {
            let _ = timeout(SHORT_WAIT, refresh).await;
        }
        self.description().await
    }

    /// Asks the agent again if its card may have changed. The old card stays in use meanwhile.
    fn refresh_if_due(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        let max_age = self.runner.agent.card_max_age()?;
        let asked = &mut self.description.get()?.lock().1;
        (asked.elapsed() > max_age).then(|| *asked = Instant::now())?;
        let tenant = self.clone();
        Some(tokio::spawn(async move {
            if let Ok(card) = tenant.in_time(tenant.ask()).await
                && let Some(mut known) = tenant.description.get().map(Mutex::lock)
                && known.0 != card
            {
                tracing::info!(tenant = &*tenant.name, "the agent has a new card");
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
        catch_panic(self.runner.agent.card()).await?.map(|own| self.complete(own).into())
    }

    /// Stored tasks stay readable while the agent is away, so this does not fail with it.
    pub(super) async fn extension_uris(self: &Arc<Self>) -> Vec<String> {
        let Ok(Ok(card)) = timeout(SHORT_WAIT, self.description()).await else {
            return vec![SEQUENCE_EXTENSION.into()];
        };
        card.capabilities.iter().flat_map(|it| &it.extensions).map(|it| it.uri.clone()).collect()
    }

    /// Checks a message against the card's required extensions and its input modes.
    pub(super) fn check_message(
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
        match self.runner.agent.judges_input_modes() {
            true if self.overrides.default_input_modes.is_empty() => Ok(()),
            true => modes::check(&self.overrides, &message.parts),
            false => modes::check(card, &message.parts),
        }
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

#[async_trait]
impl Callee for Tenant {
    fn runner(&self) -> &Arc<AgentRunner> {
        &self.runner
    }

    /// A child waits for an agent that is away, so without the card only the operator's fields count.
    async fn check(self: Arc<Self>, caller: &str, message: &Message) -> Result<()> {
        self.callers.check(caller)?;
        let card = match self.runner.agent.judges_input_modes() {
            true => None,
            false => self.description().await.ok(),
        };
        let card = card.unwrap_or_else(|| self.complete(AgentCard::default()).into());
        self.check_message(&card, message, &message.extensions)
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
pub(super) fn fill_skills(mut card: AgentCard) -> AgentCard {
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
pub(super) fn overlay(base: AgentCard, top: AgentCard) -> AgentCard {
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

pub(super) fn or<T: Default + PartialEq>(value: T, fallback: T) -> T {
    if value == T::default() { fallback } else { value }
}
