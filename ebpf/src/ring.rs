//! The ring that carries events to the agent, and the counters of what could not be carried.

use core::hint::black_box;

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, RingBuf},
};
use borehole_common::{
    events::Header,
    maps::{RING_BYTES, WAKE_BYTES, loss},
};
use bytemuck::Pod;

use crate::memory::{add_atomically, fresh};

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(loss::COUNT, 0);

/// 1 from a wake-up until the ring is next found nearly empty.
#[map]
static HAS_WOKEN: Array<u64> = Array::with_max_entries(1, 0);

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

/// A wake-up costs the traced process, so the agent reads on a timer, and is woken once when the
/// ring is filling. It does not sleep again before it has caught up.
#[inline(always)]
pub fn wake_flags() -> u64 {
    let Some(has_woken) = HAS_WOKEN.get_ptr_mut(0) else { return 0 };
    // Without branches, which the verifier would walk at every place that sends.
    let filling = u64::from(WAKE_BYTES).wrapping_sub(EVENTS.query(BPF_RB_AVAIL_DATA.into())) >> 63;
    // SAFETY: an array's entry lives as long as the map. A race wakes the agent twice, or leaves it to its timer.
    let wakes = unsafe { black_box(filling & !has_woken.replace(filling)) };
    const { assert!(BPF_RB_NO_WAKEUP + 1 == BPF_RB_FORCE_WAKEUP) };
    u64::from(BPF_RB_NO_WAKEUP) + wakes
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

/// Sends a record that is too large for the stack. `fill` finds it with any bytes in it.
#[inline(always)]
pub fn send_filled<T: Pod>(fill: impl FnOnce(&mut T)) {
    let Some(mut entry) = EVENTS.reserve::<T>(0) else { return count_loss(loss::RING_FULL) };
    // SAFETY: the ring's memory is initialised, and any bytes are a valid `T`.
    fill(unsafe { entry.assume_init_mut() });
    entry.submit(wake_flags());
}
