//! Reports the calls of chosen Go functions: those that a profile names, those of net/http that
//! send a request or begin to serve an HTTP/2 stream, and those that make and serve remote calls.

use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};
use borehole_common::{
    events::{Context, FunctionEvent, Task, kind},
    hooks,
    maps::GoLayout,
    policy::{DETAILED, Policy},
};

use crate::{
    calls, conn_state,
    descriptors::{Descriptor, classify, endpoints},
    go_values::{argument, descriptor_under, field, layout_of, words},
    grid,
    memory::{cookie, copy_user, fresh, now, user},
    preemption::forbid_private_stack,
    processes::selected,
    ring, sampling, tasks, tier,
};

// At a function's entry once its frame pointer is set, or at one of its returns. The cookie says which.
#[uprobe]
fn go_function(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = report(&probe);
    0
}

#[inline(always)]
fn report(probe: &ProbeContext) -> Option<()> {
    let (pid, process) = selected()?;
    let (layout, policy) = (layout_of(pid)?, sampling::policy()?);
    let (registers, cookie, time) = (probe.as_ptr() as u64, cookie(probe), now());
    let hook = cookie as u32;
    // A stream's sampling is decided in the base tier.
    (hook == hooks::STREAM_STARTED || tier::on_since().is_some()).then_some(())?;
    let (task, mut context) = tasks::current_in_go(pid, &process, registers);
    if hook == hooks::STREAM_STARTED {
        context = stream_context(layout, registers)?;
        (context.branched, context.sampling) = (time, sampling::decide_request(policy, 0));
        tasks::bind(pid, &task, context);
    } else if grid::is_endless(&layout.grid, registers, hook) {
        if hook == hooks::CALL_RECEIVED {
            tasks::bind(pid, &task, Context::NONE);
        }
        return None;
    } else if hook == hooks::CALL_RECEIVED {
        // The handler is the next goroutine that this one starts.
        context = begin_serving(pid, &task, policy, time);
    } else if hook == hooks::UNIT_ENTERED && context.connection == 0 && context.branched == 0 {
        // A piece of background work is sampled whole, as a request is.
        context.sampling = sampling::decide(policy.background);
        tasks::bind(pid, &task, context);
    }
    context.sampling = sampling::decision_of(policy, &context, pid, || time);
    let is_wanted = is_wanted(probe, &context, policy, layout);
    let mut dialled = [0; 2];
    if hook == hooks::REQUEST_CONNECTED {
        note_connection(layout, registers, is_wanted, &mut dialled);
    }
    is_wanted.then_some(())?;
    send(probe, pid, &task, &context, |event| {
        let [socket, inode] = &dialled;
        event.value = *inode;
        if *socket != 0 {
            endpoints(*socket, &mut event.endpoints);
        }
        let hook = event.cookie as u32;
        read_values(event, layout, probe.as_ptr() as u64);
        hook <= hooks::REQUEST_SENT || hook == hooks::CALL_QUEUED
    })
}

/// Gives a task the context of a call that has arrived from another process.
#[inline(always)]
pub fn begin_serving(pid: u32, task: &Task, policy: &Policy, time: u64) -> Context {
    let sampling = sampling::decide(if policy.hop_path == 0 { policy.background } else { 0 });
    let context = Context {
        connection: Context::SERVES_CALL,
        read_to: 0,
        stream: sampling,
        branched: time,
        sampling,
    };
    tasks::bind(pid, task, context);
    context
}

/// It reads the hook for itself. Otherwise older verifiers would walk the caller's stack walk once
/// for each hook that is tested here.
#[inline(never)]
fn is_wanted(probe: &ProbeContext, context: &Context, policy: &Policy, layout: &GoLayout) -> bool {
    let hook = cookie(probe) as u32;
    // A summary has to show the service that its request waited for.
    let is_request = matches!(hook, hooks::REQUEST_SENT | hooks::REQUEST_ANSWERED);
    // The callee of a request that is not wanted has to be told so.
    let is_hop = is_request || matches!(hook, hooks::REQUEST_CONNECTED | hooks::CALL_QUEUED..);
    hook == hooks::STREAM_STARTED
        || context.connection == 0
        || context.sampling & DETAILED != 0
        || is_request && policy.slow_call != 0
        || is_hop && policy.hop_path != 0 && layout.has_hops()
}

