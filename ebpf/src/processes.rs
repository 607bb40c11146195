//! Which processes are selected. The agent adds them; they leave on exit or exec, so that a
//! reused pid or a new program is never traced by mistake.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, generated::bpf_get_current_task},
    macros::{btf_tracepoint, map},
    maps::HashMap,
    programs::BtfTracePointContext,
};
use aya_log_ebpf::debug;
use borehole_common::maps::{MAX_PROCESSES, Process};

use crate::{
    calls,
    memory::{kernel, lookup},
    settings::{member, setting},
    tasks,
};

const MAX_NAMESPACE_DEPTH: u64 = 32;

#[map]
static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[inline(always)]
pub fn current_task_struct() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
pub fn current_thread() -> u32 {
    bpf_get_current_pid_tgid() as u32
}

#[inline(always)]
pub fn selected() -> Option<(u32, Process)> {
    let pid = match setting!(pid_namespace) {
        0 => (bpf_get_current_pid_tgid() >> 32) as u32,
        namespace => pid_in(namespace),
    };
    Some((pid, lookup(&PROCESSES, &pid)?))
}

/// The current process's id in an enclosing PID namespace, or 0 when it is outside that one.
#[inline(never)]
fn pid_in(namespace: u64) -> u32 {
    let leader: u64 = kernel(member!(current_task_struct(), task_group_leader));
    let pid: u64 = kernel(member!(leader, task_thread_pid));
    let deepest: u32 = kernel(member!(pid, pid_level));
    for level in 1..=MAX_NAMESPACE_DEPTH {
        if level > deepest.into() {
            break;
        }
        let number = member!(pid, pid_numbers) + level * setting!(offsets.upid_size);
        let owner: u64 = kernel(member!(number, upid_ns));
        if u64::from(kernel::<u32>(member!(owner, pid_namespace_inum))) == namespace {
            return kernel(member!(number, upid_nr));
        }
    }
    0
}

// sched_process_exit(struct task_struct *task, ...), once for each thread
#[btf_tracepoint(function = "sched_process_exit")]
fn sched_process_exit(context: BtfTracePointContext) -> i32 {
    calls::forget_thread();
    let Some((pid, _)) = selected() else { return 0 };
    tasks::forget_thread(pid);
    let signal: u64 = kernel(member!(current_task_struct(), task_signal));
    if kernel::<u32>(member!(signal, signal_live)) == 0 && PROCESSES.remove(pid).is_ok() {
        debug!(&context, "process {} exited", pid);
    }
    0
}

// sched_process_exec(struct task_struct *task, pid_t old_pid, struct linux_binprm *)
#[btf_tracepoint(function = "sched_process_exec")]
fn sched_process_exec(context: BtfTracePointContext) -> i32 {
    let Some((pid, _)) = selected() else { return 0 };
    // A thread that calls exec takes the leader's id, so its own would never be seen to exit.
    calls::forget(context.arg::<u32>(1));
    if PROCESSES.remove(pid).is_ok() {
        debug!(&context, "process {} started another program", pid);
    }
    0
}
