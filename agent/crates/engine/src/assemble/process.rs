//! One traced process. It hands each event to the part that follows that kind of work.

use std::{rc::Rc, sync::Arc, time::Duration};

use borehole_model::{
    event::{
        BlockedCall, Body, Context, DriveLoad, Event, FunctionCall, SamplingDecision, SocketAction,
        SocketCall, Tick, Total, UnreadSocket, UprobeEvent, network::Step,
    },
    hop::Hop,
    server::Server,
    span::{Incomplete, Trace},
    time::KernelTime,
};
use borehole_protocol::products::InternodeCall;
use foldhash::HashSet;

use super::{
    attribution::Attribution,
    cpu_profile::CpuCounts,
    deep_coverage, drive_load,
    file_io::FileIo,
    functions,
    http::Http,
    internode::ServedCalls,
    network::Network,
    open_trace::{Group, OpenTrace, OpenTraceId, Root},
    outbound::Outbound,
    quotas::Quotas,
    reports::{Reporter, Unanswered},
    rpc::{Output, RpcConns},
    scheduler::{self, Scheduler},
    table::TraceTable,
    task_tree::TaskTree,
    time_budget::ProcessWaits,
    unread::{self, UnreadSockets},
};
use crate::tier::Reason;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub struct Process {
    pub server: Arc<Server>,
    pub table: TraceTable,
    pub cpu: CpuCounts,
    task_tree: TaskTree,
    http: Http,
    rpc: RpcConns,
    served_calls: ServedCalls,
    outbound: Outbound,
    file_io: FileIo,
    scheduler: Scheduler,
    network: Network,
    unread: UnreadSockets,
    last_sweep: KernelTime,
}

/// Borrows the fields that an [`Attribution`] needs, and leaves the others free.
macro_rules! attribution {
    ($process:ident) => {
        Attribution {
            server: &$process.server,
            table: &mut $process.table,
            task_tree: &mut $process.task_tree,
            http: &$process.http,
            served_calls: &$process.served_calls,
        }
    };
}

impl Process {
    pub fn new(server: Arc<Server>, quotas: Rc<Quotas>, random: fastrand::Rng) -> Self {
        let waits = ProcessWaits { has_goroutines: server.has_goroutines, ..Default::default() };
        Self {
            table: TraceTable::new(quotas, waits, random),
            cpu: CpuCounts::default(),
            task_tree: TaskTree::default(),
            http: Http::new(server.clone()),
            rpc: RpcConns::default(),
            served_calls: ServedCalls::default(),
            outbound: Outbound::default(),
            file_io: FileIo::new(&server),
            scheduler: Scheduler::default(),
            network: Network::default(),
            unread: UnreadSockets::default(),
            last_sweep: KernelTime::default(),
            server,
        }
    }

    pub fn set_reads(&mut self, tls: bool, rpc: bool) {
        (self.http.reads_tls, self.table.reads_rpc) = (tls, rpc);
    }

    pub fn set_unread_sockets(&mut self, sockets: &[UnreadSocket]) {
        self.unread.replace(sockets.iter().copied().filter(|socket| socket.pid == self.server.pid));
    }

    pub fn changed_copies(&mut self) -> impl Iterator<Item = (u32, bool)> {
        self.rpc.changed_copies()
    }

