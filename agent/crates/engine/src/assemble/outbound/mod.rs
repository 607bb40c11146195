//! The requests and calls that a Go server sends. When it sends one to itself, the trace of serving
//! it becomes a child of the client span, on the evidence of the connection's two ports.

mod pending;
mod sockets;

use std::net::SocketAddr;

use borehole_model::{
    event::{FunctionCall, GrpcStream, SamplingDecision, SocketCall, Task},
    hop::Hop,
    loss::Loss,
    profile::FrameRule,
    server::Server,
    span::{Evidence, Incomplete},
    time::KernelTime,
    trace_type::TraceType::{Bootstrap, Internal, Network, Object, Storage},
};
use borehole_protocol::{
    grpc_go,
    products::{InternodeCall, REST_SYSTEM},
    rpc::GRPC_SYSTEM,
};
use foldhash::HashSet;
use pending::{Open, Outgoing};
use sockets::OutboundConns;

use super::{
    attribution::Attribution,
    errno::Failure,
    open_trace::OpenTraceId,
    sent::{Sent, split_host},
    table::TraceTable,
    task_tree::CallPath,
    tree::{Leaf, NodeId},
};

const METHODS: [(&str, &str); 7] = [
    ("GET", "http.GET"),
    ("PUT", "http.PUT"),
    ("POST", "http.POST"),
    ("HEAD", "http.HEAD"),
    ("DELETE", "http.DELETE"),
    ("PATCH", "http.PATCH"),
    ("OPTIONS", "http.OPTIONS"),
];

#[derive(Default)]
pub struct Outbound {
    outgoing: Outgoing,
    dialled: OutboundConns,
    /// The ports at which the other nodes of the server's cluster are called.
    cluster_ports: HashSet<u64>,
}

impl Outbound {
    /// Each span that waits for its answer, with the trace that it will be part of.
    pub fn unanswered(&self) -> impl Iterator<Item = (OpenTraceId, &Leaf)> {
        self.outgoing.all().filter_map(|open| Some((open.open_trace?, &open.leaf)))
    }

    pub fn note_node(&mut self, host: &str) {
        self.cluster_ports.extend(split_host(host).1.filter(|port| *port <= u16::MAX.into()));
    }

    pub fn is_cluster_port(&self, port: u16) -> bool {
        self.cluster_ports.contains(&port.into())
    }

    /// Notes that `task` now waits for the answer to `call`. `leaf` is given the place of the call.
    fn send(
        &mut self,
        work: &mut Attribution,
        call: &FunctionCall,
        task: Task,
        time: KernelTime,
        leaf: impl FnOnce(&CallPath) -> Leaf,
    ) {
        if !self.outgoing.has_room_for(task) {
            return work.table.losses().add(Loss::TaskTableFull, 1);
        }
        let (request, call_path) = work.locate(call.task, call.context, call.stack, time);
        let open_trace = work.table.open_trace_for(
            request,
            &call_path,
            task,
            SamplingDecision(call.context.sampling),
            time,
        );
        let leaf = leaf(&call_path);
        self.outgoing.insert(Open {
            task,
            leaf,
            call_path,
            open_trace,
            request,
            connection: 0,
            ports: None,
        });
    }

    pub fn request_sent(
        &mut self,
        work: &mut Attribution,
        call: &FunctionCall,
        method: &[u8],
        host: &[u8],
        time: KernelTime,
    ) {
        // To Go, no method is GET.
        let known =
            METHODS.into_iter().find(|(known, _)| known.as_bytes() == method || method.is_empty());
        let (method, mut name) = known.unwrap_or(("_OTHER", "http.Request"));
        let mut own_type = None;
        for mark in call
            .stack
            .outermost_first()
            .flat_map(|address| work.server.symbols.frame_rules_before(address))
        {
            if let FrameRule::Client { name: own, trace_type } = mark {
                (name, own_type) = (own, trace_type.or(own_type));
            }
        }
        let sent = Sent {
            method: Some(method),
            host: String::from_utf8_lossy(host).into(),
            system: (own_type == Some(Internal) && work.server.has_internode_calls)
                .then_some(REST_SYSTEM),
            ..Sent::default()
        };
        self.send(work, call, call.task, time, |call_path| {
            let mut around = call_path.outwards().map(|scope| scope.trace_type);
            let of_work = around.find(|work| !matches!(work, Object | Storage | Bootstrap));
            let trace_type = own_type.or(of_work).unwrap_or(Network);
            Leaf {
                sent: Some(sent.into()),
                ..Leaf::new(name, trace_type, Evidence::Goroutine, time, time)
            }
        });
    }

    pub fn request_connected(
        &mut self,
        server: &Server,
        task: Task,
        connection: u32,
        local_port: u16,
        peer: SocketAddr,
    ) -> Option<()> {
        self.dialled.forget(connection);
        let open = self.outgoing.of(task)?;
        open.ports = peer.ip().is_loopback().then_some([local_port, peer.port()]);
        (server.has_grpc || open.leaf.sent.as_ref()?.system.is_some()).then_some(())?;
        open.connection = connection;
        self.dialled.begin(connection, task);
        Some(())
    }

