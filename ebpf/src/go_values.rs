//! Reads arguments and connections of a Go program at a probe.

use aya_ebpf::{macros::map, maps::HashMap};
use borehole_common::maps::{GoLayout, MAX_PROCESSES};

use crate::{
    memory::{kernel, user},
    settings::setting,
};

/// How many wrappers may lie around a TCP connection.
const MAX_WRAPPING_DEPTH: usize = 5;

#[map]
static GO_LAYOUTS: HashMap<u32, GoLayout> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[inline(always)]
pub fn layout_of(pid: u32) -> Option<&'static GoLayout> {
    // SAFETY: RCU keeps the entry's memory until the program ends, and it is plain numbers.
    GO_LAYOUTS.get_ptr(pid).map(|layout| unsafe { &*layout })
}

/// A word of the arguments at an entry, or of the results at a return.
#[inline(always)]
pub fn argument(registers: u64, index: usize) -> u64 {
    kernel(registers + setting!(registers.go_arguments[index]))
}

#[inline(always)]
pub fn words(registers: u64) -> [u64; 2] {
    [argument(registers, 0), argument(registers, 1)]
}

#[inline(always)]
pub fn field(object: u64, offset: u32) -> u64 {
    user(object + u64::from(offset))
}

/// The descriptor under the `net.Conn` at `address`. Wrappers, `tls.Conn` among them, keep the
/// connection that they wrap in their first field.
#[inline(never)]
pub fn descriptor_under(layout: &GoLayout, mut address: u64) -> i64 {
    for _ in 0..MAX_WRAPPING_DEPTH {
        let [table, value]: [u64; 2] = user(address);
        if table != 0 && user::<u64>(table + 8) == layout.tcp_connection_type {
            return user(user::<u64>(value) + u64::from(layout.descriptor));
        }
        address = value;
    }
    -1
}