    pub fn feed(&mut self, Event { time, lost_before, body, .. }: Event) {
        match body {
            Body::Socket(call) => self.socket_call(&call, time, lost_before),
            Body::Content(content) => self.file_io.note_content(&content, self.table.losses()),
            Body::DatabaseKey(key) => self.file_io.note_key(&key, time),
            Body::File(call) => {
                let sleep = self.scheduler.sleep_in(call.id);
                self.file_io.file_call(&mut attribution!(self), call, time, sleep);
            }
            Body::Block(request) => self.file_io.block_request(&mut self.table, request, time),
            Body::Spawn(spawn) => functions::spawned(&mut attribution!(self), &spawn, time),
            Body::Function(call) => self.function_call(&call, time),
            Body::Schedule(event) => self.scheduler.schedule(&mut attribution!(self), event, time),
            Body::Pause(start) => scheduler::pause(&mut self.table, [start, time]),
            Body::CpuSample(sample) => {
                self.cpu.add(sample.stack, &*self.server.symbols);
                let request = self.http.request_run_by(sample.task, sample.parent_goid);
                if let Some(open_trace) = request.and_then(|id| self.table.get_mut(id)) {
                    open_trace.cpu_samples += 1;
                }
            }
            Body::Network(event) => match event.step {
                Step::Accepted => {
                    let waited = time.since(event.start).as_nanos() as u64;
                    self.http.note_accepted(event.connection, waited, self.table.losses());
                }
                // Each call that shares a connection to another node has a span of its own.
                Step::PeerAnswered { .. } if self.outbound.is_cluster_port(event.peer.port()) => {}
                _ => self.network.step(&mut attribution!(self), &event, time),
            },
        }
    }

    pub fn drive_load(&mut self, load: &DriveLoad) {
        if load.servers.contains(&self.server.pid) {
            drive_load::add(&mut self.table, load);
        }
    }

    /// A connection of a server that speaks RPC is read as both RPC and HTTP, until one claims it.
    fn socket_call(&mut self, call: &SocketCall, time: KernelTime, lost_before: u64) {
        let (id, unseen) = (call.connection, Incomplete::ResponseUnseen);
        if call.action == SocketAction::Closed {
            self.http.forget_accepted(id);
        }
        if self.server.speaks_rpc {
            let to = &mut Output { table: &mut self.table, scheduler: &mut self.scheduler };
            if self.http.has_had_request(id) {
                self.rpc.end_connection(to, id, unseen, time);
            } else if self.rpc.socket_call(to, &self.server, call, time) {
                return self.http.end_connection(&mut self.table, id, unseen, time);
            }
        }
        match call.dialled {
            true => self.outbound.socket_call(&mut self.table, call, time),
            false => self.http.socket_call(&mut self.table, call, time, lost_before),
        }
    }

    fn function_call(&mut self, call: &FunctionCall, time: KernelTime) {
        let (work, outbound) = (&mut attribution!(self), &mut self.outbound);
        match call.uprobe {
            UprobeEvent::Entered { set, argument } => {
                functions::entered(work, call, set, argument, time)
            }
            UprobeEvent::Returned { set } => functions::returned(work, call, set, time),
            UprobeEvent::StreamStarted => functions::stream_started(work, call, time),
            UprobeEvent::RequestSent { method, host } => {
                outbound.request_sent(work, call, method, host, time)
            }
            UprobeEvent::RequestConnected { connection, local_port, peer } => {
                outbound.request_connected(work.server, call.task, connection, local_port, peer);
            }
            UprobeEvent::RequestAnswered { status } => {
                outbound.request_answered(work, call, status, time);
            }
            UprobeEvent::CallQueued(queued) => {
                outbound.call_queued(work, call, InternodeCall::of(queued), time)
            }
            UprobeEvent::CallAwaited(stream) => {
                outbound.call_awaited(call.task, InternodeCall::of(stream).hop)
            }
            UprobeEvent::CallAnswered { size, error } => {
                outbound.call_answered(work.table, call, size, error, time)
            }
            UprobeEvent::CallReceived(received) => {
                let received = InternodeCall::of(received);
                outbound.note_node(&received.peer);
                self.served_calls.begin(&mut self.table, call.context.stream, received, time);
            }
            UprobeEvent::CallServed if call.context.connection == Context::SERVES_CALL => {
                self.served_calls.end(&mut self.table, call.context.stream, time)
            }
            UprobeEvent::CallServed => {}
            UprobeEvent::GrpcOpened(stream) => outbound.grpc_opened(work, call, stream, time),
            UprobeEvent::GrpcClosed { address, code } => {
                outbound.grpc_closed(work.table, address, code, time);
            }
            UprobeEvent::GrpcReceived(stream) => {
                self.http.note_grpc_port(&mut self.table, stream.server.port(), time);
                self.served_calls.begin_grpc(&mut self.table, call.context.stream, stream, time)
            }
        }
    }

