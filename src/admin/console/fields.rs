//! The named values of a query or a form.

use std::collections::BTreeMap;
use std::str::FromStr;

use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tonic::body::Body;

use crate::admin::Admin;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Kind, Result};

/// The limit for every form that carries no message.
pub(super) const SMALL_FORM_BYTES: usize = 16 << 10;

pub(super) struct Fields(BTreeMap<String, String>);

impl Fields {
    pub(super) fn from_query(head: &Parts) -> Self {
        let query = head.uri.query().unwrap_or_default();
        Self(url::form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    /// Reads a form, which the script sends as a JSON object of strings.
    pub(super) async fn from_body(admin: &Admin, body: Body, limit: usize) -> Result<Self> {
        let read =
            tokio::time::timeout(admin.handler.read_timeout, Limited::new(body, limit).collect())
                .await;
        let bytes = match read {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => {
                return Err(Error::too_large("form", limit));
            }
            Ok(Err(_)) => return Err(Kind::MalformedEnvelope.because("the form was cut short")),
            Err(_) => return Err(Kind::TooSlow.because("the form took too long to arrive")),
        };
        let parsed = compute_if(bytes.len() > HEAVY_BYTES, || serde_json::from_slice(&bytes)).await;
        parsed.map(Self).map_err(|cause| Error::invalid("form", cause))
    }

    /// A field that is missing reads as empty, as one that was left blank does.
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn optional(&self, name: &str) -> Option<&str> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    /// A field that is missing reads as zero.
    pub(super) fn number<T: FromStr + Default>(&self, name: &str) -> Result<T> {
        let parsed = self.optional(name).map_or(Ok(T::default()), str::parse);
        parsed.map_err(|_| Error::invalid(name, "must be a whole number"))
    }
}
