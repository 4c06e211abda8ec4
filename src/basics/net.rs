//! URLs, hosts and address ranges as operators write them.

use std::net::IpAddr;

use ipnet::IpNet;
#[cfg(any(feature = "jwt", feature = "upstream"))]
use url::Host;
use url::Url;

/// Reads a URL whose scheme is http or https.
pub(crate) fn parse_http_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(is_http)
}

pub(crate) fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Reads a CIDR range, or one address.
pub(crate) fn parse_range(text: &str) -> Option<IpNet> {
    let text = text.trim();
    text.parse()
        .ok()
        .or_else(|| text.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(IpNet::from))
}

pub(crate) fn in_ranges(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address.to_canonical()))
}

pub(crate) fn is_localhost(name: &str) -> bool {
    name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
}

/// Whether a URL leads to this machine, whatever the network looks like.
#[cfg(any(feature = "jwt", feature = "upstream"))]
pub(crate) fn is_loopback(url: &Url) -> bool {
    let is_local = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    match url.host() {
        Some(Host::Domain(name)) => is_localhost(name),
        Some(Host::Ipv4(address)) => is_local(address.into()),
        Some(Host::Ipv6(address)) => is_local(address.to_canonical()),
        None => false,
    }
}
