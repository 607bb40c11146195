//! Reads a stream of grpc-go where a client opens or closes it, and where a server hands it to its
//! handler. Both ends know it by its connection and its id.

use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};
use borehole_common::{events::FunctionEvent, hooks, maps::GoLayout, policy::DETAILED};

use crate::{
    descriptors::{Descriptor, classify, endpoints},
    functions,
    go_values::{argument, descriptor_under, field, layout_of},
    memory::{cookie, fresh, now, user},
    preemption::forbid_private_stack,
    processes::selected,
    sampling, tasks, tier,
};

// At the return of NewStream, or at the entry of closeStream or handleStream
#[uprobe]
fn grpc_stream(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = report(&probe);
    0
}

#[inline(always)]
fn report(probe: &ProbeContext) -> Option<()> {
    let (pid, process) = tier::on_since().and_then(|_| selected())?;
    let (layout, policy, registers) = (layout_of(pid)?, sampling::policy()?, probe.as_ptr() as u64);
    let (task, mut context) = tasks::current_in_go(pid, &process, registers);
    if cookie(probe) as u32 == hooks::GRPC_RECEIVED {
        context = functions::begin_serving(pid, &task, policy, now());
    }
    context.sampling = sampling::decision_of(policy, &context, pid, now);
    // The callee of a call that is not wanted has to be told so, and any goroutine can close a stream.
    let is_wanted = context.sampling & DETAILED | policy.hop_path != 0;
    (is_wanted || cookie(probe) as u32 == hooks::GRPC_CLOSED).then_some(())?;
    functions::send(probe, pid, &task, &context, |event| {
        read(event, layout, registers);
        add_endpoints(event);
        fresh(&event.cookie) as u32 == hooks::GRPC_OPENED
    })
}

#[inline(never)]
fn read(event: &mut FunctionEvent, layout: &GoLayout, registers: u64) {
    let grpc = &layout.grpc;
    let (stream, connection) = match event.cookie as u32 {
        // closeStream(transport, stream, error, resets, code, status, ...)
        hooks::GRPC_CLOSED => {
            let status = field(argument(registers, 6), grpc.status_message);
            event.ids[0] = argument(registers, 1);
            event.value = user::<u32>(status + u64::from(grpc.message_code)).into();
            return;
        }
        // The result of NewStream, which is nil after an error.
        hooks::GRPC_OPENED => {
            let stream = argument(registers, 0);
            (stream, field(stream, grpc.stream_client) + u64::from(grpc.client_connection))
        }
        // handleStream(server, transport, stream), whose transport takes two words.
        _ => (argument(registers, 3), argument(registers, 2) + u64::from(grpc.server_connection)),
    };
    let common = if grpc.embeds_pointer != 0 { user(stream) } else { stream };
    event.ids[0] = stream;
    event.ids[1] = user::<u32>(common + u64::from(grpc.stream_id)).into();
    functions::copy_text(event, user(common + u64::from(grpc.stream_method)));
    event.value = descriptor_under(layout, connection) as u64;
}

/// Follows [`read`], which has left the connection's descriptor in the event's value.
#[inline(never)]
fn add_endpoints(event: &mut FunctionEvent) {
    if matches!(event.cookie as u32, hooks::GRPC_OPENED | hooks::GRPC_RECEIVED)
        && let Descriptor::Connection { socket, .. } = classify(event.value)
    {
        endpoints(socket, &mut event.endpoints);
    }
}
