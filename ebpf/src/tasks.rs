//! The context of each goroutine or thread: set when it reads from a connection, and copied to
//! every goroutine that it starts.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_NO_PREALLOC,
    macros::{map, uprobe},
    maps::HashMap,
    programs::ProbeContext,
};
use borehole_common::{
    events::{Context, SPAWN_FRAMES, SpawnEvent, Task, kind},
    maps::{Process, TaskContext, TaskKey, loss, wants},
    policy::DETAILED,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls,
    memory::{fresh, kernel, now, user},
    preemption::forbid_private_stack,
    processes::{current_thread, selected},
    ring, sampling,
    settings::setting,
    tier, tokio,
};

// Go reuses the memory of finished goroutines, so keying by address bounds the table by the
// most goroutines alive at once, and no probe is needed where they end.
#[map]
static TASKS: HashMap<TaskKey, TaskContext> = HashMap::with_max_entries(65_536, BPF_F_NO_PREALLOC);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    event: SpawnEvent,
    stack: [[u8; 8]; SPAWN_FRAMES],
    stack_length: u64,
}

#[inline(always)]
pub fn key(pid: u32, slot: u64) -> TaskKey {
    TaskKey { pid: pid.into(), slot }
}

#[inline(always)]
pub fn goroutine(process: &Process, g: u64) -> Task {
    Task { slot: g, goid: user(g + u64::from(process.g_goid)) }
}

#[inline(always)]
fn own_thread() -> Task {
    Task { slot: current_thread().into(), goid: 0 }
}

#[inline(always)]
fn g_in(registers: u64) -> u64 {
    kernel(registers + setting!(registers.goroutine))
}

/// The goroutine that has switched to the system stack, whose `g` this is.
#[inline(always)]
fn behind_system_stack(process: &Process, g: u64) -> Task {
    running_on(process, user(g + u64::from(process.g_m)))
}

/// The goroutine of the current thread, which Go knows as `m`.
#[inline(always)]
pub fn running_on(process: &Process, m: u64) -> Task {
    let task = goroutine(process, user(m + u64::from(process.m_curg)));
    if task.goid == 0 { own_thread() } else { task }
}

/// The running goroutine or task of tokio, or else the thread.
#[inline(always)]
pub fn current(pid: u32, process: &Process, registers: u64) -> Task {
    if process.g_goid == 0 {
        let id = if process.wants & wants::TOKIO == 0 { 0 } else { tokio::current_id(pid) };
        return if id == 0 { own_thread() } else { Task::of_tokio(id) };
    }
    let g = g_in(registers);
    let stack_pointer: u64 = kernel(registers + setting!(registers.stack_pointer));
    // C code uses the register for other things. A real `g` starts with its stack's bounds.
    let [low, high]: [u64; 2] = user(g);
    if stack_pointer < low || stack_pointer >= high {
        return own_thread();
    }
    let task = goroutine(process, g);
    if task.goid == 0 { behind_system_stack(process, g) } else { task }
}

/// The same with its context, in fewer reads: a `g` that the table knows by its id is a real one.
#[inline(always)]
pub fn current_with_context(pid: u32, process: &Process, registers: u64) -> (Task, Context) {
    if process.g_goid != 0
        && let Some(known) = entry(pid, g_in(registers))
        && let task = goroutine(process, g_in(registers))
        && task.goid == known.goid
    {
        return (task, valid_context(known));
    }
    let task = current(pid, process, registers);
    (task, context_of(pid, &task))
}

/// The same for a probe in Go code. Older verifiers would walk the rest of it again for tokio's paths.
#[inline(always)]
pub fn current_in_go(pid: u32, process: &Process, registers: u64) -> (Task, Context) {
    current_with_context(pid, &Process { wants: 0, ..*process }, registers)
}

#[inline(always)]
pub fn context_of(pid: u32, task: &Task) -> Context {
    match entry(pid, task.slot) {
        Some(known) if known.goid == task.goid => valid_context(known),
        _ => Context::NONE,
    }
}

/// The base tier keeps a connection's context current. Any other may have changed between slots.
#[inline(always)]
fn valid_context(known: &TaskContext) -> Context {
    let is_of_connection = !matches!(known.context.connection, 0 | Context::SERVES_CALL);
    if is_of_connection || known.switched == tier::switched() {
        known.context
    } else {
        Context::NONE
    }
}

/// Forgets what the scheduler's probes noted before the deep tier was last switched.
#[inline(always)]
pub fn refresh(known: &mut TaskContext) {
    let switched = tier::switched();
    if known.switched != switched {
        (known.context, known.since) = (valid_context(known), [0; 3]);
        known.switched = switched;
    }
}

#[inline(always)]
pub fn entry(pid: u32, slot: u64) -> Option<&'static mut TaskContext> {
    // SAFETY: RCU keeps the entry's memory, and only its task uses it, or one that starts or wakes it.
    TASKS.get_ptr_mut(key(pid, slot)).map(|known| unsafe { &mut *known })
}

#[inline(always)]
pub fn bind(pid: u32, task: &Task, context: Context) -> Option<&'static mut TaskContext> {
    let known = entry(pid, task.slot).or_else(|| {
        if TASKS.insert(key(pid, task.slot), calls::blank::<TaskContext>()?, 0).is_err() {
            ring::count_loss(loss::TASK_TABLE_FULL);
        }
        entry(pid, task.slot)
    })?;
    refresh(known);
    (known.goid, known.context) = (task.goid, context);
    Some(known)
}

#[inline(always)]
pub fn forget_thread(pid: u32) {
    let _ = TASKS.remove(key(pid, current_thread().into()));
}

// At the call of runtime.runqput(p, newg, next) in runtime.newproc.func1, on the system stack
#[uprobe]
fn goroutine_started(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let Some((pid, process)) = tier::on_since().and_then(|_| selected()) else { return 0 };
    let registers = probe.as_ptr() as u64;
    let parent = behind_system_stack(&process, g_in(registers));
    let child = goroutine(&process, crate::go_values::argument(registers, 1));
    let mut context = context_of(pid, &parent);
    // The clock is read once at most, and not for the later goroutines of an unwanted request.
    let mut time = 0;
    if context.connection == 0 && context.sampling == 0 {
        let _ = TASKS.remove(key(pid, child.slot));
    } else {
        if context.branched == 0 {
            time = now();
            context.branched = time;
        }
        if time == 0 && process.wants & wants::WAITS != 0 && context.sampling & DETAILED != 0 {
            time = now();
        }
        if let Some(known) = bind(pid, &child, context) {
            known.since = [0, time, 0];
        }
    }
    // Background goroutines can live for long, so their ancestry is always worth having.
    let detailed = |policy| sampling::decision_of(policy, &context, pid, now) & DETAILED != 0;
    if process.wants & wants::STACKS != 0
        && (context.connection == 0 || sampling::policy().is_some_and(detailed))
        && let Some(workspace) = calls::workspace()
    {
        let record = &mut workspace.spawn;
        let header = ring::header(kind::SPAWN, pid, if time == 0 { now() } else { time });
        record.event = SpawnEvent { header, parent, child, context };
        record.stack_length = workspace.walk.take_across(parent.slot, &mut record.stack);
        let stack = (fresh(&record.stack_length) as usize).min(SPAWN_FRAMES * 8);
        ring::send(&bytemuck::bytes_of(record)[..size_of::<SpawnEvent>() + stack]);
    }
    0
}
