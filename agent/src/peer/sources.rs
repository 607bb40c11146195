//! Where the addresses of peers come from.

use std::net::{IpAddr, SocketAddr};

use crate::kubernetes;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// An address, or a name that stands for all of its own.
    Host(String, u16),
    Service {
        namespace: String,
        name: String,
        port: u16,
    },
}

pub fn split_port(typed: &str) -> Option<(&str, Option<u16>)> {
    let bare = |host| str::trim(host).trim_matches(['[', ']']);
    match typed.rsplit_once(':').filter(|_| bare(typed).parse::<IpAddr>().is_err()) {
        Some((host, port)) => Some((bare(host), Some(port.trim().parse().ok()?))),
        None => Some((bare(typed), None)),
    }
}

fn is_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

impl Source {
    pub fn parse(typed: &str, usual_port: u16) -> Option<Self> {
        let typed = typed.to_ascii_lowercase();
        let service = ["k8s:", "kubernetes:"].iter().find_map(|kind| typed.strip_prefix(kind));
        let (name, port) = split_port(service.unwrap_or(&typed))?;
        let port = Some(port.unwrap_or(usual_port)).filter(|port| *port != 0)?;
        match name.split_once('/').filter(|_| service.is_some()) {
            Some((namespace, name)) => (is_name(namespace) && is_name(name))
                .then(|| Self::Service { namespace: namespace.into(), name: name.into(), port }),
            None => (service.is_none() && (is_name(name) || name.parse::<IpAddr>().is_ok()))
                .then(|| Self::Host(name.into(), port)),
        }
    }

    pub async fn addresses(&self) -> Result<Vec<SocketAddr>, String> {
        match self {
            Self::Host(host, port) => match tokio::net::lookup_host((&**host, *port)).await {
                Ok(addresses) => Ok(addresses.collect()),
                Err(error) => {
                    Err(format!("cannot look up the peer {host} ({error}); check the name"))
                }
            },
            Self::Service { namespace, name, port } => {
                match kubernetes::endpoints(namespace, name).await {
                    Ok(hosts) => Ok(hosts.into_iter().map(|host| (host, *port).into()).collect()),
                    Err(cause) => Err(format!(
                        "cannot list the pods of the service {namespace}/{name}: {cause}"
                    )),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_peer_is_an_address_a_name_or_a_service() {
        let host = |host: &str, port| Some(Source::Host(host.into(), port));
        let service = Some(Source::Service { namespace: "a".into(), name: "b".into(), port: 5 });
        assert_eq!(
            ["Node-1", "10.0.0.7 : 5", "[::1]:5", "fd00::7", "K8s:a/B:5"]
                .map(|it| Source::parse(it, 9)),
            [host("node-1", 9), host("10.0.0.7", 5), host("::1", 5), host("fd00::7", 9), service]
        );
        for bad in ["", ":5", "a:0", "a:b", "http://a:5", "a b", "k8s:a", "k8s:../b", "k8s:a/b?c"] {
            assert_eq!(Source::parse(bad, 9), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]

        #[test]
        fn a_service_can_add_nothing_to_a_url(rest in "[a-c/:?&#.%é 1]{0,12}") {
            if let Some(Source::Service { namespace, name, .. }) = Source::parse(&format!("k8s:{rest}"), 1) {
                prop_assert!(!(namespace + &name).contains(['/', '?', '&', '#', '%', ' ']));
            }
        }
    }
}
