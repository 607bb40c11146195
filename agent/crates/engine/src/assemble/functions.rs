//! Follows a Go server's goroutines, and the calls of the functions that its profile names.

use borehole_model::{
    event::{FunctionCall, SamplingDecision, Spawn},
    loss::Loss,
    time::KernelTime,
};

use super::{
    attribution::Attribution,
    open_trace::{OpenTrace, OpenTraceId},
    task_tree::{CallPath, StackSample},
};

pub fn spawned(work: &mut Attribution, spawn: &Spawn, time: KernelTime) {
    let (request, call_path) = work.locate(spawn.parent, spawn.context, spawn.stack, time);
    if let Some(open_trace) =
        request.filter(|_| !call_path.detached).and_then(|id| work.table.get_mut(id))
    {
        open_trace.touch(time);
    }
    if !work.task_tree.started(spawn.child, call_path) {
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
    let sample = StackSample { task: call.task, stack: call.stack, purpose, time, entering };
    let call_path = work.task_tree.locate(work.server, &sample);
    if let Some(scope) =
        call_path.scope.clone().filter(|it| it.was_entered && it.first_seen == time)
        && let Some(open_trace) = extend_span(work, &call_path, purpose, call, time)
    {
        open_trace.await_return(scope);
    }
}

pub fn returned(work: &mut Attribution, call: &FunctionCall, set: u32, time: KernelTime) {
    let layer = work.server.symbols.layer_of(set);
    let Some(scope) = layer.and_then(|layer| work.task_tree.returning(call.task, layer)) else {
        return;
    };
    let call_path =
        CallPath { scope: Some(scope.clone()), ..work.task_tree.last_call_path(call.task) };
    let request = work.request_of(call.task, call.context, scope.first_seen);
    if let Some(open_trace) = extend_span(work, &call_path, request, call, time) {
        open_trace.tree.note_return(&scope);
    }
    work.task_tree.leave(call.task, &scope);
}

/// The handler of an HTTP/2 stream has begun, and the kernel has made its sampling decision.
pub fn stream_started(work: &mut Attribution, call: &FunctionCall, time: KernelTime) {
    let request = work.request_of(call.task, call.context, time);
    if let Some(open_trace) = request.and_then(|id| work.table.get_mut(id)) {
        open_trace.sampling = SamplingDecision(call.context.sampling);
    }
}

/// Makes sure that the innermost function of `call_path` has a span, and that it lasts until `time`.
fn extend_span<'a>(
    work: &'a mut Attribution,
    call_path: &CallPath,
    request: Option<OpenTraceId>,
    call: &FunctionCall,
    time: KernelTime,
) -> Option<&'a mut OpenTrace> {
    let id = work.table.open_trace_for(
        request,
        call_path,
        call.task,
        SamplingDecision(call.context.sampling),
        time,
    )?;
    let node = work.table.node_of(id, call_path, None)?;
    let open_trace = work.table.get_mut(id)?;
    open_trace.touch(time);
    open_trace.tree.extend(node, time, time);
    Some(open_trace)
}
