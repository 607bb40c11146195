//! Safe forms of the kernel's memory and map helpers. A read that faults gives zeroes.

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_NOEXIST,
    helpers::generated::{
        bpf_get_attach_cookie, bpf_ktime_get_boot_ns, bpf_probe_read_kernel,
        bpf_probe_read_kernel_str, bpf_probe_read_user, bpf_probe_read_user_str,
    },
    maps::{HashMap, LruHashMap},
};
use borehole_common::settings::CAST_HELPER;
use bytemuck::Pod;

use crate::settings::setting;

/// Reads a value anew, so that the compiler assumes nothing about it. That keeps the bounds
/// checks that the verifier needs, and lets the verifier merge the paths of a loop.
#[inline(always)]
pub fn fresh<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_boot_ns() }
}

/// The number that the agent gave this probe.
#[inline(always)]
pub fn cookie(probe: &impl EbpfContext) -> u64 {
    // SAFETY: the argument is the running program's own context.
    unsafe { bpf_get_attach_cookie(probe.as_ptr()) }
}

/// After a cast, which costs nothing, the read is one instruction. The helper is three calls deep.
#[inline(always)]
pub fn kernel<T: Pod>(address: u64) -> T {
    let cast_type = setting!(cast_type);
    if size_of::<T>() <= 8 && cast_type != 0 {
        // SAFETY: with the setting, the agent has also made this a call of the kernel's cast. A load
        // through its result gives zeroes if it faults, and any bytes are a valid `T`.
        return unsafe {
            let cast: unsafe extern "C" fn(u64, u64) -> *const T =
                core::mem::transmute(CAST_HELPER as usize);
            cast(address, cast_type).read_volatile()
        };
    }
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the source and always fills the value; any bytes are a valid `T`.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn user<T: Pod>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: as in `kernel`.
    unsafe {
        bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

/// Returns whether the bytes could be read.
#[inline(always)]
pub fn copy_user(into: &mut [u8], address: u64) -> bool {
    // SAFETY: the helper checks the source, and writes no more than the slice's length.
    unsafe { bpf_probe_read_user(into.as_mut_ptr().cast(), into.len() as u32, address as _) == 0 }
}

/// Returns the length with its NUL, or a negative error.
#[inline(always)]
pub fn copy_user_string(into: &mut [u8], address: u64) -> i64 {
    // SAFETY: as in `copy_user`.
    unsafe { bpf_probe_read_user_str(into.as_mut_ptr().cast(), into.len() as u32, address as _) }
}

/// Returns the length with its NUL, or a negative error.
#[inline(always)]
pub fn copy_kernel_string(into: &mut [u8], address: u64) -> i64 {
    // SAFETY: as in `copy_user`.
    unsafe { bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), into.len() as u32, address as _) }
}

/// A copy of a map's value.
#[inline(always)]
pub fn lookup<K, V: Pod>(map: &HashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: RCU keeps the entry's memory until the program ends, and any bytes are a valid `V`.
    map.get_ptr(key).map(|value| unsafe { *value })
}

/// Turns a pointer that the verifier tracks into a plain address, to which any offset may be added.
#[inline(always)]
pub fn as_number(pointer: u64) -> u64 {
    kernel(&raw const pointer as u64)
}

#[inline(always)]
pub fn add_atomically<T: Copy>(counter: &mut T, amount: T) {
    // The BPF target has atomic addition, but `core::sync` does not offer it there.
    #[cfg(target_arch = "bpf")]
    // SAFETY: a reference is valid and aligned.
    unsafe {
        use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
        atomic_xadd::<T, T, { Relaxed }>(counter, amount)
    };
    let _ = (counter, amount);
}

#[inline(always)]
pub fn entry<K, V: Pod>(table: &LruHashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: such a table's memory lives as long as the map, and any bytes are a valid `V`.
    table.get_ptr_mut(key).map(|entry| unsafe { &mut *entry })
}

/// A new one is all zeroes.
#[inline(always)]
pub fn entry_or_new<K, V: Pod>(table: &LruHashMap<K, V>, key: &K) -> Option<&'static mut V> {
    entry(table, key).or_else(|| {
        let _ = table.insert(key, crate::calls::blank::<V>()?, BPF_NOEXIST.into());
        entry(table, key)
    })
}
