//! The options by which agents find each other.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use borehole_model::text;

use super::{Source, sources::split_port};
use crate::{config::ConfigError, peer_secret::Secret};

pub const DEFAULT_PORT: u16 = 4319;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub listen: Option<SocketAddr>,
    pub named: Vec<String>,
    pub secret: Option<PathBuf>,
}

/// An address to listen on.
pub fn listening(typed: &str, usual_port: u16) -> Result<SocketAddr, String> {
    let form = format!(
        "give an address of this machine and a port, such as :{usual_port} or 10.0.0.7:{usual_port}"
    );
    let typed = text::unquote(typed);
    let only_port = typed.parse().ok().map(|port| ("", Some(port)));
    match only_port.or_else(|| split_port(typed)) {
        None | Some(("", None) | (_, Some(0))) => Err(form),
        Some(("", Some(port))) => Ok((Ipv4Addr::UNSPECIFIED, port).into()),
        Some((host, port)) => (host, port.unwrap_or(usual_port))
            .to_socket_addrs()
            .ok()
            .and_then(|mut all| all.next())
            .ok_or(form),
    }
}

impl Options {
    pub fn is_empty(&self) -> bool {
        self.listen.is_none() && self.named.is_empty() && self.secret.is_none()
    }

    /// A peer without a port is taken to listen on the same as this agent.
    pub fn sources(&self) -> Result<Vec<Source>, ConfigError> {
        let port = self.listen.map_or(DEFAULT_PORT, |own| own.port());
        let read = |typed| {
            Source::parse(typed, port).ok_or_else(|| {
                let typed = text::bounded(typed.as_bytes(), 100);
                ConfigError(format!(
                    "invalid --peer {typed:?}: give HOST, HOST:PORT or k8s:NAMESPACE/SERVICE[:PORT]"
                ))
            })
        };
        self.named.iter().flat_map(|list| text::items(list)).map(read).collect()
    }

    pub fn read_secret(&self) -> Result<Secret, ConfigError> {
        match &self.secret {
            Some(_) if self.listen.is_none() && self.named.is_empty() => Err(ConfigError(
                "--peer-secret is of no use alone; add --peer-listen and --peer".into(),
            )),
            Some(path) => Secret::read(path),
            None => Err(ConfigError(format!("peers need --peer-secret FILE; {}", Secret::ADVICE))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_to_listen_on_reads_as_people_type_it() {
        let listening = |typed| listening(typed, DEFAULT_PORT);
        let typed = ["7", " \":7\"", "0.0.0.0:7", "[::1]:7", "::1", "127.0.0.1"];
        let read =
            ["0.0.0.0:7", "0.0.0.0:7", "0.0.0.0:7", "[::1]:7", "[::1]:4319", "127.0.0.1:4319"];
        assert_eq!(typed.map(|it| listening(it).unwrap().to_string()), read);
        assert!(["", ":", ":0", ":65536", "127.0.0.1:x"].map(listening).iter().all(Result::is_err));
    }
}
