//! Nodes on one machine: each has a network namespace, a host name and a hosts file of its own.
//! The calling thread's network is the switch between them, and reaches nothing else.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    agent,
    process::{Running, isolate_network, output, wrapped},
};

/// The calling thread's address.
pub const SWITCH: &str = "10.9.0.254";
pub const PEER_PORT: u16 = 4319;
/// A name that has every node's address.
pub const ALL_NODES: &str = "nodes.test";

pub struct Node {
    pub name: String,
    pub address: String,
    /// Runs a command on it.
    pub wrapper: Vec<String>,
    hosts: PathBuf,
    _holder: Running,
}

pub struct Network {
    pub nodes: Vec<Node>,
    /// Holds `secret`, for the agents.
    pub dir: TempDir,
}

pub fn ip(wrapper: &[String], arguments: &str) -> Result<()> {
    output(wrapped(wrapper, "ip").args(arguments.split(' '))).map(drop)
}

impl Network {
    /// A node sees the file systems that were mounted before this.
    pub fn start(names: &[&str]) -> Result<Self> {
        isolate_network()?;
        for step in [
            "link add switch type bridge",
            &format!("address add {SWITCH}/24 dev switch"),
            "link set switch up",
        ] {
            ip(&[], step)?;
        }
        let mut network = Self { nodes: Vec::new(), dir: tempfile::tempdir()? };
        fs::write(network.secret(), "a secret that only these nodes have\n")?;
        for (number, name) in (1..).zip(names) {
            network.nodes.push(Node::start(number, name, network.dir.path().join(name))?);
        }
        network.name_nodes(|_, seen| seen.address.clone())?;
        Ok(network)
    }

    /// Sets the address at which each node sees each other, and itself.
    pub fn name_nodes(&self, address: impl Fn(&Node, &Node) -> String) -> Result<()> {
        for node in &self.nodes {
            let lines = |seen: &Node| {
                format!("{} {}\n{} {ALL_NODES}\n", address(node, seen), seen.name, seen.address)
            };
            let all: String = self.nodes.iter().map(lines).collect();
            fs::write(&node.hosts, format!("127.0.0.1 localhost\n{all}"))?;
        }
        Ok(())
    }

    pub fn secret(&self) -> PathBuf {
        self.dir.path().join("secret")
    }

    /// A command of Borehole's that asks every node's agent from the switch, as from an operator's machine.
    pub fn command(&self, arguments: &str) -> Result<Command> {
        let peers: Vec<_> = self.nodes.iter().map(|node| &*node.address).collect();
        let secret = self.secret();
        agent::command(
            &[],
            &format!("{arguments} --peer {} --peer-secret {}", peers.join(","), secret.display()),
        )
    }

    /// The flags that make an agent a peer of every node's.
    pub fn peer_flags(&self) -> String {
        format!(
            "--peer-listen :{PEER_PORT} --peer {ALL_NODES} --peer-secret {}",
            self.secret().display()
        )
    }
}

impl Node {
    fn start(number: u8, name: &str, hosts: PathBuf) -> Result<Self> {
        fs::write(&hosts, "")?;
        let script =
            r#"hostname "$1" && mount --bind "$2" /etc/hosts && echo ready && exec sleep infinity"#;
        let mut command = Command::new("unshare");
        command.args(["--net", "--uts", "--mount", "sh", "-c", script, "sh", name]).arg(&hosts);
        let mut holder = Running::start(&mut command)?;
        holder.wait_until("the node was there", |it| it.stdout().contains("ready"))?;
        let (pid, address) = (holder.pid(), format!("10.9.0.{number}"));
        let wrapper =
            format!("nsenter --net --uts --mount --wd=. --target {pid} env RESOLV_MULTI=on");
        let wrapper: Vec<_> = wrapper.split(' ').map(String::from).collect();
        ip(
            &[],
            &format!("link add port{number} master switch up type veth peer name eth0 netns {pid}"),
        )?;
        for step in
            ["link set lo up", &format!("address add {address}/24 dev eth0"), "link set eth0 up"]
        {
            ip(&wrapper, step)?;
        }
        Ok(Self { name: name.into(), address, wrapper, hosts, _holder: holder })
    }
}
