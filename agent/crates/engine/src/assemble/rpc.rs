//! Follows the remote calls that a process serves and makes. Each has an open trace of its own.
//! One that the process makes then becomes a child of the work that it was made for.

use std::{borrow::Cow, collections::hash_map::Entry};

use borehole_model::{
    event::{SamplingDecision, SocketAction, SocketCall},
    loss::Loss,
    server::Server,
    span::{Evidence, Incomplete, name},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{
    CorrelationKey,
    call::{Call, Command, Outcome, Reply, Step},
    rpc,
};
use foldhash::{HashMap, HashSet};

use super::{
    IDLE_TIMEOUT,
    call_span::{Ends, Rpc},
    elections::Elections,
    open_trace::{Group, OpenTraceId, Root},
    scheduler::Scheduler,
    table::TraceTable,
    timeline::{State, StateInterval},
    tree::ROOT,
};

/// How many span names the peers of one process may choose, and how long each may be.
const MAX_NAMES: usize = 512;
const MAX_NAME_LENGTH: usize = 80;
pub const OTHER_NAME: &str = "rpc.Other";

struct RpcConn {
    connection: rpc::Connection,
    /// It is fed the plain text of TLS.
    is_decrypted: bool,
    ends: Ends,
    open: HashMap<u64, OpenTraceId>,
    /// When the bytes of its last read arrived, if they lay unread.
    arrived: Option<KernelTime>,
    /// The kernel's decision for its last read or write, which says whether that was in a slot.
    sampling: SamplingDecision,
}

#[derive(Default)]
pub struct RpcConns {
    all: HashMap<u32, RpcConn>,
    names: HashSet<String>,
    changed_copies: HashMap<u32, bool>,
    elections: Elections,
}

impl RpcConns {
    /// When a connection that carries calls last had an event.
    pub fn last_event(&self, connection: u32) -> Option<KernelTime> {
        let connection = &self.all.get(&connection)?.connection;
        connection.is_claimed().then_some(connection.last_event)
    }

    fn allows_name(&mut self, name: &str) -> bool {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        if is_plain && name.len() <= MAX_NAME_LENGTH && self.names.len() < MAX_NAMES {
            self.names.insert(name.into());
        }
        self.names.contains(name)
    }

    /// Takes the connections whose need to be copied whole has changed, and whether they now have it.
    pub fn changed_copies(&mut self) -> impl Iterator<Item = (u32, bool)> {
        self.changed_copies.drain()
    }

    /// Returns whether the call's connection is known to carry RPC.
    pub fn socket_call(
        &mut self,
        to: &mut Output,
        server: &Server,
        call: &SocketCall,
        time: KernelTime,
    ) -> bool {
        let id = call.connection;
        if self.all.get(&id).is_some_and(|conn| conn.is_decrypted != call.encrypted) {
            self.end_connection(to, id, Incomplete::ResponseUnseen, time);
            self.changed_copies.insert(id, true);
        }
        if let Entry::Vacant(entry) = self.all.entry(id) {
            let begins =
                to.table.reads_rpc && call.length > 0 && call.action != SocketAction::Closed;
            if !begins || !to.table.quotas.allows_connection() {
                return false;
            }
            to.table.quotas.connections.change(0, 1);
            let may_be_tls =
                !call.encrypted && server.role.is_some_and(|role| call.dialled || !role.serves_s3);
            let (client, server) =
                if call.dialled { (call.local, call.peer) } else { (call.peer, call.local) };
            entry.insert(RpcConn {
                connection: rpc::Connection::new(may_be_tls),
                is_decrypted: call.encrypted,
                ends: Ends::Socket { client, server, is_served: !call.dialled },
                open: HashMap::default(),
                arrived: None,
                sampling: call.sampling,
            });
        }
        self.all.entry(id).and_modify(|conn| {
            conn.sampling = call.sampling;
            if call.action == SocketAction::Received {
                conn.arrived = call.arrived;
            }
        });
        self.drive(to, id, |connection, out| connection.feed(call, time, out));
        let Some(RpcConn { connection, .. }) = self.all.get(&id) else { return false };
        let (is_claimed, holds_memory) = (connection.is_claimed(), connection.memory() > 0);
        if call.action == SocketAction::Closed
            || (holds_memory && !to.table.quotas.allows_buffers())
        {
            self.end_connection(to, id, Incomplete::MemoryLimit, time);
        }
        is_claimed
    }

    fn drive(
        &mut self,
        to: &mut Output,
        id: u32,
        step: impl FnOnce(&mut rpc::Connection, &mut Vec<Step>),
    ) {
        let Some(RpcConn { connection, .. }) = self.all.get_mut(&id) else { return };
        let (mut steps, before, was_wanted) =
            (Vec::new(), connection.memory(), connection.is_wanted_whole());
        step(connection, &mut steps);
        if connection.is_wanted_whole() != was_wanted {
            self.changed_copies.insert(id, !was_wanted);
        }
        to.table.quotas.connection_memory.change(before, connection.memory());
        for step in steps {
            match step {
                Step::Began(number, call) => self.begin_call(to.table, id, number, *call),
                Step::Ended(number, outcome) => {
                    let call = self.all.get_mut(&id).and_then(|it| it.open.remove(&number));
                    call.into_iter().zip([outcome]).for_each(|(call, it)| end_call(to, call, *it));
                }
                Step::LostTrack => to.table.losses().add(Loss::StreamLost, 1),
                Step::Unpaired => to.table.losses().add(Loss::ResponseUnpaired, 1),
            }
        }
    }

    pub fn end_connection(
        &mut self,
        to: &mut Output,
        id: u32,
        reason: Incomplete,
        now: KernelTime,
    ) {
        self.drive(to, id, |it, out| it.end_all(&Outcome::unseen(reason, now), out));
        to.table.quotas.connections.change(self.all.remove(&id).is_some().into(), 0);
    }

    pub fn end_all(&mut self, to: &mut Output, reason: Incomplete, now: KernelTime) {
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            self.end_connection(to, id, reason, now);
        }
    }

    pub fn sweep(&mut self, to: &mut Output, now: KernelTime) {
        if !to.table.reads_rpc {
            return self.end_all(to, Incomplete::TargetDisabled, now);
        }
        let ages = self.all.iter().map(|(id, it)| (*id, now.since(it.connection.last_event)));
        for (id, silence) in ages.collect::<Vec<_>>() {
            match silence > IDLE_TIMEOUT {
                true => self.end_connection(to, id, Incomplete::ConnectionSilent, now),
                false => self.drive(to, id, |connection, out| connection.tick(now, out)),
            }
        }
    }

    fn begin_call(&mut self, table: &mut TraceTable, conn: u32, number: u64, mut call: Call) {
        let Some(RpcConn { ends, arrived, sampling, .. }) = self.all.get(&conn) else { return };
        let (is_served, ends, arrived) = (ends.is_served(), ends.clone(), *arrived);
        let sampling = match table.deep_coverage.is_intermittent {
            true => *sampling,
            false => SamplingDecision(table.random.u64(..)).derived(number),
        };
        let (command, start) = (&mut call.command, call.start);
        if let Some(name) = command.sent_as.filter(|_| !is_served) {
            command.name = name.into();
        }
        if matches!(command.name, Cow::Owned(_)) && !self.allows_name(&command.name) {
            command.name = OTHER_NAME.into();
        }
        let correlation_keys =
            [command.logged_as, command.stored_as, command.block.map(CorrelationKey::block_file)];
        // A slow follower can be sent an entry after the leader has answered for it.
        let (sent_for, cause_open_at) =
            (command.sent_for, Some(start).filter(|_| command.sent_as.is_none()));
        let (continues, copies) = (command.continues, command.copies);
        let election = command.raft.and_then(|it| self.elections.note(table, it, is_served, start));
        let awaits_store = command.stored_as.is_some() && table.deep_coverage.covers(start);
        let expects_more = if is_served { awaits_store } else { command.is_passed_on };
        let hop = command.id.filter(|_| !command.is_routine).and_then(|id| ends.hop(id));
        let rpc = Rpc { call, trace_type: TraceType::Rpc, hop, ends, outcome: None };
        let Some(id) = table.open(Root::Call(rpc.into()), sampling, start) else { return };
        self.all.entry(conn).and_modify(|conn| _ = conn.open.insert(number, id));
        table.get_mut(id).into_iter().for_each(|open_trace| open_trace.expects_more = expects_more);
        let held = correlation_keys.into_iter().filter(|_| is_served).chain([copies]).flatten();
        held.for_each(|correlation_key| table.index(id, correlation_key));
        if is_served {
            table.add_unread_time(id, [arrived.unwrap_or(start), start]);
        } else if let Some(election) = election {
            table.attach_child(election, id, Evidence::Content);
        } else {
            let holders = [sent_for, continues].into_iter().flatten();
            let mut holders = holders.map(|key| table.traces_with(key, cause_open_at));
            let causes = holders.find(|causes| !causes.is_empty()).unwrap_or_default();
            attach_to_cause(table, id, causes, start);
        }
    }
}

