//! Drains the kernel program's ring, and makes the ticks that go between events.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, RingBuf},
};
use aya_log::EbpfLogger;
use borehole_common::{
    maps::{Call, KernelSleep, Queued, RING_BYTES, WAKE_BYTES, loss},
    policy::{self, Totals},
    tier::Starts,
};
use borehole_model::{
    event::{
        self, BlockRequest, Event, KernelConstants, Pid, SamplingDecision, Tick, Total, TotalOf,
        UnfinishedCall,
    },
    loss::{Loss, Losses},
    syscalls::{self, SystemCall},
    time::{KernelTime, Moment},
};
use rustix::{
    event::{Timespec, epoll},
    process::{getpriority_process, setpriority_process},
};

use super::{
    Plain,
    drive_users::DriveUsers,
    latency::{Device, DriveTimes},
    take_map, waker,
};
use crate::clock::{Clock, TICK_NANOSECONDS};

const HURRIED_NICENESS: i32 = -15;
const KERNEL_COUNTERS: [(u32, Loss); loss::COUNT as usize] = [
    (loss::RING_FULL, Loss::RingFull),
    (loss::THREAD_TABLE_FULL, Loss::ThreadTableFull),
    (loss::TASK_TABLE_FULL, Loss::TaskTableFull),
    (loss::TLS_UNPLACED, Loss::TlsUnplaced),
    (loss::URING_UNREAD, Loss::UringUnread),
    (loss::RING_CROWDED, Loss::RingCrowded),
    (loss::SERIES_TABLE_FULL, Loss::SeriesTableFull),
    (loss::USER_TABLE_FULL, Loss::UserTableFull),
    (loss::BLOCK_TABLE_FULL, Loss::BlockTableFull),
    (loss::BLOCK_REQUEST_TOO_LARGE, Loss::BlockRequestTooLarge),
];

pub struct Reader {
    ring: RingBuf<MapData>,
    execs: RingBuf<MapData>,
    /// Readable after a wake-up from either ring. A ring itself is so with anything in it.
    wake_ups: OwnedFd,
    counters: Array<MapData, u64>,
    counted: [u64; loss::COUNT as usize],
    calls: HashMap<MapData, u32, Plain<Call>>,
    bios: HashMap<MapData, u64, Plain<Queued>>,
    totals: HashMap<MapData, u64, Plain<Totals>>,
    sleeps: HashMap<MapData, u32, Plain<KernelSleep>>,
    starts: Array<MapData, Plain<Starts>>,
    /// A call from before this time is left from an earlier slot, and may have returned unseen.
    pub calls_since: KernelTime,
    pub drive_times: DriveTimes,
    pub drive_users: DriveUsers,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    clock: Clock,
    kernel: KernelConstants,
    /// The last drain found the ring filling, so the kernel may not wake the agent again.
    is_behind: bool,
}