    pub fn request_answered(
        &mut self,
        work: &mut Attribution,
        call: &FunctionCall,
        status: Option<u16>,
        time: KernelTime,
    ) -> Option<()> {
        let mut open = self.outgoing.finish(call.task)?;
        open.leaf.sent.as_mut()?.status = status;
        open.leaf.failure = match status {
            None => Some(Failure { name: "no_response", is_fault: true }),
            Some(500..) => Some(Failure { name: "5xx", is_fault: true }),
            Some(_) => None,
        };
        let (start, connection, ports) = (open.leaf.start, open.connection, open.ports);
        let span = add_answered(work.table, open, SamplingDecision(call.context.sampling), time);
        self.dialled.answered(connection, call.task, span);
        let served = work.http.request_on_loopback(ports?)?;
        work.table.get(served).filter(|served| served.opened >= start)?;
        work.table.attach_child(span?, served, Evidence::Connection);
        Some(())
    }

    pub fn call_queued(
        &mut self,
        work: &mut Attribution,
        call: &FunctionCall,
        queued: InternodeCall,
        time: KernelTime,
    ) {
        let InternodeCall { span_name, system, hop, peer: host, size } = queued;
        self.note_node(&host);
        let sent = Sent {
            host,
            system: Some(system),
            hop: Some(hop),
            sizes: [size, 0],
            ..Sent::default()
        };
        let leaf = Leaf::new(span_name, Internal, Evidence::Goroutine, time, time);
        self.send(work, call, call.task, time, |_| Leaf { sent: Some(sent.into()), ..leaf });
    }

    pub fn grpc_opened(
        &mut self,
        work: &mut Attribution,
        call: &FunctionCall,
        stream: GrpcStream,
        time: KernelTime,
    ) {
        if stream.address == 0 {
            return;
        }
        let (host, hop) = (stream.server.to_string(), grpc_go::hop(&stream));
        self.note_node(&host);
        let sent = Sent { host, system: Some(GRPC_SYSTEM), hop, ..Sent::default() };
        let leaf =
            Leaf::new(grpc_go::span_name(stream.method), Internal, Evidence::Goroutine, time, time);
        self.send(work, call, waiter_for(stream.address), time, |_| Leaf {
            sent: Some(sent.into()),
            ..leaf
        });
    }

    pub fn grpc_closed(
        &mut self,
        table: &mut TraceTable,
        address: u64,
        code: u64,
        time: KernelTime,
    ) -> Option<()> {
        let mut open = self.outgoing.finish(waiter_for(address))?;
        open.leaf.failure = grpc_go::error(code).map(|(name, is_fault)| Failure { name, is_fault });
        let sampling = table.get(open.open_trace?)?.sampling;
        add_answered(table, open, sampling, time).map(drop)
    }

    /// A task has taken over the wait for a stream that another has queued.
    pub fn call_awaited(&mut self, task: Task, hop: Hop) {
        self.outgoing.hand_over(hop, task);
    }

    pub fn call_answered(
        &mut self,
        table: &mut TraceTable,
        call: &FunctionCall,
        size: u64,
        error: Option<&[u8]>,
        time: KernelTime,
    ) {
        let Some(mut open) = self.outgoing.finish(call.task) else { return };
        let failure = error.map(InternodeCall::error);
        open.leaf.failure = failure.map(|(name, is_fault)| Failure { name, is_fault });
        open.leaf.sent.iter_mut().for_each(|sent| sent.sizes[1] = size);
        add_answered(table, open, SamplingDecision(call.context.sampling), time);
    }

    pub fn socket_call(&mut self, table: &mut TraceTable, call: &SocketCall, time: KernelTime) {
        self.dialled.socket_call(table, &mut self.outgoing, call, time);
    }

    pub fn sweep(&mut self, table: &TraceTable) {
        self.dialled.sweep(table, &mut self.outgoing);
    }

    /// Ends the open calls when the deep tier is switched off.
    /// Later traffic on a connection is another request's.
    pub fn cut_off(&mut self, table: &mut TraceTable, now: KernelTime) {
        self.end_all(table, Incomplete::Summary, now);
        (self.outgoing, self.dialled) = Default::default();
    }

    /// Gives a span to each call between nodes that will not be seen to end.
    pub fn end_all(&mut self, table: &mut TraceTable, reason: Incomplete, now: KernelTime) {
        for mut open in self.outgoing.take_all().filter(|open| open.leaf.hop().is_some()) {
            if let Some(sampling) =
                open.open_trace.and_then(|id| table.get(id)).map(|open_trace| open_trace.sampling)
            {
                open.leaf.incomplete = Some(reason);
                add_answered(table, open, sampling, now);
            }
        }
    }
}

fn add_answered(
    table: &mut TraceTable,
    open: Open,
    sampling: SamplingDecision,
    end: KernelTime,
) -> Option<(OpenTraceId, NodeId)> {
    table.add_late(open.request, &open.call_path, open.task, sampling, Leaf { end, ..open.leaf })
}

/// Any goroutine can close a gRPC stream, and one can have many open, so the stream waits for itself.
fn waiter_for(stream_address: u64) -> Task {
    Task { slot: stream_address, goid: u64::MAX }
}
