//! Adds up the calls of requests that are not reported in detail, in case one turns out slow.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::LruHashMap};
use borehole_common::{
    maps::Call,
    policy::{OTHERS, Total, Totals},
};

use crate::{
    calls::blank,
    memory::{add_atomically, fresh},
};

// Keyed by the request's sampling decision. The agent reads a slow request's entry while it is still recent.
#[map]
static TOTALS: LruHashMap<u64, Totals> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
pub fn add(call: &Call, nanoseconds: u64, bytes: u64) -> Option<()> {
    let key = call.context.sampling;
    let totals = match TOTALS.get_ptr_mut(key) {
        Some(totals) => totals,
        None => {
            let _ = TOTALS.insert(key, blank::<Totals>()?, BPF_NOEXIST.into());
            TOTALS.get_ptr_mut(key)?
        }
    };
    // SAFETY: RCU keeps the entry's memory until the program ends, and the sums are atomic.
    let totals = unsafe { &mut *totals };
    add_to(&mut totals.by_call, call.number + 1, nanoseconds, bytes);
    if call.device != 0 {
        add_to(&mut totals.by_device, call.device.saturating_add(1), nanoseconds, bytes);
    }
    Some(())
}

/// Two CPUs can take one free slot at once, which files one call under the other's key.
#[inline(never)]
fn add_to(table: &mut [Total; 20], key: u32, nanoseconds: u64, bytes: u64) {
    let [slots @ .., last] = table;
    let total = match slots.iter_mut().find(|slot| [0, key].contains(&fresh(&slot.key))) {
        Some(slot) => {
            slot.key = key;
            slot
        }
        None => {
            last.key = OTHERS;
            last
        }
    };
    add_atomically(&mut total.count, 1);
    add_atomically(&mut total.nanoseconds, nanoseconds);
    add_atomically(&mut total.bytes, bytes);
}
