//! Loads the kernel program, tells it which processes to watch, and reads its events.
//! It knows nothing of protocols or traces.

mod bpf_syscall;
mod btf;
mod coverage;
mod drive_users;
mod fork_guard;
mod insn_patch;
mod latency;
mod layout;
mod links;
mod map_sizes;
mod perf_events;
mod probes;
mod reader;
mod switcher;
mod uprobe_multi;
mod uprobes;
pub mod waker;

pub use coverage::Coverage;
pub use drive_users::DriveChoice;
pub use fork_guard::await_safe_exit;
pub use latency::DriveTime;
pub use probes::Probes;
pub use reader::Reader;
pub use switcher::Switcher;

/// Lets aya move plain data in and out of the kernel.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Plain<T>(T);

// SAFETY: `bytemuck::Pod` promises all that aya needs: no padding, and any bytes are valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// Takes a map that the compiled program is known to have.
fn take_map<M: TryFrom<aya::maps::Map>>(program: &mut aya::Ebpf, name: &str) -> M {
    let map = program.take_map(name).and_then(|map| map.try_into().ok());
    map.unwrap_or_else(|| panic!("the kernel program's map {name} does not match the agent"))
}

/// A program that the compiled object is known to have.
fn program_named<'a, P>(object: &'a mut aya::Ebpf, name: &str) -> &'a mut P
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program>,
{
    let found = object.program_mut(name).and_then(|program| program.try_into().ok());
    found.unwrap_or_else(|| panic!("the kernel program {name} does not match the agent"))
}
