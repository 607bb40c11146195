//! Counts block requests by the name of the process that queues them, on the disks that the agent
//! lists. Nothing else is read of a process that is not selected.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{btf_tracepoint, map},
    maps::HashMap,
    programs::BtfTracePointContext,
};
use borehole_common::maps::{DiskName, DriveUser, Usage, loss, user_kind};
use bytemuck::Zeroable;

use crate::{
    block::copy_disk_name,
    memory::{add_atomically, as_number, copy_kernel_string, kernel},
    processes::{current_task_struct, selected},
    ring,
    settings::member,
};

const PF_KTHREAD: u32 = 0x0020_0000;
/// Reads and writes have the lowest numbers. A discard's size is not data.
const LAST_TRANSFER: u32 = 1;

#[map]
static COUNTED_DISKS: HashMap<DiskName, u8> = HashMap::with_max_entries(1024, 0);

// The agent takes the entries out as it reads them.
#[map]
static DRIVE_USERS: HashMap<DriveUser, Usage> = HashMap::with_max_entries(4096, 0);

// block_bio_queue(struct bio *bio)
#[btf_tracepoint(function = "block_bio_queue")]
fn block_bio_queue_counted(context: BtfTracePointContext) -> i32 {
    let _ = count(as_number(context.arg(0)));
    0
}

#[inline(always)]
fn count(bio: u64) -> Option<()> {
    let (mut user, task) = (DriveUser::zeroed(), current_task_struct());
    copy_disk_name(&mut user.disk, bio);
    COUNTED_DISKS.get_ptr(user.disk)?;
    let leader: u64 = kernel(member!(task, task_group_leader));
    copy_kernel_string(&mut user.name, member!(leader, task_name));
    user.kind = match selected() {
        Some(_) => user_kind::TRACED,
        None if kernel::<u32>(member!(task, task_flags)) & PF_KTHREAD != 0 => user_kind::KERNEL,
        None => user_kind::OTHER,
    };
    let found = DRIVE_USERS.get_ptr_mut(user).or_else(|| {
        let _ = DRIVE_USERS.insert(user, Usage::default(), BPF_NOEXIST.into());
        DRIVE_USERS.get_ptr_mut(user)
    });
    let Some(usage) = found else {
        ring::count_loss(loss::USER_TABLE_FULL);
        return None;
    };
    // SAFETY: the table's memory lives as long as the map, and the sums are atomic.
    let usage = unsafe { &mut *usage };
    add_atomically(&mut usage.requests, 1);
    if kernel::<u32>(member!(bio, bio_opf)) & 0xff <= LAST_TRANSFER {
        add_atomically(&mut usage.bytes, kernel::<u32>(member!(bio, bio_size)).into());
    }
    Some(())
}
