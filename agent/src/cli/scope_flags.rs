//! The flags that say which processes to trace, and which other agents to talk to.

use std::{net::SocketAddr, path::PathBuf};

use borehole_model::{event::Pid, text};
use borehole_probe::discover::Selectors;

use crate::{
    control,
    daemon::servers::ServerChoice,
    kubernetes::{Choice, Mark, mark, name},
    peer::{self, DEFAULT_PORT, listening},
};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(
    next_help_heading = "Selectors (each repeatable; with none, every server that a profile recognises)"
)]
pub struct SelectorFlags {
    /// Trace this process
    #[arg(long = "pid", value_name = "PID", value_delimiter = ',', value_parser = number::<Pid>)]
    pids: Vec<Pid>,
    /// Trace processes that run this program, given as a file name or a path
    #[arg(long = "exe", value_name = "NAME|PATH", value_parser = path)]
    executables: Vec<PathBuf>,
    /// Trace processes that listen on this TCP port, in any network namespace
    #[arg(long = "port", value_name = "PORT", value_delimiter = ',', value_parser = number::<u16>)]
    ports: Vec<u16>,
    /// Trace processes in this cgroup or below it
    #[arg(long = "cgroup", value_name = "PATH", value_parser = path)]
    cgroups: Vec<PathBuf>,
    #[command(flatten)]
    pods: PodFlags,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Kubernetes (a pod must match each kind of flag that is given)")]
struct PodFlags {
    /// Watch the pods of this node, and give spans their k8s.* attributes
    #[arg(long = "k8s-node", value_name = "NAME", value_parser = name)]
    node: Option<String>,
    /// Trace only pods of these namespaces (repeatable)
    #[arg(long = "pod-namespace", value_name = "NAMES", value_delimiter = ',', value_parser = name, requires = "node")]
    namespaces: Vec<String>,
    /// Trace only pods with one of these labels (repeatable)
    #[arg(long = "pod-label", value_name = "KEY[=VALUE]", value_parser = mark, requires = "node")]
    labels: Vec<Mark>,
    /// Trace only pods with one of these annotations (repeatable)
    #[arg(long = "pod-annotation", value_name = "KEY[=VALUE]", value_parser = mark, requires = "node")]
    annotations: Vec<Mark>,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Peers (for one trace across nodes)")]
#[group(id = "peers")]
pub struct PeerFlags {
    /// Listen for other agents here, such as :4319 or 10.0.0.7:4319 [default: no port is open]
    #[arg(long = "peer-listen", value_name = "ADDR", value_parser = |typed: &str| listening(typed, DEFAULT_PORT))]
    listen: Option<SocketAddr>,
    /// Join traces with this agent, all agents of this DNS name, or k8s:NAMESPACE/SERVICE (repeatable; may include this agent)
    #[arg(long = "peer", value_name = "ADDR")]
    named: Vec<String>,
    /// A file with the secret that all the agents share
    #[arg(long = "peer-secret", value_name = "FILE")]
    secret: Option<PathBuf>,
}

/// Which running agents a command asks.
#[derive(Clone, clap::Args)]
pub struct AgentFlags {
    /// Ask this node's agent and all its peers, or the agents that --peer names
    #[arg(long)]
    pub cluster: bool,
    /// The control socket of this node's agent [default: /run/borehole/control.sock]
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
}

impl AgentFlags {
    pub fn socket(&self) -> PathBuf {
        self.control.clone().unwrap_or_else(|| control::DEFAULT_PATH.into())
    }
}

fn number<T: std::str::FromStr + Default + PartialEq>(typed: &str) -> Result<T, String> {
    let number = text::unquote(typed).parse().ok().filter(|number| *number != T::default());
    number.ok_or_else(|| {
        format!("give a whole number from 1 to {}", (1u64 << (8 * size_of::<T>())) - 1)
    })
}

fn path(typed: &str) -> Result<PathBuf, &'static str> {
    Some(text::unquote(typed))
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .ok_or("give a name or a path")
}

impl SelectorFlags {
    pub fn choice(&self) -> ServerChoice {
        let Self { pids, executables, ports, cgroups, pods } = self.clone();
        let PodFlags { node, namespaces, labels, annotations } = pods;
        ServerChoice {
            selectors: Selectors { pids, executables, ports, cgroups },
            pods: Choice { node, namespaces, labels, annotations },
        }
    }
}

impl PeerFlags {
    pub fn options(&self) -> peer::Options {
        let Self { listen, named, secret } = self.clone();
        peer::Options { listen, named, secret }
    }
}
