//! The server's settings. Each is a flag, an `A2AD_*` variable and a config key of the same name.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use a2ad::{Auth, BoxError, Builder, SigningKey, Tls};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::agent::{AgentSettings, callers};
use super::values::{address, duration, size};

#[derive(Args)]
pub(super) struct ServerSettings {
    /// A TOML file of settings and agents; flags and variables win over it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// The address for all three bindings
    #[arg(long, value_name = "HOST:PORT", value_parser = address, default_value = "127.0.0.1:50051")]
    pub(super) listen: SocketAddr,
    /// Where tasks are kept: sqlite:PATH, memory or a postgres:// URL
    #[arg(long, default_value = "sqlite:a2ad.db")]
    pub(super) store: String,
    /// The URL that cards give out, when clients come through a proxy
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// The interfaces that cards list, in order [default: jsonrpc,rest,grpc]
    #[arg(long, value_name = "BINDING", value_delimiter = ',')]
    card_bindings: Vec<String>,
    /// Refuse A2A 0.3, and leave its fields out of cards
    #[arg(long, value_parser = BoolishValueParser::new())]
    without_v0_3: bool,
    /// How long running turns may take to finish at shutdown [default: 25s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    drain: Option<Duration>,
    /// How long to go on taking work after SIGTERM, while /readyz fails [default: 0s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    drain_delay: Option<Duration>,
    /// How long a silent replica or worker keeps its work [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    lease: Option<Duration>,
    /// Give a repeated message the same task or reply, and run the agent once [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    dedupe: Option<bool>,
    /// How long a repeated message is recognised, and no longer than --retain [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    dedupe_window: Option<Duration>,
    /// Remove tasks this long after they end [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    retain: Option<Duration>,
    /// Loopback, private or link-local targets that webhooks may reach
    #[arg(long, value_name = "HOST|CIDR", value_delimiter = ',')]
    push_allow: Vec<String>,
    /// How often a delivery is tried before its webhook is given up [default: for 3 days]
    #[arg(long, value_name = "N")]
    push_attempts: Option<u32>,

    #[command(flatten, next_help_heading = "Agent (the demo agent if none is named)")]
    pub(super) agent: AgentSettings,
    #[command(flatten, next_help_heading = "Security")]
    pub(super) security: Security,
    #[command(flatten, next_help_heading = "Limits")]
    limits: Limits,

    /// An address for the console, and for commands such as `a2ad tasks` [default: none]
    #[arg(long, value_name = "HOST:PORT", value_parser = address, help_heading = "Operating")]
    admin_listen: Option<SocketAddr>,
    /// The callers, such as key:root, that may use --admin-listen
    #[arg(long, value_name = "CALLER", value_delimiter = ',', help_heading = "Operating")]
    operator: Vec<String>,

    /// The form of the log on stderr; RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Observability")]
    pub(super) log_format: LogFormat,
    /// An address for Prometheus metrics
    #[arg(long, value_name = "HOST:PORT", value_parser = address, help_heading = "Observability")]
    pub(super) metrics_listen: Option<SocketAddr>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub(super) struct Security {
    /// A file of `caller key` lines
    #[arg(long, value_name = "FILE")]
    api_keys: Option<PathBuf>,
    /// Accept JSON Web Tokens from this issuer
    #[arg(long, value_name = "URL")]
    jwt_issuer: Option<String>,
    /// The audience that tokens must name
    #[arg(long, value_name = "NAME")]
    jwt_audience: Option<String>,
    /// The issuer's keys [default: by OpenID Connect discovery]
    #[arg(long, value_name = "URL")]
    jwks_url: Option<String>,
    /// A file of the issuer's keys, in place of fetching them
    #[arg(long, value_name = "FILE")]
    jwks_file: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    pub(super) tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Accept client certificates from these PEM authorities
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// The header in which a sidecar names the caller
    #[arg(long, value_name = "NAME")]
    trust_header: Option<String>,
    /// The addresses that --trust-header is believed from
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    trust_peer: Vec<String>,
    /// Listen beyond loopback without authentication
    #[arg(long, value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    /// Callers that may name a user in A2A-On-Behalf-Of, such as key:backend
    #[arg(long, value_name = "CALLER", value_delimiter = ',')]
    may_act_for: Vec<String>,
    /// Origins whose web pages may call the server
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Sign the cards with this PKCS#8 PEM key
    #[arg(long, value_name = "FILE")]
    signing_key: Option<PathBuf>,
    /// The signing key's id [default: its thumbprint]
    #[arg(long, value_name = "KID")]
    signing_key_id: Option<String>,
}

#[derive(Args)]
struct Limits {
    /// The largest request, and the largest event from an agent [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_request_size: Option<usize>,
    /// The largest task, counting all its events [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_task_size: Option<usize>,
    /// The memory that calls and turns may hold at once [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_budget: Option<usize>,
    /// Show an artifact's text or file as a link if it is larger than this [default: never]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    inline_limit: Option<usize>,
    /// The most connections at once [default: 10000]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    /// The most calls and streams at once on one HTTP/2 connection [default: 1024]
    #[arg(long, value_name = "N")]
    max_connection_streams: Option<u32>,
    /// Ask clients to reconnect after about this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_connection_age: Option<Duration>,
    /// How long a handshake, headers or a body may take [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    read_timeout: Option<Duration>,
    /// Calls a second for each caller [default: no limit]
    #[arg(long, value_name = "N")]
    caller_rate: Option<u32>,
    /// Running and queued tasks for each caller [default: no limit]
    #[arg(long, value_name = "N")]
    caller_tasks: Option<usize>,
    /// Open streams for each caller [default: no limit]
    #[arg(long, value_name = "N")]
    caller_streams: Option<usize>,
    /// Unfinished webhooks for each caller [default: 10000]
    #[arg(long, value_name = "N")]
    caller_webhooks: Option<usize>,
}

/// Calls the builder's method of the same name for each setting that was given.
macro_rules! pass {
    ($builder:ident, $from:expr, $($setting:ident),*) => {
        $(for value in Vec::from_iter($from.$setting.clone()) {
            $builder = $builder.$setting(value);
        })*
    };
}
pub(super) use pass;

impl ServerSettings {
    pub(super) fn apply(&self, mut builder: Builder) -> Result<Builder, BoxError> {
        builder = builder.storage(self.store.parse()?);
        builder = match (self.dedupe, self.dedupe_window) {
            (Some(false), Some(_)) => return Err("dedupe-window has no use with dedupe off".into()),
            (Some(false), None) => builder.without_dedupe(),
            (_, Some(window)) => builder.dedupe(window),
            (_, None) => builder,
        };
        if !self.card_bindings.is_empty() {
            builder = builder.card_bindings(&self.card_bindings);
        }
        if self.without_v0_3 {
            builder = builder.without_v0_3();
        }
        pass!(
            builder,
            self,
            public_url,
            drain,
            drain_delay,
            lease,
            retain,
            push_allow,
            push_attempts
        );
        pass!(
            builder,
            self.limits,
            max_request_size,
            max_task_size,
            memory_budget,
            inline_limit,
            max_connections,
            max_connection_streams,
            max_connection_age,
            read_timeout
        );
        builder = self.apply_caller_limits(builder);
        pass!(builder, self, admin_listen);
        self.security.apply(callers(&self.operator).into_iter().fold(builder, Builder::operator))
    }

