//! Finds the file calls that hang and that no probe saw begin: while the deep tier was off, or before
//! the agent came. A quorum can hide a dead drive from every request, so that nothing else would show it.

use std::time::{Duration, Instant};

use borehole_model::{
    event::{BlockedCall, Pid, Tick},
    time::KernelTime,
};
use borehole_probe::discover::Blocked;
use foldhash::HashMap;

/// A call that goes on hanging is reported again this often, so that every window of time shows it.
const REPEAT_PERIOD: Duration = Duration::from_secs(10);
/// Of one look. The others are repeated at the next.
const MAX_REPEATS: usize = 16;

#[derive(Default)]
pub struct HungCalls {
    /// The calls that still hang, and when each was seen for its last report.
    reported: HashMap<(Pid, [u64; 4], Instant), (Blocked, Instant)>,
}

impl HungCalls {
    /// Returns each call that has newly lasted `slow`, unless a probe follows it. It returns the call
    /// again while it hangs, and once it has ended.
    pub fn take(
        &mut self,
        calls: Vec<Blocked>,
        slow: Duration,
        uses_slots: bool,
        tick: &Tick,
    ) -> Vec<BlockedCall> {
        let is_followed = |call: &Blocked| {
            tick.in_flight.iter().any(|it| (it.pid, it.arguments) == (call.pid, call.arguments))
        };
        let (mut ended, mut hanging) = (std::mem::take(&mut self.reported), Vec::new());
        for call in calls {
            let key = (call.pid, call.arguments, call.since);
            let is_unseen = (uses_slots || call.is_inherited) && !is_followed(&call);
            let last = match ended.remove(&key) {
                Some((_, last))
                    if call.seen - last < REPEAT_PERIOD || hanging.len() >= MAX_REPEATS =>
                {
                    last
                }
                None if !is_unseen || call.seen - call.since < slow => continue,
                _ => hanging.push_mut(call.clone()).seen,
            };
            self.reported.insert(key, (call, last));
        }
        let on_kernel_clock = |time: Instant| {
            KernelTime(tick.now.kernel.0.saturating_sub(time.elapsed().as_nanos() as u64))
        };
        let report = |(call, has_returned): (Blocked, bool)| BlockedCall {
            has_returned,
            pid: call.pid,
            span_name: call.name,
            path: call.path,
            kernel_function: call.kernel_function,
            since: on_kernel_clock(call.since),
            seen: on_kernel_clock(call.seen),
        };
        let ended = ended.into_values().map(|(call, _)| (call, true));
        hanging.into_iter().map(|call| (call, false)).chain(ended).map(report).collect()
    }
}
