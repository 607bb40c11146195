//! Many uprobes in one link. Removing a link waits for the kernel's grace periods, about 70 ms,
//! and links of one uprobe wait in turn. aya can make the other kind only from 0.15 on.

use std::{
    collections::HashMap,
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object,
    generated::{
        bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_cmd, bpf_prog_type::BPF_PROG_TYPE_KPROBE,
    },
};

use super::bpf_syscall::bpf;

/// The start of `bpf_attr`, for `BPF_PROG_LOAD`.
#[repr(C)]
#[derive(Default)]
struct Load {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    unused: [u32; 6],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// The start of `bpf_attr`, for `BPF_LINK_CREATE`.
#[repr(C)]
#[derive(Default)]
struct Link {
    program: u32,
    target: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    counter_offsets: u64,
    cookies: u64,
    count: u32,
    uprobe_flags: u32,
    pid: i32,
    padding: u32,
}

/// Loads the named programs for such links, with the maps that `loaded` still has.
pub fn load(
    bytes: &[u8],
    loaded: &Ebpf,
    names: &[&'static str],
) -> Option<HashMap<&'static str, OwnedFd>> {
    let mut object = Object::parse(bytes).ok()?;
    let (maps, sections) = (
        std::mem::take(&mut object.maps),
        object.functions.keys().map(|(section, _)| *section).collect(),
    );
    let descriptors = maps.iter().filter_map(|(name, map)| match loaded.map(name)? {
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::ProgramArray(data)
        | Map::RingBuf(data) => Some((name.as_str(), data.fd().as_fd().as_raw_fd(), map)),
        _ => None,
    });
    object
        .relocate_maps(descriptors, &sections)
        .and_then(|()| object.relocate_calls(&sections))
        .ok()?;
    let load = |name: &&'static str| {
        let program = object.programs.get(*name)?;
        let instructions = &object.functions.get(&program.function_key())?.instructions;
        Some((*name, load_program(name, instructions, &program.license).ok()?))
    };
    names.iter().map(load).collect()
}

/// `I` is one instruction of 8 bytes.
fn load_program<I>(name: &str, instructions: &[I], license: &CStr) -> io::Result<OwnedFd> {
    const { assert!(size_of::<I>() == 8) };
    let mut load = Load {
        program_type: BPF_PROG_TYPE_KPROBE as u32,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: license.as_ptr() as u64,
        attach_type: BPF_TRACE_UPROBE_MULTI as u32,
        ..Load::default()
    };
    load.name[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    // SAFETY: the instructions and the licence outlive the call.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &load) }
}

/// Whether the kernel has these links, and probes every thread of a process through them.
///
/// It asks with an empty program. A real one would tie its program array to this kind of link,
/// and the same array could then not be used by the programs for single uprobes.
pub fn is_supported() -> bool {
    const RETURN_ZERO: [u64; 2] = [0xb7, 0x95];
    let Ok(program) = load_program("link_check", &RETURN_ZERO, c"GPL") else { return false };
    // A kernel that has these links refuses a directory as no file. The fix for threads also made
    // it refuse a negative pid before it looks at the path.
    let refusal =
        |pid| attach(&program, c"/", pid, &[(0, 0)]).err().and_then(|error| error.raw_os_error());
    [0, -1].map(refusal) == [Some(libc::EBADF), Some(libc::EINVAL)]
}

/// `points` are file offsets with their cookies.
pub fn attach(
    program: &OwnedFd,
    path: &CStr,
    pid: i32,
    points: &[(u64, u64)],
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<_>, Vec<_>) = points.iter().copied().unzip();
    let link = Link {
        program: program.as_raw_fd() as u32,
        attach_type: BPF_TRACE_UPROBE_MULTI as u32,
        path: path.as_ptr() as u64,
        offsets: offsets.as_ptr() as u64,
        cookies: cookies.as_ptr() as u64,
        count: points.len() as u32,
        pid,
        ..Link::default()
    };
    // SAFETY: the path and both arrays outlive the call, and the arrays have `count` items.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &link) }
}