/// Finds the socket and the inode of the connection that a request is about to be sent on.
#[inline(never)]
fn note_connection(layout: &GoLayout, registers: u64, is_wanted: bool, into: &mut [u64; 2]) {
    let descriptor =
        descriptor_under(layout, argument(registers, 0) + u64::from(layout.client_connection));
    if let Descriptor::Connection { socket, inode, dialled: true, .. } = classify(descriptor as u64)
    {
        *into = [socket, inode.into()];
        crate::dialling::leave_out(inode);
        conn_state::follow(inode, is_wanted && layout.has_hops());
    }
}

#[inline(always)]
fn stream_context(layout: &GoLayout, registers: u64) -> Option<Context> {
    let [server, writer] = words(registers);
    let descriptor = descriptor_under(layout, server + u64::from(layout.server_connection));
    let Descriptor::Connection { inode, .. } = classify(descriptor as u64) else { return None };
    let stream = field(field(writer, layout.writer_state), layout.state_stream);
    Some(Context {
        connection: inode,
        stream: field(stream, layout.stream_id) & 0x7fff_ffff,
        ..Context::NONE
    })
}

/// `fill` adds what is particular to the probe, and returns whether the event needs a stack.
#[inline(always)]
pub fn send(
    probe: &ProbeContext,
    pid: u32,
    task: &Task,
    context: &Context,
    fill: impl FnOnce(&mut FunctionEvent) -> bool,
) -> Option<()> {
    let Some(mut entry) = ring::EVENTS.reserve::<FunctionEvent>(0) else {
        ring::count_loss(borehole_common::maps::loss::RING_FULL);
        return None;
    };
    // SAFETY: the ring's memory is initialised, and any bytes are a valid event.
    let event = unsafe { entry.assume_init_mut() };
    event.header = ring::header(kind::FUNCTION, pid, now());
    (event.task, event.context, event.cookie) = (*task, *context, cookie(probe));
    (event.value, event.text_length, event.stack_length) = (0, 0, 0);
    event.endpoints = bytemuck::Zeroable::zeroed();
    if fill(event)
        && let Some(workspace) = calls::workspace()
    {
        event.stack_length = workspace.walk.take(probe, task.slot, &mut event.stack);
    }
    entry.submit(ring::wake_flags());
    Some(())
}

#[inline(never)]
fn read_values(event: &mut FunctionEvent, layout: &GoLayout, registers: u64) {
    let [first, second] = words(registers);
    match event.cookie as u32 {
        hooks::NAMED_ENTERED => copy_text(event, [first, second]),
        hooks::REQUEST_SENT => {
            let [method, length]: [u64; 2] = user(second + u64::from(layout.request_method));
            // The agent knows the methods, so what follows a short one does no harm.
            event.value = user::<u64>(method) << 8 | length.min(0xff);
            copy_text(event, user(field(second, layout.request_url) + u64::from(layout.url_host)));
        }
        hooks::CALL_QUEUED | hooks::CALL_AWAITED | hooks::CALL_ANSWERED | hooks::CALL_RECEIVED => {
            let mut text = [0; 2];
            grid::read(event, &layout.grid, registers, &mut text);
            copy_text(event, text);
        }
        hooks::REQUEST_ANSWERED if first != 0 => event.value = field(first, layout.response_status),
        _ => {}
    }
}

#[inline(always)]
pub fn copy_text(event: &mut FunctionEvent, [address, length]: [u64; 2]) {
    event.text_length = length.min(event.text.len() as u64);
    let last = (fresh(&event.text_length) as usize).wrapping_sub(1) % event.text.len();
    if length == 0 || !copy_user(&mut event.text[..=last], address) {
        event.text_length = 0;
    }
}
