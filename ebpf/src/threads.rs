//! Reports when the threads of selected processes sleep, wait for a CPU, or are throttled.
//! The scheduler holds its locks here, so no table may allocate.

use aya_ebpf::{
    EbpfContext,
    helpers::generated::{bpf_get_stack, bpf_snprintf},
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use borehole_common::{
    events::{Context, ScheduleEvent, SleeperNames, Task, kind},
    maps::{Call, KernelSleep, Process, wants},
    policy::DETAILED,
    settings::NO_ARGUMENT,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::{self, argument},
    go_values::field,
    memory::{
        as_number, copy_kernel_string, copy_user_string, entry, entry_or_new, fresh, kernel, now,
    },
    processes::{Ids, current_task_struct, user_registers},
    ring, sampling,
    settings::{member, setting, shape_of},
    tasks, tier,
};

/// A sleep of this many nanoseconds is reported with its place.
pub const LONG_WAIT: u64 = 1_000_000;
/// A thread that is away for less than this counts as running.
const MIN_WAIT: u64 = 50_000;
pub const UNINTERRUPTIBLE: u32 = 2;
/// The frames of this program, and of the tracepoint that calls it.
const OWN_FRAMES: u64 = 3;

// SAFETY: the section holds plain data. The helper takes a format only from one that is frozen.
#[unsafe(link_section = ".rodata")]
static FUNCTION_NAMES: [u8; 40] = *b"%ps %ps %ps %ps %ps %ps %ps %ps %ps %ps\0";

/// A thread that has left its CPU.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Absence {
    /// 0 while it runs.
    since: u64,
    ready_since: u64,
    task: Task,
    context: Context,
    /// Go's own record of the thread, once it has been seen; or 0.
    m: u64,
    waker: [u8; 16],
    pid: u32,
    /// Its process's id in the initial namespace.
    process: u32,
    is_throttled: u32,
    /// 0 when only throttling is of interest.
    is_wanted: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct WithNames {
    event: ScheduleEvent,
    names: SleeperNames,
}

// An evicted thread's wait goes unreported, and its request's time unexplained.
#[map]
static ABSENCES: LruHashMap<u32, Absence> = LruHashMap::with_max_entries(8192, 0);

#[map]
static KERNEL_SLEEPS: LruHashMap<u32, KernelSleep> = LruHashMap::with_max_entries(2048, 0);

/// The id of a thread that has ended can go to another process's.
#[inline(always)]
fn absence_of(task: u64) -> Option<&'static mut Absence> {
    let absence = entry(&ABSENCES, &kernel(member!(task, task_id)))?;
    (tier::covers(absence.since) && absence.process == kernel(member!(task, task_process_id)))
        .then_some(absence)
}

#[inline(always)]
fn is_throttled(task: u64) -> u32 {
    if setting!(offsets.run_queue_throttle_count) == 0 {
        return 0;
    }
    let queue: u64 = kernel(member!(task, task_run_queue));
    (kernel::<u32>(member!(queue, run_queue_throttle_count)) != 0).into()
}

// sched_switch(bool preempt, struct task_struct *previous, struct task_struct *next, ...)
#[btf_tracepoint(function = "sched_switch")]
fn sched_switch(context: BtfTracePointContext) -> i32 {
    let _ = leave(&context);
    let next = as_number(context.arg(2));
    if let Some(absence) = absence_of(next) {
        come_back(next, absence);
    }
    0
}

// sched_waking(struct task_struct *task), on the thread that wakes it
#[btf_tracepoint(function = "sched_waking")]
fn sched_waking(context: BtfTracePointContext) -> i32 {
    let task = as_number(context.arg(0));
    if let Some(absence) = absence_of(task).filter(|absence| absence.ready_since == 0) {
        (absence.ready_since, absence.is_throttled) = (now(), is_throttled(task));
        let waker = current_task_struct();
        if absence.process == kernel(member!(waker, task_process_id)) {
            copy_kernel_string(&mut absence.waker, member!(waker, task_name));
        }
    }
    0
}

