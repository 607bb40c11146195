//! Places the calls that probes in a process's own code report.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

use super::{
    budget::Budget,
    draft::DraftId,
    lineage::{Place, Sighting},
    process::Process,
};
use crate::{
    capture::{
        KernelTime,
        event::{Draw, FunctionCall, Passage},
    },
    profile::Layer,
    protocol::minio,
};

const MOST_STEP_NAMES: usize = 256;
const LONGEST_STEP_NAME: usize = 64;

/// Span names must come from a bounded set, so only the first of these get their own.
fn step_name(layer: &Layer, argument: &[u8]) -> Option<&'static str> {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" ._".contains(byte);
    let argument = str::from_utf8(argument).ok().filter(|text| {
        (1..=LONGEST_STEP_NAME).contains(&text.len()) && text.as_bytes().iter().all(is_plain)
    })?;
    let name = layer.named.trace_type.span_name(&argument.replace(' ', "_"));
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if names.len() < MOST_STEP_NAMES && !names.contains(&*name) {
        names.insert(name.clone().leak());
    }
    names.get(&*name).copied()
}

impl Process {
    pub fn function_call(
        &mut self,
        call: &FunctionCall,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        match call.passage {
            Passage::Entered { set, argument } => {
                let layer = self.server.layer_of(set)?;
                let sighting = self.sighting(call.task, call.context, call.stack, time);
                let sighting =
                    Sighting { entering: Some((layer, step_name(layer, argument))), ..sighting };
                let place = self.lineage.locate(&self.server, &sighting);
                let scope = place
                    .scope
                    .clone()
                    .filter(|scope| scope.was_entered && scope.first_seen == time)?;
                let draft = self.mark(&place, sighting.purpose, call, time, budget)?;
                self.drafts.get_mut(&draft)?.await_return(scope);
            }
            Passage::Returned { set } => {
                let scope = self.lineage.returning(call.task, self.server.layer_of(set)?)?;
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
                self.outgoing.hand_over(minio::grid_hop(stream.ids), call.task)?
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
