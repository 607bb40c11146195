//! The open traces of one process, and the requests that they belong to.

use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use super::{
    blocks::Blocks,
    budget::Budget,
    draft::{Draft, DraftId, Group, Origin},
    drives::Drives,
    lineage::Lineage,
    requests::Served,
    spans::Endpoints,
};
use crate::{
    capture::{
        KernelTime,
        event::{Context, Draw, SocketAction, SocketCall, Task, UnfinishedCall},
    },
    discover::Server,
    loss::Loss,
    protocol::http::{self, Progress},
    span::SUMMARY,
};

/// A connection this quiet is forgotten. If it wakes, it is joined like one that was already open.
const LONGEST_SILENCE: Duration = Duration::from_secs(15 * 60);
const BLOCK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Process {
    pub server: Arc<Server>,
    pub lineage: Lineage,
    pub drives: Drives,
    pub blocks: Blocks,
    pub drafts: BTreeMap<DraftId, Draft>,
    pub background: HashMap<Group, DraftId>,
    pub connections: HashMap<u32, Served>,
    /// How many unanswered requests each plain thread has read.
    threads: HashMap<u64, u32>,
    domains: Arc<[String]>,
    drafts_made: DraftId,
    last_sweep: KernelTime,
}

impl Process {
    pub fn new(server: Arc<Server>) -> Self {
        Self {
            lineage: Lineage::default(),
            drives: Drives::new(
                server.profile().and_then(|profile| profile.drive_marker.as_deref()),
            ),
            blocks: Blocks::default(),
            drafts: BTreeMap::new(),
            background: HashMap::new(),
            connections: HashMap::new(),
            threads: HashMap::new(),
            domains: server.domains.clone().into(),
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
        budget.allows_draft().then(|| {
            budget.drafts += 1;
            self.drafts_made += 1;
            self.drafts.insert(self.drafts_made, Draft::new(origin, draw, time));
            self.drafts_made
        })
    }

    /// The request that `task` works for, where the evidence allows only one answer.
    pub fn request_of(&self, task: Task, context: Context, time: KernelTime) -> Option<DraftId> {
        let served = self.connections.get(&context.connection)?;
        let draft = served.request_of(context, time)?;
        // A thread may be an event loop, so it must have this one request open and no other.
        let is_sole = || {
            served.current.is_some_and(|(_, open, reader)| (open, reader) == (draft, task))
                && self.threads.get(&task.slot) == Some(&1)
        };
        (task.goid != 0 || is_sole()).then_some(draft)
    }

    pub fn socket_call(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        lost_before: u64,
        budget: &mut Budget,
    ) {
        let moves_bytes = matches!(call.action, SocketAction::Received | SocketAction::Sent);
        if let Entry::Vacant(entry) = self.connections.entry(call.connection) {
            if !moves_bytes || !budget.allows_connection() {
                return;
            }
            budget.connections += 1;
            let http = http::Connection::new(call, lost_before, self.domains.clone());
            entry.insert(Served::new(
                http,
                Endpoints { client: call.peer, server_port: call.local_port },
            ));
        }
        if call.action == SocketAction::Received {
            self.note_draw(call);
        }
        self.drive(call.connection, budget, |served, out| {
            served.closed = call.action == SocketAction::Closed;
            served.http.feed(call, time, lost_before, out);
        });
        if self.connections.get(&call.connection).is_some_and(|served| served.http.memory() > 0)
            && !budget.allows_buffers()
        {
            self.drive(call.connection, budget, |served, out| {
                served.http.abandon("memory_limit", time, out)
            });
        }
        self.drop_if_done(call.connection, budget);
    }

    /// The kernel can draw again inside a request, when a pipelined body looks like a method.
    fn note_draw(&mut self, call: &SocketCall) -> Option<()> {
        let served = self.connections.get_mut(&call.connection)?;
        served.draw = call.draw;
        let draft = self.drafts.get_mut(&served.current?.1)?;
        if draft.draw.is_detailed()
            && !call.draw.is_detailed()
            && !served.http.current()?.request_is_whole
        {
            draft.incomplete.get_or_insert(SUMMARY);
        }
        Some(())
    }

    /// Runs `step` on a connection, and acts on what that brings.
    fn drive(
        &mut self,
        connection: u32,
        budget: &mut Budget,
        step: impl FnOnce(&mut Served, &mut Vec<Progress>),
    ) {
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let mut progress = Vec::new();
        budget.connection_memory -= served.http.memory();
        step(served, &mut progress);
        budget.connection_memory += served.http.memory();
        for step in progress {
            self.follow(connection, step, budget);
        }
    }

    fn follow(&mut self, connection: u32, progress: Progress, budget: &mut Budget) -> Option<()> {
        let origin = Origin::Request { connection };
        match progress {
            Progress::Began { number, reader, at } => {
                let served = self.connections.get_mut(&connection)?;
                served.end_turn(at);
                let (draw, previous) = (served.draw, served.last_draft());
                let draft = self.open(origin, draw, at, budget)?;
                // Pipelined requests share a draw, and so would share its totals.
                if let Some(previous) = previous
                    .filter(|id| self.drafts.get(id).is_some_and(|other| other.draw == draw))
                {
                    for id in [previous, draft] {
                        self.drafts.get_mut(&id)?.totals = None;
                    }
                }
                let served = self.connections.get_mut(&connection)?;
                served.begin_turn(draft, at);
                served.current = Some((number, draft, reader));
                if reader.goid == 0 {
                    *self.threads.entry(reader.slot).or_default() += 1;
                }
            }
            Progress::Ended(exchange) => {
                let served = self.connections.get_mut(&connection)?;
                let (endpoints, draw) = (served.endpoints, served.draw);
                let draft = match served.current.take_if(|(number, ..)| *number == exchange.number)
                {
                    Some((_, draft, reader)) => {
                        if let Entry::Occupied(mut open) = self.threads.entry(reader.slot) {
                            *open.get_mut() -= 1;
                            if *open.get() == 0 {
                                open.remove();
                            }
                        }
                        draft
                    }
                    None => self.open(origin, draw, exchange.start, budget)?,
                };
                let draft = self.drafts.get_mut(&draft)?;
                draft.touch(exchange.end);
                draft.exchange = Some((exchange, endpoints));
            }
            Progress::LostTrack(at) => {
                self.connections.get_mut(&connection)?.end_turn(at);
                budget.losses.add(Loss::StreamLost, 1);
            }
            Progress::Upgraded(at) => self.connections.get_mut(&connection)?.end_turn(at),
            Progress::Unpaired => budget.losses.add(Loss::ResponseUnpaired, 1),
            Progress::Encrypted => budget.losses.add(Loss::TlsConnection, 1),
        }
        Some(())
    }

    fn drop_if_done(&mut self, connection: u32, budget: &mut Budget) {
        if self
            .connections
            .get(&connection)
            .is_some_and(|served| served.closed && !served.has_turns())
        {
            self.connections.remove(&connection);
            budget.connections -= 1;
        }
    }

    /// Ends the connections that `is_over` picks, and the requests on them.
    fn end_connections(
        &mut self,
        reason: &'static str,
        now: KernelTime,
        budget: &mut Budget,
        is_over: impl Fn(&Served) -> bool,
    ) {
        for connection in self.connections_where(is_over) {
            self.drive(connection, budget, |served, out| {
                served.http.abandon(reason, now, out);
                out.retain(|progress| matches!(progress, Progress::Ended(_)));
                served.closed = true;
            });
            self.drop_if_done(connection, budget);
        }
    }

    fn connections_where(&self, holds: impl Fn(&Served) -> bool) -> Vec<u32> {
        self.connections.iter().filter(|(_, served)| holds(served)).map(|(id, _)| *id).collect()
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
            for connection in self.connections_where(|served| served.http.is_busy()) {
                self.drive(connection, budget, |served, out| served.http.tick(now, out));
            }
            self.end_connections("connection_silent", now, budget, |served| {
                now.since(served.http.last_event()) > LONGEST_SILENCE
            });
        }
        let waiting =
            in_flight.filter_map(|call| self.request_of(call.task, call.context, call.start));
        let waiting: HashSet<_> = waiting.chain(self.blocks.awaited(now, BLOCK_PATIENCE)).collect();
        self.take(now, budget, |id, draft| {
            let waits = waiting.contains(&id);
            let due = draft.is_due(now, waits);
            if due && waits {
                draft.incomplete.get_or_insert("call_in_flight");
            }
            due
        })
    }

    /// Takes out every draft, because no more events will come.
    pub fn end(mut self, reason: &'static str, now: KernelTime, budget: &mut Budget) -> Vec<Draft> {
        self.end_connections(reason, now, budget, |_| true);
        self.take(now, budget, |_, _| true)
    }

    fn take(
        &mut self,
        now: KernelTime,
        budget: &mut Budget,
        picks: impl Fn(DraftId, &mut Draft) -> bool,
    ) -> Vec<Draft> {
        let taken: Vec<_> = self.drafts.extract_if(.., |id, draft| picks(*id, draft)).collect();
        let close = |(id, mut draft): (DraftId, Draft)| {
            budget.drafts -= 1;
            budget.nodes -= draft.tree.len();
            if self.blocks.give_up(id) {
                draft.incomplete.get_or_insert("block_request_unseen");
            }
            match draft.origin {
                Origin::Background(group) => _ = self.background.remove(&group),
                Origin::Request { connection } => {
                    self.connections.entry(connection).and_modify(|served| served.forget_turn(id));
                    self.drop_if_done(connection, budget);
                }
            }
            draft
        };
        let taken = taken.into_iter().map(close).collect();
        budget.losses.add(Loss::BlockUnmatched, self.blocks.sweep(now));
        taken
    }
}
