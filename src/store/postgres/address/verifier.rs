//! Checking the server's certificate as libpq does.
//!
//! PostgreSQL's manual makes certificates that the web's rules refuse: self-signed, named only by
//! their common name, or of X.509 version 1.

use std::sync::Arc;

use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, TbsCertificate, Version};

use crate::store::StoreResult;

#[derive(Debug)]
pub(super) struct TrustedRoots {
    /// Where the roots came from, for error messages.
    pub(super) source: String,
    /// The certificates in the operator's file. This is empty if the roots are the system's.
    pub(super) listed: Vec<CertificateDer<'static>>,
    pub(super) roots: Arc<RootCertStore>,
    pub(super) revocations: Vec<CertificateRevocationListDer<'static>>,
    pub(super) checks_name: bool,
}

#[derive(Debug)]
pub(super) struct Verifier {
    trust: Option<(TrustedRoots, Arc<WebPkiServerVerifier>)>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(
        trust: Option<TrustedRoots>,
        provider: &Arc<CryptoProvider>,
    ) -> StoreResult<Self> {
        let with_chains = |trust: TrustedRoots| {
            WebPkiServerVerifier::builder_with_provider(trust.roots.clone(), provider.clone())
                .with_crls(trust.revocations.iter().cloned())
                .enforce_revocation_expiration()
                .build()
                .map(|chains| (trust, chains))
                .map_err(|error| format!("sslcrl: {error}"))
        };
        let algorithms = provider.signature_verification_algorithms;
        Ok(Self { trust: trust.map(with_chains).transpose()?, algorithms })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some((trust, chains)) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let fields = fields(certificate);
        let verdict = match &fields {
            Some(fields)
                if fields.subject == fields.issuer && trust.listed.contains(certificate) =>
            {
                check_dates(fields, now).and_then(|()| {
                    let parsed = ParsedCertificate::try_from(certificate);
                    verify_server_name(&parsed.map_err(|_| NotValidForName)?, name)
                })
            }
            Some(fields) if fields.version == Version::V1 => {
                return Err(refusal(
                    "the server's certificate is of X.509 version 1, which a2ad cannot verify: \
                     issue it again with a subjectAltName"
                        .into(),
                ));
            }
            _ => chains.verify_server_cert(certificate, chain, name, ocsp, now).map(drop),
        };
        // Both checks come to the name last, so this error means that all else is in order.
        let has_other_name = matches!(
            verdict,
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
        );
        // Public authorities vouch only for alternative names.
        let has_legacy_name =
            || !trust.listed.is_empty() && fields.is_some_and(|it| is_legacy_name(&it, name));
        match verdict {
            Err(error) if !has_other_name || trust.checks_name && !has_legacy_name() => {
                Err(refusal(format!("{error} (checked against {})", trust.source)))
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(fields) = fields(certificate).filter(|it| it.version == Version::V1) else {
            return verify_tls12_signature(message, certificate, signed, &self.algorithms);
        };
        let key = fields.subject_public_key_info.subject_public_key.raw_bytes();
        let of_scheme = self.algorithms.mapping.iter().filter(|it| it.0 == signed.scheme);
        let is_valid = of_scheme
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| algorithm.verify_signature(key, message, signed.signature()).is_ok());
        is_valid
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match public_key(certificate) {
            Some(key) => {
                verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
            }
            None => verify_tls13_signature(message, certificate, signed, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn fields(certificate: &CertificateDer<'_>) -> Option<TbsCertificate> {
    Some(Certificate::from_der(certificate).ok()?.tbs_certificate)
}

pub(super) fn public_key(
    certificate: &CertificateDer<'_>,
) -> Option<SubjectPublicKeyInfoDer<'static>> {
    Some(fields(certificate)?.subject_public_key_info.to_der().ok()?.into())
}

fn check_dates(fields: &TbsCertificate, now: UnixTime) -> Result<(), Error> {
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet.into())
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired.into())
    } else {
        Ok(())
    }
}

/// Whether the host is named in a way that only libpq accepts: as an address written in a DNS name,
/// or in the common name of a certificate that has no alternative name of the host's kind.
fn is_legacy_name(fields: &TbsCertificate, name: &ServerName<'_>) -> bool {
    let host = name.to_str();
    let is_address = matches!(name, ServerName::IpAddress(_));
    let is_host = |pattern: &[u8]| {
        let (pattern, host) = match (pattern.strip_prefix(b"*."), host.split_once('.')) {
            (Some(domain), Some((_, rest))) if !is_address => (domain, rest),
            _ => (pattern, &*host),
        };
        pattern.eq_ignore_ascii_case(host.as_bytes())
    };
    let Ok(alternatives) = fields.get::<SubjectAltName>() else { return false };
    let mut uses_common_name = true;
    for alternative in alternatives.iter().flat_map(|(_, names)| &names.0) {
        match alternative {
            GeneralName::DnsName(name) if is_address && is_host(name.as_bytes()) => return true,
            GeneralName::DnsName(_) if !is_address => uses_common_name = false,
            GeneralName::IpAddress(_) if is_address => uses_common_name = false,
            _ => {}
        }
    }
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    let common_name = attributes.find(|attribute| attribute.oid == COMMON_NAME);
    uses_common_name && common_name.is_some_and(|name| is_host(name.value.value()))
}

fn refusal(message: String) -> Error {
    Error::Other(rustls::OtherError(crate::error::BoxError::from(message).into()))
}
