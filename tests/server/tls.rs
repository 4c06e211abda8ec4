//! TLS, client certificates, and their renewal while the server runs.

use a2ad::proto::AgentCard;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use serde_json::json;
use tonic::Code;
use tonic::transport::{self, ClientTlsConfig, Endpoint};

use crate::access::KEYS;
use crate::identity::{STRANGER, WHO, who};
use crate::support::*;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Holder(pub String, pub String);

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn issue(&self, names: &[&str]) -> Holder {
        let (uris, hosts): (Vec<_>, Vec<_>) =
            names.iter().map(ToString::to_string).partition(|name| name.contains("://"));
        let (mut params, key) =
            (CertificateParams::new(hosts).unwrap(), KeyPair::generate().unwrap());
        params
            .subject_alt_names
            .extend(uris.into_iter().map(|it| SanType::URI(it.try_into().unwrap())));
        params.distinguished_name.push(DnType::CommonName, "web");
        params.distinguished_name.push(DnType::OrganizationName, "Shop");
        Holder(params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// Puts a server's certificate, its key and this authority in the files that `FLAGS` names.
    fn equip(&self, setup: Setup) -> Setup {
        let Holder(certificate, key) = self.issue(&["127.0.0.1"]);
        setup.file("cert", certificate).file("key", key).file("ca", self.0.pem())
    }

    /// A client that trusts only this authority.
    fn client(&self, server: &Daemon, binding: Binding, holder: Option<&Holder>) -> Client {
        let (base, root) = (format!("https://{}", server.address), self.0.pem());
        let mut grpc =
            ClientTlsConfig::new().ca_certificate(transport::Certificate::from_pem(&root));
        let root = reqwest::Certificate::from_pem(root.as_bytes()).unwrap();
        let mut http = reqwest::Client::builder().no_proxy().tls_certs_only([root]);
        if let Some(Holder(certificate, key)) = holder {
            grpc = grpc.identity(transport::Identity::from_pem(certificate, key));
            let both = format!("{certificate}{key}");
            http = http.identity(reqwest::Identity::from_pem(both.as_bytes()).unwrap());
        }
        // So that both versions of HTTP are negotiated.
        let http = if binding == Binding::Rest { http.http1_only() } else { http };
        let channel = Endpoint::from_shared(base.clone()).unwrap().tls_config(grpc).unwrap();
        Client::from_parts(base, binding, channel.connect_lazy(), http.build().unwrap())
    }
}

const FLAGS: [&str; 4] = ["--tls-cert", "cert", "--tls-key", "key"];

/// What the client reports when the connection fails.
const NO_CONNECTION: Result<String, Code> = Err(Code::Unknown);

pub fn mutual(authority: &Authority) -> Setup {
    authority.equip(Setup::new(&FLAGS).args(&["--tls-client-ca", "ca"]).args(&WHO))
}

#[tokio::test]
async fn every_binding_is_served_over_tls_and_none_without_it() {
    let authority = Authority::new();
    let server = authority.equip(Setup::new(&FLAGS).args(&WHO)).start().await;
    for binding in BINDINGS {
        assert_eq!(who(&authority.client(&server, binding, None)).await.unwrap(), "anonymous");
        assert_eq!(who(&server.over(binding)).await, NO_CONNECTION);
    }
}

#[tokio::test]
async fn a_certificate_names_its_caller_by_uri_then_dns_name_then_subject() {
    let (authority, other) = (Authority::new(), Authority::new());
    let callers = "cert:spiffe://c/web,cert:CN=web, O=Shop,cert:web.example";
    let server = mutual(&authority).args(&["--allow-caller", callers]).start().await;
    for (holder, name) in [
        (
            Some(authority.issue(&["web.example", "spiffe://c/web"])),
            Ok("cert:spiffe://c/web".into()),
        ),
        (Some(authority.issue(&["web.example"])), Ok("cert:web.example".into())),
        (Some(authority.issue(&[])), Ok("cert:CN=web, O=Shop".into())),
        (Some(authority.issue(&["db.example"])), Err(Code::PermissionDenied)),
        (Some(other.issue(&["web.example"])), NO_CONNECTION),
        (None, STRANGER),
    ] {
        for binding in BINDINGS {
            let client = authority.client(&server, binding, holder.as_ref());
            assert_eq!(who(&client).await, name, "{binding:?}");
        }
    }
}

#[tokio::test]
async fn a_client_without_a_certificate_can_use_a_key_and_the_card_offers_both() {
    let authority = Authority::new();
    let setup = mutual(&authority).args(&["--api-keys", "keys", "--extended-card", "card"]);
    let server = setup.file("keys", KEYS).file("card", "{}").start().await;
    let client = authority.client(&server, Binding::Grpc, None).header("x-api-key", "bob-s3cret");
    assert_eq!(who(&client).await.unwrap(), "key:bob");
    let card: AgentCard = client.call("GetExtendedAgentCard", json!({})).await.unwrap();
    assert_eq!(Vec::from_iter(card.security_schemes.keys()), ["apiKey", "bearer", "mtls"]);
    assert_eq!(card.supported_interfaces[1].url, format!("https://{}", server.address));
}

#[tokio::test]
async fn new_files_take_effect_once_they_match_and_open_connections_stay_while_their_authority_does()
 {
    let (old, new) = (Authority::new(), Authority::new());
    let (old_holder, new_holder) = (old.issue(&["old"]), new.issue(&["new"]));
    let server = mutual(&old).start().await;
    let connect =
        |trusting: &Authority, holder| trusting.client(&server, Binding::Grpc, Some(holder));
    let open = connect(&old, &old_holder);
    who(&open).await.unwrap();

    server.setup.clone().file("cert", new.issue(&["127.0.0.1"]).0);
    eventually("a warning", async || {
        assert_eq!(who(&connect(&old, &old_holder)).await.unwrap(), "cert:old");
        server.setup.log().contains("keeping the old TLS files").then_some(())
    })
    .await;

    let Holder(certificate, key) = new.issue(&["127.0.0.1"]);
    let both = old.0.pem() + &new.0.pem();
    server.setup.clone().file("new-ca", both);
    let replace_authorities =
        || std::fs::rename(server.setup.path("new-ca"), server.setup.path("ca")).unwrap();
    replace_authorities();
    server.setup.clone().file("cert", certificate).file("key", key);
    let name = eventually("the new files", async || who(&connect(&new, &new_holder)).await.ok());
    assert_eq!(name.await, "cert:new");
    assert_eq!(who(&open).await.unwrap(), "cert:old");

    server.setup.clone().file("new-ca", new.0.pem());
    replace_authorities();
    let refusal = eventually("the old authority to go", async || who(&open).await.err()).await;
    assert_eq!(refusal, Code::Unauthenticated);
    assert_eq!(who(&connect(&new, &old_holder)).await, NO_CONNECTION);
}

#[tokio::test]
async fn unusable_files_are_refused_at_start() {
    let authority = Authority::new();
    for (file, content, problem) in [
        ("cert", String::new(), "the certificate file holds no PEM certificate"),
        ("key", authority.0.pem(), "the key file holds no PEM private key"),
        ("key", authority.issue(&[]).1, "the key is not the certificate's"),
        ("ca", String::new(), "the client CA file holds no PEM certificate"),
    ] {
        let line = mutual(&authority).file(file, content).refusal(&["check"]).await;
        assert!(line.contains(problem), "{line}");
    }
}
