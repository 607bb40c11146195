//! Follows the tasks of tokio. Each gets an id from one counter, and a thread keeps the id of the
//! task that it runs in a thread-local.

use aya_ebpf::{
    EbpfContext,
    macros::{map, uprobe},
    maps::HashMap,
    programs::ProbeContext,
};
use borehole_common::{
    events::Task,
    maps::{MAX_PROCESSES, TOKIO_CANDIDATES, Tokio},
};

use crate::{
    memory::{cookie, fresh, kernel, now, user},
    preemption::forbid_private_stack,
    processes::{current_task_struct, selected},
    settings::member,
    tasks, tier,
};

/// A thread-local is trusted once it has held this many ever higher ids that the counter gave out.
const MATCHES_NEEDED: u32 = 3;

#[map]
static TOKIO: HashMap<u32, Tokio> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[inline(always)]
fn runtime_of(pid: u32) -> Option<&'static mut Tokio> {
    // SAFETY: the table is preallocated, and its values are plain numbers.
    TOKIO.get_ptr_mut(pid).map(|runtime| unsafe { &mut *runtime })
}

#[inline(always)]
fn thread_local(offset: i64) -> u64 {
    let base: u64 = kernel(member!(current_task_struct(), task_thread_pointer));
    user(base.wrapping_add(offset as u64))
}

#[inline(never)]
fn try_candidate(runtime: &mut Tokio, index: usize) {
    let candidate = &mut runtime.candidates[fresh(&index) % TOKIO_CANDIDATES];
    let id = thread_local(candidate.offset.into());
    if candidate.offset != 0
        && id > candidate.last_id
        && id >= runtime.first_id
        && id <= runtime.last_id
    {
        (candidate.last_id, candidate.matches) = (id, candidate.matches + 1);
        if candidate.matches >= MATCHES_NEEDED {
            runtime.trusted = candidate.offset.into();
        }
    }
}

/// The id of the running task. It is 0 outside a task, and until a thread-local is trusted.
#[inline(never)]
pub fn current_id(pid: u32) -> u64 {
    let Some(runtime) = runtime_of(pid) else { return 0 };
    if runtime.trusted == 0 {
        (0..TOKIO_CANDIDATES).for_each(|index| try_candidate(runtime, index));
    }
    match fresh(&runtime.trusted) {
        0 => 0,
        offset => thread_local(offset),
    }
}

// Just after a task's id has been taken from the counter. The cookie says where in `pt_regs` it is.
#[uprobe]
fn tokio_spawned(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = inherit(&probe);
    0
}

#[inline(always)]
fn inherit(probe: &ProbeContext) -> Option<()> {
    let (pid, _) = tier::on_since().and_then(|_| selected())?;
    let (runtime, id) = (runtime_of(pid)?, kernel(probe.as_ptr() as u64 + (cookie(probe) >> 32)));
    if runtime.trusted == 0 {
        if runtime.last_id == 0 {
            runtime.first_id = id;
        }
        runtime.last_id = id;
    }
    let parent = Some(current_id(pid)).filter(|id| *id != 0)?;
    let mut context = tasks::context_of(pid, &Task::of_tokio(parent));
    (context.connection != 0).then_some(())?;
    if context.branched == 0 {
        context.branched = now();
    }
    tasks::bind(pid, &Task::of_tokio(id), context).map(drop)
}
