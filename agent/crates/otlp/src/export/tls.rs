//! The connector that both transports dial with, in the clear or over TLS.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::proxy::matcher::Matcher;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{
    Destination, Protocol,
    proxy::{Dialler, dialler},
};

pub type Connector = HttpsConnector<Dialler>;

static SYSTEM_AUTHORITIES: LazyLock<Vec<CertificateDer>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// PEM files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// Trusted instead of the system's authorities.
    pub authority: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use {path:?} ({cause}); give a readable PEM file that holds a {wanted}")]
    File { path: PathBuf, wanted: &'static str, cause: String },
    #[error("a client certificate and its key must be given together")]
    HalfIdentity,
    #[error("the client certificate and key cannot be used together: {0}")]
    Identity(rustls::Error),
    #[error("TLS files are given, but the endpoint is not encrypted; start its URL with https://")]
    Unused,
    #[error(
        "the proxy in HTTPS_PROXY or ALL_PROXY must be an http:// one; change it, or add the endpoint's host to NO_PROXY"
    )]
    Proxy,
}

fn read<T: PemObject>(path: &Path, wanted: &'static str) -> Result<Vec<T>, TlsError> {
    let error = |cause: String| TlsError::File { path: path.to_owned(), wanted, cause };
    let bytes = std::fs::read(path).map_err(|cause| error(cause.to_string()))?;
    let items: Result<Vec<_>, _> =
        T::pem_slice_iter(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).collect();
    let items = items.map_err(|_| error("it is damaged".into()))?;
    if items.is_empty() { Err(error("it holds none".into())) } else { Ok(items) }
}

/// A destination whose TLS files have been read and found good.
#[derive(Clone)]
pub struct OtlpEndpoint {
    pub destination: Destination,
    pub(super) connector: Connector,
}

impl OtlpEndpoint {
    pub fn new(destination: Destination) -> Result<Self, TlsError> {
        Ok(Self { connector: connector(&destination)?, destination })
    }
}

fn connector(destination: &Destination) -> Result<Connector, TlsError> {
    let (tls, secure) = (&destination.tls, destination.endpoint.is_secure());
    if !secure && *tls != Tls::default() {
        return Err(TlsError::Unused);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &tls.authority {
        Some(path) => read::<CertificateDer>(path, "certificate")?,
        None if secure => SYSTEM_AUTHORITIES.clone(),
        None => Vec::new(),
    });
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .expect("the provider supports TLS 1.2 and 1.3")
        .with_root_certificates(roots);
    let config = match (&tls.certificate, &tls.key) {
        (None, None) => config.with_no_client_auth(),
        (Some(certificate), Some(key)) => {
            let key = read::<PrivateKeyDer>(key, "private key")?.remove(0);
            config
                .with_client_auth_cert(read(certificate, "certificate")?, key)
                .map_err(TlsError::Identity)?
        }
        _ => return Err(TlsError::HalfIdentity),
    };
    let tcp = dialler(&destination.endpoint, &Matcher::from_env())?;
    let builder = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
    Ok(match destination.protocol {
        Protocol::Http => builder.enable_http1().wrap_connector(tcp),
        Protocol::Grpc => builder.enable_http2().wrap_connector(tcp),
    })
}
