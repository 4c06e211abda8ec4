//! JSON Web Tokens, checked against an issuer's published keys.

use std::path::PathBuf;

use jsonwebtoken::dangerous::insecure_decode_claims;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, Header, Validation, get_current_timestamp};
use serde_json::Value as Json;

use super::Verdict;
use super::jwks::{KeyCache, Keys, Source};
use super::refusal::Refusal;
use crate::basics::net::parse_http_url;
use crate::basics::watched_files::WatchedFiles;
use crate::error::{BoxError, SetupError};
use crate::proto::OpenIdConnectSecurityScheme;
use crate::proto::security_scheme::Scheme;

/// Google's tokens have either of these as their `iss`.
const GOOGLE: [&str; 2] = ["https://accounts.google.com", "accounts.google.com"];

pub(super) struct Issuer {
    name: String,
    audience: String,
    keys: KeySource,
}

pub(super) enum KeySource {
    Remote(KeyCache),
    File(WatchedFiles<Keys>),
}

impl KeySource {
    pub(super) fn remote(issuer: &str, jwks_url: Option<&str>) -> Result<Self, SetupError> {
        let url = |text: &str| {
            parse_http_url(text)
                .ok_or_else(|| SetupError::new(format!("{text:?} is not an http or https URL")))
        };
        let source = match jwks_url {
            Some(jwks) => Source::Jwks(url(jwks)?),
            None => Source::Discovery(url(&format!(
                "{}/.well-known/openid-configuration",
                issuer.trim_end_matches('/')
            ))?),
        };
        KeyCache::new(source).map(Self::Remote)
    }

    pub(super) fn file(file: PathBuf) -> Result<Self, SetupError> {
        let name = file.display().to_string();
        let parse = |files: &[Vec<u8>]| Ok(Keys::parse(&files.concat())?);
        let keys = WatchedFiles::new("issuer's keys", vec![file], parse)?;
        // An empty set is refused only at startup. Later it may be emptied to withdraw the last key.
        if keys.current().is_empty() {
            return Err(SetupError::new(format!("{name} holds no public key for signatures")));
        }
        Ok(Self::File(keys))
    }
}

/// Whether the `exp` of a token that was verified earlier has passed. There is no leeway here.
pub(super) fn has_expired(token: &str) -> bool {
    let claims = insecure_decode_claims::<Json>(token).unwrap_or_default();
    claims["exp"].as_f64().is_some_and(|expiry| expiry < get_current_timestamp() as f64)
}

impl Issuer {
    pub(super) fn new(name: &str, audience: &str, keys: KeySource) -> Result<Self, SetupError> {
        if name.is_empty() || name.contains('#') || audience.is_empty() {
            return Err(SetupError::new("tokens need an audience, and an issuer without `#`"));
        }
        Ok(Self { name: name.into(), audience: audience.into(), keys })
    }

    pub(super) fn declared(&self) -> Option<Scheme> {
        let KeySource::Remote(cache) = &self.keys else { return None };
        let Source::Discovery(url) = cache.source() else { return None };
        let scheme = OpenIdConnectSecurityScheme {
            open_id_connect_url: url.to_string(),
            ..Default::default()
        };
        Some(Scheme::OpenIdConnectSecurityScheme(scheme))
    }

    pub(super) async fn identify(&self, token: &str) -> Result<Verdict, BoxError> {
        let Ok(header) = jsonwebtoken::decode_header(token) else { return Ok(Verdict::NotMine) };
        if AlgorithmFamily::Hmac.algorithms().contains(&header.alg) {
            let cause =
                "the token is signed with a shared secret; have the issuer use RS256 or ES256";
            return Ok(Verdict::Refused(cause.into()));
        }
        let keys = match &self.keys {
            KeySource::Remote(cache) => cache.keys_for(&header).await?,
            KeySource::File(file) => file.current(),
        };
        let caller = self.verify(token, &header, &keys).and_then(|claims| self.caller(&claims));
        Ok(caller.map_or_else(Verdict::Refused, Verdict::Caller))
    }

    fn verify(&self, token: &str, header: &Header, keys: &Keys) -> Result<Json, Refusal> {
        let mut rules = Validation::new(header.alg);
        // Some issuers, such as Auth0, end their name with a slash that operators leave out.
        let bare = self.name.strip_suffix('/').unwrap_or(&self.name);
        let slashed = format!("{bare}/");
        let mut spellings = vec![bare, &slashed];
        if GOOGLE.contains(&bare) {
            spellings.extend(GOOGLE);
        }
        rules.set_issuer(&spellings);
        rules.set_audience(&[&self.audience]);
        rules.set_required_spec_claims(&["exp", "iss", "sub"]);
        rules.validate_nbf = true;

        // Claims are checked after the signature, so only what the issuer wrote is quoted.
        let quoting = |cause, claim: &str| {
            Refusal::quoting(
                cause,
                &insecure_decode_claims::<Json>(token).unwrap_or_default()[claim],
            )
        };
        let mut cause = "the issuer publishes no key that fits the token's kid and alg; check --jwt-issuer, and --jwks-url or --jwks-file";
        for key in keys.fitting(header) {
            let error = match jsonwebtoken::decode(token, key, &rules) {
                Ok(verified) => return Ok(verified.claims),
                Err(error) => error.into_kind(),
            };
            return Err(match error {
                ErrorKind::InvalidIssuer => {
                    quoting("the token's iss is not the value of --jwt-issuer", "iss")
                }
                ErrorKind::InvalidAudience => {
                    quoting("the token's aud lacks the value of --jwt-audience", "aud")
                }
                ErrorKind::ExpiredSignature => quoting("the token's exp has passed", "exp"),
                ErrorKind::ImmatureSignature => quoting("the token's nbf is yet to come", "nbf"),
                ErrorKind::MissingRequiredClaim(claim) | ErrorKind::InvalidClaimFormat(claim) => {
                    Refusal::quoting("a claim of the token is missing or malformed", claim)
                }
                _ => {
                    cause = "the token is malformed, or its signature is not the issuer's";
                    continue;
                }
            });
        }
        Err(cause.into())
    }

    fn caller(&self, claims: &Json) -> Result<String, Refusal> {
        // Amazon Cognito's access tokens have no audience, and name the application in `client_id`.
        if claims["aud"].is_null() && claims["client_id"] != *self.audience {
            let cause =
                "the token has no aud, and its client_id is not the value of --jwt-audience";
            return Err(Refusal::quoting(cause, &claims["client_id"]));
        }
        let subject = claims["sub"].as_str().filter(|subject| !subject.is_empty());
        Ok(format!("{}#{}", self.name, subject.ok_or("the token's sub is empty")?))
    }
}
