//! The pods behind a service.

use std::net::IpAddr;

use serde::Deserialize;

use super::api::Account;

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
    let account = Account::read()
        .ok_or("this is not a pod with a service account; give addresses or a DNS name")?;
    let path = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices\
         ?labelSelector=kubernetes.io%2Fservice-name%3D{service}&resourceVersion=0"
    );
    let slices: Slices = account.get(&path, "a Role that may list endpointslices").await?;
    let endpoints = slices.items.iter().flat_map(|slice| slice.endpoints.iter().flatten());
    Ok(endpoints.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect())
}
