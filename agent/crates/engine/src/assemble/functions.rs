//! Follows a Go server's goroutines, and the calls of the functions that its profile names.

use super::draft::Draft;
use super::{
    attribution::Attribution,
    draft::DraftId,
    lineage::{Place, Sighting},
};
use borehole_model::event::Draw;
use borehole_model::event::FunctionCall;
use borehole_model::event::Spawn;
use borehole_model::loss::Loss;
use borehole_model::time::KernelTime;

pub fn spawned(work: &mut Attribution, spawn: &Spawn, time: KernelTime) {
    let (request, place) = work.locate(spawn.parent, spawn.context, spawn.stack, time);
    if let Some(draft) = request.filter(|_| !place.detached).and_then(|id| work.table.get_mut(id)) {
        draft.touch(time);
    }
    if !work.lineage.started(spawn.child, place) {
        work.table.losses().add(Loss::TaskTableFull, 1);
    }
}

pub fn entered(
    work: &mut Attribution,
    call: &FunctionCall,
    set: u32,
    argument: &[u8],
    time: KernelTime,
) {
    let Some(layer) = work.server.symbols.layer_of(set) else { return };
    let (purpose, entering) =
        (work.request_of(call.task, call.context, time), Some((layer, layer.step_name(argument))));
    let sighting = Sighting { task: call.task, stack: call.stack, purpose, time, entering };
    let place = work.lineage.locate(work.server, &sighting);
    if let Some(scope) = place.scope.clone().filter(|it| it.was_entered && it.first_seen == time)
        && let Some(draft) = extend_span(work, &place, purpose, call, time)
    {
        draft.await_return(scope);
    }
}

pub fn returned(work: &mut Attribution, call: &FunctionCall, set: u32, time: KernelTime) {
    let layer = work.server.symbols.layer_of(set);
    let Some(scope) = layer.and_then(|layer| work.lineage.returning(call.task, layer)) else {
        return;
    };
    let place = Place { scope: Some(scope.clone()), ..work.lineage.last_place(call.task) };
    let request = work.request_of(call.task, call.context, scope.first_seen);
    if let Some(draft) = extend_span(work, &place, request, call, time) {
        draft.tree.note_return(&scope);
    }
    work.lineage.leave(call.task, &scope);
}

/// The handler of an HTTP/2 stream has begun, and the kernel has made its sampling decision.
pub fn stream_started(work: &mut Attribution, call: &FunctionCall, time: KernelTime) {
    let request = work.request_of(call.task, call.context, time);
    if let Some(draft) = request.and_then(|id| work.table.get_mut(id)) {
        draft.draw = Draw(call.context.draw);
    }
}

/// Makes sure that the innermost function of `place` has a span, and that it lasts until `time`.
fn extend_span<'a>(
    work: &'a mut Attribution,
    place: &Place,
    request: Option<DraftId>,
    call: &FunctionCall,
    time: KernelTime,
) -> Option<&'a mut Draft> {
    let id = work.table.draft_for(request, place, call.task, Draw(call.context.draw), time)?;
    let node = work.table.node_of(id, place, None)?;
    let draft = work.table.get_mut(id)?;
    draft.touch(time);
    draft.tree.extend(node, time, time);
    Some(draft)
}
