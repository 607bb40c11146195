//! An agent on each node of a network, all peers of each other.

use anyhow::Result;

use crate::{
    hosts::network::{Network, Node},
    process::{Signal, await_idle, wait_for},
    service::Service,
};

pub struct Fleet(pub Vec<Service>);

impl Fleet {
    /// Each agent traces the process that comes with its node.
    pub fn start(network: &Network, members: &[(&Node, u32)], arguments: &str) -> Result<Self> {
        let start = |(node, pid): &(&Node, u32)| {
            let arguments = format!("--pid {pid} {} {arguments}", network.peer_flags());
            Service::start_in(&node.wrapper, tempfile::tempdir()?, &arguments, &[])
        };
        let fleet = Self(members.iter().map(start).collect::<Result<_>>()?);
        fleet.await_peers()?;
        Ok(fleet)
    }

    /// Waits until each has its server, and reaches all the others.
    pub fn await_peers(&self) -> Result<()> {
        for agent in &self.0 {
            wait_for("the agents to find each other", || {
                let status = agent.status()?;
                let peers = status["peers"].as_array().into_iter().flatten();
                let joined = peers.filter(|peer| peer["problem"].is_null()).count();
                Ok((joined == self.0.len() - 1 && status["servers"][0].is_object()).then_some(()))
            })?;
        }
        Ok(())
    }

    /// Stops all at once, and returns their last lines.
    pub fn stop(mut self) -> Result<String> {
        // A client can have its answer before the other nodes are done.
        await_idle(&self.0.iter().flat_map(|it| it.agent.traced()).collect::<Vec<_>>());
        self.0.iter().try_for_each(|it| it.agent.0.signal(Signal::INT))?;
        let last_line = |it: &mut Service| {
            anyhow::ensure!(it.agent.0.wait()?.success(), "{}", it.agent.0.stderr());
            Ok(it
                .agent
                .0
                .stderr()
                .lines()
                .last()
                .unwrap_or_default()
                .replace("borehole: stopped; ", ""))
        };
        Ok(self.0.iter_mut().map(last_line).collect::<Result<Vec<_>>>()?.join(" | "))
    }
}
