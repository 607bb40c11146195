//! Finds out whether attaching or removing a uprobe could wait for a process that hangs.
//!
//! For each uprobe, the kernel takes `dup_mmap_sem`, which every `fork()` on the host needs. It then
//! takes the `mmap_lock` of each process that runs the probed program. If one of those holds its lock
//! and waits for a dead mount, no process can fork until the mount is back. The same happens when
//! any process hangs inside `fork()`, since that holds `dup_mmap_sem` too.
//!
//! This iterator writes one byte for each thread that sleeps while its memory is locked. The byte says
//! whether the thread is of one of those two kinds. Nothing else leaves the iterator.

use aya_ebpf::{
    helpers::generated::{bpf_seq_write, bpf_task_pt_regs},
    macros::map,
    maps::LruHashMap,
};
use borehole_common::maps::{MAX_PROCESSES, locked_memory};

use crate::{
    memory::{as_number, entry, entry_or_new, kernel},
    processes::is_selected,
    settings::{member, setting},
    threads::UNINTERRUPTIBLE,
};

/// The `struct inode` of each program that a selected process runs.
#[map]
static SERVER_PROGRAMS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(MAX_PROCESSES, 0);

/// `struct bpf_iter__task`.
#[repr(C)]
struct TaskContext {
    /// It starts with the `struct seq_file` to write to.
    meta: *const *mut core::ffi::c_void,
    /// Null after the last task.
    task: *mut core::ffi::c_void,
}

// SAFETY: no other symbol has this name, and the loader takes the section for a task iterator.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn memory_locks(context: &TaskContext) -> i32 {
    let pointer = crate::memory::fresh(&context.task);
    if pointer.is_null() {
        return 0;
    }
    let task = as_number(pointer as u64);
    let memory: u64 = kernel(member!(task, task_memory));
    if memory == 0 {
        return 0;
    }
    let program: u64 =
        kernel(member!(kernel::<u64>(member!(memory, memory_executable)), file_inode));
    if is_selected(task) {
        entry_or_new(&SERVER_PROGRAMS, &program);
    }
    let is_asleep = kernel::<u32>(member!(task, task_state)) & UNINTERRUPTIBLE != 0;
    if !is_asleep || kernel::<u64>(member!(memory, memory_lock)) == 0 {
        return 0;
    }
    // SAFETY: the argument is the iterator's task.
    let registers = as_number(unsafe { bpf_task_pt_regs(pointer.cast()) } as u64);
    let number = u64::from(kernel::<u32>(registers + setting!(registers.call_number)));
    let forks = [0, 1, 2].into_iter().any(|index| number == setting!(fork_numbers[index]));
    let blocks = forks || entry(&SERVER_PROGRAMS, &program).is_some();
    let byte = [if blocks { locked_memory::BLOCKS } else { locked_memory::MAY_BLOCK }];
    // SAFETY: the kernel has passed a valid context, and the helper reads the one byte.
    unsafe { bpf_seq_write(context.meta.read().cast(), byte.as_ptr().cast(), 1) };
    0
}
