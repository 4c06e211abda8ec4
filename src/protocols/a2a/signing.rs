//! The card's JWS signature (specification 8.4).

use std::fmt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::jwk::{Jwk, ThumbprintHash};
use jsonwebtoken::{Algorithm, EncodingKey};
use serde_json::{Value as Json, json};

use crate::error::{BoxError, SetupError};
use crate::proto::{AgentCard, AgentCardSignature};

/// A private key that signs agent cards.
pub struct SigningKey {
    key: EncodingKey,
    algorithm: Algorithm,
    id: String,
}

impl SigningKey {
    /// Reads a PKCS#8 PEM file that holds a P-256, P-384, RSA or Ed25519 key. Its id is its
    /// RFC 7638 thumbprint.
    pub fn from_pem_file(file: impl AsRef<Path>) -> Result<Self, SetupError> {
        let pem = crate::basics::text_file::read_file(&file)?;
        let candidates = [
            (Algorithm::ES256, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::ES384, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::RS256, EncodingKey::from_rsa_pem(&pem)),
            (Algorithm::EdDSA, EncodingKey::from_ed_pem(&pem)),
        ];
        let usable = |(algorithm, key): (Algorithm, Result<EncodingKey, _>)| {
            let key =
                key.ok().filter(|key| jsonwebtoken::crypto::sign(b"", key, algorithm).is_ok())?;
            let id = Jwk::from_encoding_key(&key, algorithm)
                .ok()?
                .thumbprint(ThumbprintHash::SHA256)
                .ok()?;
            Some(Self { key, algorithm, id })
        };
        candidates.into_iter().find_map(usable).ok_or_else(|| {
            SetupError::new(format!(
                "{} is not a P-256, P-384, RSA or Ed25519 private key in PKCS#8 PEM; `openssl pkey` converts other forms",
                file.as_ref().display()
            ))
        })
    }

    /// Sets the `kid` by which clients look up the public key.
    #[must_use]
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    pub(super) fn sign(&self, card: &AgentCard) -> Result<AgentCardSignature, BoxError> {
        let protected = BASE64
            .encode(json!({"alg": self.algorithm, "kid": self.id, "typ": "JOSE"}).to_string());
        let payload =
            serde_json_canonicalizer::to_vec(&without_empties(serde_json::to_value(card)?))?;
        let input = format!("{protected}.{}", BASE64.encode(payload));
        let signature = jsonwebtoken::crypto::sign(input.as_bytes(), &self.key, self.algorithm)?;
        Ok(AgentCardSignature { protected, signature, header: None })
    }
}

/// Removes empty values at any depth, as both official SDKs do before they verify a signature.
fn without_empties(json: Json) -> Option<Json> {
    let pruned = match json {
        Json::Array(items) => items.into_iter().filter_map(without_empties).collect(),
        Json::Object(fields) => fields
            .into_iter()
            .filter_map(|(key, value)| Some((key, without_empties(value)?)))
            .collect(),
        other => other,
    };
    Some(pruned).filter(|json| ![json!(null), json!(""), json!([]), json!({})].contains(json))
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SigningKey").field("id", &self.id).finish_non_exhaustive()
    }
}
