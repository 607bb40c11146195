//! Finds the file calls that hang while the deep tier is off. A quorum can hide a dead drive from
//! every request, so that nothing else would show it.

use std::time::{Duration, Instant};

use borehole_model::{
    event::{BlockedCall, Pid, Tick},
    time::KernelTime,
};
use borehole_probe::discover::Blocked;
use foldhash::HashMap;

#[derive(Default)]
pub struct HungCalls {
    /// The calls that have been reported and still hang.
    reported: HashMap<(Pid, [u64; 4], Instant), Blocked>,
}

impl HungCalls {
    pub fn awaits_an_end(&self) -> bool {
        !self.reported.is_empty()
    }

    /// Returns each call that has newly lasted `slow`, unless a probe follows it. It returns the call
    /// again once that has ended.
    pub fn take(
        &mut self,
        mut calls: Vec<Blocked>,
        slow: Duration,
        tick: &Tick,
    ) -> Vec<BlockedCall> {
        let key = |call: &Blocked| (call.pid, call.arguments, call.since);
        let is_followed = |call: &Blocked| {
            tick.in_flight.iter().any(|it| (it.pid, it.arguments) == (call.pid, call.arguments))
        };
        calls.retain(|call| call.seen - call.since >= slow && !is_followed(call));
        let hanging = calls.iter().map(|call| (key(call), call.clone())).collect();
        let mut ended = std::mem::replace(&mut self.reported, hanging);
        calls.retain(|call| ended.remove(&key(call)).is_none());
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
        let (new, ended) =
            (calls.into_iter().map(|it| (it, false)), ended.into_values().map(|it| (it, true)));
        new.chain(ended).map(report).collect()
    }
}
