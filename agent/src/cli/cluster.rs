//! The commands' side of `--cluster`: finds the agents, and asks each of them the same.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    sync::Arc,
};

use anyhow::{Result, anyhow, bail, ensure};
use borehole_model::humanize::counted;
use borehole_otlp::runtime::runtime;
use tokio::{runtime::Runtime, task::JoinSet};

use crate::{
    config::ConfigError,
    control::{self, Answer, Request},
    peer::{Connection, Options, allow_many_connections},
    peer_secret::Secret,
};

pub struct Cluster {
    pub runtime: Runtime,
    /// One for each agent that answered.
    pub agents: Vec<(SocketAddr, Connection)>,
    /// How many did not.
    pub missing: usize,
}

fn from_local_agent(control: &Path) -> Result<(Vec<SocketAddr>, Secret)> {
    let answer = control::ask(control, &Request::Peers)
        .map_err(|error| anyhow!("{error}; or name the agents with --peer and --peer-secret"))?;
    let Answer::Peers { own, mut others, secret } = answer else {
        bail!("the agent has no peers; start it with --peer-listen, --peer and --peer-secret");
    };
    let reachable = |own: SocketAddr| match own.ip().is_unspecified() {
        true => SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), own.port()),
        false => own,
    };
    let own = own.ok_or_else(|| {
        anyhow!("the agent on this node cannot take part; start it with --peer-listen")
    })?;
    others.insert(0, reachable(own));
    Ok((others, secret))
}

impl Cluster {
    /// The agents are those that `peers` names, or else the one at `control` and its peers.
    pub fn find(peers: &Options, control: &Path) -> Result<Self> {
        allow_many_connections();
        let runtime = runtime()?;
        let (mut addresses, mut missing) = (Vec::new(), 0);
        let secret = if peers.is_empty() {
            let secret;
            (addresses, secret) = from_local_agent(control)?;
            secret
        } else {
            const ALONE: &str = "--cluster asks running agents, and listens for none; give --peer without --peer-listen";
            ensure!(peers.listen.is_none(), ConfigError(ALONE.into()));
            let (sources, secret) = (peers.sources()?, peers.read_secret()?);
            for source in sources {
                match runtime.block_on(source.addresses()) {
                    Ok(found) => addresses.extend(found),
                    Err(problem) => {
                        log::warn!("{problem}");
                        missing += 1;
                    }
                }
            }
            secret
        };
        let greet = |address: SocketAddr| {
            let secret = secret.clone();
            async move { (address, Connection::greet(address, &secret).await) }
        };
        let mut answers = runtime.block_on(async {
            addresses.into_iter().map(greet).collect::<JoinSet<_>>().join_all().await
        });
        answers.sort_by_key(|(address, _)| *address);
        let (mut agents, mut seen) = (Vec::new(), BTreeSet::new());
        for (address, answer) in answers {
            match answer {
                Ok((connection, id)) => {
                    agents.extend(seen.insert(id).then_some((address, connection)))
                }
                Err(problem) => {
                    log::warn!("going on without the agent at {address}: {problem}");
                    missing += 1;
                }
            }
        }
        ensure!(!agents.is_empty(), "no agent of the cluster can be reached");
        Ok(Self { runtime, agents, missing })
    }

    pub fn ask_all(self, request: Request) -> Vec<(SocketAddr, Result<Answer, String>)> {
        let request = Arc::new(request);
        let ask = |(address, agent): (SocketAddr, Connection)| {
            let request = request.clone();
            async move { (address, agent.configure(&request).await) }
        };
        let mut answers = self.runtime.block_on(async {
            self.agents.into_iter().map(ask).collect::<JoinSet<_>>().join_all().await
        });
        answers.sort_by_key(|(address, _)| *address);
        answers
    }

    /// Each agent decides for itself, so some may take a change that others refuse.
    pub fn configure(self, request: Request) -> Result<()> {
        let (all, mut changed, mut refusals) = (self.agents.len() + self.missing, 0, Vec::new());
        for (address, answer) in self.ask_all(request) {
            match answer {
                Ok(Answer::Changed { warning }) => {
                    warning.inspect(|warning| log::warn!("at {address}, {warning}"));
                    changed += 1;
                }
                Ok(Answer::Refused(reason)) => refusals.push((address, reason)),
                Ok(_) => log::warn!(
                    "the agent at {address} gave an answer that this version does not know"
                ),
                Err(problem) => {
                    log::warn!("the agent at {address} may not have changed: {problem}")
                }
            }
        }
        if refusals.len() == all && refusals.iter().all(|(_, reason)| *reason == refusals[0].1) {
            return Err(ConfigError(format!("nothing was changed: {}", refusals[0].1)).into());
        }
        refusals
            .iter()
            .for_each(|(address, reason)| log::warn!("the agent at {address} refused: {reason}"));
        let all_agents = counted(all as u64, "agent");
        ensure!(
            changed == all,
            "changed only {changed} of {all_agents}; mend the others, and run this again"
        );
        log::info!("changed {all_agents}");
        Ok(())
    }
}