    pub fn open_hops(&self, before: KernelTime) -> Vec<Hop> {
        let mut hops = Vec::new();
        for (_, open_trace) in
            self.table.iter().filter(|(_, open_trace)| open_trace.opened < before)
        {
            open_trace.list_hops(&mut hops);
        }
        let awaited = self
            .outbound
            .unanswered()
            .filter(|(id, it)| it.start < before && self.table.is_open(*id));
        hops.extend(awaited.filter_map(|(_, leaf)| leaf.hop()));
        hops
    }

    pub fn fetch_totals(
        &mut self,
        slow: Duration,
        now: KernelTime,
        fetch: impl Fn(SamplingDecision) -> Option<Vec<Total>>,
    ) {
        let unanswered: HashSet<_> = self.http.unanswered().map(|request| request.id).collect();
        for (id, open_trace) in
            self.table.iter_mut().filter(|(_, open_trace)| !open_trace.sampling.is_detailed())
        {
            let until =
                open_trace.exchange().map(|it| it.end).or(unanswered.contains(&id).then_some(now));
            if open_trace.totals.is_some()
                && until.is_some_and(|until| until.since(open_trace.began()) >= slow)
                && let Some(fresh) = fetch(open_trace.sampling)
            {
                open_trace.totals = Some(fresh);
            }
        }
    }

