//! Puts a running agent's own queries to its peers.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{runtime::Handle, task::JoinSet};

use super::{Connection, mesh::Shared};
use crate::query::{Query, Reply};

/// It can be used on any thread but the runtime's.
pub struct PeerClient {
    pub(super) shared: Arc<Shared>,
    pub(super) runtime: Handle,
}

impl PeerClient {
    pub fn own_id(&self) -> u64 {
        self.shared.id
    }

    pub fn has_peers(&self) -> bool {
        self.shared.lock().others().next().is_some()
    }

    /// Those that answer, by their ids.
    pub fn live(&self) -> BTreeMap<u64, SocketAddr> {
        let table = self.shared.lock();
        table
            .others()
            .filter(|(_, link)| link.is_live())
            .map(|(at, link)| (link.agent, *at))
            .collect()
    }

    /// Asks them side by side, and returns the replies of each one that has answered in time.
    pub fn ask(
        &self,
        peers: &[SocketAddr],
        query: &Query,
        timeout: Duration,
    ) -> Vec<Vec<Reply<'static>>> {
        let mut asked = JoinSet::new();
        for address in peers.iter().copied() {
            let (shared, query) = (self.shared.clone(), query.clone());
            let all = async move {
                let connection = Connection::open(address, &shared.tls).await.ok()?;
                let (mut replies, mut all) = (connection.query(&query).await.ok()?, Vec::new());
                while let Some(reply) = replies.next().await.ok()? {
                    all.push(reply);
                }
                Some(all)
            };
            asked.spawn_on(async move { tokio::time::timeout(timeout, all).await }, &self.runtime);
        }
        // A task is cancelled when the agent stops.
        let outcomes = std::iter::from_fn(|| self.runtime.block_on(asked.join_next()));
        outcomes.filter_map(|outcome| outcome.ok()?.ok()?).collect()
    }
}
