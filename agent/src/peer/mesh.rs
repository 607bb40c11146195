//! This agent's links to all its peers, and which of them has to hear of each callee.
//! They run on a thread of their own, so that no peer can hold up capture.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use borehole_engine::{
    join::{DecisionMessage, Skew},
    tier::{Announcement, Peers},
};
use borehole_model::{
    hop::Callee,
    loss::{Loss, Losses},
};
use borehole_otlp::runtime::runtime;
use borehole_probe::{capture::waker, clock::wall_clock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{runtime::Runtime, sync::Semaphore, task::JoinSet};

use super::{
    Answerer, Options, PeerClient, Source,
    clocks::WallClock,
    link::{self, Link},
    listen,
    wire::{DecisionBatch, DeepTier},
};
use crate::{
    control::PeerStatus,
    peer_secret::{Secret, Tls},
    tap::RemoteCapture,
};

pub const MAX_PEERS: usize = 4096;
/// With up to this many peers, all are told of a callee that none has claimed.
const FEW_PEERS: usize = 32;
const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_RECEIVED: usize = 65_536;
const LOOKUP_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Table {
    pub links: BTreeMap<SocketAddr, Link>,
    routes: HashMap<Callee, Vec<SocketAddr>>,
    pub own_callees: Vec<u64>,
    pub own_deep_tier: Option<DeepTier>,
    /// What each agent has announced, and when that stops counting.
    deep_tiers: HashMap<u64, (Announcement, Instant)>,
    received: Vec<(DecisionMessage, Skew)>,
    received_weight: usize,
    pub taps: Vec<RemoteCapture>,
    pub last_complaint: Option<Instant>,
}

pub(super) struct Shared {
    pub id: u64,
    pub tls: Tls,
    pub clock: WallClock,
    pub answerer: Option<Answerer>,
    pub room: Arc<Semaphore>,
    pub losses: Arc<Losses>,
    table: Mutex<Table>,
}

#[derive(Clone, Copy)]
pub struct Route {
    /// A peer has claimed the callee.
    pub is_known: bool,
    /// Whoever has the callee will hear, as far as can be told.
    pub is_open: bool,
}

pub struct Mesh {
    pub secret: Secret,
    pub own_address: Option<SocketAddr>,
    shared: Arc<Shared>,
    runtime: Option<Runtime>,
}

impl Table {
    pub fn set_callees(&mut self, address: SocketAddr, callees: Vec<Callee>) {
        let Some(link) = self.links.get_mut(&address).filter(|it| it.callees != callees) else {
            return;
        };
        for old in std::mem::replace(&mut link.callees, callees) {
            let owners = self.routes.entry(old).or_default();
            owners.retain(|owner| *owner != address);
            if owners.is_empty() {
                self.routes.remove(&old);
            }
        }
        link.callees
            .iter()
            .for_each(|callee| self.routes.entry(*callee).or_default().push(address));
    }

    fn note_deep_tier(&mut self, deep_tier: DeepTier) {
        let (new, until) = (deep_tier.announcement(), link::silent_by(self.links.len()));
        let has_room =
            self.deep_tiers.len() < MAX_PEERS || self.deep_tiers.contains_key(&deep_tier.agent);
        if has_room
            && self
                .deep_tiers
                .insert(deep_tier.agent, (new, until))
                .is_none_or(|(old, _)| old != new)
        {
            waker::wake();
        }
    }

    pub fn others(&self) -> impl Iterator<Item = (&SocketAddr, &Link)> {
        self.links.iter().filter(|(_, link)| !link.is_self)
    }

    fn hearers(&self, callee: Callee) -> Vec<SocketAddr> {
        match self.routes.get(&callee) {
            Some(owners) => owners.clone(),
            None if self.links.len() <= FEW_PEERS => {
                self.others().map(|(address, _)| *address).collect()
            }
            None => Vec::new(),
        }
    }
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn receive(&self, letter: &DecisionBatch) {
        let mut table = self.lock();
        if let Some(deep_tier) = letter.deep_tier.filter(|it| it.agent != self.id) {
            table.note_deep_tier(deep_tier);
        }
        for message in letter.unpack() {
            if table.received_weight >= MAX_RECEIVED {
                self.losses.add(Loss::HopTableFull, 1);
            } else {
                table.received_weight += message.weight();
                table.received.push((message, letter.skew()));
            }
        }
    }

    fn set_peers(self: &Arc<Self>, addresses: &BTreeSet<SocketAddr>) {
        let mut table = self.lock();
        for gone in
            table.links.keys().filter(|it| !addresses.contains(it)).copied().collect::<Vec<_>>()
        {
            table.set_callees(gone, Vec::new());
            table.links.remove(&gone);
        }
        for address in addresses.iter().take(MAX_PEERS) {
            let start = || tokio::spawn(link::keep_up(*address, self.clone())).abort_handle();
            table.links.entry(*address).or_default().task.get_or_insert_with(start);
        }
    }
}

/// A source that fails keeps the addresses that it gave last.
async fn look_up(sources: Vec<Source>, shared: Arc<Shared>) {
    let (mut found, mut problems) = (vec![Vec::new(); sources.len()], BTreeSet::new());
    loop {
        let mut lookups = JoinSet::new();
        for (index, source) in sources.iter().cloned().enumerate() {
            lookups.spawn(async move { (index, source.addresses().await) });
        }
        let before = std::mem::take(&mut problems);
        while let Some(Ok(first)) = lookups.join_next().await {
            let others = std::iter::from_fn(|| lookups.try_join_next()?.ok());
            for (index, addresses) in others.chain([first]) {
                match addresses {
                    Ok(addresses) => found[index] = addresses,
                    Err(problem) => _ = problems.insert(problem),
                }
            }
            let all: BTreeSet<_> = found.iter().flatten().copied().collect();
            if all.len() > MAX_PEERS {
                problems.insert(format!(
                    "there are more than {MAX_PEERS} peers, and the rest are left out"
                ));
            }
            shared.set_peers(&all);
        }
        problems.difference(&before).for_each(|problem| log::warn!("{problem}"));
        tokio::time::sleep(LOOKUP_PERIOD).await;
    }
}

impl Mesh {
    /// Nothing if no peer is asked for.
    pub fn start(
        options: &Options,
        answerer: Option<Answerer>,
        losses: Arc<Losses>,
    ) -> Result<Option<Self>> {
        if options.is_empty() {
            return Ok(None);
        }
        let (sources, secret) = (options.sources()?, options.read_secret()?);
        let bind = |address| {
            std::net::TcpListener::bind(address).with_context(|| {
                format!("cannot listen for peers on {address}; give --peer-listen a free port of this machine")
            })
        };
        let listener = options.listen.map(bind).transpose()?;
        if listener.is_none() {
            log::warn!(
                "without --peer-listen, the calls that this node serves cannot join their callers' traces"
            );
        }
        Self::start_with(listener, sources, secret, wall_clock, answerer, losses).map(Some)
    }

    pub(super) fn start_with(
        listener: Option<std::net::TcpListener>,
        sources: Vec<Source>,
        secret: Secret,
        clock: WallClock,
        answerer: Option<Answerer>,
        losses: Arc<Losses>,
    ) -> Result<Self> {
        allow_many_connections();
        let runtime = runtime()?;
        let shared = Arc::new(Shared {
            id: fastrand::u64(..),
            tls: secret.tls(),
            clock,
            answerer,
            room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            losses,
            table: Mutex::default(),
        });
        let own_address = listener.as_ref().map(|it| it.local_addr()).transpose()?;
        if let Some(listener) = listener {
            listener.set_nonblocking(true)?;
            // After a restart all peers connect at once.
            rustix::net::listen(&listener, MAX_PEERS as i32)?;
            let listener =
                runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
            runtime.spawn(listen::accept(listener, shared.clone()));
        }
        runtime.spawn(look_up(sources, shared.clone()));
        Ok(Self { secret, own_address, shared, runtime: Some(runtime) })
    }

    pub fn client(&self) -> Option<PeerClient> {
        Some(PeerClient {
            shared: self.shared.clone(),
            runtime: self.runtime.as_ref()?.handle().clone(),
        })
    }

    pub fn announce(&self, callees: impl Iterator<Item = Callee>) {
        self.shared.lock().own_callees = callees.map(|callee| callee.0).collect();
    }

    /// Tells the peers of a change. Without an announcement, they forget the last one in a while.
    pub fn announce_deep_tier(&self, announcement: Option<Announcement>) {
        let deep_tier = announcement.map(|it| DeepTier::new(self.shared.id, it));
        let mut table = self.shared.lock();
        if std::mem::replace(&mut table.own_deep_tier, deep_tier) != deep_tier
            && deep_tier.is_some()
        {
            // One that cannot be queued goes with the next request for a receipt.
            for (_, link) in table.others() {
                link.post(DecisionBatch { deep_tier, ..DecisionBatch::default() }, &self.shared);
            }
        }
    }

    pub fn deep_tiers(&self) -> Peers {
        let (mut table, now) = (self.shared.lock(), Instant::now());
        table.deep_tiers.retain(|_, (_, until)| now < *until);
        table.deep_tiers.values().map(|(announcement, _)| *announcement).collect()
    }

    pub fn route(&self, callee: Callee) -> Route {
        let table = self.shared.lock();
        let (is_known, hearers) = (table.routes.contains_key(&callee), table.hearers(callee));
        let live = hearers.iter().filter(|address| table.links[address].is_live()).count();
        Route { is_known, is_open: live > 0 && (is_known || live == hearers.len()) }
    }

    pub fn send(&self, messages: Vec<(Callee, DecisionMessage)>) {
        let (table, mut by_peer) = (self.shared.lock(), HashMap::<_, Vec<_>>::new());
        for (callee, message) in &messages {
            table
                .hearers(*callee)
                .into_iter()
                .for_each(|peer| by_peer.entry(peer).or_default().push(message));
        }
        let links = by_peer.into_iter().map(|(peer, messages)| (&table.links[&peer], messages));
        for (link, messages) in links.filter(|(link, _)| link.is_live()) {
            for letter in DecisionBatch::pack(messages.into_iter(), link.clocks.skew()) {
                let decisions = letter.decisions() as u64;
                if !link.post(letter, &self.shared) {
                    self.shared.losses.add(Loss::HopUnsent, decisions);
                }
            }
        }
    }

    pub fn received(&self) -> Vec<(DecisionMessage, Skew)> {
        let mut table = self.shared.lock();
        table.received_weight = 0;
        std::mem::take(&mut table.received)
    }

    pub fn new_taps(&self) -> Vec<RemoteCapture> {
        std::mem::take(&mut self.shared.lock().taps)
    }

    /// Those of its peers, without its own.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.shared.lock().others().map(|(address, _)| *address).collect()
    }

    pub fn status(&self) -> Vec<PeerStatus> {
        self.shared.lock().others().map(|(address, link)| link.status(*address)).collect()
    }

    /// Waits for the queued letters to be written.
    pub fn drain(&self, longest: Duration) {
        let (since, step) = (Instant::now(), Duration::from_millis(20));
        while self.shared.room.available_permits() < MAX_QUEUED_BYTES && since.elapsed() < longest {
            std::thread::sleep(step);
        }
        std::thread::sleep(step);
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        // A link that is left has nothing more to log.
        self.shared.lock().links.clear();
        // A lookup of a name may hang.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// The usual limit of 1,024 descriptors would do for only 500 peers.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
