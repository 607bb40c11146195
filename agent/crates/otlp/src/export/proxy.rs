//! Dials a collector, through the proxy that `HTTPS_PROXY` names unless `NO_PROXY` exempts it.

use std::net::IpAddr;

use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::{destination::Endpoint, tls::TlsError};

pub type Dialler = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// As in OpenTelemetry's Collector, loopback is never proxied.
pub fn dialler(endpoint: &Endpoint, proxies: &Matcher) -> Result<Dialler, TlsError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let proxy = proxies.intercept(endpoint.uri()).filter(|_| endpoint.is_secure() && !is_loopback);
    let Some(proxy) = proxy else { return Ok(Dialler::new(tcp.map_err(BoxError::from))) };
    if proxy.uri().scheme_str() != Some("http") {
        return Err(TlsError::Proxy);
    }
    let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    Ok(Dialler::new(tunnel.map_err(BoxError::from)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_https_endpoint_that_is_neither_exempt_nor_loopback_is_proxied() {
        // A proxy of this kind is refused, which shows that it was chosen.
        let proxies = Matcher::builder().all("socks5://proxy.test").no(".inside.test").build();
        let is_proxied = |url: &str| dialler(&url.parse().unwrap(), &proxies).is_err();
        assert!(is_proxied("https://outside.test"));
        let direct = [
            "http://outside.test",
            "https://a.inside.test",
            "https://localhost",
            "https://[::1]:1",
        ];
        assert_eq!(direct.map(is_proxied), [false; 4]);
    }
}
