//! The open traces of one process, and when each closes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Draw, UnfinishedCall},
    hop::Hop,
    loss::Loss,
    server::Server,
    time::KernelTime,
};
use foldhash::{HashMap, HashSet};

use super::{
    blocks::Blocks,
    budget::Budget,
    calls::Channels,
    clues::Clues,
    dialled::Dialled,
    draft::{Draft, DraftId, Group, Origin},
    drives::Drives,
    evidence::Journals,
    interest::Interest,
    lineage::Lineage,
    network::Lookups,
    outgoing::{Open, Outgoing},
    requests::Served,
    unread::UnreadSockets,
    waits::Waits,
    work::group_of,
};
use borehole_model::span::Incomplete;

const BLOCK_PATIENCE: Duration = Duration::from_secs(5);
const MAX_ACCEPTED: usize = 16_384;

pub struct Process {
    pub server: Arc<Server>,
    pub interest: Interest,
    pub lineage: Lineage,
    pub drives: Drives,
    pub blocks: Blocks,
    pub drafts: BTreeMap<DraftId, Box<Draft>>,
    pub background: HashMap<Group, DraftId>,
    pub connections: HashMap<u32, Served>,
    pub outgoing: Outgoing,
    pub dialled: Dialled,
    pub lookups: Lookups,
    pub waits: Waits,
    /// Nanoseconds in the accept queue, by connection, until its first request or its end.
    pub accept_waits: BoundedMap<u32, u64, MAX_ACCEPTED>,
    pub unread_sockets: UnreadSockets,
    /// Those at which the other nodes of its cluster are called.
    pub cluster_ports: HashSet<u16>,
    /// The multiplexed calls that it serves, by their draws.
    pub served_calls: HashMap<u64, DraftId>,
    pub channels: Channels,
    pub clues: Clues,
    pub journals: Journals,
    pub random: fastrand::Rng,
    pub shares_threads: bool,
    pub reads_tls: bool,
    pub reads_rpc: bool,
    /// How many unanswered requests each plain thread has read.
    pub threads: HashMap<u64, u32>,
    drafts_made: DraftId,
    last_sweep: KernelTime,
}

impl Process {
    pub fn new(server: Arc<Server>, interest: Interest, random: fastrand::Rng) -> Self {
        Self {
            interest,
            lineage: Lineage::default(),
            drives: Drives::new(server.profile.map(|profile| &profile.paths)),
            blocks: Blocks::default(),
            drafts: BTreeMap::new(),
            background: HashMap::default(),
            connections: HashMap::default(),
            outgoing: Outgoing::default(),
            dialled: Dialled::default(),
            lookups: Lookups::default(),
            waits: Waits::new(server.has_goroutines),
            accept_waits: BoundedMap::default(),
            unread_sockets: UnreadSockets::default(),
            cluster_ports: HashSet::default(),
            served_calls: HashMap::default(),
            channels: Channels::default(),
            clues: Clues::default(),
            journals: Journals::default(),
            random,
            shares_threads: server.shares_threads,
            reads_tls: false,
            reads_rpc: false,
            threads: HashMap::default(),
            drafts_made: 0,
            last_sweep: KernelTime::default(),
            server,
        }
    }

