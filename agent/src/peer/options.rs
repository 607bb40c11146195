//! The flags by which agents find each other.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use super::{Secret, Source, sources::split_port};
use crate::{config::ConfigError, text};

const DEFAULT_PORT: u16 = 4319;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Peers (for one trace across nodes)")]
#[group(id = "peers")]
pub struct Options {
    /// Listen for other agents here, such as :4319 or 10.0.0.7:4319 [default: no port is open]
    #[arg(long = "peer-listen", value_name = "ADDR", value_parser = listening)]
    pub listen: Option<SocketAddr>,
    /// Another agent, a DNS name of many, or k8s:NAMESPACE/SERVICE (repeatable; its own address is harmless)
    #[arg(long = "peer", value_name = "ADDR")]
    pub named: Vec<String>,
    /// A file with the secret that all the agents share
    #[arg(long = "peer-secret", value_name = "FILE")]
    pub secret: Option<PathBuf>,
}

fn listening(typed: &str) -> Result<SocketAddr, &'static str> {
    const FORM: &str = "give an address of this machine and a port, such as :4319 or 10.0.0.7:4319";
    let typed = text::unquote(typed);
    let only_port = typed.parse().ok().map(|port| ("", Some(port)));
    match only_port.or_else(|| split_port(typed)).ok_or(FORM)? {
        ("", None) | (_, Some(0)) => Err(FORM),
        ("", Some(port)) => Ok((Ipv4Addr::UNSPECIFIED, port).into()),
        (host, port) => (host, port.unwrap_or(DEFAULT_PORT))
            .to_socket_addrs()
            .ok()
            .and_then(|mut all| all.next())
            .ok_or(FORM),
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
        let typed = ["7", " \":7\"", "0.0.0.0:7", "[::1]:7", "::1", "127.0.0.1"];
        let read =
            ["0.0.0.0:7", "0.0.0.0:7", "0.0.0.0:7", "[::1]:7", "[::1]:4319", "127.0.0.1:4319"];
        assert_eq!(typed.map(|it| listening(it).unwrap().to_string()), read);
        assert!(["", ":", ":0", ":65536", "127.0.0.1:x"].map(listening).iter().all(Result::is_err));
    }
}
