//! What the kernel program says of a task's time off and on a CPU.

use borehole_common::events::{ScheduleEvent, SleeperNames, kind};

use super::{CallId, Context, Stack, Task, decode::split, text_in};
use crate::time::KernelTime;

/// How the names begin of the kernel's functions that only pass a wait on, or trace it.
const PLUMBING: [&str; 14] = [
    "0x",
    "bpf_",
    "traceiter",
    "schedule",
    "io_schedule",
    "preempt_",
    "wait_for_",
    "down",
    "rwsem_",
    "mutex_",
    "bit_wait",
    "wait_on_bit",
    "out_of_line_",
    "blk_wait_io",
];

/// The task has slept, then waited for a CPU, and then run until the event's time.
pub struct Schedule<'a> {
    pub task: Task,
    pub context: Context,
    /// All three are 0 for a goroutine that has run since before it was given its work.
    pub asleep_since: KernelTime,
    pub ready_since: KernelTime,
    pub running_since: KernelTime,
    /// Where a goroutine has slept for long.
    pub stack: Stack<'a>,
    /// Absent when Go's scheduler is meant, and not the kernel's.
    pub thread: Option<Thread>,
}

#[derive(Default)]
pub struct Thread {
    pub is_throttled: bool,
    /// The rest are known of a long sleep only.
    pub call: Option<CallId>,
    pub name: Option<String>,
    pub waker: Option<String>,
    pub kernel_function: Option<String>,
}

pub(super) fn decode(record: &[u8]) -> Option<Schedule<'_>> {
    let (event, tail) = split::<ScheduleEvent>(record)?;
    let tail = tail.get(..usize::try_from(event.tail_length).ok()?)?;
    let thread = (event.header.kind == kind::THREAD).then(|| {
        let bare = Thread { is_throttled: event.is_throttled != 0, ..Thread::default() };
        let Some((names, _)) = split::<SleeperNames>(tail) else { return bare };
        let call = CallId { thread: event.thread, start: KernelTime(event.call_start) };
        Thread {
            call: Some(call).filter(|_| event.call_start != 0),
            name: Some(text_in(&names.thread)),
            waker: Some(text_in(&names.waker)).filter(|name| !name.is_empty()),
            kernel_function: telling_function(&text_in(&names.kernel_functions)),
            ..bare
        }
    });
    Some(Schedule {
        task: event.task,
        context: event.context,
        asleep_since: KernelTime(event.asleep_since),
        ready_since: KernelTime(event.ready_since),
        running_since: KernelTime(event.running_since),
        stack: Stack(if thread.is_some() { &[] } else { tail.as_chunks().0 }),
        thread,
    })
}

/// A module's name follows its function's in brackets, and the compiler adds suffixes.
fn telling_function(names: &str) -> Option<String> {
    let tells = |name: &&str| {
        let name = name.trim_start_matches('_');
        !name.is_empty()
            && !name.starts_with('[')
            && !PLUMBING.iter().any(|it| name.starts_with(it))
    };
    Some(names.split(' ').find(tells)?.split('.').next()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_is_named_by_the_first_function_that_says_what_it_is_for() {
        let names = [
            "__traceiter_sched_switch __schedule schedule xlog_wait_on_iclog.isra.0 [xfs] vfs_fsync",
            "__schedule io_schedule_timeout wait_for_completion_io submit_bio_wait 0x0",
            "schedule 0x0 0x0",
            "",
        ];
        let found = names.map(|names| telling_function(names).unwrap_or_default());
        assert_eq!(found, ["xlog_wait_on_iclog", "submit_bio_wait", "", ""]);
    }
}
