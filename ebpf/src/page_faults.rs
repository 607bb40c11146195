//! Reports a page fault that had to read a shared mapping of a file, as if it were a file call.
//! A program's own code is mapped privately, and is left out.

use aya_ebpf::{
    macros::{btf_tracepoint, map, perf_event},
    maps::LruHashMap,
    programs::{BtfTracePointContext, PerfEventContext},
};
use borehole_common::{
    maps::{Call, wants},
    settings::PAGE_FAULT_NUMBER,
};

use crate::{
    calls, latency,
    memory::{as_number, entry, entry_or_new, kernel, now},
    processes::{Ids, current_task_struct, current_thread, user_registers},
    sampling,
    settings::{member, setting},
    tasks, tier,
};

const VM_MAYSHARE: u64 = 0x80;

/// Each thread's last fault. Its `position` is the number of faults that the thread had finished.
#[map]
static FAULTS: LruHashMap<u32, Call> = LruHashMap::with_max_entries(1024, 0);

#[inline(always)]
fn finished_faults() -> u64 {
    let task = current_task_struct();
    kernel::<u64>(member!(task, task_minor_faults))
        + kernel::<u64>(member!(task, task_major_faults))
}

/// The current thread's last fault, if the thread has finished this many since it began.
#[inline(always)]
fn last_fault(finished_since: u64) -> Option<&'static mut Call> {
    entry(&FAULTS, &current_thread())
        .filter(|it| tier::covers(it.start) && it.position + finished_since == finished_faults())
}

#[inline(always)]
pub fn in_flight() -> Option<&'static mut Call> {
    last_fault(0)
}

// mm_filemap_fault(struct address_space *mapping, pgoff_t index). One fault can pass it many times.
#[btf_tracepoint(function = "mm_filemap_fault")]
fn mm_filemap_fault(context: BtfTracePointContext) -> i32 {
    let _ = begin(&context);
    0
}

#[inline(always)]
fn begin(context: &BtfTracePointContext) -> Option<()> {
    let ids = Ids::current();
    let (pid, process) = ids.selected().filter(|(_, it)| it.wants & wants::FILES != 0)?;
    let root: u64 = kernel(member!(as_number(context.arg(0)), mapping_areas));
    let area = root.wrapping_sub(setting!(offsets.area_in_mapping));
    let memory: u64 = kernel(member!(current_task_struct(), task_memory));
    // Another process can know the file by another path. A fault inside a file call is part of that call.
    if kernel::<u64>(member!(area, area_flags)) & VM_MAYSHARE == 0
        || kernel::<u64>(member!(area, area_memory)) != memory
        || in_flight().is_some()
        || calls::in_flight().is_some_and(|call| call.files != 0)
    {
        return None;
    }
    let call = entry_or_new(&FAULTS, &ids.thread())?;
    (call.pid, call.thread, call.wants) = (pid, ids.thread(), process.wants);
    (call.task, call.context) = tasks::current_with_context(pid, &process, user_registers());
    call.context.sampling =
        sampling::decision_for(sampling::policy()?, &call.context, pid, process.wants, now);
    call.file = kernel(member!(area, area_file));
    let inode: u64 = kernel(member!(call.file, file_inode));
    call.device = kernel(member!(kernel::<u64>(member!(inode, inode_sb)), super_block_dev));
    (call.number, call.files, call.bios) = (PAGE_FAULT_NUMBER, 1, 0);
    (call.position, call.start) = (finished_faults(), now());
    call.weight = tier::weight_at(call.start);
    Some(())
}

// The software event for a major fault, which comes once the kernel has counted the fault
#[perf_event]
fn major_fault(context: PerfEventContext) -> u32 {
    if let Some(call) = last_fault(1)
        && let Some(workspace) = calls::workspace()
    {
        call.end = now();
        calls::finish_file(&context, call, workspace);
        latency::count(call);
        call.start = 0;
    }
    0
}
