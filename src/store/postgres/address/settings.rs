//! The settings in a URL, by libpq's syntax, and the variables that stand in for missing ones.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;

use percent_encoding::percent_decode_str;

use crate::store::StoreResult;

const VARIABLES: [(&str, &str); 22] = [
    ("service", "PGSERVICE"),
    ("application_name", "PGAPPNAME"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("gssencmode", "PGGSSENCMODE"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslkey", "PGSSLKEY"),
    ("sslsni", "PGSSLSNI"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
];

/// These choose the store. They may be meant for an agent's program, which shares our environment,
/// so they apply only to a URL that names neither a host nor a database.
const LOCATION_VARIABLES: [(&str, &str); 7] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("options", "PGOPTIONS"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];

/// Values by name. No error quotes a value, since a mistyped URL can put a password in any of them.
#[derive(Default)]
pub(super) struct Settings(BTreeMap<String, Vec<u8>>);

impl Settings {
    pub(super) fn parse(url: &str) -> StoreResult<Self> {
        let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
        let rest = rest.ok_or("it must start with postgres://")?;
        // As in libpq, a password may hold a bare `?`.
        let (login, rest) =
            rest.split_once('@').filter(|(login, _)| !login.contains('/')).unwrap_or(("", rest));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        if place.contains('@') {
            // Otherwise the end of the password would be mistaken for the host, and be logged.
            return Err("in a user, password or database name, write @ as %40 and / as %2F".into());
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (servers, dbname) = place.split_once('/').unwrap_or((place, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) =
            servers.split(',').map(host_and_port).collect::<StoreResult<_>>()?;

        let mut settings = Self::parse_query(query)?;
        for (name, value) in [
            ("user", user),
            ("password", password),
            ("host", &hosts.join(",")),
            ("port", &ports.join(",")),
            ("dbname", dbname),
        ] {
            if !value.is_empty() {
                settings.0.entry(name.into()).or_insert(percent_decode_str(value).collect());
            }
        }
        if !["host", "hostaddr", "dbname"].iter().any(|name| settings.0.contains_key(*name)) {
            settings.fill_from(&LOCATION_VARIABLES);
        }
        settings.fill_from(&VARIABLES);
        // As in libpq, this older variable counts only where nothing else gives the mode.
        if std::env::var("PGREQUIRESSL").is_ok_and(|value| value.starts_with('1')) {
            settings.0.entry("sslmode".into()).or_insert("require".into());
        }
        Ok(settings)
    }

    fn parse_query(query: &str) -> StoreResult<Self> {
        let mut settings = Self::default();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair
                .split_once('=')
                .ok_or("each parameter needs a value; in a value, write & as %26")?;
            let name = percent_decode_str(name).decode_utf8_lossy();
            let (name, value) = match (&*name, value) {
                ("ssl", "true") | ("requiressl", "1") => ("sslmode", "require"),
                ("requiressl", "0") => ("sslmode", "prefer"),
                ("keepalives_retries", _) => ("keepalives_count", value),
                other => other,
            };
            let earlier = settings.0.insert(name.into(), percent_decode_str(value).collect());
            // libpq would keep only the last, and so leave out a server that was meant to be used.
            if earlier.is_some() && matches!(name, "host" | "hostaddr" | "port") {
                return Err(format!("{name} is repeated; write one list, as {name}=A,B").into());
            }
        }
        Ok(settings)
    }

    fn fill_from(&mut self, variables: &[(&str, &str)]) {
        for &(name, variable) in variables {
            if let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) {
                self.0.entry(name.into()).or_insert(value.into_vec());
            }
        }
    }

    /// Removes a setting. An empty one means the default.
    pub(super) fn take_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        self.0.remove(name).filter(|value| !value.is_empty())
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.take_bytes(name).map(|value| String::from_utf8_lossy(&value).into_owned())
    }

    /// Fails unless every setting that is left can safely be ignored.
    pub(super) fn finish(self) -> StoreResult<()> {
        for (name, value) in &self.0 {
            let advice = match (&**name, &**value) {
                // These ask for what a2ad does anyway, or tune what it never uses.
                (_, b"")
                | ("client_encoding" | "sslcompression" | "sslpassword", _)
                | ("krbsrvname" | "gsslib" | "gssdelegation" | "max_protocol_version", _)
                | ("min_protocol_version", b"3.0")
                | ("gssencmode", b"disable" | b"prefer")
                | ("replication", b"0" | b"false" | b"no" | b"off") => continue,
                // Hosted providers add these for other drivers' pools.
                ("pgbouncer" | "supa" | "workaround" | "connection_limit" | "pool_timeout", _) => {
                    continue;
                }
                ("gssencmode", _) => "a2ad has no GSSAPI, so use sslmode=verify-full",
                ("require_auth", _) => "to insist on SCRAM, use channel_binding=require",
                ("requirepeer", _) => "keep the socket in a folder that only the server can write",
                ("service", _) => "put the service's settings in the URL",
                ("sslcrldir", _) => "put the lists in one file, and give it as sslcrl",
                ("search_path" | "schema" | "currentSchema", _) => {
                    "write options=-csearch_path%3DSCHEMA"
                }
                _ => "check its spelling, or leave it out",
            };
            let origin = match VARIABLES.iter().find(|(setting, _)| setting == name) {
                Some((_, variable)) if std::env::var_os(variable).is_some() => {
                    format!("; to keep {variable} from applying to a2ad, add `{name}=` to the URL")
                }
                _ => String::new(),
            };
            return Err(format!("the parameter {name:?} is not supported: {advice}{origin}").into());
        }
        Ok(())
    }
}

fn host_and_port(server: &str) -> StoreResult<(&str, &str)> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    let parts = bracketed.split_once("]:").or(bracketed.strip_suffix(']').map(|host| (host, "")));
    Ok(parts.ok_or("write an IPv6 address as [ADDRESS] or [ADDRESS]:PORT")?)
}
