//! Identifies callers. A caller's name starts with its scheme, so two schemes' names never collide.

mod access;
mod allowed;
mod back_ends;
#[cfg(feature = "jwt")]
mod jwks;
#[cfg(feature = "jwt")]
mod jwt;
mod keys;
mod names;
mod proxy;
mod refusal;
mod users;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use http::{HeaderMap, header};

pub(crate) use self::access::{Access, Credentials};
pub(crate) use self::allowed::AllowedCallers;
#[cfg(feature = "admin")]
pub(crate) use self::names::strip_scheme;
use self::names::{PREFIXES, is_usable};
pub(crate) use self::names::{check_entry, check_entry_or_user, entries_matching, is_listed};
use self::refusal::{Refusal, Warnings};
pub(crate) use self::users::credentials_owner;
#[cfg(feature = "admin")]
pub(crate) use self::users::{check_user, split_user};
use crate::error::{BoxError, Error, Kind, Result, SetupError, chain};
use crate::proto::security_scheme::Scheme as Declared;
use crate::proto::{
    ApiKeySecurityScheme, HttpAuthSecurityScheme, MutualTlsSecurityScheme, SecurityScheme,
};

const API_KEY: &str = "x-api-key";

/// The connection that a request came over.
#[derive(Clone, Default)]
pub(crate) struct Peer {
    pub(crate) remote: Option<SocketAddr>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) tls: bool,
    /// Gives the name in a verified client certificate, for as long as its authority is trusted.
    pub(crate) certificate: Option<CertificateName>,
    /// The connection limit, if this connection is past it.
    pub(crate) over_limit: Option<usize>,
}

pub(crate) type CertificateName = Arc<dyn Fn() -> Option<String> + Send + Sync>;

type IdentifyFn =
    Box<dyn Fn(HeaderMap) -> BoxFuture<'static, Result<Option<String>, BoxError>> + Send + Sync>;

/// One way for callers to say who they are. A server may have several.
pub struct Auth(Scheme);

enum Scheme {
    Keys(keys::Keys),
    #[cfg(feature = "jwt")]
    Jwt(Box<jwt::Issuer>),
    Custom(Box<SecurityScheme>, IdentifyFn),
    Proxy(proxy::Proxy),
    Certificate,
}

/// What one scheme makes of a request.
enum Verdict {
    Caller(String),
    Refused(Refusal),
    /// The request has no credentials of this scheme's kind.
    NotMine,
}

impl Auth {
    /// Keys from a file of `caller key` lines, sent as a Bearer token or as `X-API-Key`.
    /// The file is read again when it changes. Callers are named `key:CALLER`.
    pub fn api_keys(file: impl Into<PathBuf>) -> Result<Self, SetupError> {
        keys::Keys::new(file.into()).map(|keys| Self(Scheme::Keys(keys)))
    }

    /// Bearer tokens that `issuer` signed for `audience`. Its keys come from `jwks_url`, or else
    /// by OpenID Connect discovery. Callers are named `jwt:ISSUER#SUBJECT`.
    #[cfg(feature = "jwt")]
    pub fn jwt(issuer: &str, audience: &str, jwks_url: Option<&str>) -> Result<Self, SetupError> {
        let keys = jwt::KeySource::remote(issuer, jwks_url)?;
        Ok(Self(Scheme::Jwt(Box::new(jwt::Issuer::new(issuer, audience, keys)?))))
    }

    /// As [`jwt`](Self::jwt), with the issuer's keys in a JWKS file, which is read again when it changes.
    #[cfg(feature = "jwt")]
    pub fn jwt_with_key_file(
        issuer: &str,
        audience: &str,
        file: impl Into<PathBuf>,
    ) -> Result<Self, SetupError> {
        let keys = jwt::KeySource::file(file.into())?;
        Ok(Self(Scheme::Jwt(Box::new(jwt::Issuer::new(issuer, audience, keys)?))))
    }

    /// The identity that a sidecar puts in `header`, believed only on connections from `peers`,
    /// which are addresses or CIDR ranges. Callers are named `header:IDENTITY`. If the server has
    /// another scheme too, an agent serves them only where it [allows](crate::AgentConfig::allow_caller)
    /// their name or `header:*`.
    pub fn trusted_header(
        header: &str,
        peers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SetupError> {
        proxy::Proxy::new(header, peers).map(|proxy| Self(Scheme::Proxy(proxy)))
    }

    /// Your own check of a request's headers, shown in the card as `declared`. It gives the
    /// caller's name, or `None` if it knows no such caller; an error makes the call UNAVAILABLE.
    /// It is asked again every few seconds while a call lasts. Callers are named `custom:NAME`.
    pub fn custom<F>(
        declared: SecurityScheme,
        identify: impl Fn(HeaderMap) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<String>, BoxError>> + Send + 'static,
    {
        Self(Scheme::Custom(
            Box::new(declared),
            Box::new(move |headers| Box::pin(identify(headers))),
        ))
    }
}

impl fmt::Debug for Auth {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Auth({})", self.0.prefix())
    }
}

impl Scheme {
    /// The scheme's index in [`PREFIXES`], which is also the order in which schemes are tried.
    fn rank(&self) -> usize {
        match self {
            Self::Keys(_) => 0,
            #[cfg(feature = "jwt")]
            Self::Jwt(_) => 1,
            Self::Custom(..) => 2,
            Self::Proxy(_) => 3,
            Self::Certificate => 4,
        }
    }

