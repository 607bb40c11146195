//! Requests to the API server.

use std::{path::Path, time::Duration};

use borehole_model::text::with_causes;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
pub const MAX_ANSWER_SIZE: usize = 16 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub const SILENT: &str = "the API server does not answer";

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Account {
    url: String,
    token: String,
    authority: String,
}

impl Account {
    /// To be read for each request, because the token is rotated.
    pub fn read() -> Option<Self> {
        let variable = |name| std::env::var(format!("KUBERNETES_SERVICE_{name}")).ok();
        let (host, port) = (variable("HOST")?, variable("PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let read = |name| std::fs::read_to_string(Path::new(ACCOUNT).join(name)).ok();
        let (token, authority) = (read("token")?, read("ca.crt")?);
        Some(Self { url: format!("https://{host}:{port}"), token, authority })
    }

    async fn send(&self, path: &str) -> Result<http::Response<Incoming>, Failure> {
        let mut roots = RootCertStore::empty();
        let certificates = CertificateDer::pem_slice_iter(self.authority.as_bytes());
        roots.add_parsable_certificates(certificates.flatten());
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1();
        let request = http::Request::get(format!("{}{path}", self.url))
            .header(http::header::AUTHORIZATION, format!("Bearer {}", self.token.trim()))
            .body(Empty::<Bytes>::new())?;
        Ok(Client::builder(TokioExecutor::new()).build(connector.build()).request(request).await?)
    }

    /// `needed` is the advice for an account that is refused.
    pub async fn open(&self, path: &str, needed: &str) -> Result<Incoming, String> {
        let response = timeout(REQUEST_TIMEOUT, self.send(path)).await.map_err(|_| SILENT)?;
        let response = response.map_err(|error| with_causes(error.as_ref()))?;
        match response.status().as_u16() {
            200 => Ok(response.into_body()),
            401 | 403 => Err(format!("it is not allowed; give the service account {needed}")),
            status => Err(format!("the API server answered HTTP {status}")),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str, needed: &str) -> Result<T, String> {
        let body = Limited::new(self.open(path, needed).await?, MAX_ANSWER_SIZE).collect();
        let body = timeout(REQUEST_TIMEOUT, body).await.map_err(|_| SILENT)?;
        let body = body.map_err(|error| with_causes(error.as_ref()))?.to_bytes();
        serde_json::from_slice(&body).map_err(|error| error.to_string())
    }
}
