//! The multiplexed calls that a Go server serves for the other nodes of its cluster.

use borehole_model::{
    event::{GrpcStream, SamplingDecision},
    hop::Hop,
    span::Incomplete,
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{
    call::{Call, Command, Outcome, Reply},
    grpc_go,
    products::InternodeCall,
    rpc::GRPC_SYSTEM,
};
use foldhash::HashMap;

use super::{
    IDLE_TIMEOUT,
    call_span::{Ends, Rpc},
    open_trace::{OpenTraceId, Root},
    table::TraceTable,
};

/// The open traces of the calls, by the number that the kernel has put in their tasks' context.
#[derive(Default)]
pub struct ServedCalls(HashMap<u64, OpenTraceId>);

fn rpc(
    command: Command,
    system: &'static str,
    hop: Option<Hop>,
    peer: &str,
    start: KernelTime,
) -> Rpc {
    Rpc {
        call: Call { command, system: Some(system), method: None, start, request_bytes: 0 },
        trace_type: TraceType::Internal,
        hop,
        ends: Ends::Named(peer.into()),
        outcome: None,
    }
}

impl ServedCalls {
    pub fn get(&self, number: u64) -> Option<OpenTraceId> {
        self.0.get(&number).copied()
    }

    pub fn forget(&mut self, number: u64) {
        self.0.remove(&number);
    }

    pub fn begin(
        &mut self,
        table: &mut TraceTable,
        number: u64,
        call: InternodeCall,
        start: KernelTime,
    ) {
        let command = Command { name: call.span_name.into(), ..Command::default() };
        self.open(table, number, rpc(command, call.system, Some(call.hop), &call.peer, start));
    }

    pub fn begin_grpc(
        &mut self,
        table: &mut TraceTable,
        number: u64,
        stream: GrpcStream,
        start: KernelTime,
    ) {
        // Nothing says whether it is a subscription, so it is never reported as stuck.
        let name = grpc_go::span_name(stream.method).into();
        let command = Command { name, is_stream: true, ..Command::default() };
        let (hop, peer) = (grpc_go::hop(&stream), stream.client.to_string());
        self.open(table, number, rpc(command, GRPC_SYSTEM, hop, &peer, start));
    }

    fn open(&mut self, table: &mut TraceTable, number: u64, rpc: Rpc) {
        let start = rpc.call.start;
        let id = table.open(Root::Call(rpc.into()), SamplingDecision(number), start);
        self.0.extend(id.map(|id| (number, id)));
    }

    pub fn end(&self, table: &mut TraceTable, number: u64, time: KernelTime) {
        let Some(open_trace) = self.get(number).and_then(|id| table.get_mut(id)) else { return };
        open_trace.touch(time);
        if let Some(rpc) = open_trace.rpc_mut() {
            rpc.outcome = Some(Outcome::new(Reply::default(), time));
        }
    }

    /// Ends the calls whose end will not be seen: all for a `reason`, or else the long silent ones.
    pub fn sweep(&self, table: &mut TraceTable, reason: Option<Incomplete>, now: KernelTime) {
        for id in self.0.values() {
            let Some(open_trace) = table.get_mut(*id) else { continue };
            let is_silent = now.since(open_trace.last_activity) > IDLE_TIMEOUT;
            let reason = reason.or(is_silent.then_some(Incomplete::ResponseUnseen));
            if let Some((rpc, reason)) = open_trace.rpc_mut().zip(reason) {
                rpc.outcome.get_or_insert_with(|| Outcome::unseen(reason, now));
            }
        }
    }
}
