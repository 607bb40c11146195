//! Drains the kernel program's ring, and makes the ticks that go between events.

use std::time::Duration;

use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, RingBuf},
};
use aya_log::EbpfLogger;
use borehole_common::maps::{Call, RING_BYTES, loss};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    KernelTime, Plain,
    clock::Clock,
    event::{self, Event, Tick, UnfinishedCall},
    take_map,
};
use crate::loss::{Loss, Losses};

const KERNEL_COUNTERS: [(u32, Loss); loss::COUNT as usize] = [
    (loss::RING_FULL, Loss::RingFull),
    (loss::THREAD_TABLE_FULL, Loss::ThreadTableFull),
    (loss::TASK_TABLE_FULL, Loss::TaskTableFull),
];

pub struct Reader {
    ring: RingBuf<MapData>,
    counters: Array<MapData, u64>,
    counted: [u64; loss::COUNT as usize],
    calls: HashMap<MapData, u32, Plain<Call>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    clock: Clock,
    preflush_mask: u32,
}

impl Reader {
    pub(super) fn new(program: &mut Ebpf, preflush_mask: u32) -> Self {
        Self {
            ring: take_map(program, "EVENTS"),
            counters: take_map(program, "LOSSES"),
            counted: Default::default(),
            calls: take_map(program, "CALLS"),
            logger: EbpfLogger::init(program).ok(),
            clock: Clock::new(),
            preflush_mask,
        }
    }

    /// Sleeps until the ring is filling up, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        // A ring with anything in it counts as readable, which would turn this into a busy loop.
        let nap = longest.min(Duration::from_millis(10));
        std::thread::sleep(nap);
        let timeout = Timespec::try_from(longest - nap).unwrap_or_default();
        let _ = poll(&mut [PollFd::new(&self.ring, PollFlags::IN)], Some(&timeout));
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
        let calls = sweep_calls.then(|| self.calls.iter().flatten()).into_iter().flatten();
        let in_flight = calls
            .filter(|(_, Plain(call))| call.start != 0 && call.files != 0)
            .map(|(_, Plain(call))| UnfinishedCall {
                pid: call.pid,
                task: call.task,
                context: call.context,
                start: KernelTime(call.start),
            })
            .collect();
        // One ring's worth covers all that was there at the start, however fast more arrives.
        let mut budget = RING_BYTES as usize;
        while budget > 0
            && let Some(record) = self.ring.next()
        {
            budget = budget.saturating_sub(record.len());
            match event::decode(&record, self.preflush_mask) {
                Some(event) => deliver(event),
                None => losses.add(Loss::MalformedEvent, 1),
            }
        }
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
}
