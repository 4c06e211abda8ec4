//! Which addresses a webhook may have, so that callers cannot aim the server at its own network.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

use crate::basics::net::{in_ranges, is_localhost, parse_http_url, parse_range};
use crate::error::{Error, Result, SetupError};

#[derive(Default)]
pub(crate) struct Allowlist {
    names: Vec<String>,
    ranges: Vec<IpNet>,
}

impl Allowlist {
    pub(crate) fn new(allowed: &[String]) -> Result<Self, SetupError> {
        let mut allowlist = Self::default();
        for entry in allowed {
            match (parse_range(entry), Host::parse(entry.trim())) {
                (Some(range), _) => allowlist.ranges.push(range),
                (None, Ok(Host::Domain(name))) if !name.contains('*') => {
                    allowlist.names.push(name.trim_end_matches('.').into())
                }
                _ => {
                    let advice = "is not a host name, an address or a CIDR range; give no scheme, port or wildcard";
                    return Err(SetupError::new(format!(
                        "the allowed webhook target {entry:?} {advice}"
                    )));
                }
            }
        }
        Ok(allowlist)
    }

    /// Checks all that can be checked without DNS. The [`Resolver`] checks a name's addresses
    /// later.
    pub(super) fn check(&self, url: &str) -> Result<Url> {
        let refuse = |problem| Err(Error::invalid("url", problem));
        let Some(url) = parse_http_url(url) else {
            return refuse("must be an http or https URL");
        };
        if !url.username().is_empty() || url.password().is_some() {
            return refuse("must not hold credentials; put them in `authentication`");
        }
        let allowed = match url.host() {
            Some(Host::Ipv4(address)) => self.permits("", address.into()),
            Some(Host::Ipv6(address)) => self.permits("", address.into()),
            Some(Host::Domain(name)) => {
                !is_localhost(name) || self.permits(name, Ipv4Addr::LOCALHOST.into())
            }
            None => false,
        };
        if allowed {
            Ok(url)
        } else {
            refuse(
                "is a loopback, private or link-local target, which the server's --push-allow does not list",
            )
        }
    }

    fn permits(&self, name: &str, address: IpAddr) -> bool {
        let name = name.trim_end_matches('.');
        self.names.iter().any(|known| known == name)
            || in_ranges(&self.ranges, address)
            || is_public(address)
    }
}

fn is_public(address: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| {
        is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
    };
    match address.to_canonical() {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                // Azure's hosts answer their virtual machines at this public address.
                | [168, 63, 129, 16]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
        ),
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 addresses are judged by the IPv4 address in them. Teredo obscures its
            // IPv4 address, and is refused.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            [0x2001, 0, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

/// Checks the addresses that a name resolves to. The client connects to those same addresses, so
/// DNS rebinding cannot get around the check.
pub(super) struct Resolver(pub(super) Arc<Allowlist>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let allowlist = self.0.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> =
                found.filter(|it| allowlist.permits(name.as_str(), it.ip())).collect();
            if allowed.is_empty() {
                return Err(
                    "the name leads only to addresses that --push-allow does not list".into()
                );
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowlist(allowed: &[&str]) -> Allowlist {
        Allowlist::new(&allowed.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn inward_literals_are_refused_however_they_are_spelled() {
        let hosts = "127.0.0.1 127.1 2130706433 0x7f.1 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.0.1 \
                     168.63.129.16 169.254.0.9 100.64.0.1 224.0.0.1 255.255.255.255 localhost LOCALHOST. a.localhost [::1] [::] \
                     [::ffff:10.0.0.1] [fe80::1] [fd00::1] [ff02::1] [64:ff9b::a00:1] [2002:7f00:1::] [::10.0.0.1]";
        for host in hosts.split_whitespace() {
            let refusal = allowlist(&[]).check(&format!("http://{host}/hook")).unwrap_err();
            assert!(refusal.message.contains("--push-allow"), "{host}: {refusal}");
        }
    }

    #[test]
    fn outward_and_listed_targets_pass() {
        for host in
            ["hooks.example", "203.0.113.7", "172.32.0.1", "[2001:db8::1]", "[64:ff9b::cb00:7107]"]
        {
            assert!(allowlist(&[]).check(&format!("https://{host}/hook")).is_ok(), "{host}");
        }
        let listed = allowlist(&["10.0.0.0/8", " ::1", "LocalHost", "Inside.Example."]);
        for host in ["10.9.9.9", "[::ffff:10.0.0.1]", "[::1]", "localhost"] {
            assert!(listed.check(&format!("http://{host}:8080/")).is_ok(), "{host}");
        }
        assert!(listed.check("http://192.168.0.1/").is_err());
        assert!(listed.permits("inside.example", [192, 168, 0, 1].into()));
        assert!(!listed.permits("other.example", [192, 168, 0, 1].into()));
    }

    #[tokio::test]
    async fn a_name_is_judged_by_what_it_resolves_to() {
        let resolve =
            |allowed| Resolver(Arc::new(allowlist(allowed))).resolve("localhost".parse().unwrap());
        assert!(resolve(&[]).await.is_err_and(|error| error.to_string().contains("--push-allow")));
        let addresses: Vec<_> = resolve(&["127.0.0.1"]).await.unwrap().map(|it| it.ip()).collect();
        assert!(!addresses.is_empty() && addresses.iter().all(|it| *it == Ipv4Addr::LOCALHOST));
    }
}
