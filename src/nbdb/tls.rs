//! TLS as Open vSwitch does it: both sides show a certificate, and no host name is checked.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::Error;

/// The files for `ssl:` remotes. They are read anew for each connection, so they can be rotated.
#[derive(Debug, Clone)]
pub struct TlsFiles {
    /// The client's private key.
    pub private_key: PathBuf,
    /// The client's certificate.
    pub certificate: PathBuf,
    /// The authority that signed the server's certificate.
    pub ca_certificate: PathBuf,
    /// A DNS name that the server's certificate must carry.
    pub server_name: Option<String>,
}

pub struct Connector(tokio_rustls::TlsConnector);

impl Connector {
    pub async fn connect(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> Result<TlsStream<TcpStream>, Error> {
        let name = ServerName::try_from(host.to_owned()).map_err(tls_error)?;
        self.0.connect(name, stream).await.map_err(tls_error)
    }
}

fn tls_error(cause: impl ToString) -> Error {
    Error::Tls(cause.to_string())
}

fn unusable(path: &Path, cause: impl ToString) -> Error {
    Error::Credentials { path: path.into(), cause: cause.to_string() }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.map_err(|error| unusable(path, error))?;
    if found.is_empty() {
        return Err(unusable(path, "it holds no PEM certificate"));
    }
    Ok(found)
}

impl TlsFiles {
    pub(super) fn load(&self) -> Result<Connector, Error> {
        let provider = crate::util::tls::provider();
        let key = PrivateKeyDer::from_pem_file(&self.private_key)
            .map_err(|error| unusable(&self.private_key, error))?;
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|error| unusable(&self.private_key, error))?;
        // Unlike the other constructors, this one takes the version 1 certificates of older
        // `ovs-pki`.
        let identity = CertifiedKey::new(certificates(&self.certificate)?, key);

        let mut roots = RootCertStore::empty();
        for root in certificates(&self.ca_certificate)? {
            roots.add(root).map_err(|error| unusable(&self.ca_certificate, error))?;
        }
        let name =
            self.server_name.clone().map(ServerName::try_from).transpose().map_err(tls_error)?;
        let algorithms = provider.signature_verification_algorithms;

        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(tls_error)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ChainVerifier { roots, name, algorithms }))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        Ok(Connector(Arc::new(config).into()))
    }
}

/// Checks the chain, and the name only if one was asked for.
#[derive(Debug)]
struct ChainVerifier {
    roots: RootCertStore,
    name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _host: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        let algorithms = self.algorithms.all;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            algorithms,
        )?;
        if let Some(name) = &self.name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
