//! The context of each goroutine or thread: set when it reads from a connection, and copied to
//! every goroutine that it starts.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_USER_STACK,
    helpers::generated::bpf_get_stack,
    macros::{map, uprobe},
    maps::HashMap,
    programs::ProbeContext,
};
use borehole_common::{
    events::{Context, SpawnEvent, Task, kind},
    maps::{Process, TaskContext, TaskKey, loss, wants},
    policy::DETAILED,
};

use crate::{
    memory::{kernel, lookup, now, user},
    processes::{current_thread, selected},
    ring, sampling,
    settings::setting,
};

// Go reuses the memory of finished goroutines, so keying by address bounds the table by the
// most goroutines alive at once, and no probe is needed where they end.
#[map]
static TASKS: HashMap<TaskKey, TaskContext> = HashMap::with_max_entries(65_536, 0);

#[inline(always)]
pub fn key(pid: u32, slot: u64) -> TaskKey {
    TaskKey { pid: pid.into(), slot }
}

#[inline(always)]
fn goroutine(process: &Process, g: u64) -> Task {
    Task { slot: g, goid: user(g + u64::from(process.g_goid)) }
}

/// The running goroutine, or the thread when no Go code is running.
#[inline(always)]
pub fn current(process: &Process, registers: u64) -> Task {
    let thread = Task { slot: current_thread().into(), goid: 0 };
    if process.g_goid == 0 {
        return thread;
    }
    let g: u64 = kernel(registers + setting!(registers.goroutine));
    let stack_pointer: u64 = kernel(registers + setting!(registers.stack_pointer));
    // C code uses the register for other things. A real `g` starts with its stack's bounds.
    let [low, high]: [u64; 2] = user(g);
    if stack_pointer < low || stack_pointer >= high {
        return thread;
    }
    let mut task = goroutine(process, g);
    if task.goid == 0 {
        // On the system stack, working for the goroutine that switched to it.
        let m: u64 = user(g + u64::from(process.g_m));
        task = goroutine(process, user(m + u64::from(process.m_curg)));
    }
    if task.goid == 0 { thread } else { task }
}

#[inline(always)]
pub fn context_of(pid: u32, task: &Task) -> Context {
    match lookup(&TASKS, &key(pid, task.slot)) {
        Some(entry) if entry.goid == task.goid => entry.context,
        _ => Context::NONE,
    }
}

#[inline(always)]
pub fn bind(pid: u32, task: &Task, context: Context) {
    if TASKS.insert(key(pid, task.slot), TaskContext { goid: task.goid, context }, 0).is_err() {
        ring::count_loss(loss::TASK_TABLE_FULL);
    }
}

#[inline(always)]
pub fn forget_thread(pid: u32) {
    let _ = TASKS.remove(key(pid, current_thread().into()));
}

/// Fills `into` with return addresses, and returns how many bytes that took.
#[inline(always)]
pub fn user_stack(context: &impl EbpfContext, into: &mut [u8]) -> u64 {
    let (buffer, size) = (into.as_mut_ptr().cast(), into.len() as u32);
    // SAFETY: the helper writes no more than the slice's length.
    let length = unsafe { bpf_get_stack(context.as_ptr(), buffer, size, BPF_F_USER_STACK.into()) };
    length.max(0) as u64
}

// At the call of runtime.runqput(p, newg, next) in runtime.newproc.func1
#[uprobe]
fn goroutine_started(probe: ProbeContext) -> u32 {
    let Some((pid, process)) = selected() else { return 0 };
    let registers = probe.as_ptr() as u64;
    let time = now();
    let parent = current(&process, registers);
    let child = goroutine(&process, crate::go_values::argument(registers, 1));
    let mut context = context_of(pid, &parent);
    if context.connection == 0 && context.draw == 0 {
        let _ = TASKS.remove(key(pid, child.slot));
    } else {
        if context.branched == 0 {
            context.branched = time;
        }
        bind(pid, &child, context);
    }
    // Background goroutines can live for long, so their ancestry is always worth having.
    let detailed = sampling::policy()
        .is_some_and(|policy| sampling::draw_of(policy, &context, pid, time) & DETAILED != 0);
    if process.wants & wants::STACKS == 0 || (context.connection != 0 && !detailed) {
        return 0;
    }
    let Some(mut entry) = ring::EVENTS.reserve::<SpawnEvent>(0) else {
        ring::count_loss(loss::RING_FULL);
        return 0;
    };
    // SAFETY: the ring's memory is initialised, and any bytes are a valid event.
    let event = unsafe { entry.assume_init_mut() };
    event.header = ring::header(kind::SPAWN, pid, time);
    event.parent = parent;
    event.child = child;
    event.context = context;
    event.stack_length = user_stack(&probe, bytemuck::bytes_of_mut(&mut event.stack));
    entry.submit(ring::wake_flags());
    0
}