    fn prefix(&self) -> &'static str {
        PREFIXES[self.rank()]
    }

    fn reads_tokens(&self) -> bool {
        matches!(self.prefix(), "key" | "jwt")
    }

    async fn identify(&self, headers: &HeaderMap, peer: &Peer) -> Result<Verdict, BoxError> {
        let named = |name: Option<String>| name.map_or(Verdict::NotMine, Verdict::Caller);
        Ok(match self {
            Self::Keys(keys) => match tokens(headers).find_map(|token| keys.caller(token)) {
                None if tokens(headers).next().is_some() => {
                    Verdict::Refused("the token is not in the file of API keys".into())
                }
                name => named(name),
            },
            #[cfg(feature = "jwt")]
            Self::Jwt(issuer) => match bearer(headers) {
                // The future is boxed, so that other schemes do not pay for the size of a key
                // fetch.
                Some(token) => Box::pin(issuer.identify(token)).await?,
                None => Verdict::NotMine,
            },
            Self::Custom(_, identify) => named(identify(headers.clone()).await?),
            Self::Proxy(proxy) => proxy.identify(headers, peer),
            Self::Certificate => named(peer.certificate.as_ref().and_then(|name| name())),
        })
    }

    fn declared(&self) -> Vec<(&'static str, SecurityScheme)> {
        let named = |name, scheme| (name, SecurityScheme { scheme: Some(scheme) });
        let bearer = |format: &str| {
            let scheme = "Bearer".into();
            let bearer_format = format.into();
            Declared::HttpAuthSecurityScheme(HttpAuthSecurityScheme {
                scheme,
                bearer_format,
                ..Default::default()
            })
        };
        let mtls = |text: &str| {
            Declared::MtlsSecurityScheme(MutualTlsSecurityScheme { description: text.into() })
        };
        match self {
            Self::Keys(_) => {
                let key = ApiKeySecurityScheme {
                    location: "header".into(),
                    name: "X-API-Key".into(),
                    ..Default::default()
                };
                vec![
                    named("apiKey", Declared::ApiKeySecurityScheme(key)),
                    named("bearer", bearer("")),
                ]
            }
            #[cfg(feature = "jwt")]
            Self::Jwt(issuer) => {
                vec![named("jwt", issuer.declared().unwrap_or_else(|| bearer("JWT")))]
            }
            Self::Custom(declared, _) => vec![("custom", (**declared).clone())],
            Self::Proxy(_) => {
                vec![named("mesh", mtls("The workload's identity in the service mesh."))]
            }
            Self::Certificate => vec![named("mtls", mtls("A client certificate."))],
        }
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

fn tokens(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers.get(API_KEY).and_then(|key| key.to_str().ok()).into_iter().chain(bearer(headers))
}

/// All of a server's schemes.
pub(crate) struct Authenticator {
    schemes: Vec<Scheme>,
    anonymous: Arc<str>,
    /// The callers that may act for users.
    back_ends: ArcSwap<Vec<String>>,
    warnings: Warnings,
}

impl Authenticator {
    pub(crate) fn check(auth: &[Auth]) -> Result<(), SetupError> {
        let mut seen = HashSet::new();
        match auth.iter().map(|auth| auth.0.prefix()).find(|prefix| !seen.insert(*prefix)) {
            Some(prefix) => Err(SetupError::new(format!(
                "two ways to authenticate would both name callers {prefix}:…"
            ))),
            None => Ok(()),
        }
    }

    /// The prefixes of the names that a server with these schemes gives to callers.
    pub(crate) fn prefixes_of(auth: &[Auth], client_certificates: bool) -> Vec<&'static str> {
        let certificate = client_certificates.then(|| Scheme::Certificate.prefix());
        auth.iter().map(|auth| auth.0.prefix()).chain(certificate).collect()
    }

    pub(crate) fn prefixes(&self) -> Vec<&'static str> {
        self.schemes.iter().map(Scheme::prefix).collect()
    }