/// Where the calls that begin and end are recorded.
pub struct Output<'a> {
    pub table: &'a mut TraceTable,
    pub scheduler: &'a mut Scheduler,
}

/// A call that was made gets a parent only if exactly one trace can have caused it.
fn attach_to_cause(
    table: &mut TraceTable,
    id: OpenTraceId,
    causes: Vec<OpenTraceId>,
    start: KernelTime,
) {
    if let [cause] = causes[..] {
        table.attach_child((cause, ROOT), id, Evidence::Content);
        if let Some(cause) = table.get_mut(cause).filter(|it| it.gathers.is_some()) {
            cause.touch(start);
        }
    } else if let Some(open_trace) = table.get_mut(id) {
        open_trace.possible_causes = causes;
    }
}

fn end_call(to: &mut Output, id: OpenTraceId, outcome: Outcome) {
    let Some(open_trace) = to.table.get_mut(id) else { return };
    open_trace.touch(outcome.end);
    open_trace.expects_more &= !outcome.reply.is_refusal;
    let Root::Call(rpc) = &mut open_trace.root else { return };
    rpc.outcome = Some(outcome.clone());
    match rpc.ends.is_served() {
        true => end_served_call(to, id, outcome),
        false => end_made_call(to.table, id, outcome.reply),
    };
}

