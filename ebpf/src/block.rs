//! Reports block requests that a traced file call queued. The owner is noted at queueing,
//! because completion runs in an interrupt or on another task.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use borehole_common::{
    events::{BlockEvent, kind},
    maps::{DiskName, Queued, loss},
    policy::DETAILED,
};
use bytemuck::Zeroable;

use crate::{
    calls, disk_errors,
    memory::{add_atomically, as_number, copy_kernel_string, entry, fresh, kernel, now},
    page_faults, ring, sampling,
    settings::{is_recent, member, setting},
    steps::steps,
    tier, uring,
};

/// The most bios of one request that are completed.
const MAX_BIOS: usize = 4096;
/// The same where the verifier looks at every turn of a loop.
const MAX_BIOS_UNROLLED: usize = 256;
const EIO: i64 = 5;

// The agent counts evictions: it knows how many bios each call queued.
#[map]
static BIOS: LruHashMap<u64, Queued> = LruHashMap::with_max_entries(16_384, 0);

#[inline(always)]
fn disk_of(bio: u64) -> u64 {
    kernel(member!(kernel::<u64>(member!(bio, bio_bdev)), block_device_disk))
}

#[inline(always)]
pub fn copy_disk_name(into: &mut DiskName, bio: u64) {
    copy_kernel_string(into, member!(disk_of(bio), gendisk_name));
}

// block_bio_queue(struct bio *bio)
#[btf_tracepoint(function = "block_bio_queue")]
fn block_bio_queue(context: BtfTracePointContext) -> i32 {
    let bio = as_number(context.arg(0));
    let call = calls::in_flight().or_else(uring::being_issued).filter(|call| call.files != 0);
    let Some(call) = call.or_else(page_faults::in_flight) else {
        forget(bio);
        return 0;
    };
    let mut queued = Queued { sampling: call.context.sampling, parts_left: 1, ..Queued::zeroed() };
    let event = &mut queued.event;
    event.header.pid = call.pid;
    event.call_start = call.start;
    event.thread = call.thread;
    event.queued = now();
    event.operation = kernel(member!(bio, bio_opf));
    event.bytes = kernel(member!(bio, bio_size));
    copy_disk_name(&mut event.device, bio);
    disk_errors::note_user(&event.device, call.pid);
    call.bios += 1;
    remember(bio, &queued);
    0
}

#[inline(always)]
fn remember(bio: u64, queued: &Queued) {
    if BIOS.insert(bio, queued, 0).is_err() {
        ring::count_loss(loss::BLOCK_TABLE_FULL);
    }
}

/// An entry whose completion was missed must not claim the next bio at its address.
#[inline(always)]
fn forget(bio: u64) {
    if BIOS.get_ptr(bio).is_some() {
        let _ = BIOS.remove(bio);
    }
}

// block_split(struct bio *part, unsigned int sector), when a bio is too large for its device
#[btf_tracepoint(function = "block_split")]
fn block_split(context: BtfTracePointContext) -> i32 {
    let part = as_number(context.arg(0));
    let source: u64 = kernel(member!(part, bio_private));
    // Device-mapper passes the queued bio itself, which then completes only after all its parts.
    let Some((address, whole)) = entry(&BIOS, &source).and_then(|it| whole_of(source, it)) else {
        if entry(&BIOS, &part).is_some_and(|stale| stale.split_from != 0) {
            let _ = BIOS.remove(part);
        }
        return 0;
    };
    let mut queued = Queued { split_from: address, ..Queued::zeroed() };
    queued.event.queued = whole.event.queued;
    add_atomically(&mut whole.parts_left, 1);
    remember(part, &queued);
    0
}

/// The address and the entry of the queued bio that this one is, or is a part of.
#[inline(always)]
fn whole_of(bio: u64, own: &'static mut Queued) -> Option<(u64, &'static mut Queued)> {
    let (address, queued) = (own.split_from, own.event.queued);
    if address == 0 {
        return Some((bio, own));
    }
    Some((address, entry(&BIOS, &address).filter(|whole| whole.event.queued == queued)?))
}

