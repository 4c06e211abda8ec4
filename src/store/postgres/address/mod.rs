//! Where the database is and how to connect to it, from a URL as libpq reads it.

mod passfile;
mod settings;
mod tls;
mod verifier;

use std::fmt;
use std::path::PathBuf;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::settings::Settings;
use self::tls::Tls;
use crate::store::StoreResult;

/// Where Debian's and PostgreSQL's own builds put the server's socket.
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The settings that tokio-postgres reads as libpq does.
const PASSED_ON: [&str; 13] = [
    "user",
    "dbname",
    "options",
    "application_name",
    "hostaddr",
    "port",
    "connect_timeout",
    "tcp_user_timeout",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "channel_binding",
    "load_balance_hosts",
];

#[derive(Clone)]
pub(in crate::store) struct Address {
    config: Config,
    passfile: Option<PathBuf>,
    tls: Tls,
}

impl Address {
    pub(in crate::store) fn parse(url: &str) -> StoreResult<Self> {
        let mut settings = Settings::parse(url)?;
        let passed_on = PASSED_ON.iter().filter_map(|name| {
            let value = settings.take(name)?;
            Some(format!("{name}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC)))
        });
        let mut config: Config =
            format!("postgres://?{}", Vec::from_iter(passed_on).join("&")).parse()?;

        add_hosts(&mut config, settings.take("host"))?;
        if let Some(password) = settings.take_bytes("password") {
            config.password(password);
        }
        let fallback_name = settings.take("fallback_application_name");
        if config.get_application_name().is_none() {
            config.application_name(fallback_name.as_deref().unwrap_or("a2ad"));
        }
        if let Some(count) = settings.take("keepalives_count").filter(|count| count != "0") {
            config.keepalives_retries(count.parse().map_err(|_| "keepalives_count is a number")?);
        }
        config.target_session_attrs(match settings.take("target_session_attrs").as_deref() {
            None | Some("any") => TargetSessionAttrs::Any,
            Some("read-write" | "primary") => TargetSessionAttrs::ReadWrite,
            _ => return Err("a2ad writes: target_session_attrs is any, read-write or primary".into()),
        });

        let mut tls = Tls::take_from(&mut settings)?;
        // libpq ignores sslmode on a Unix socket.
        let is_socket = |host: &Host| matches!(host, Host::Unix(_));
        if config.get_hostaddrs().is_empty() && config.get_hosts().iter().all(is_socket) {
            tls = Tls::disabled();
        }
        config.ssl_mode(tls.ssl_mode());
        if config.get_ssl_mode() != SslMode::Disable {
            config.ssl_negotiation(tls.negotiation());
        }

        let passfile = settings.take("passfile").map(PathBuf::from).or_else(|| in_home(".pgpass"));
        settings.finish()?;
        Ok(Self { config, passfile, tls })
    }

    /// The settings for a new connection, with the password that the password file has now.
    pub(super) fn config(&self) -> Config {
        let mut config = self.config.clone();
        if let (None, Some(file)) = (config.get_password(), &self.passfile) {
            let login = std::env::var("USER").unwrap_or_default();
            let user = self.config.get_user().unwrap_or(&login);
            let (host, port) = self.first_server();
            let wanted = [host, &port.to_string(), self.config.get_dbname().unwrap_or(user), user];
            if let Some(password) = passfile::password(file, wanted) {
                config.password(password);
            }
        }
        config
    }

    /// The connector for a new connection, with the certificates that the files have now.
    pub(super) fn tls(&self) -> StoreResult<MakeRustlsConnect> {
        self.tls.client_config().map(MakeRustlsConnect::new)
    }

    fn first_server(&self) -> (&str, u16) {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => Some(&**name),
            Some(Host::Unix(path)) => path.to_str().filter(|path| !SOCKET_FOLDERS.contains(path)),
            None => None,
        };
        (host.unwrap_or("localhost"), *self.config.get_ports().first().unwrap_or(&5432))
    }
}

fn add_hosts(config: &mut Config, hosts: Option<String>) -> StoreResult<()> {
    let addresses = config.get_hostaddrs().to_vec();
    let hosts: Vec<String> = match hosts {
        Some(hosts) => hosts.split(',').map(String::from).collect(),
        None if addresses.is_empty() => SOCKET_FOLDERS.map(String::from).into(),
        // tokio-postgres starts no TLS without a host.
        None => addresses.iter().map(ToString::to_string).collect(),
    };
    if !addresses.is_empty() && addresses.len() != hosts.len() {
        return Err("give one hostaddr for each host".into());
    }
    if ![0, 1, hosts.len()].contains(&config.get_ports().len()) {
        return Err("give one port, or one for each host".into());
    }
    for host in &hosts {
        if host.starts_with('@') {
            return Err("a socket in the abstract namespace is not supported".into());
        }
        config.host(if host.is_empty() { SOCKET_FOLDERS[0] } else { host });
    }
    Ok(())
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(path))
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, port) = self.first_server();
        let dbname = self.config.get_dbname();
        write!(formatter, "postgres://{host}:{port}/{}", dbname.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_means_what_it_does_to_libpq() {
        for (url, meaning) in [
            ("a:1,[::1],b:3/d", "host=a,::1,b port=1,5432,3 dbname=d"),
            ("/d?host=a,b&port=7", "host=a,b port=7 dbname=d"),
            ("u@a:1/d?host=b&port=2&user=v&dbname=e", "host=b port=2 user=v dbname=e"),
            ("?hostaddr=127.0.0.1", "host=127.0.0.1 hostaddr=127.0.0.1"),
            (":7/d", "host=/var/run/postgresql,/tmp port=7 dbname=d sslmode=disable"),
            ("%2Frun/d?sslmode=verify-full", "host=/run dbname=d sslmode=disable"),
            ("a?ssl=true&keepalives_count=3", "host=a sslmode=require keepalives_retries=3"),
            ("a?requiressl=1&keepalives_retries=3", "host=a sslmode=require keepalives_retries=3"),
            ("a?target_session_attrs=primary", "host=a target_session_attrs=read-write"),
            ("a?options=-c%20x%3D1+2&sslrootcert=", "host=a options='-c x=1+2'"),
            ("a?fallback_application_name=f", "host=a application_name=f"),
            (
                "a?gssencmode=disable&client_encoding=auto&supa=base-pooler.x&pgbouncer=true",
                "host=a",
            ),
        ] {
            let parsed = Address::parse(&format!("postgresql://{url}")).unwrap().config;
            let expected: Config = format!("application_name=a2ad {meaning}").parse().unwrap();
            assert_eq!(parsed, expected, "{url}");
        }
    }
}
