//! Borehole's kernel program. It reports what selected processes do with sockets, files and
//! drives, and what they wait for. It knows no protocol, no product and no kernel's layout.
//!
//! It also compiles for the host, so that clippy can check it; `cargo xtask ebpf` builds it for real.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![cfg_attr(
    target_arch = "bpf",
    feature(asm_experimental_arch, core_intrinsics),
    allow(internal_features)
)]

mod arrival;
mod block;
mod calls;
mod conn_state;
mod cpu_samples;
mod descriptors;
mod dialling;
mod disk_errors;
mod dns;
mod drive_users;
mod files;
mod flow;
mod functions;
mod go_sockets;
mod go_values;
mod goroutines;
mod grid;
mod grpc;
mod idle_threads;
mod latency;
mod memory;
mod memory_bio;
mod memory_locks;
mod network;
mod page_faults;
mod preemption;
mod processes;
mod ring;
mod rocksdb;
mod rustls;
mod sampling;
mod settings;
mod socket_tracepoints;
mod sockets;
mod stacks;
mod steps;
mod tasks;
mod threads;
mod tier;
mod tls;
mod tokio;
mod totals;
mod trace_headers;
mod uring;

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses this loop, so a program that can panic never loads.
    loop {}
}

#[cfg(not(target_arch = "bpf"))]
fn main() {}

// SAFETY: no other symbol or section has these names; the loader reads them as a C string.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
