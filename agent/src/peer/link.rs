//! Keeps up the connection over which one peer is told of the calls that were made to its node.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_engine::join::MAX_CALLEES;
use borehole_model::hop::Callee;
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::AbortHandle,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{
    Connection,
    clocks::Clocks,
    dial::explain,
    mesh::Shared,
    wire::{DecisionBatch, Receipt},
};
use crate::control::PeerStatus;

/// Peers are asked for a receipt this often, or less so when they are many.
const PING_PERIOD: Duration = Duration::from_secs(2);
const PINGS_A_SECOND: u32 = 125;
/// A peer whose receipt is this late is told nothing more.
const LATENESS: Duration = Duration::from_secs(3);
const RETRY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
const QUEUED_LETTERS: usize = 64;

/// A letter, and its share of the room that all queues have together.
pub type Posted = (DecisionBatch, Option<OwnedSemaphorePermit>);

#[derive(Default)]
pub struct Link {
    pub outbox: Option<mpsc::Sender<Posted>>,
    pub clocks: Clocks,
    pub callees: Vec<Callee>,
    pub is_self: bool,
    /// The id in its last receipt.
    pub agent: u64,
    pub task: Option<AbortHandle>,
    live_until: Option<Instant>,
    problem: Option<String>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl Link {
    pub fn is_live(&self) -> bool {
        self.outbox.is_some() && self.live_until.is_some_and(|until| Instant::now() < until)
    }

    /// Returns whether the letter is on its way.
    pub fn post(&self, letter: DecisionBatch, shared: &Shared) -> bool {
        let room = shared.room.clone().try_acquire_many_owned(letter.encoded_len() as u32);
        let outbox = self.outbox.as_ref().filter(|_| self.is_live());
        outbox
            .zip(room.ok())
            .is_some_and(|(outbox, room)| outbox.try_send((letter, Some(room))).is_ok())
    }

    pub fn status(&self, address: SocketAddr) -> PeerStatus {
        let problem =
            || self.problem.clone().unwrap_or_else(|| "it has not answered lately".into());
        PeerStatus {
            address: address.to_string(),
            problem: (!self.is_live()).then(problem),
            clock_ahead_ns: self.clocks.skew().map(|skew| skew.ahead),
            clock_error_ns: self.clocks.skew().map(|skew| skew.error),
        }
    }
}

/// Runs until the peer is no longer listed, or turns out to be this agent.
pub async fn keep_up(address: SocketAddr, shared: Arc<Shared>) -> Option<()> {
    let mut wait = RETRY.0;
    loop {
        let problem = converse(address, &shared).await.err()?;
        {
            let mut table = shared.lock();
            let link = table.links.get_mut(&address)?;
            // Peers start one after another, so one that was never there is no news at first.
            let was_connected = link.outbox.take().is_some();
            wait = if was_connected { RETRY.0 } else { RETRY.1.min(wait * 2) };
            if (was_connected || wait == RETRY.1) && link.problem.replace(problem.clone()).is_none()
            {
                log::warn!("traces cannot be joined with the peer {address}: {problem}");
            }
        }
        tokio::time::sleep(wait.mul_f64(0.5 + fastrand::f64())).await;
    }
}

async fn converse(address: SocketAddr, shared: &Shared) -> Result<(), String> {
    let connection = Connection::open(address, &shared.tls).await?;
    let (outbox, queued) = mpsc::channel::<Posted>(QUEUED_LETTERS);
    let clock = shared.clock;
    // The time is read last, so that a wait in the queue does not count as distance.
    let letters = ReceiverStream::new(queued).map(move |(letter, _room)| DecisionBatch {
        asked_at: letter.asked_at.map(|_| clock()),
        ..letter
    });
    let mut receipts = connection.exchange(letters).await.map_err(|status| explain(&status))?;
    let mut next_ping = Instant::now();
    loop {
        let receipt = tokio::select! {
            receipt = receipts.message() => receipt.map_err(|status| explain(&status))?,
            () = tokio::time::sleep_until(next_ping.into()) => {
                let table = shared.lock();
                next_ping = Instant::now() + ping_period(table.links.len());
                let (asked_at, deep_tier) = (Some(0), table.own_deep_tier);
                let _ = outbox.try_send((DecisionBatch { asked_at, deep_tier, ..DecisionBatch::default() }, None));
                continue;
            }
        };
        if note(address, &receipt.ok_or("it has stopped")?, &outbox, next_ping, shared).is_none() {
            return Ok(());
        }
    }
}

fn ping_period(peers: usize) -> Duration {
    PING_PERIOD.max(Duration::from_secs(1) * peers as u32 / PINGS_A_SECOND)
}

/// When a peer that is heard from now counts as gone, unless it is heard from again.
pub fn silent_by(peers: usize) -> Instant {
    Instant::now() + ping_period(peers) + LATENESS
}

/// Gives nothing if the link is of no more use.
fn note(
    address: SocketAddr,
    receipt: &Receipt,
    outbox: &mpsc::Sender<Posted>,
    next_ping: Instant,
    shared: &Shared,
) -> Option<()> {
    let (now, mut table) = ((shared.clock)(), shared.lock());
    let link = table.links.get_mut(&address)?;
    (link.agent, link.is_self) = (receipt.agent, receipt.agent == shared.id);
    (!link.is_self).then_some(())?;
    link.clocks.note(receipt.asked_at, receipt.clock, now);
    if link.problem.take().is_some() {
        log::info!("the peer {address} answers now");
    }
    (link.outbox, link.live_until) = (Some(outbox.clone()), Some(next_ping + LATENESS));
    // A peer that has restarted is still where its servers are, though it has yet to see a call.
    if !receipt.callees.is_empty() {
        table.set_callees(
            address,
            receipt.callees.iter().take(MAX_CALLEES).copied().map(Callee).collect(),
        );
    }
    Some(())
}