    pub(super) fn apply_caller_limits(&self, mut builder: Builder) -> Builder {
        pass!(builder, self.limits, caller_rate, caller_tasks, caller_streams, caller_webhooks);
        builder
    }
}

impl Security {
    /// Whether any of its files can be read only once.
    pub(super) fn has_pipes(&self) -> bool {
        let files = [
            &self.api_keys,
            &self.jwks_file,
            &self.tls_cert,
            &self.tls_key,
            &self.tls_client_ca,
            &self.signing_key,
        ];
        files.into_iter().flatten().any(|file| file.exists() && !file.is_file() && !file.is_dir())
    }

    pub(super) fn takes_tokens(&self) -> bool {
        self.api_keys.is_some() || self.jwt_issuer.is_some()
    }

    pub(super) fn add_back_ends(&self, builder: Builder) -> Builder {
        callers(&self.may_act_for).into_iter().fold(builder, Builder::may_act_for)
    }

    fn apply(&self, mut builder: Builder) -> Result<Builder, BoxError> {
        builder = self.add_back_ends(builder);
        pass!(builder, self, allow_origin);
        if self.allow_anonymous {
            builder = builder.allow_anonymous();
        }
        if let Some(file) = &self.api_keys {
            builder = builder.auth(Auth::api_keys(file)?);
        }
        builder = match (&self.jwt_issuer, &self.jwt_audience, &self.jwks_url, &self.jwks_file) {
            (_, _, Some(_), Some(_)) => {
                return Err("give --jwks-url or --jwks-file, not both".into());
            }
            (Some(issuer), Some(audience), url, None) => {
                builder.auth(Auth::jwt(issuer, audience, url.as_deref())?)
            }
            (Some(issuer), Some(audience), None, Some(file)) => {
                builder.auth(Auth::jwt_with_key_file(issuer, audience, file)?)
            }
            (None, None, None, None) => builder,
            _ => return Err("tokens need both --jwt-issuer and --jwt-audience".into()),
        };
        builder = match (&self.trust_header, self.trust_peer.is_empty()) {
            (Some(header), false) => builder.auth(Auth::trusted_header(header, &self.trust_peer)?),
            (None, true) => builder,
            _ => return Err("--trust-header and --trust-peer go together".into()),
        };
        builder = match (&self.tls_cert, &self.tls_key, &self.tls_client_ca) {
            (Some(certificate), Some(key), None) => builder.tls(Tls::new(certificate, key)?),
            (Some(certificate), Some(key), Some(ca)) => {
                builder.tls(Tls::mutual(certificate, key, ca)?)
            }
            (None, None, None) => builder,
            _ => return Err("TLS needs both --tls-cert and --tls-key".into()),
        };
        Ok(match (&self.signing_key, &self.signing_key_id) {
            (Some(file), None) => builder.signing_key(SigningKey::from_pem_file(file)?),
            (Some(file), Some(id)) => {
                builder.signing_key(SigningKey::from_pem_file(file)?.with_id(id))
            }
            (None, None) => builder,
            (None, Some(_)) => return Err("--signing-key-id needs --signing-key".into()),
        })
    }
}
