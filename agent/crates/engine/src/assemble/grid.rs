//! The multiplexed calls that a Go server makes and serves, as its probes report them.

use borehole_model::{
    event::{Draw, FunctionCall, GridCall},
    time::KernelTime,
    trace_type::TraceType::Internal,
};
use borehole_protocol::{
    call::{Call, Command, Outcome, Reply},
    products::InternodeCall,
};

use super::{
    budget::Budget,
    calls::{Ends, Rpc},
    connections::LONGEST_SILENCE,
    draft::Origin,
    errno::Failure,
    outgoing::Sent,
    process::Process,
    tree::Leaf,
};
use borehole_model::span::Evidence;
use borehole_model::span::Incomplete;

impl Process {
    pub fn call_queued(
        &mut self,
        call: &FunctionCall,
        queued: GridCall,
        time: KernelTime,
        budget: &mut Budget,
    ) {
        let InternodeCall { span_name: name, system, hop, peer, size } = InternodeCall::of(queued);
        let sent = Sent {
            host: peer,
            system: Some(system),
            hop: Some(hop),
            sizes: [size, 0],
            ..Sent::default()
        };
        self.note_cluster_port(&sent.host);
        let leaf = Leaf::new(name, Internal, Evidence::Goroutine, time, time);
        self.send(call, time, budget, |_| Leaf { sent: Some(sent.into()), ..leaf });
    }

    fn note_cluster_port(&mut self, host: &str) {
        self.cluster_ports
            .extend(host.rsplit(':').next().and_then(|port| port.parse::<u16>().ok()));
    }

    pub fn call_answered(
        &mut self,
        call: &FunctionCall,
        size: u64,
        error: Option<&[u8]>,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        let mut open = self.outgoing.finish(call.task)?;
        let failure = error.map(InternodeCall::error);
        open.leaf.failure = failure.map(|(name, is_fault)| Failure { name, is_fault });
        open.leaf.sent.as_mut()?.sizes[1] = size;
        self.add_answered(open, Draw(call.context.draw), time, budget).map(drop)
    }

    pub fn call_received(
        &mut self,
        call: &FunctionCall,
        received: GridCall,
        start: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        let id = self.open(Origin::Call, Draw(call.context.stream), start, budget)?;
        self.served_calls.insert(call.context.stream, id);
        let InternodeCall { span_name, system, hop, peer: caller, .. } =
            InternodeCall::of(received);
        self.note_cluster_port(&caller);
        let command = Command { name: span_name.into(), ..Command::default() };
        let rpc = Rpc {
            call: Call { command, system: Some(system), method: None, start, request_bytes: 0 },
            trace_type: Internal,
            hop: Some(hop),
            ends: Ends::Named(caller.into()),
            outcome: None,
        };
        self.drafts.get_mut(&id)?.rpc = Some(rpc.into());
        Some(())
    }

    pub fn call_served(&mut self, call: &FunctionCall, time: KernelTime) -> Option<()> {
        let draft = self.drafts.get_mut(&self.request_of(call.task, call.context, time)?)?;
        draft.touch(time);
        draft.rpc.as_mut()?.outcome = Some(Outcome::new(Reply::default(), time));
        Some(())
    }

    /// Ends the calls whose end will not be seen: all for a `reason`, or else the long silent ones.
    pub fn end_served_calls(&mut self, reason: Option<Incomplete>, now: KernelTime) {
        for id in self.served_calls.values() {
            let Some(draft) = self.drafts.get_mut(id) else { continue };
            let is_silent = now.since(draft.last_activity) > LONGEST_SILENCE;
            let reason = reason.or(is_silent.then_some(Incomplete::ResponseUnseen));
            if let Some((rpc, reason)) = draft.rpc.as_mut().zip(reason) {
                rpc.outcome.get_or_insert_with(|| Outcome::unseen(reason, now));
            }
        }
    }
}
