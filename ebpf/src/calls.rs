//! Follows each system call of a selected process from entry to exit, and hands it to
//! `sockets` and `files`.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_NO_PREALLOC,
    macros::{btf_tracepoint, map},
    maps::{Array, HashMap, ProgramArray},
    programs::BtfTracePointContext,
};
use borehole_common::{
    maps::{Call, loss, wants},
    policy::DETAILED,
    settings::{CallShape, FIRST_URING_NUMBER, NO_ARGUMENT, PAGE_FAULT_NUMBER, effect},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    arrival, conn_state,
    descriptors::{Descriptor, classify, file_of, is_socket},
    files, idle_threads, latency,
    memory::{fresh, kernel, now},
    processes::{Ids, current_thread},
    ring, sampling,
    settings::{member, setting, shape_of},
    sockets,
    stacks::Walk,
    tasks, tier, tls, totals,
    trace_headers::Scan,
};

const MAX_THREADS: u32 = 16_384;
/// Results in this range mean that the kernel will run the call again.
const RESTARTS: core::ops::RangeInclusive<i64> = -516..=-512;

/// Where a thread builds its records. A per-CPU buffer would not do: programs can be preempted,
/// and `close` has to keep its path from entry to exit.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Workspace {
    pub file: files::Record,
    pub socket: sockets::Record,
    pub spawn: tasks::Record,
    pub scan: Scan,
    pub walk: Walk,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ThreadMemory {
    workspace: Workspace,
    /// For a probe that reports a socket call by itself. The thread's entry in `CALLS` may be in use.
    scratch: Call,
}

#[map]
static CALLS: HashMap<u32, Call> = HashMap::with_max_entries(MAX_THREADS, BPF_F_NO_PREALLOC);

#[map]
static WORKSPACES: HashMap<u32, ThreadMemory> =
    HashMap::with_max_entries(MAX_THREADS, BPF_F_NO_PREALLOC);

/// Zeroes to start entries from, since they are too large for the stack.
#[map]
static BLANK: Array<ThreadMemory> = Array::with_max_entries(1, 0);

/// Holds `sys_exit_continued`.
#[map]
static CONTINUATION: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[inline(always)]
pub fn blank<V: Pod>() -> Option<&'static V> {
    const { assert!(size_of::<V>() <= size_of::<ThreadMemory>() && align_of::<V>() <= 8) };
    // SAFETY: the blank is large and aligned enough, as asserted, and zeroes are a valid `V`.
    Some(unsafe { &*BLANK.get_ptr(0)?.cast::<V>() })
}

#[inline(always)]
fn entry<V>(table: &HashMap<u32, V>, key: u32) -> Option<&'static mut V> {
    // SAFETY: a thread alone writes or removes its entry, and it runs one program at a time. An
    // operation's entry passes from one thread to the next with the operation.
    table.get_ptr_mut(key).map(|entry| unsafe { &mut *entry })
}

#[inline(always)]
fn entry_or_new<V: Pod>(table: &HashMap<u32, V>, key: u32) -> Option<&'static mut V> {
    if let Some(entry) = entry(table, key) {
        return Some(entry);
    }
    if table.insert(key, blank::<V>()?, 0).is_err() {
        ring::count_loss(loss::THREAD_TABLE_FULL);
    }
    entry(table, key)
}

/// The call of the current thread, or of an operation that it has in hand.
#[inline(always)]
pub fn of(key: u32) -> Option<&'static mut Call> {
    entry(&CALLS, key)
}

#[inline(always)]
pub fn of_or_new(key: u32) -> Option<&'static mut Call> {
    entry_or_new(&CALLS, key)
}

#[inline(always)]
fn workspace_of(thread: u32) -> Option<&'static mut Workspace> {
    entry_or_new(&WORKSPACES, thread).map(|memory| &mut memory.workspace)
}

#[inline(always)]
pub fn workspace() -> Option<&'static mut Workspace> {
    workspace_of(current_thread())
}

/// The current thread's records, for a probe that reports a socket call by itself.
#[inline(always)]
pub fn scratch() -> Option<(&'static mut Call, &'static mut Workspace)> {
    let ThreadMemory { workspace, scratch } = entry_or_new(&WORKSPACES, current_thread())?;
    Some((scratch, workspace))
}

#[inline(always)]
pub fn in_flight() -> Option<&'static mut Call> {
    of(current_thread()).filter(|call| tier::covers(call.start))
}

#[inline(always)]
pub fn forget_thread() {
    if of(current_thread()).is_some() || entry(&WORKSPACES, current_thread()).is_some() {
        forget(current_thread());
    }
}

