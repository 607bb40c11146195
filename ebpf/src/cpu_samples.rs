//! Reports where a selected process is running when a CPU's timer fires.

use aya_ebpf::{macros::perf_event, programs::PerfEventContext};
use borehole_common::events::{CpuSampleEvent, kind};

use crate::{
    go_values::layout_of,
    memory::{now, user},
    processes::{selected, user_registers},
    ring, stacks, tasks,
};

// It can interrupt any other program, so it must not use their workspace.
#[perf_event]
fn cpu_sample(_: PerfEventContext) -> u32 {
    let Some((pid, process)) = selected() else { return 0 };
    let task = tasks::current(pid, &process, user_registers());
    let parent_goid = match layout_of(pid).map(|layout| layout.g_parent_goid) {
        Some(offset @ 1..) if task.goid != 0 => user(task.slot + u64::from(offset)),
        _ => 0,
    };
    ring::send_filled(|event: &mut CpuSampleEvent| {
        event.header = ring::header(kind::CPU_SAMPLE, pid, now());
        (event.task, event.parent_goid) = (task, parent_goid);
        // Only Go is sure to keep frame pointers.
        let [address, frame] = stacks::innermost();
        let frame = if process.g_goid == 0 { 0 } else { frame };
        event.stack_length = stacks::chain(address, frame, &mut event.stack);
    });
    0
}
