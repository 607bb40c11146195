//! Reports block requests that a traced file call queued. The owner is noted at queueing,
//! because completion runs in an interrupt or on another task.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use borehole_common::{
    events::kind,
    maps::{DiskName, Queued},
    policy::DETAILED,
};
use bytemuck::Zeroable;

use crate::{
    calls,
    memory::{as_number, copy_kernel_string, entry, kernel, now},
    ring, sampling,
    settings::{member, setting},
    steps::steps,
    uring,
};

const MOST_BIOS_IN_A_REQUEST: usize = 256;
const EIO: i64 = 5;

// The agent counts evictions: it knows how many bios each call queued.
#[map]
static BIOS: LruHashMap<u64, Queued> = LruHashMap::with_max_entries(16_384, 0);

#[inline(always)]
pub fn copy_disk_name(into: &mut DiskName, bio: u64) {
    let disk: u64 = kernel(member!(kernel::<u64>(member!(bio, bio_bdev)), block_device_disk));
    copy_kernel_string(into, member!(disk, gendisk_name));
}

// block_bio_queue(struct bio *bio)
#[btf_tracepoint(function = "block_bio_queue")]
fn block_bio_queue(context: BtfTracePointContext) -> i32 {
    let bio = as_number(context.arg(0));
    let Some(call) = calls::in_flight().or_else(uring::being_issued).filter(|call| call.files != 0)
    else {
        // An entry whose completion was missed must not claim the next bio at its address.
        if BIOS.get_ptr(bio).is_some() {
            let _ = BIOS.remove(bio);
        }
        return 0;
    };
    let mut queued = Queued { draw: call.context.draw, ..Queued::zeroed() };
    let event = &mut queued.event;
    event.header.pid = call.pid;
    event.call_start = call.start;
    event.thread = call.thread;
    event.queued = now();
    event.operation = kernel(member!(bio, bio_opf));
    event.bytes = kernel(member!(bio, bio_size));
    copy_disk_name(&mut event.device, bio);
    call.bios += 1;
    let _ = BIOS.insert(bio, queued, 0);
    0
}

// block_rq_issue(struct request *request). Its first bio keeps the time for them all.
#[btf_tracepoint(function = "block_rq_issue")]
fn block_rq_issue(context: BtfTracePointContext) -> i32 {
    if let Some(queued) = entry(&BIOS, &kernel(member!(as_number(context.arg(0)), request_bio))) {
        queued.event.issued = now();
    }
    0
}

// block_rq_complete(struct request *request, blk_status_t error, unsigned int bytes)
#[btf_tracepoint(function = "block_rq_complete")]
fn block_rq_complete(context: BtfTracePointContext) -> i32 {
    let request = as_number(context.arg(0));
    // A write with a flush completes twice, and only the second time ends its bio.
    if u64::from(kernel::<u32>(member!(request, request_flags))) & setting!(flush_sequence) != 0 {
        return 0;
    }
    let status: u8 = context.arg(1);
    let mut bio: u64 = kernel(member!(request, request_bio));
    let issued = entry(&BIOS, &bio).map_or(0, |first| first.event.issued);
    for _ in steps(MOST_BIOS_IN_A_REQUEST) {
        if bio == 0 {
            break;
        }
        complete(bio, status.into(), issued);
        bio = kernel(member!(bio, bio_next));
    }
    0
}

// block_bio_complete(struct request_queue *, struct bio *bio), for device-mapper and RAID
#[btf_tracepoint(function = "block_bio_complete")]
fn block_bio_complete(context: BtfTracePointContext) -> i32 {
    let bio = as_number(context.arg(1));
    complete(bio, kernel::<u8>(member!(bio, bio_status)).into(), 0);
    0
}

#[inline(never)]
fn complete(bio: u64, status: u32, issued: u64) {
    let Some(Queued { event, draw }) = entry(&BIOS, &bio) else { return };
    event.header = ring::header(kind::BLOCK, event.header.pid, now());
    (event.status, event.issued) = (status, issued);
    let (took, result) = (event.header.time - event.queued, if status == 0 { 0 } else { -EIO });
    if *draw & DETAILED != 0
        || sampling::policy().is_some_and(|policy| sampling::stands_out(policy, took, result))
    {
        ring::send(bytemuck::bytes_of(event));
    }
    let _ = BIOS.remove(bio);
}
