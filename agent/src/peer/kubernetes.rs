//! Asks Kubernetes for the pods behind a service, with the pod's own service account.

use std::{net::IpAddr, path::Path, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::Deserialize;

use crate::text::with_causes;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const LARGEST_ANSWER: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Slices {
    items: Vec<Slice>,
}

#[derive(Deserialize)]
struct Slice {
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

/// Pods that are not ready count too: whether an agent answers is found by asking it.
pub async fn endpoints(namespace: &str, service: &str) -> Result<Vec<IpAddr>, String> {
    let path = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices\
         ?labelSelector=kubernetes.io%2Fservice-name%3D{service}&resourceVersion=0"
    );
    let body = tokio::time::timeout(PATIENCE, get(&path)).await;
    let body = body.map_err(|_| "the API server does not answer")?;
    let body = body.map_err(|error| with_causes(error.as_ref()))?;
    let slices: Slices = serde_json::from_slice(&body).map_err(|error| error.to_string())?;
    let endpoints = slices.items.iter().flat_map(|slice| slice.endpoints.iter().flatten());
    Ok(endpoints.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect())
}

async fn get(path: &str) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
    const OUTSIDE: &str = "this is not a pod with a service account; give addresses or a DNS name";
    let variable = |name| std::env::var(name).map_err(|_| OUTSIDE);
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    // Read each time, because the token is rotated.
    let read = |name| std::fs::read_to_string(Path::new(ACCOUNT).join(name)).map_err(|_| OUTSIDE);
    let (token, mut roots) = (read("token")?, RootCertStore::empty());
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(read("ca.crt")?.as_bytes()).flatten(),
    );
    let tls =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1();
    let request = http::Request::get(format!("https://{host}:{port}{path}"))
        .header(http::header::AUTHORIZATION, format!("Bearer {}", token.trim()))
        .body(Empty::<Bytes>::new())?;
    let response =
        Client::builder(TokioExecutor::new()).build(connector.build()).request(request).await?;
    match response.status().as_u16() {
        200 => Ok(Limited::new(response.into_body(), LARGEST_ANSWER).collect().await?.to_bytes()),
        401 | 403 => {
            Err("it is not allowed; give the service account a Role that may list endpointslices"
                .into())
        }
        status => Err(format!("the API server answered HTTP {status}").into()),
    }
}
