//! A2A 0.3, which is served over JSON-RPC alone, as a translation to and from 1.0.
//!
//! The rewriting of messages and tasks is in `proto::v0_3`, since the printer of large tasks and the
//! upstream agent need it too.

mod card;
mod methods;

use futures_util::StreamExt;
use http::HeaderName;
use serde_json::Value as Json;

use super::a2a::{OlderMethod, OlderVersion};
use crate::error::{Error, Kind, Result};
use crate::proto::v0_3::downgrade::Downgrade;
use crate::proto::v0_3::{is_its_version, upgrade};
use crate::proto::{AgentCard, is_our_version};
use crate::push::{WebhookBody, WebhookEncoder};
use crate::task::WebhookDialect;
use crate::tasks::WebhookStyle;
use crate::transport::response::PLAIN_JSON;

pub(super) const WEBHOOK_ENCODER: WebhookEncoder = WebhookEncoder {
    media_type: PLAIN_JSON,
    body: WebhookBody::Task(|task| task.into_json(Some(Downgrade::default())).boxed()),
};

const WEBHOOK_STYLE: WebhookStyle = WebhookStyle {
    dialect: WebhookDialect::A2aV0_3,
    field: "configuration.pushNotificationConfig",
    takes_task_id: true,
};

static EXTENSIONS: HeaderName = HeaderName::from_static("x-a2a-extensions");

const UNKNOWN_VERSION: &str =
    "that A2A-Version is not supported; this server speaks 1.0, and 0.3 over JSON-RPC";
const ONLY_JSON_RPC: &str =
    "this server speaks A2A 0.3 only over JSON-RPC; use that binding, or upgrade the client to 1.0";

pub(super) struct Version {
    /// A version that is turned off still knows its requests, so that it can say why they are refused.
    pub(super) is_served: bool,
}

impl Version {
    /// A refusal that gives `advice`, unless the version is turned off.
    fn refusal(&self, advice: &str) -> Error {
        Kind::VersionNotSupported.because(match self.is_served {
            true => advice,
            false => "that version of A2A is not supported; this server speaks only 1.0",
        })
    }
}

impl OlderVersion for Version {
    fn method(&self, name: &str, id: &Json, params: &Json) -> Option<OlderMethod> {
        methods::named(name, id, params)
    }

    fn check_served(&self) -> Result<()> {
        if self.is_served {
            return Ok(());
        }
        Err(Kind::VersionNotSupported
            .because("this server has A2A 0.3 turned off; upgrade the client to 1.0"))
    }

    fn check_version(&self, named: &str) -> Result<()> {
        if is_its_version(named) {
            return Ok(());
        }
        Err(self.refusal(match is_our_version(named) {
            true => "A2A-Version is 1.0, but the method has its name from 0.3",
            false => UNKNOWN_VERSION,
        }))
    }

    fn refuse_version(&self, named: &str) -> Error {
        self.refusal(match is_its_version(named) {
            true => "A2A-Version is 0.3, which is served only by that version's JSON-RPC methods",
            false => UNKNOWN_VERSION,
        })
    }

    fn refuse_path(&self, path: &[&str]) -> Option<Error> {
        match path {
            ["v1", ..] => Some(self.refusal(ONLY_JSON_RPC)),
            _ => None,
        }
    }

    fn refuse_service(&self, name: &str) -> Option<Error> {
        match name {
            "a2a.v1.A2AService" => Some(self.refusal(ONLY_JSON_RPC)),
            _ => None,
        }
    }

    fn extensions_header(&self) -> &'static HeaderName {
        &EXTENSIONS
    }

    fn upgrade_configuration(&self, configuration: &mut Json) {
        upgrade::configuration(configuration);
    }

    /// The clients of 0.3 name no version, so only one that names 1.x is known to read 1.0's card.
    fn shares_card(&self, named: Option<&str>) -> bool {
        self.is_served && named.is_none_or(|named| named.trim().split('.').next() != Some("1"))
    }

    fn prepare_card(&self, card: &mut AgentCard) {
        card::repeat_modes(card);
    }

    fn add_card_fields(&self, card: &mut Json) {
        card::add_fields(card);
    }
}