#[inline(never)]
fn leave(context: &BtfTracePointContext) -> Option<()> {
    let (ids, own) = (Ids::current(), current_task_struct());
    let (pid, process) = ids.selected()?;
    tier::on_since()?;
    let absence = entry_or_new(&ABSENCES, &ids.thread())?;
    let state: u32 = if context.arg::<u8>(0) != 0 { 0 } else { kernel(member!(own, task_state)) };
    absence.since = now();
    absence.ready_since = if state == 0 { absence.since } else { 0 };
    if core::mem::replace(&mut absence.pid, pid) != pid {
        absence.m = 0;
    }
    absence.process = kernel(member!(own, task_process_id));
    (absence.is_throttled, absence.waker[0]) = (is_throttled(own), 0);
    note_task(absence, &process);
    let call = calls::in_flight().filter(|call| call.files != 0);
    // The agent finds out whose work an RPC server's thread does.
    let has_work = absence.context.connection != 0 || process.wants & wants::RPC != 0;
    // Read anew, or the compiler would OR the call's pointer into a number, which Linux 6.1 refuses.
    let is_in_call = fresh(&call.is_some());
    absence.is_wanted = (has_work || is_in_call).into();
    if process.wants & wants::RPC != 0 {
        absence.context.sampling |= DETAILED;
    } else if let Some(call) = &call {
        absence.context.sampling = call.context.sampling;
    }
    if state != 0 && (is_in_call || has_work && state & UNINTERRUPTIBLE != 0) {
        let sleep = entry_or_new(&KERNEL_SLEEPS, &ids.thread())?;
        sleep.since = absence.since;
        note_sleep(context, sleep, call.as_deref());
    }
    Some(())
}

/// A thread can be preempted in assembly, such as a checksum's, that has other uses for the register
/// of the goroutine.
#[inline(never)]
fn note_task(absence: &mut Absence, process: &Process) {
    absence.task = tasks::current(absence.pid, process, user_registers());
    if absence.task.goid != 0 {
        absence.m = field(absence.task.slot, process.g_m);
    } else if absence.m != 0 {
        absence.task = tasks::running_on(process, absence.m);
    }
    absence.context = tasks::context_of(absence.pid, &absence.task);
}

#[inline(always)]
fn note_sleep(context: &BtfTracePointContext, sleep: &mut KernelSleep, call: Option<&Call>) {
    let (frames, size) = (sleep.frames.as_mut_ptr().cast(), size_of_val(&sleep.frames) as u32);
    // SAFETY: the helper writes no more than the array's size.
    unsafe { bpf_get_stack(context.as_ptr(), frames, size, OWN_FRAMES) };
    (sleep.call_start, sleep.path[0]) = (0, 0);
    let Some(call) = call else { return };
    sleep.call_start = call.start;
    let path = shape_of(call.number.into()).operands[0].path;
    if path != NO_ARGUMENT
        && copy_user_string(&mut sleep.path, argument(call, path)) >= sleep.path.len() as i64
    {
        sleep.path[0] = 0;
    }
}

#[inline(never)]
fn come_back(task: u64, absence: &mut Absence) {
    let (time, since) = (now(), core::mem::take(&mut absence.since));
    let ready_since = if absence.ready_since == 0 { time } else { absence.ready_since };
    let is_kept = absence.context.sampling & DETAILED != 0
        || sampling::policy().is_some_and(|policy| sampling::stands_out(policy, time - since, 0));
    let is_wanted = absence.is_wanted != 0 && is_kept;
    if time - since < MIN_WAIT || !is_wanted && absence.is_throttled == 0 {
        return;
    }
    let event = ScheduleEvent {
        header: ring::header(kind::THREAD, absence.pid, time),
        task: absence.task,
        context: absence.context,
        asleep_since: if is_wanted { since } else { ready_since },
        ready_since,
        running_since: time,
        thread: kernel(member!(task, task_id)),
        is_throttled: absence.is_throttled,
        ..Zeroable::zeroed()
    };
    if event.asleep_since + LONG_WAIT > ready_since {
        return ring::send(bytemuck::bytes_of(&event));
    }
    ring::send_filled(|WithNames { event: own, names }| {
        *own = ScheduleEvent { tail_length: size_of::<SleeperNames>() as u64, ..event };
        copy_kernel_string(&mut names.thread, member!(task, task_name));
        (names.waker, names.kernel_functions[0]) = (absence.waker, 0);
        if let Some(sleep) = entry(&KERNEL_SLEEPS, &event.thread).filter(|it| it.since == since) {
            own.call_start = sleep.call_start;
            name_functions(&mut names.kernel_functions, &mut sleep.frames);
        }
    });
}

/// The kernel has its own symbols at hand, which spares the agent some megabytes of them.
#[inline(always)]
fn name_functions(into: &mut [u8], frames: &mut [u64; 10]) {
    let (text, room, format) = (into.as_mut_ptr(), into.len() as u32, FUNCTION_NAMES.as_ptr());
    let size = size_of_val(frames) as u32;
    // SAFETY: the helper writes no more than the slice's length, and reads a frame for each name.
    unsafe { bpf_snprintf(text.cast(), room, format.cast(), frames.as_mut_ptr(), size) };
}