impl Reader {
    pub(super) fn new(program: &mut Ebpf, preflush_mask: u32) -> io::Result<Self> {
        let [ring, execs]: [RingBuf<_>; 2] =
            ["EVENTS", "EXECS"].map(|name| take_map(program, name));
        let wake_ups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for ring in [&ring, &execs] {
            let on_edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&wake_ups, ring, epoll::EventData::new_u64(0), on_edges)?;
        }
        Ok(Self {
            ring,
            execs,
            wake_ups,
            counters: take_map(program, "LOSSES"),
            counted: Default::default(),
            calls: take_map(program, "CALLS"),
            bios: take_map(program, "BIOS"),
            totals: take_map(program, "TOTALS"),
            sleeps: take_map(program, "KERNEL_SLEEPS"),
            starts: take_map(program, "STARTS"),
            calls_since: KernelTime(1),
            drive_times: DriveTimes::new(program),
            drive_users: DriveUsers::new(program),
            logger: EbpfLogger::init(program).ok(),
            clock: Clock::default(),
            kernel: KernelConstants { preflush_mask, tick_nanoseconds: *TICK_NANOSECONDS },
            is_behind: false,
        })
    }

    /// What the kernel has added up for the request with this sampling decision.
    pub fn totals(&self, sampling: SamplingDecision) -> Option<Vec<Total>> {
        let Plain(totals) = self.totals.get(&sampling.0, 0).ok()?;
        let call = |key: u32| {
            TotalOf::Call(syscalls::by_number(key - 1).map_or("os.other", |call| call.span_name))
        };
        let device = |key: u32| {
            TotalOf::Device(if key == policy::OTHERS {
                "other".into()
            } else {
                Device(key - 1).name()
            })
        };
        let read = |table: &[policy::Total], of: &dyn Fn(u32) -> TotalOf| {
            let used = table.iter().filter(|total| total.key != 0 && total.count > 0);
            used.map(|total| Total {
                of: of(total.key),
                count: total.count.into(),
                nanoseconds: total.nanoseconds,
                bytes: total.bytes,
            })
            .collect::<Vec<_>>()
        };
        Some([read(&totals.by_call, &call), read(&totals.by_device, &device)].concat())
    }

    pub fn now(&self) -> Moment {
        self.clock.now()
    }

    /// How many requests have started in the deep tier's slots so far, and just before them.
    pub fn starts(&self) -> Starts {
        self.starts.get(&0, 0).map(|Plain(starts)| starts).unwrap_or_default()
    }

    /// Also those whose completion was missed.
    pub fn queued_blocks(&self) -> Vec<BlockRequest> {
        let read = |(_, Plain(queued)): (_, Plain<Queued>)| {
            event::block(bytemuck::bytes_of(&queued.event), self.kernel)
        };
        let whole = self.bios.iter().flatten().filter(|(_, Plain(it))| it.split_from == 0);
        whole.filter_map(read).collect()
    }

    /// Sleeps until the ring is filling up, a program starts or the waker is woken, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        if !self.is_behind {
            waker::sleep(longest, Some(self.wake_ups.as_fd()));
            let mut taken = [MaybeUninit::uninit(); 2];
            let _ = epoll::wait(&self.wake_ups, &mut taken, Some(&Timespec::default()));
        }
    }

    /// Lets the calling thread run ahead of others, unless the user has set its priority. RPC fills
    /// the ring in milliseconds, and a busy JVM has dozens of threads that want the CPU.
    pub fn hurry(&self) {
        let thread = Some(rustix::thread::gettid());
        if getpriority_process(thread) == Ok(0)
            && let Err(error) = setpriority_process(thread, HURRIED_NICENESS)
        {
            log::debug!("cannot raise the reader's priority: {error}");
        }
    }

    /// The processes that have started a program since last time.
    pub fn started(&mut self) -> Vec<Pid> {
        let next = || Some(Pid::from_ne_bytes(*self.execs.next()?.first_chunk()?));
        std::iter::from_fn(next).take(4096).collect()
    }

    /// Delivers what is in the ring. The tick that it returns is safe to act on: calls are swept
    /// first, so each one is either among the events or in flight.
    pub fn drain(
        &mut self,
        sweep_calls: bool,
        losses: &Losses,
        mut deliver: impl FnMut(Event),
    ) -> Tick {
        let now = self.clock.now();
        let sweep_calls = sweep_calls && self.calls_since <= now.kernel;
        let calls = sweep_calls.then(|| self.calls.iter().flatten()).into_iter().flatten();
        let in_flight = calls
            .filter(|(_, Plain(call))| call.start >= self.calls_since.0 && call.files != 0)
            .filter_map(|(_, Plain(call))| self.unfinished(&call, now.kernel))
            .collect();
        // One ring's worth covers all that was there at the start, however fast more arrives.
        let mut budget = RING_BYTES as usize;
        while budget > 0
            && let Some(record) = self.ring.next()
        {
            budget = budget.saturating_sub(record.len());
            match event::decode(&record, self.kernel) {
                Some(event) => deliver(event),
                None => losses.add(Loss::MalformedEvent, 1),
            }
        }
        self.is_behind = budget < (RING_BYTES - WAKE_BYTES / 2) as usize;
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        for (index, loss) in KERNEL_COUNTERS {
            let counted = &mut self.counted[index as usize];
            let total = self.counters.get(&index, 0).unwrap_or(*counted);
            losses.add(loss, total - std::mem::replace(counted, total));
        }
        Tick { now, lost_before: self.counted[loss::RING_FULL as usize], in_flight }
    }

    /// The scheduler's probe keeps the path that a sleeping call was given. Reading the process's
    /// memory from here could hang with it.
    fn path_of(&self, call: &Call, kind: &SystemCall) -> Option<String> {
        if let [Some(index), None] = kind.operand() {
            // Reading the link does not touch the file's mount, which may be why the call hangs.
            let link = format!("/proc/{}/fd/{}", call.pid, *call.arguments.get(index)? as u32);
            return Some(std::fs::read_link(link).ok()?.to_string_lossy().into());
        }
        let Plain(sleep) = self.sleeps.get(&call.thread, 0).ok()?;
        (sleep.call_start == call.start && sleep.path[0] == b'/')
            .then(|| event::text_in(&sleep.path))
    }

    fn unfinished(&self, call: &Call, now: KernelTime) -> Option<UnfinishedCall> {
        let (start, kind) = (KernelTime(call.start), syscalls::by_number(call.number)?);
        let has_lasted = now.since(start) > Duration::from_millis(100);
        Some(UnfinishedCall {
            pid: call.pid,
            task: call.task,
            context: call.context,
            start,
            span_name: kind.span_name,
            arguments: call.arguments,
            path: has_lasted.then(|| self.path_of(call, kind)).flatten(),
        })
    }
}