#[inline(always)]
pub fn forget(thread: u32) {
    let _ = CALLS.remove(thread);
    let _ = WORKSPACES.remove(thread);
}

#[inline(always)]
pub fn argument(call: &Call, index: u8) -> u64 {
    call.arguments[usize::from(index) % 4]
}

// sys_enter(struct pt_regs *registers, long number)
#[btf_tracepoint(function = "sys_enter")]
fn sys_enter(context: BtfTracePointContext) -> i32 {
    let _ = enter(context.arg(0), context.arg(1));
    0
}

// sys_exit(struct pt_regs *registers, long result)
#[btf_tracepoint(function = "sys_exit")]
fn sys_exit(context: BtfTracePointContext) -> i32 {
    let _ = exit(&context);
    0
}

// Not attached. It goes on with a copy that has more steps than one program can be verified for.
#[btf_tracepoint(function = "sys_exit")]
fn sys_exit_continued(context: BtfTracePointContext) -> i32 {
    if let Some(ThreadMemory { workspace, .. }) = entry(&WORKSPACES, current_thread()) {
        sockets::copy(&mut workspace.socket);
        continue_or_flush(&context, &mut workspace.socket);
    }
    0
}

#[inline(always)]
fn continue_or_flush(context: &BtfTracePointContext, record: &mut sockets::Record) {
    if setting!(has_tail_calls) != 0 && record.has_more_to_copy() {
        // SAFETY: nothing here needs dropping. It returns once the kernel's limit is reached.
        unsafe { CONTINUATION.tail_call(context, 0) };
    }
    sockets::flush(record);
}

/// Most calls are of no interest, so the cheapest tests come first.
#[inline(always)]
fn enter(registers: u64, number: u64) -> Option<()> {
    let shape = shape_of(number);
    if number >= PAGE_FAULT_NUMBER.into() || shape.effect == effect::IGNORED {
        return None;
    }
    let ids = Ids::current();
    let (pid, process) = ids.selected()?;
    let mut wants = process.wants;
    // Between slots, only the sockets that have no other probe are read here.
    if tier::on_since().is_none() {
        (wants & wants::SOCKET_TRACEPOINTS == 0).then_some(())?;
        wants &= !wants::FILES;
    }
    let thread = ids.thread();
    if !idle_threads::is_idle(thread) {
        // The exit of its last call was missed, or another thread has taken its slot.
        if let Some(call) = of(thread) {
            call.start = 0;
        }
        idle_threads::mark_idle(thread);
    }
    let (policy, registers) = (sampling::policy()?, crate::memory::as_number(registers));
    let (task, mut context) = match wants & wants::FILES {
        0 if !uses_socket(&shape, registers) => return None,
        _ => tasks::current_with_context(pid, &process, registers),
    };
    context.sampling = sampling::decision_for(policy, &context, pid, wants, now);
    let at_any_rate = policy.slow_call | policy.routine_errors | policy.times_drives;
    let is_wanted = context.sampling & DETAILED | at_any_rate != 0;
    if wants & wants::FILES != 0 && !is_wanted {
        uses_socket(&shape, registers).then_some(())?;
        wants &= !wants::FILES;
    }
    let call = of_or_new(thread)?;
    (call.pid, call.thread, call.wants, call.number) = (pid, thread, wants, number as u32);
    (call.task, call.context) = (task, context);
    begin(call, registers)
}

#[inline(always)]
pub fn in_register(registers: u64, index: u8) -> u64 {
    kernel(registers + setting!(registers.arguments[usize::from(index) % 4]))
}

#[inline(always)]
fn uses_socket(shape: &CallShape, registers: u64) -> bool {
    let is_one = |index: usize| is_socket(in_register(registers, shape.operands[index].descriptor));
    shape.effect != effect::METADATA && (is_one(0) || shape.effect == effect::COPY && is_one(1))
}

