//! Follows the remote calls that a process serves and makes. Each is a draft of its own, and one
//! that it makes is adopted by the work that it was made for.

use std::{collections::hash_map::Entry, net::SocketAddr, rc::Rc};

use borehole_model::{
    event::{Draw, SocketAction, SocketCall},
    hop::{Callee, Hop, HopKey},
    loss::Loss,
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{
    Clue,
    call::{Call, CallId, Outcome, Step},
    rpc,
};
use foldhash::{HashMap, HashSet};

use super::{
    budget::Budget,
    connections::LONGEST_SILENCE,
    draft::{DraftId, Group, Origin},
    process::Process,
    tree::ROOT,
};
use borehole_model::span::Evidence;
use borehole_model::span::Incomplete;

/// How many span names the peers of one process may choose, and how long each may be.
const MOST_NAMES: (usize, usize) = (512, 80);
pub const OTHER_NAME: &str = "rpc.Other";

#[derive(Clone)]
pub enum Ends {
    Socket {
        client: SocketAddr,
        server: SocketAddr,
        is_served: bool,
    },
    /// It is served for the node of this `host:port`.
    Named(Rc<str>),
}

impl Ends {
    pub fn is_served(&self) -> bool {
        matches!(self, Self::Socket { is_served: true, .. } | Self::Named(_))
    }

    fn hop(&self, id: CallId) -> Option<Hop> {
        let Self::Socket { client, server, .. } = self else { return None };
        let key = match id {
            CallId::Global(key) => key,
            CallId::OnConnection(key) => {
                HopKey::of(format!("{client} {server}").as_bytes(), &[key.0])
            }
        };
        Some(Hop { key, callee: Callee::at(*server) })
    }
}

#[derive(Clone)]
pub struct Rpc {
    pub call: Call,
    pub trace_type: TraceType,
    pub hop: Option<Hop>,
    pub ends: Ends,
    pub outcome: Option<Outcome>,
}

struct Channel {
    connection: rpc::Connection,
    ends: Ends,
    open: HashMap<u64, DraftId>,
    /// When the bytes of its last read arrived, if they lay unread.
    arrived: Option<KernelTime>,
}

#[derive(Default)]
pub struct Channels {
    all: HashMap<u32, Channel>,
    names: HashSet<String>,
    pub changed_copies: HashMap<u32, bool>,
}

impl Channels {
    /// When a connection that carries calls last had an event.
    pub fn last_event(&self, connection: u32) -> Option<KernelTime> {
        let connection = &self.all.get(&connection)?.connection;
        connection.is_claimed().then_some(connection.last_event)
    }

    fn allows_name(&mut self, name: &str) -> bool {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        if is_plain && name.len() <= MOST_NAMES.1 && self.names.len() < MOST_NAMES.0 {
            self.names.insert(name.into());
        }
        self.names.contains(name)
    }
}

impl Process {
    /// Returns whether the call's connection is known not to carry S3.
    pub fn rpc_traffic(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        budget: &mut Budget,
    ) -> bool {
        let id = call.connection;
        if !self.server.speaks_rpc {
            return false;
        }
        let is_http = self.connections.get(&id).is_some_and(|served| served.http.has_had_request());
        if is_http || call.encrypted {
            self.drop_channel(id, Incomplete::ResponseUnseen, time, budget);
            return call.dialled;
        }
        if let Entry::Vacant(entry) = self.channels.all.entry(id) {
            if !self.reads_rpc
                || call.length == 0
                || call.action == SocketAction::Closed
                || !budget.allows_connection()
            {
                return call.dialled;
            }
            budget.connections += 1;
            let may_be_tls = self.server.role.is_some_and(|role| call.dialled || !role.serves_s3);
            let (client, server) =
                if call.dialled { (call.local, call.peer) } else { (call.peer, call.local) };
            entry.insert(Channel {
                connection: rpc::Connection::new(may_be_tls),
                ends: Ends::Socket { client, server, is_served: !call.dialled },
                open: HashMap::default(),
                arrived: None,
            });
        }
        if call.action == SocketAction::Received {
            self.channels.all.entry(id).and_modify(|channel| channel.arrived = call.arrived);
        }
        self.drive_channel(id, budget, |connection, out| connection.feed(call, time, out));
        let Some(Channel { connection, .. }) = self.channels.all.get(&id) else { return false };
        let (is_claimed, holds_memory) = (connection.is_claimed(), connection.memory() > 0);
        if call.action == SocketAction::Closed || (holds_memory && !budget.allows_buffers()) {
            self.drop_channel(id, Incomplete::MemoryLimit, time, budget);
        }
        if is_claimed && self.connections.contains_key(&id) {
            self.end_connection(id, Incomplete::ResponseUnseen, time, budget);
        }
        is_claimed || call.dialled
    }

    fn drive_channel(
        &mut self,
        id: u32,
        budget: &mut Budget,
        step: impl FnOnce(&mut rpc::Connection, &mut Vec<Step>),
    ) {
        let Some(Channel { connection, .. }) = self.channels.all.get_mut(&id) else { return };
        let mut steps = Vec::new();
        budget.connection_memory -= connection.memory();
        let was_wanted = connection.is_wanted_whole();
        step(connection, &mut steps);
        if connection.is_wanted_whole() != was_wanted {
            self.channels.changed_copies.insert(id, !was_wanted);
        }
        budget.connection_memory += connection.memory();
        for step in steps {
            match step {
                Step::Began(number, call) => _ = self.begin_call(id, number, *call, budget),
                Step::Ended(number, outcome) => _ = self.end_call(id, number, *outcome, budget),
                Step::LostTrack => budget.losses.add(Loss::StreamLost, 1),
                Step::Unpaired => budget.losses.add(Loss::ResponseUnpaired, 1),
            }
        }
    }

    fn drop_channel(&mut self, id: u32, reason: Incomplete, now: KernelTime, budget: &mut Budget) {
        self.drive_channel(id, budget, |it, out| it.end_all(&Outcome::unseen(reason, now), out));
        budget.connections -= usize::from(self.channels.all.remove(&id).is_some());
    }

    pub fn end_channels(&mut self, reason: Incomplete, now: KernelTime, budget: &mut Budget) {
        for id in self.channels.all.keys().copied().collect::<Vec<_>>() {
            self.drop_channel(id, reason, now, budget);
        }
    }

    pub fn sweep_channels(&mut self, now: KernelTime, budget: &mut Budget) {
        if !self.reads_rpc {
            return self.end_channels(Incomplete::TargetDisabled, now, budget);
        }
        let ages =
            self.channels.all.iter().map(|(id, it)| (*id, now.since(it.connection.last_event)));
        for (id, silence) in ages.collect::<Vec<_>>() {
            match silence > LONGEST_SILENCE {
                true => self.drop_channel(id, Incomplete::ConnectionSilent, now, budget),
                false => {
                    self.drive_channel(id, budget, |connection, out| connection.tick(now, out))
                }
            }
        }
    }

    fn begin_call(
        &mut self,
        channel: u32,
        number: u64,
        mut call: Call,
        budget: &mut Budget,
    ) -> Option<()> {
        let Channel { ends, arrived, .. } = self.channels.all.get(&channel)?;
        let (ends, arrived) = (ends.clone(), arrived.filter(|_| ends.is_served()));
        let draw = Draw(self.random.u64(..)).derived(number);
        let (command, start) = (&mut call.command, call.start);
        if let Some(name) = command.sent_as.filter(|_| !ends.is_served()) {
            command.name = name.into();
        }
        if matches!(command.name, std::borrow::Cow::Owned(_))
            && !self.channels.allows_name(&command.name)
        {
            command.name = OTHER_NAME.into();
        }
        let id = self.open(Origin::Call, draw, start, budget)?;
        self.channels.all.get_mut(&channel)?.open.insert(number, id);
        if ends.is_served() {
            let clues = [command.logged_as, command.stored_as, command.block.map(Clue::block_file)];
            clues.into_iter().flatten().for_each(|clue| self.hold(id, clue));
        } else if let Some(clue) = command.sent_for {
            // A slow follower can be sent an entry after the leader has answered for it.
            let causes = self.holders(clue, Some(start).filter(|_| command.sent_as.is_none()));
            match causes[..] {
                [cause] => {
                    self.adopt((cause, ROOT), id, Evidence::Content);
                    self.drafts
                        .get_mut(&cause)
                        .filter(|it| it.gathers.is_some())
                        .into_iter()
                        .for_each(|it| it.touch(start));
                }
                _ => self.drafts.get_mut(&id)?.possible_causes = causes,
            }
        }
        let draft = self.drafts.get_mut(&id)?;
        draft.expects_more =
            if ends.is_served() { command.stored_as.is_some() } else { command.is_passed_on };
        let hop = command.id.filter(|_| !command.is_routine).and_then(|id| ends.hop(id));
        draft.rpc = Some(Rpc { call, trace_type: TraceType::Rpc, hop, ends, outcome: None }.into());
        self.add_unread_time(id, [arrived?, start], budget)
    }

    fn end_call(
        &mut self,
        channel: u32,
        number: u64,
        outcome: Outcome,
        budget: &mut Budget,
    ) -> Option<()> {
        let id = self.channels.all.get_mut(&channel)?.open.remove(&number)?;
        let (grants, task, end) = (outcome.reply.grants.clone(), outcome.task, outcome.end);
        let draft = self.drafts.get_mut(&id)?;
        draft.touch(outcome.end);
        draft.expects_more &= !outcome.reply.is_refusal;
        let rpc = draft.rpc.as_mut()?;
        rpc.outcome = Some(outcome);
        let (command, start) = (&rpc.call.command, rpc.call.start);
        if !rpc.ends.is_served() {
            // Any request that it may have been for counts, or another would seem to be the only one.
            draft.gathers = command.begins.filter(|_| !grants.is_empty());
            draft.expects_more |= draft.gathers.is_some();
            let own = (command.is_passed_on || draft.gathers.is_some()).then_some(id);
            let holders = draft.adopter.map(|it| it.draft).into_iter().chain(own);
            for holder in
                holders.chain(std::mem::take(&mut draft.possible_causes)).collect::<Vec<_>>()
            {
                grants.iter().for_each(|grant| self.hold(holder, *grant));
            }
            return Some(());
        }
        let replier = task.filter(|_| command.is_run_by_replier);
        task.and_then(|task| self.replied(task, replier.map(|_| id), [start, end], budget));
        let own_work = replier.and_then(|task| {
            self.background.remove(&Group::Task { slot: task.slot, goid: task.goid })
        });
        if let Some(work) =
            own_work.filter(|work| self.drafts.get(work).is_some_and(|it| it.opened >= start))
        {
            self.adopt((id, ROOT), work, Evidence::Thread);
        }
        for source in
            grants.into_iter().flat_map(|grant| self.holders(grant, None)).collect::<Vec<_>>()
        {
            let draft = self.drafts.get_mut(&source).filter(|it| {
                it.opened >= start && it.rpc().is_some_and(|rpc| rpc.call.command.is_passed_on)
            });
            if let Some(draft) = draft {
                draft.expects_more = false;
                self.adopt((id, ROOT), source, Evidence::Content);
            }
        }
        Some(())
    }
}