// block_rq_issue(struct request *request). Its first bio keeps the time for them all.
#[btf_tracepoint(function = "block_rq_issue")]
fn block_rq_issue(context: BtfTracePointContext) -> i32 {
    if let Some(queued) = entry(&BIOS, &kernel(member!(as_number(context.arg(0)), request_bio))) {
        queued.request_issued = now();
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
    let mut bio: u64 = kernel(member!(request, request_bio));
    if !is_followed(bio, context.arg::<u8>(1).into()) {
        return 0;
    }
    let mut completion = Completion {
        status: context.arg::<u8>(1).into(),
        issued: entry(&BIOS, &bio).map_or(0, |first| first.request_issued),
        bytes_left: context.arg::<u32>(2).into(),
    };
    for _ in steps(if is_recent() { MAX_BIOS } else { MAX_BIOS_UNROLLED }) {
        if bio == 0 {
            return 0;
        }
        bio = complete_next(bio, &mut completion);
    }
    if BIOS.get_ptr(bio).is_some() {
        ring::count_loss(loss::BLOCK_REQUEST_TOO_LARGE);
    }
    0
}

/// Whether the deep tier is on. If this bio has failed without the deep tier, it is reported here.
#[inline(never)]
fn is_followed(bio: u64, status: u32) -> bool {
    if status != 0 && !entry(&BIOS, &bio).is_some_and(|it| tier::covers(it.event.queued)) {
        let mut event = BlockEvent { status, ..BlockEvent::zeroed() };
        event.operation = kernel(member!(bio, bio_opf));
        copy_disk_name(&mut event.device, bio);
        disk_errors::report(&mut event);
    }
    tier::on_since().is_some()
}

struct Completion {
    /// A `blk_status_t`.
    status: u32,
    issued: u64,
    bytes_left: u64,
}

/// Returns the next bio of the request, or 0. A driver can complete only the start of a request.
#[inline(never)]
fn complete_next(bio: u64, completion: &mut Completion) -> u64 {
    let size = u64::from(kernel::<u32>(member!(bio, bio_size)));
    if size > completion.bytes_left {
        return 0;
    }
    completion.bytes_left -= size;
    complete(bio, completion.status, completion.issued);
    kernel(member!(bio, bio_next))
}

// block_bio_complete(struct request_queue *queue, struct bio *bio), for device-mapper and RAID
#[btf_tracepoint(function = "block_bio_complete")]
fn block_bio_complete(context: BtfTracePointContext) -> i32 {
    let bio = as_number(context.arg(1));
    // Multipath NVMe also fires this, with the queue of the device above the path, before the
    // bio has its status. The completion of its request follows.
    if as_number(context.arg(0)) == kernel(member!(disk_of(bio), gendisk_queue))
        && is_followed(bio, kernel::<u8>(member!(bio, bio_status)).into())
    {
        complete(bio, 0, 0);
    }
    0
}

/// Reports a queued bio once the last of its parts has completed, as failed if any has failed.
#[inline(never)]
fn complete(bio: u64, status: u32, issued: u64) -> Option<()> {
    let own = entry(&BIOS, &bio)?;
    let is_part = own.split_from != 0;
    let whole = whole_of(bio, own);
    if is_part {
        let _ = BIOS.remove(bio);
    }
    let (address, whole) = whole?;
    // The bio has a status of its own if an earlier completion covered some of it and failed.
    let status = status | u32::from(kernel::<u8>(member!(bio, bio_status)));
    if status != 0 {
        whole.event.status = status;
    }
    // This keeps the earlier time, and takes 0 for none.
    whole.event.issued =
        whole.event.issued.wrapping_sub(1).min(issued.wrapping_sub(1)).wrapping_add(1);
    add_atomically(&mut whole.parts_left, u64::MAX);
    (fresh(&whole.parts_left) == 0).then_some(())?;
    let (mut event, sampling) = (whole.event, whole.sampling);
    // Two CPUs can both find no part left. Only one of them removes the entry.
    BIOS.remove(address).ok()?;
    tier::covers(event.queued).then_some(())?;
    event.header = ring::header(kind::BLOCK, event.header.pid, now());
    let (took, result) =
        (event.header.time - event.queued, if event.status == 0 { 0 } else { -EIO });
    (sampling & DETAILED != 0 || sampling::stands_out(sampling::policy()?, took, result))
        .then(|| ring::send(bytemuck::bytes_of(&event)))
}