#[inline(never)]
fn begin(call: &mut Call, registers: u64) -> Option<()> {
    let shape = &shape_of(call.number.into());
    (call.socket, call.is_plain_text, call.files, call.bios, call.device) = (0, 0, 0, 0, 0);
    call.arguments = [0, 1, 2, 3].map(|index| in_register(registers, index));
    note_operand(call, shape, 0);
    note_operand(call, shape, 1);
    if call.wants & wants::FILES == 0 {
        call.files = 0;
    }
    // A copy to a socket is left out of its drive's histogram: it also waits for the client.
    call.weight = (call.socket == 0).into();
    if call.wants & wants::SOCKET_TRACEPOINTS != 0 {
        call.socket = 0;
    }
    if call.socket != 0 {
        sockets::note_positions(call);
        if call.wants & wants::OPENSSL != 0 {
            tls::note_socket(call);
        }
        if call.sends | call.dialled == 0 {
            arrival::note_before_read(call);
        }
    } else if call.files == 0 {
        return None;
    }
    if call.wants & wants::RPC != 0 {
        call.position = match shape.is_positional {
            0 => kernel(member!(file_of(call.arguments[0]), file_position)),
            _ => call.arguments[3],
        };
    }
    if call.socket != 0 || shape.effect == effect::CLOSE {
        let workspace = workspace_of(call.thread)?;
        if call.socket != 0 {
            sockets::note_endpoints(call, &mut workspace.socket);
        } else {
            files::name_operands(call, &mut workspace.file);
        }
    }
    idle_threads::wake(call.thread);
    call.start = now();
    call.weight *= tier::weight_at(call.start);
    Some(())
}

#[inline(always)]
fn note_operand(call: &mut Call, shape: &CallShape, index: usize) {
    let operand = shape.operands[index];
    if operand.path != NO_ARGUMENT {
        call.files |= 1 << index;
    } else if operand.descriptor != NO_ARGUMENT {
        note_descriptor(call, shape, index, classify(argument(call, operand.descriptor)));
    }
}

#[inline(always)]
pub fn note_descriptor(call: &mut Call, shape: &CallShape, index: usize, descriptor: Descriptor) {
    match descriptor {
        Descriptor::File { device } => {
            call.files |= 1 << index;
            call.device = device;
        }
        Descriptor::Connection { socket, inode, blocks, dialled }
            if shape.effect != effect::METADATA
                && (!dialled || call.wants & wants::RPC != 0 || conn_state::is_followed(inode)) =>
        {
            call.socket = socket;
            call.connection = inode;
            call.blocks = blocks.into();
            call.dialled = dialled.into();
            call.sends = (shape.effect == effect::WRITE || index == 1).into();
        }
        _ => {}
    }
}

#[inline(always)]
fn exit(context: &BtfTracePointContext) -> Option<()> {
    let thread = current_thread();
    if idle_threads::is_idle(thread) {
        return None;
    }
    idle_threads::mark_idle(thread);
    let call = of(thread)?;
    call.issuing_start = 0;
    if !tier::covers(call.start) {
        call.files = 0;
        if call.start == 0 || call.socket == 0 {
            call.start = 0;
            return None;
        }
    }
    (call.end, call.result) = (now(), context.arg(1));
    let registers = crate::memory::as_number(context.arg(0));
    // A different number means that the exit of the noted call was missed.
    let same_call = kernel::<u32>(registers + setting!(registers.call_number)) == call.number;
    if same_call
        && !RESTARTS.contains(&fresh(&call.result))
        && let Some(workspace) = workspace_of(thread)
    {
        if call.files != 0 {
            sockets::report_content(call, &mut workspace.socket);
            finish_file(context, call, workspace);
        }
        if call.socket != 0 {
            sockets::finish(call, workspace);
            call.start = 0;
            continue_or_flush(context, &mut workspace.socket);
        } else {
            latency::count(call);
        }
    }
    call.start = 0;
    Some(())
}

#[inline(never)]
pub fn finish_file(context: &impl EbpfContext, call: &mut Call, workspace: &mut Workspace) {
    if call.files == 0 || is_left_out(call) {
        return;
    }
    if shape_of(call.number.into()).effect != effect::CLOSE {
        files::name_operands(call, &mut workspace.file);
    }
    files::finish(context, call, workspace);
}

/// Whether a finished file call goes unreported, in which case it is added to its request's totals.
#[inline(never)]
fn is_left_out(call: &mut Call) -> bool {
    let (nanoseconds, result) = (call.end - call.start, call.result);
    let Some(policy) = sampling::policy() else { return false };
    if call.context.sampling & DETAILED != 0 || sampling::stands_out(policy, nanoseconds, result) {
        return false;
    }
    if policy.slow_call != 0 && call.context.connection != 0 {
        note_opened(call);
        let moves_bytes = shape_of(call.number.into()).effect != effect::METADATA;
        totals::add(call, nanoseconds, if moves_bytes { result.max(0) as u64 } else { 0 });
    }
    true
}

/// The file system of an `open` is known only from its result. An operation's is known already.
#[inline(always)]
pub fn note_opened(call: &mut Call) {
    if shape_of(call.number.into()).opens != 0
        && call.number < FIRST_URING_NUMBER
        && let Descriptor::File { device } = classify(call.result as u64)
    {
        call.device = device;
    }
}
