//! The ring that carries events to the agent, and the counters of what could not be carried.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, RingBuf},
};
use borehole_common::{
    events::Header,
    maps::{RING_BYTES, loss},
};

use crate::memory::{add_atomically, fresh};

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(loss::COUNT, 0);

#[inline(always)]
pub fn count_loss(index: u32) {
    if let Some(counter) = LOSSES.get_ptr_mut(index) {
        // SAFETY: an array's entry lives as long as the map, and is only added to atomically.
        add_atomically(unsafe { &mut *counter }, 1);
    }
}

#[inline(always)]
pub fn header(kind: u32, pid: u32, time: u64) -> Header {
    Header { kind, pid, time, ring_losses: LOSSES.get(loss::RING_FULL).map_or(0, fresh) }
}

/// A wake-up costs the traced process, so the agent reads on a timer unless the ring is filling.
#[inline(always)]
pub fn wake_flags() -> u64 {
    let filling = EVENTS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(RING_BYTES / 8);
    if filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
}

/// Bulk copies give way, so that the other events still fit.
#[inline(always)]
pub fn is_crowded() -> bool {
    EVENTS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(RING_BYTES / 8 * 7)
}

#[inline(always)]
pub fn send(record: &[u8]) {
    if EVENTS.output::<[u8]>(record, wake_flags()).is_err() {
        count_loss(loss::RING_FULL);
    }
}
