//! Keeps uprobe programs on their thread's own kernel stack.
//!
//! From Linux 6.13, a program with a frame of 64 bytes or more gets a private stack, of which there
//! is one for each CPU. A uprobe program can be preempted. The next thread to run it on that CPU
//! would then overwrite the first one's pointers, and the kernel would panic. The verifier gives no
//! private stack to a program that has a tail call, so every uprobe program has one.
//!
//! Tracepoint programs need no guard: the kernel skips a run that would overlap another on its CPU.

use aya_ebpf::{macros::map, maps::ProgramArray, programs::ProbeContext};

use crate::settings::setting;

/// Stays empty, so a tail call into it does nothing.
#[map]
static NO_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Every uprobe program must call this from its entry function.
#[inline(always)]
pub fn forbid_private_stack(probe: &ProbeContext) {
    // The kernels that refuse this tail call are older than private stacks.
    if setting!(has_tail_calls) != 0 {
        // SAFETY: the array is empty, so the call returns.
        unsafe { NO_PROGRAMS.tail_call(probe, 0) };
    }
}
