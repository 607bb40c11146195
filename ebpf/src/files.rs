//! Reports a finished file call, with the paths that it used and the stack that made it.

use aya_ebpf::EbpfContext;
use borehole_common::{
    events::{CALL_FRAMES, FileEvent, kind},
    maps::{Call, wants},
    policy::DETAILED,
    settings::NO_ARGUMENT,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::{Workspace, argument},
    descriptors::{Descriptor, classify, file_of},
    memory::{copy_kernel_string, copy_user_string, fresh, kernel},
    processes::current_task_struct,
    ring,
    settings::{member, setting, shape_of},
    steps::steps,
};

/// Room for both paths of a call.
const PATHS: usize = 4096;
const MAX_ARGUMENT_LENGTH: usize = 2048;
const MAX_NAME_LENGTH: usize = 256;
const MAX_PATH_DEPTH: usize = 64;
const AT_FDCWD: i32 = -100;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    event: FileEvent,
    // The verifier wants room for the largest copy at the largest offset.
    data: [u8; PATHS + MAX_ARGUMENT_LENGTH],
    used: u64,
}

impl Record {
    #[inline(always)]
    fn room<const SIZE: usize>(&mut self) -> &mut [u8] {
        let at = fresh(&self.used) as usize % PATHS;
        &mut self.data[at..at + SIZE]
    }

    /// Keeps the bytes just copied into `room`, if the copy worked and they fit.
    #[inline(always)]
    fn keep(&mut self, length: i64) -> bool {
        let used = fresh(&self.used).wrapping_add(length as u64);
        let fits = length > 0 && used < PATHS as u64;
        if fits {
            self.used = used;
        }
        fits
    }
}

#[inline(never)]
pub fn name_operands(call: &Call, record: &mut Record) {
    record.used = 0;
    record.event.cut_paths = 0;
    for index in 0..2 {
        let before = fresh(&record.used);
        if fresh(&call.files) & (1 << index) != 0 && !name_operand(call, record, index) {
            record.event.cut_paths |= 1 << index;
        }
        record.event.path_lengths[index] = (fresh(&record.used) - before) as u32;
    }
}

/// Returns whether the path is whole.
#[inline(never)]
fn name_operand(call: &Call, record: &mut Record, index: usize) -> bool {
    let operands = shape_of(call.number.into()).operands;
    let operand = if index == 0 { operands[0] } else { operands[1] };
    let descriptor = argument(call, operand.descriptor);
    let filesystem: u64 = kernel(member!(current_task_struct(), task_fs));
    let mut from = member!(filesystem, fs_pwd);
    if operand.path != NO_ARGUMENT {
        let room = record.room::<MAX_ARGUMENT_LENGTH>();
        let length = copy_user_string(room, argument(call, operand.path));
        let absolute = room[0] == b'/';
        if !record.keep(length) || length == MAX_ARGUMENT_LENGTH as i64 {
            return false;
        }
        if absolute {
            return true;
        }
    }
    if operand.descriptor != NO_ARGUMENT && descriptor as i32 != AT_FDCWD {
        if operand.path != NO_ARGUMENT && !matches!(classify(descriptor), Descriptor::File { .. }) {
            return false;
        }
        from = member!(if call.file != 0 { call.file } else { file_of(descriptor) }, file_path);
    }
    climb(record, from, member!(filesystem, fs_root))
}

/// Appends the names from the `struct path` at `from` up to the one at `root`.
#[inline(never)]
fn climb(record: &mut Record, from: u64, root: u64) -> bool {
    let root_dentry: u64 = kernel(member!(root, path_dentry));
    let root_mount: u64 = kernel(member!(root, path_mnt));
    let mut dentry: u64 = kernel(member!(from, path_dentry));
    let mut vfsmount: u64 = kernel(member!(from, path_mnt));
    for _ in steps(MAX_PATH_DEPTH) {
        if (dentry ^ root_dentry) | (vfsmount ^ root_mount) == 0 {
            return true;
        }
        if dentry == kernel(member!(vfsmount, vfsmount_root)) {
            let mount = vfsmount - setting!(offsets.mount_mnt);
            let parent: u64 = kernel(member!(mount, mount_parent));
            if parent == mount {
                return true;
            }
            dentry = kernel(member!(mount, mount_mountpoint));
            vfsmount = member!(parent, mount_mnt);
            continue;
        }
        let name: u64 = kernel(member!(dentry, dentry_name));
        let length = copy_kernel_string(record.room::<MAX_NAME_LENGTH>(), name);
        let parent: u64 = kernel(member!(dentry, dentry_parent));
        if !record.keep(length) || parent == dentry {
            return false;
        }
        dentry = parent;
    }
    false
}

#[inline(never)]
pub fn finish(context: &impl EbpfContext, call: &Call, workspace: &mut Workspace) {
    let (record, walk) = (&mut workspace.file, &mut workspace.walk);
    let frames = record.room::<{ CALL_FRAMES * 8 }>().as_chunks_mut().0.first_chunk_mut();
    record.event.stack_length = match frames {
        Some(frames) if call.wants & wants::STACKS != 0 => {
            walk.take::<CALL_FRAMES>(context, call.task.slot, frames)
        }
        _ => 0,
    };
    let event = &mut record.event;
    event.header = ring::header(kind::FILE, call.pid, call.end);
    event.task = call.task;
    event.context = call.context;
    event.start = call.start;
    event.result = call.result;
    event.position = call.position;
    event.thread = call.thread;
    event.number = call.number;
    event.bios = if call.context.sampling & DETAILED != 0 { call.bios } else { 0 };
    let tail = fresh(&record.used) as usize % PATHS + fresh(&event.stack_length) as usize % 1024;
    ring::send(&bytemuck::bytes_of(record)[..size_of::<FileEvent>() + tail]);
}
