//! Reports the calls of chosen Go functions: those that a profile names, and those of net/http
//! that send a request or begin to serve an HTTP/2 stream.

use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};
use borehole_common::{
    events::{Context, FunctionEvent, Task, kind},
    hooks,
    maps::GoLayout,
    policy::DETAILED,
};

use crate::{
    descriptors::{Descriptor, classify, endpoints},
    go_values::{descriptor_under, field, layout_of, words},
    memory::{cookie, copy_user, fresh, now, user},
    processes::selected,
    ring, sampling, tasks,
};

// At a function's entry once its frame pointer is set, or at one of its returns. The cookie says which.
#[uprobe]
fn go_function(probe: ProbeContext) -> u32 {
    let _ = report(&probe);
    0
}

#[inline(always)]
fn report(probe: &ProbeContext) -> Option<()> {
    let (pid, process) = selected()?;
    let (layout, policy) = (layout_of(pid)?, sampling::policy()?);
    let (registers, cookie, time) = (probe.as_ptr() as u64, cookie(probe), now());
    let (hook, task) = (cookie as u32, tasks::current(&process, registers));
    let mut context = tasks::context_of(pid, &task);
    if hook == hooks::STREAM_STARTED {
        context = stream_context(layout, registers)?;
        (context.branched, context.draw) = (time, sampling::draw(policy.unknown_method));
        tasks::bind(pid, &task, context);
    } else if hook == hooks::UNIT_ENTERED && context.connection == 0 && context.branched == 0 {
        // A piece of background work is sampled whole, as a request is.
        context.draw = sampling::draw(policy.background);
        tasks::bind(pid, &task, context);
    }
    context.draw = sampling::draw_of(policy, &context, pid, time);
    if hook != hooks::STREAM_STARTED && context.connection != 0 && context.draw & DETAILED == 0 {
        return None;
    }
    send(probe, pid, &task, &context, layout)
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

#[inline(always)]
fn send(
    probe: &ProbeContext,
    pid: u32,
    task: &Task,
    context: &Context,
    layout: &GoLayout,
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
    let hook = event.cookie as u32;
    read_values(event, layout, probe.as_ptr() as u64);
    if hook <= hooks::REQUEST_SENT {
        event.stack_length = tasks::user_stack(probe, bytemuck::bytes_of_mut(&mut event.stack));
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
        hooks::REQUEST_CONNECTED => {
            let descriptor = descriptor_under(layout, first + u64::from(layout.client_connection));
            event.endpoints = bytemuck::Zeroable::zeroed();
            if let Descriptor::Connection { socket, dialled: true, .. } =
                classify(descriptor as u64)
            {
                endpoints(socket, &mut event.endpoints);
            }
        }
        hooks::REQUEST_ANSWERED if first != 0 => event.value = field(first, layout.response_status),
        _ => {}
    }
}

#[inline(always)]
fn copy_text(event: &mut FunctionEvent, [address, length]: [u64; 2]) {
    event.text_length = length.min(event.text.len() as u64);
    let last = (fresh(&event.text_length) as usize).wrapping_sub(1) % event.text.len();
    if length == 0 || !copy_user(&mut event.text[..=last], address) {
        event.text_length = 0;
    }
}
