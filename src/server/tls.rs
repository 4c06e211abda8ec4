//! TLS for the listener, and the caller that a client certificate names.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use x509_parser::extensions::GeneralName;

use crate::auth::CertificateName;
use crate::basics::watched_files::WatchedFiles;
use crate::error::{BoxError, SetupError};

/// The server's certificate and key, from PEM files that are read again when they change.
#[derive(Clone)]
pub struct Tls {
    config: Arc<WatchedFiles<Loaded>>,
    mutual: bool,
}

/// What the files held at one time.
struct Loaded {
    config: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Tls {
    /// TLS without client certificates.
    pub fn new(
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Result<Self, SetupError> {
        Self::load(vec![certificate.into(), key.into()])
    }

    /// TLS in which a certificate from `client_ca` authenticates its holder as `cert:NAME`, by its
    /// first URI name, else its first DNS name, else its subject. A client without one can still
    /// read health and the public card, or authenticate another way.
    pub fn mutual(
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        client_ca: impl Into<PathBuf>,
    ) -> Result<Self, SetupError> {
        Self::load(vec![certificate.into(), key.into(), client_ca.into()])
    }

    fn load(files: Vec<PathBuf>) -> Result<Self, SetupError> {
        Ok(Self {
            mutual: files.len() > 2,
            config: Arc::new(WatchedFiles::new("TLS files", files, configure)?),
        })
    }

    pub(super) fn takes_certificates(&self) -> bool {
        self.mutual
    }

    /// `leaving` is canceled if the client's certificate is later found to be no longer trusted, so
    /// that the client connects again with its next one.
    pub(super) async fn accept(
        &self,
        socket: TcpStream,
        leaving: CancellationToken,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<CertificateName>)> {
        let loaded = self.config.current();
        let stream = TlsAcceptor::from(loaded.config.clone()).accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let Some(name) = chain.first().and_then(holder) else { return Ok((stream, None)) };
        let client = ClientCertificate {
            name,
            chain,
            connected: UnixTime::now(),
            files: self.config.clone(),
            trusted_by: Mutex::new(loaded),
            leaving,
        };
        Ok((stream, Some(Arc::new(move || client.name()))))
    }
}

/// The certificate that one connection began with.
struct ClientCertificate {
    name: String,
    chain: Vec<CertificateDer<'static>>,
    /// Its dates are judged as of this time, since a client cannot renew it within a connection.
    connected: UnixTime,
    files: Arc<WatchedFiles<Loaded>>,
    /// The latest files that it has been verified against.
    trusted_by: Mutex<Arc<Loaded>>,
    leaving: CancellationToken,
}

impl ClientCertificate {
    fn name(&self) -> Option<String> {
        let current = self.files.current();
        let mut trusted_by = self.trusted_by.lock();
        if !Arc::ptr_eq(&trusted_by, &current) {
            let (own, issuers) = self.chain.split_first()?;
            if current.verifier.verify_client_cert(own, issuers, self.connected).is_err() {
                self.leaving.cancel();
                return None;
            }
            *trusted_by = current;
        }
        Some(self.name.clone())
    }
}

fn configure(files: &[Vec<u8>]) -> Result<Loaded, BoxError> {
    let [certificate, key, authorities @ ..] = files else {
        return Err("a certificate and a key are needed".into());
    };
    let certificates = |pem, what: &str| {
        let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
        all.filter(|all| !all.is_empty()).ok_or(format!("the {what} file holds no PEM certificate"))
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match authorities.first() {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            certificates(pem, "client CA")?
                .into_iter()
                .try_for_each(|authority| roots.add(authority))?;
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .allow_unauthenticated()
                .build()?
        }
    };
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key file holds no PEM private key")?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier.clone())
        .with_single_cert(certificates(certificate, "certificate")?, key)
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "the key is not the certificate's".into(),
            other => BoxError::from(other),
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Loaded { config: Arc::new(config), verifier })
}

fn holder(certificate: &CertificateDer<'_>) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let names = certificate
        .subject_alternative_name()
        .ok()?
        .map_or(&[][..], |names| &names.value.general_names);
    let uri = names
        .iter()
        .find_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
    let dns = names
        .iter()
        .find_map(|name| if let GeneralName::DNSName(dns) = name { Some(*dns) } else { None });
    Some(uri.or(dns).map_or_else(|| certificate.subject().to_string(), Into::into))
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tls").field("mutual", &self.mutual).finish_non_exhaustive()
    }
}
