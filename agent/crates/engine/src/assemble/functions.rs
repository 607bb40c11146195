//! Places the calls that probes in a process's own code report.

use borehole_model::{
    event::{Draw, FunctionCall, Passage},
    time::KernelTime,
};
use borehole_protocol::products::InternodeCall;

use super::{
    budget::Budget,
    draft::DraftId,
    lineage::{Place, Sighting},
    process::Process,
};

impl Process {
    pub fn function_call(
        &mut self,
        call: &FunctionCall,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        match call.passage {
            Passage::Entered { set, argument } => {
                let layer = self.server.symbols.layer_of(set)?;
                let sighting = self.sighting(call.task, call.context, call.stack, time);
                let sighting =
                    Sighting { entering: Some((layer, layer.step_name(argument))), ..sighting };
                let place = self.lineage.locate(&self.server, &sighting);
                let scope = place
                    .scope
                    .clone()
                    .filter(|scope| scope.was_entered && scope.first_seen == time)?;
                let draft = self.mark(&place, sighting.purpose, call, time, budget)?;
                self.drafts.get_mut(&draft)?.await_return(scope);
            }
            Passage::Returned { set } => {
                let scope =
                    self.lineage.returning(call.task, self.server.symbols.layer_of(set)?)?;
                let place =
                    Place { scope: Some(scope.clone()), ..self.lineage.last_place(call.task) };
                let request = self.request_of(call.task, call.context, scope.first_seen);
                let draft = self.mark(&place, request, call, time, budget);
                self.lineage.leave(call.task, &scope);
                self.drafts.get_mut(&draft?)?.tree.note_return(&scope);
            }
            Passage::StreamStarted => {
                let draft = self.request_of(call.task, call.context, time)?;
                self.drafts.get_mut(&draft)?.draw = Draw(call.context.draw);
            }
            Passage::RequestSent { method, host } => {
                self.request_sent(call, method, host, time, budget)
            }
            Passage::RequestConnected { connection, local_port, peer } => {
                self.request_connected(call.task, connection, local_port, peer)?
            }
            Passage::CallQueued(queued) => self.call_queued(call, queued, time, budget),
            Passage::CallAwaited(stream) => {
                self.outgoing.hand_over(InternodeCall::of(stream).hop, call.task)?
            }
            Passage::CallAnswered { size, error } => {
                self.call_answered(call, size, error, time, budget)?
            }
            Passage::CallReceived(received) => self.call_received(call, received, time, budget)?,
            Passage::CallServed => self.call_served(call, time)?,
            Passage::RequestAnswered { status } => {
                self.request_answered(call, status, time, budget)?
            }
        }
        Some(())
    }

    /// Makes sure that the scope at `place` has a span, and that it lasts until `time`.
    fn mark(
        &mut self,
        place: &Place,
        request: Option<DraftId>,
        call: &FunctionCall,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<DraftId> {
        let id =
            self.draft_for(request, place, call.task, Draw(call.context.draw), time, budget)?;
        let draft = self.drafts.get_mut(&id)?;
        let node = draft.node_of(place, None, budget)?;
        draft.touch(time);
        draft.tree.extend(node, time, time);
        Some(id)
    }
}