/// Lets the later calls that go on from this one find the work that it belongs to.
fn end_made_call(table: &mut TraceTable, id: OpenTraceId, reply: Reply) -> Option<()> {
    let open_trace = table.get_mut(id)?;
    let Command { begins, continues, is_passed_on, .. } = open_trace.rpc()?.call.command;
    let (parent, mut keys) = (open_trace.parent_ref.map(|it| it.open_trace), reply.grants);
    if parent.is_none() {
        keys.extend(continues.filter(|_| reply.is_retried));
        let work = begins.or(reply.is_retried.then_some(name::RETRIED_CALL));
        open_trace.gathers = work.filter(|_| !keys.is_empty());
        open_trace.expects_more |= open_trace.gathers.is_some();
    }
    let own = (is_passed_on || open_trace.gathers.is_some()).then_some(id);
    // Any request that it may have been for counts, or another would seem to be the only one.
    for holder in
        std::mem::take(&mut open_trace.possible_causes).into_iter().chain(parent).chain(own)
    {
        keys.iter().for_each(|key| table.index(holder, *key));
    }
    Some(())
}

/// Gives a call the work that was done for it, and that only its reply shows to be its own.
fn end_served_call(to: &mut Output, id: OpenTraceId, outcome: Outcome) -> Option<()> {
    let (table, Outcome { reply, task, end, .. }) = (&mut *to.table, outcome);
    let call = &table.get(id)?.rpc()?.call;
    let (start, replier) = (call.start, task.filter(|_| call.command.is_run_by_replier));
    table.note_trigger(id);
    if let Some(task) = task {
        to.scheduler.replied(table, task, replier.map(|_| id), [start, end]);
    }
    // The reply does not say when. Little happens between the release of a lock and the reply.
    if let Some([waited, held]) = reply.lock_times {
        let times =
            [waited.saturating_add(held), held].map(|it| KernelTime(end.0.saturating_sub(it)));
        table.add_interval(id, StateInterval::new(State::AwaitingLock, times));
    }
    let own_work = replier
        .and_then(|task| table.end_background(Group::Task { slot: task.slot, goid: task.goid }));
    if let Some(work) =
        own_work.filter(|work| table.get(*work).is_some_and(|it| it.opened >= start))
    {
        table.attach_child((id, ROOT), work, Evidence::Thread);
    }
    let sources = reply.grants.into_iter().flat_map(|grant| table.traces_with(grant, None));
    for source in sources.collect::<Vec<_>>() {
        let open_trace = table.get_mut(source).filter(|it| {
            let is_passed_on = it.rpc().is_some_and(|rpc| rpc.call.command.is_passed_on);
            it.opened >= start && (is_passed_on || matches!(it.root, Root::Shared))
        });
        if let Some(open_trace) = open_trace {
            open_trace.expects_more = false;
            table.attach_child((id, ROOT), source, Evidence::Content);
        }
    }
    Some(())
}