    fn reporter(&mut self) -> Reporter<'_> {
        Reporter { work: attribution!(self), outbound: &self.outbound, file_io: &mut self.file_io }
    }

    /// The unread sockets whose bytes begin a request that is not known yet.
    fn unread_requests(&self) -> Vec<UnreadSocket> {
        let holds_request = |it: &UnreadSocket| {
            self.http.awaits_request(it.connection, it.since)
                && self.rpc.last_event(it.connection).is_none_or(|time| time <= it.since)
        };
        self.unread.iter().filter(holds_request).collect()
    }

    pub fn stuck(
        &mut self,
        tick: &Tick,
        limits: &[Duration],
        random: &mut fastrand::Rng,
    ) -> Vec<Trace> {
        let mut reports = Vec::new();
        for socket in self.unread_requests() {
            if let Some(limit) = self.unread.newly_stuck(socket, limits) {
                let report = unread::report(socket, &self.server, tick.now, random);
                reports.push_mut(report).origin.stuck_for = Some(limit);
            }
        }
        reports.extend(self.reporter().stuck(tick, limits, random));
        reports
    }

    /// Returns the oldest unanswered requests, and how many there are.
    pub fn unanswered(
        &mut self,
        tick: &Tick,
        random: &mut fastrand::Rng,
    ) -> (Vec<Unanswered>, usize) {
        let ((mut shown, count), unread) =
            (self.reporter().unanswered(tick, random), self.unread_requests());
        shown.extend(unread.iter().map(|socket| Unanswered {
            pid: socket.pid,
            report: unread::report(*socket, &self.server, tick.now, random),
            moved: socket.since,
            is_unread: true,
            is_received: false,
            is_answering: false,
            calls: Vec::new(),
            awaited: Vec::new(),
        }));
        (shown, count + unread.len())
    }

    /// The traces that have a file call, a block request or an outgoing request in flight.
    fn waiting(&mut self, tick: &Tick) -> HashSet<OpenTraceId> {
        let work = attribution!(self);
        let in_calls =
            tick.in_flight.iter().filter(|call| call.pid == work.server.pid).filter_map(|call| {
                let group = || Group::of(&work.task_tree.last_call_path(call.task), call.task);
                let owner = self.file_io.owner_of_unfinished(&work, call);
                owner.map(|(owner, _)| owner).or_else(|| work.table.background(group()))
            });
        let waiting = in_calls.chain(self.outbound.unanswered().map(|(id, _)| id));
        waiting.chain(self.file_io.awaiting_blocks(tick.now.kernel)).collect()
    }

    /// Whether work that a rate has sampled is still going on.
    pub fn has_sampled_work(&mut self, tick: &Tick) -> bool {
        let waiting = self.waiting(tick);
        self.table.iter().any(|(id, it)| {
            let is_own = it.is_served() || matches!(it.root, Root::Background(Group::Piece(_)));
            is_own
                && it.is_whole()
                && !it.sampling.is_outside_slot()
                && deep_coverage::is_active(it, waiting.contains(&id), tick.now.kernel)
        })
    }

    /// The deep tier was switched off at `time`, and `tick` has the calls that were then in flight.
    /// Nothing that it saw begin may be paired with an end from a later slot.
    pub fn cut_off(&mut self, time: KernelTime, tick: &Tick) {
        let (waiting, table) = (self.waiting(tick), &mut self.table);
        for (id, open_trace) in table.iter_mut().filter(|(_, it)| !matches!(it.root, Root::Shared))
        {
            if deep_coverage::is_active(open_trace, waiting.contains(&id), time) {
                open_trace.mark_shallow();
            }
        }
        self.served_calls.sweep(table, Some(Incomplete::Summary), time);
        self.outbound.cut_off(table, time);
        self.network.sweep(table, Some(Incomplete::Summary), time);
        self.file_io.cut_off();
        self.task_tree.clear();
        table.end_all_background();
    }

    pub fn blocked_call(&mut self, call: BlockedCall) {
        self.file_io.blocked_call(&mut self.table, call);
    }

    /// The gravest reason that this process has given to switch the deep tier on, since last time.
    pub fn take_trigger(&mut self, now: KernelTime) -> Option<Reason> {
        let is_overdue = |slow| {
            let mut requests = self.http.unanswered();
            requests.any(|it| deep_coverage::is_overdue(it.exchange, now.since(it.moved), slow))
        };
        let overdue = self.table.pre_filter.slow.is_some_and(is_overdue);
        Reason::gravest(self.table.trigger.take(), overdue.then_some(Reason::SlowRequest))
    }

    /// Closes the traces that are complete at this tick.
    pub fn due(&mut self, tick: &Tick) -> Vec<OpenTrace> {
        let (now, table) = (tick.now.kernel, &mut self.table);
        if now.since(self.last_sweep) >= SWEEP_PERIOD {
            self.last_sweep = now;
            self.http.sweep(table, now);
            self.rpc.sweep(&mut Output { table, scheduler: &mut self.scheduler }, now);
            self.outbound.sweep(table);
            self.network.sweep(table, None, now);
            self.served_calls.sweep(table, None, now);
        }
        let waiting = self.waiting(tick);
        self.close(now, |id, open_trace| {
            let waits = waiting.contains(&id) || open_trace.has_open_calls();
            let due = open_trace.is_due(now, waits);
            if due && waits {
                open_trace.incomplete.get_or_insert(Incomplete::CallInFlight);
            }
            due
        })
    }

    /// Closes every trace, because no more events will come.
    pub fn end(mut self, reason: Incomplete, now: KernelTime) -> Vec<OpenTrace> {
        let table = &mut self.table;
        self.http.end_all(table, reason, now);
        self.rpc.end_all(&mut Output { table, scheduler: &mut self.scheduler }, reason, now);
        self.served_calls.sweep(table, Some(reason), now);
        self.outbound.end_all(table, reason, now);
        self.network.sweep(table, Some(reason), now);
        self.close(now, |_, _| true)
    }

    fn close(
        &mut self,
        now: KernelTime,
        picks: impl Fn(OpenTraceId, &mut OpenTrace) -> bool,
    ) -> Vec<OpenTrace> {
        let quotas = self.table.quotas.clone();
        let closed = self.table.close(picks, |id, open_trace| {
            if self.file_io.give_up_blocks(id) {
                open_trace.incomplete.get_or_insert(Incomplete::BlockRequestUnseen);
            }
            match open_trace.root {
                Root::Request { connection, stream, .. } => {
                    self.http.forget_request(connection, stream, id, &quotas)
                }
                Root::Call(_) => self.served_calls.forget(open_trace.sampling.0),
                Root::Background(_) | Root::Shared | Root::Withdrawn => {}
            }
        });
        self.file_io.sweep(now, &quotas.losses);
        closed
    }
}
