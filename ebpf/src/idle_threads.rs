//! Threads that are known not to be in a noted call, so that their exits need no hash lookup.
//! Threads can share a slot. One that has lost it is only looked up again.

use aya_ebpf::{macros::map, maps::Array};

use crate::memory::fresh;

const SLOTS: u32 = 2048;

/// A cache line each, since neighbouring threads run on other CPUs.
#[map]
static IDLE_THREADS: Array<[u32; 16]> = Array::with_max_entries(SLOTS, 0);

#[inline(always)]
pub fn is_idle(thread: u32) -> bool {
    IDLE_THREADS.get(thread % SLOTS).is_some_and(|[owner, ..]| fresh(owner) == thread)
}

#[inline(always)]
fn give_slot(thread: u32, owner: u32) {
    if let Some(slot) = IDLE_THREADS.get_ptr_mut(thread % SLOTS) {
        // SAFETY: an array's entry lives as long as the map, and one word is written whole.
        unsafe { slot.cast::<u32>().write_volatile(owner) };
    }
}

#[inline(always)]
pub fn mark_idle(thread: u32) {
    give_slot(thread, thread);
}

#[inline(always)]
pub fn wake(thread: u32) {
    give_slot(thread, 0);
}
