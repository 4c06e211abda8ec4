//! The identity that a sidecar vouches for.

use http::{HeaderMap, HeaderName};
use ipnet::IpNet;

use super::refusal::Refusal;
use super::{Peer, Verdict};
use crate::basics::net::{in_ranges, parse_range};
use crate::error::SetupError;

const ENVOY: &str = "x-forwarded-client-cert";
const LINKERD: &str = "l5d-client-id";

pub(super) struct Proxy {
    header: HeaderName,
    peers: Vec<IpNet>,
}

impl Proxy {
    pub(super) fn new(
        header: &str,
        peers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, SetupError> {
        let header = header
            .trim()
            .parse()
            .map_err(|_| SetupError::new(format!("{header:?} is not a header name")))?;
        let range = |peer: &str| {
            parse_range(peer).ok_or_else(|| {
                SetupError::new(format!("{peer:?} is not an address or a CIDR range"))
            })
        };
        let peers =
            peers.into_iter().map(|peer| range(peer.as_ref())).collect::<Result<Vec<_>, _>>()?;
        if peers.is_empty() {
            return Err(SetupError::new(
                "a trusted header needs the addresses of the peers that may set it",
            ));
        }
        Ok(Self { header, peers })
    }

    pub(super) fn warn_of_risks(&self) {
        if self.header == LINKERD {
            tracing::warn!(
                "a client can choose its own {LINKERD} on a connection that Linkerd treats as opaque; use keys or tokens"
            );
        }
        if self.peers.iter().any(|range| range.prefix_len() == 0) {
            tracing::warn!(
                "every address may set the trusted header; list only the proxy in trust-peer"
            );
        }
    }

    pub(super) fn identify(&self, headers: &HeaderMap, peer: &Peer) -> Verdict {
        let remote = peer.remote.filter(|_| headers.contains_key(&self.header));
        let Some(address) = remote.map(|remote| remote.ip()) else { return Verdict::NotMine };
        if !in_ranges(&self.peers, address) {
            let cause = "the trusted header came from an address that trust-peer does not list";
            return Verdict::Refused(Refusal::quoting(cause, address));
        }
        let malformed =
            || Verdict::Refused("the trusted header is repeated or names nobody".into());
        self.caller(headers).map_or_else(malformed, Verdict::Caller)
    }

    /// The header's name, if it names someone other than `name`. A mesh's header names only a workload.
    pub(super) fn header_naming_another(&self, name: &str, headers: &HeaderMap) -> Option<&str> {
        let is_of_mesh = self.header == ENVOY || self.header == LINKERD;
        let names_another = headers.get_all(&self.header).iter().any(|value| value != name);
        (names_another && !is_of_mesh).then(|| self.header.as_str())
    }

    fn caller(&self, headers: &HeaderMap) -> Option<String> {
        let mut values = headers.get_all(&self.header).iter();
        let last = values.next_back()?.to_str().ok()?.trim();
        if self.header == ENVOY {
            return envoy_identity(last);
        }
        // A repeated header is refused: one value may be the client's own, and we cannot tell
        // which.
        values.next().is_none().then(|| last.to_owned())
    }
}

/// Each proxy appends an element, so only the last comes from the peer that we trust.
fn envoy_identity(header: &str) -> Option<String> {
    let pairs = split_unquoted(split_unquoted(header, ',')?.pop()?, ';')?;
    let value = |name: &str| {
        let mut fields = pairs.iter().filter_map(|pair| pair.trim().split_once('='));
        fields.find_map(|(key, value)| {
            Some(value.trim_matches('"'))
                .filter(|it| key.eq_ignore_ascii_case(name) && !it.is_empty())
        })
    };
    ["URI", "DNS", "Subject"].into_iter().find_map(value).map(str::to_owned)
}

/// Splits at separators outside quotes. Returns `None` if a quote is left open, since a client
/// could use one to hide the element that the proxy appended.
fn split_unquoted(text: &str, separator: char) -> Option<Vec<&str>> {
    let mut quoted = false;
    let mut escaped = false;
    let pieces = text.split(|c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = quoted,
            '"' => quoted = !quoted,
            _ => return c == separator && !quoted,
        }
        false
    });
    let pieces = pieces.collect();
    (!quoted).then_some(pieces)
}

#[cfg(test)]
mod tests {
    use super::envoy_identity;

    #[test]
    fn the_last_element_names_the_caller() {
        for (header, caller) in [
            (r#"By=spiffe://c/server;Hash=ab;Subject="";URI=spiffe://c/a"#, Some("spiffe://c/a")),
            ("URI=spiffe://c/forged,By=x;URI=spiffe://c/a", Some("spiffe://c/a")),
            (r#"Subject="CN=a,O=\"b;URI=c\" d";Hash=ab"#, Some(r#"CN=a,O=\"b;URI=c\" d"#)),
            ("By=x;URI=;DNS=a.example", Some("a.example")),
            ("URI=spiffe://c/forged,By=x;Hash=ab", None),
            (r#"URI=spiffe://c/forged;X=",By=x;Subject="";URI=spiffe://c/a"#, None),
        ] {
            assert_eq!(envoy_identity(header).as_deref(), caller, "{header}");
        }
    }
}