    pub(crate) fn new(auth: Vec<Auth>, client_certificates: bool) -> Self {
        let certificate = client_certificates.then_some(Scheme::Certificate);
        let mut schemes: Vec<_> = auth.into_iter().map(|auth| auth.0).chain(certificate).collect();
        schemes.sort_by_key(Scheme::rank);
        for scheme in &schemes {
            if let Scheme::Proxy(proxy) = scheme {
                proxy.warn_of_risks();
            }
        }
        Self {
            schemes,
            anonymous: "anonymous".into(),
            back_ends: ArcSwap::default(),
            warnings: Warnings::new(),
        }
    }

    /// The callers of an agent that lists these names. Warns if a trusted header makes that surprising.
    pub(crate) fn allowed_callers(&self, tenant: &str, names: Vec<String>) -> AllowedCallers {
        let has_header = self.schemes.iter().any(|scheme| matches!(scheme, Scheme::Proxy(_)));
        let allowed = AllowedCallers::new(names, has_header && self.schemes.len() > 1);
        if let Some(advice) = allowed.header_advice().filter(|_| has_header) {
            tracing::warn!(tenant, "{advice}");
        }
        allowed
    }

    pub(crate) fn declared(&self) -> BTreeMap<String, SecurityScheme> {
        self.schemes
            .iter()
            .flat_map(Scheme::declared)
            .map(|(name, scheme)| (name.into(), scheme))
            .collect()
    }

    /// Names the caller, which is a user if a back end acts for one.
    pub(crate) async fn identify(&self, headers: &HeaderMap, peer: &Peer) -> Result<Arc<str>> {
        let owner = self.check_credentials(headers, peer).await?;
        self.acting_as(owner, headers)
    }

    async fn check_credentials(&self, headers: &HeaderMap, peer: &Peer) -> Result<Arc<str>> {
        if self.schemes.is_empty() {
            return Ok(self.anonymous.clone());
        }
        // A request with a bad token must not fall back to the connection's identity, which is a
        // different caller with different tasks.
        let shows_token =
            self.schemes.iter().any(Scheme::reads_tokens) && tokens(headers).next().is_some();
        let mut refusal = None;
        for scheme in &self.schemes {
            if shows_token && matches!(scheme, Scheme::Proxy(_) | Scheme::Certificate) {
                break;
            }
            let verdict = scheme.identify(headers, peer).await.map_err(|cause| {
                if self.warnings.is_due(scheme.prefix()) {
                    tracing::warn!(cause = chain(&*cause), "cannot check credentials");
                }
                Kind::Unavailable.because("credentials cannot be checked now; try again")
            })?;
            refusal = match verdict {
                Verdict::Caller(name) if is_usable(&name) => {
                    return Ok(format!("{}:{name}", scheme.prefix()).into());
                }
                Verdict::Caller(_) => {
                    Some("the caller's name is empty, too long or holds a control character".into())
                }
                Verdict::Refused(refusal) => Some(refusal),
                Verdict::NotMine => refusal,
            };
        }
        if let Some(refusal) = refusal.or_else(|| self.unrecognized(headers).map(Refusal::from)) {
            self.warnings.refused(refusal);
        }
        Err(unauthenticated())
    }

    /// Keeps the credentials that have identified `caller`.
    pub(crate) fn access(&self, caller: &Arc<str>, headers: &HeaderMap, peer: &Peer) -> Access {
        if self.schemes.is_empty() {
            return Access::default();
        }
        Access::new(caller.clone(), headers.clone(), peer.clone())
    }

    /// Whether credentials still name their caller. They do for as long as they cannot be checked.
    pub(crate) async fn still_accepts(&self, credentials: &Credentials) -> bool {
        let Credentials { caller, headers, peer, .. } = credentials;
        #[cfg(feature = "jwt")]
        if credentials_owner(caller).starts_with("jwt:")
            && bearer(headers).is_some_and(jwt::has_expired)
        {
            return false;
        }
        match self.identify(headers, peer).await {
            Ok(named) => named == *caller,
            Err(error) => error.kind == Kind::Unavailable,
        }
    }

    /// Why no scheme took the request's credentials for its own, if it has any.
    fn unrecognized(&self, headers: &HeaderMap) -> Option<&'static str> {
        if bearer(headers).is_some() && self.schemes.iter().any(Scheme::reads_tokens) {
            return Some("the Bearer token is not a signed JSON Web Token");
        }
        let has_any = headers.contains_key(header::AUTHORIZATION) || headers.contains_key(API_KEY);
        has_any.then_some("no scheme of this server accepts the Authorization or X-API-Key header")
    }
}

fn unauthenticated() -> Error {
    Kind::Unauthenticated
        .because("missing or bad credentials; the agent card lists the accepted kinds")
}