    pub fn open(
        &mut self,
        origin: Origin,
        draw: Draw,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<DraftId> {
        let draw = if self.reads_rpc { draw.in_detail() } else { draw };
        budget.allows_draft().then(|| {
            budget.drafts += 1;
            self.drafts_made += 1;
            self.drafts.insert(self.drafts_made, Draft::new(origin, draw, time).into());
            self.drafts_made
        })
    }

    pub fn open_hops(&self, before: KernelTime) -> Vec<Hop> {
        let mut hops = Vec::new();
        for draft in self.drafts.values().filter(|draft| draft.opened < before) {
            draft.list_hops(&mut hops);
        }
        let is_awaited = |open: &&Open| {
            open.leaf.start < before && open.draft.is_some_and(|id| self.drafts.contains_key(&id))
        };
        hops.extend(self.outgoing.all().filter(is_awaited).filter_map(|open| open.leaf.hop()));
        hops
    }

    /// Takes out the drafts that are complete at `now`.
    pub fn due<'a>(
        &mut self,
        now: KernelTime,
        in_flight: impl Iterator<Item = &'a UnfinishedCall>,
        budget: &mut Budget,
    ) -> Vec<Draft> {
        if now.since(self.last_sweep) >= Duration::from_secs(1) {
            self.last_sweep = now;
            self.sweep_connections(now, budget);
            self.sweep_channels(now, budget);
            self.sweep_dialled();
            self.sweep_lookups(None, now, budget);
            self.end_served_calls(None, now);
        }
        let waiting = in_flight.filter_map(|call| {
            let in_background = || {
                self.background
                    .get(&group_of(&self.lineage.last_place(call.task), call.task))
                    .copied()
            };
            self.owner_of_unfinished(call).map(|(owner, _)| owner).or_else(in_background)
        });
        let waiting = waiting.chain(self.outgoing.all().filter_map(|open| open.draft));
        let waiting: HashSet<_> = waiting.chain(self.blocks.awaited(now, BLOCK_PATIENCE)).collect();
        self.take(now, budget, |id, draft| {
            let waits = waiting.contains(&id) || draft.has_open_calls();
            let due = draft.is_due(now, waits);
            if due && waits {
                draft.incomplete.get_or_insert(Incomplete::CallInFlight);
            }
            due
        })
    }

    /// Takes out every draft, because no more events will come.
    pub fn end(mut self, reason: Incomplete, now: KernelTime, budget: &mut Budget) -> Vec<Draft> {
        self.end_connections(reason, now, budget, |_| true);
        self.end_channels(reason, now, budget);
        self.end_served_calls(Some(reason), now);
        self.end_outgoing(reason, now, budget);
        self.sweep_lookups(Some(reason), now, budget);
        self.take(now, budget, |_, _| true)
    }

    fn take(
        &mut self,
        now: KernelTime,
        budget: &mut Budget,
        picks: impl Fn(DraftId, &mut Draft) -> bool,
    ) -> Vec<Draft> {
        let mut taken: BTreeMap<_, _> =
            self.drafts.extract_if(.., |id, draft| picks(*id, draft)).collect();
        let mut closed = Vec::new();
        // The newest first, since a draft is newer than the one that adopts it.
        while let Some((id, mut draft)) = taken.pop_last() {
            budget.drafts -= 1;
            if self.blocks.give_up(id) {
                draft.incomplete.get_or_insert(Incomplete::BlockRequestUnseen);
            }
            draft.clues.iter().for_each(|clue| self.let_go(id, *clue));
            match draft.origin {
                Origin::Background(group) if self.background.get(&group) == Some(&id) => {
                    self.background.remove(&group);
                }
                Origin::Request { connection, stream } => {
                    self.connections
                        .entry(connection)
                        .and_modify(|served| served.forget(id, stream));
                    self.drop_if_done(connection, budget);
                }
                Origin::Call => _ = self.served_calls.remove(&draft.draw.0),
                Origin::Background(_) | Origin::Shared | Origin::Withdrawn => {}
            }
            match draft
                .adopter
                .and_then(|it| taken.get_mut(&it.draft).or(self.drafts.get_mut(&it.draft)))
            {
                Some(adopter) => {
                    adopter.awaited -= 1;
                    adopter.adopted.push(*draft);
                }
                None => {
                    budget.nodes -= draft.nodes();
                    closed.extend(Some(*draft).filter(|draft| !self.interest.passes_over(draft)));
                }
            }
        }
        closed.reverse();
        closed.iter_mut().for_each(|draft| draft.close_timeline(&self.waits, budget));
        budget.losses.add(Loss::BlockUnmatched, self.blocks.sweep(now));
        closed
    }
}
