//! Settles the timeline of a request: its budget goes on its span, and its long waits below that.

use std::collections::VecDeque;

use borehole_model::{span::Evidence, time::KernelTime, trace_type::TraceType};

use super::{
    open_trace::OpenTrace,
    quotas::Quotas,
    timeline::{State, StateInterval, Timeline, Wait},
    tree::{Leaf, ROOT},
};

const MAX_STOPS: usize = 4096;
/// A request that moves this soon after its process was throttled had been held up by that.
const SOON: u64 = 10_000_000;

/// The times at which a whole process could not run, in order.
#[derive(Default)]
pub struct Stops(VecDeque<[KernelTime; 2]>);

impl Stops {
    pub fn add(&mut self, [mut start, mut end]: [KernelTime; 2]) {
        let first = self.0.partition_point(|[_, to]| *to < start);
        let after = self.0.partition_point(|[from, _]| *from <= end).max(first);
        for [from, to] in self.0.drain(first..after) {
            (start, end) = (start.min(from), end.max(to));
        }
        self.0.insert(first, [start, end]);
        self.0.drain(..self.0.len().saturating_sub(MAX_STOPS));
    }

    pub fn during(&self, [start, end]: [KernelTime; 2]) -> impl Iterator<Item = [KernelTime; 2]> {
        let later = self.0.range(self.0.partition_point(|[_, to]| *to <= start)..);
        later.copied().take_while(move |[from, _]| *from < end)
    }
}

/// What the time budgets of all of a process's requests depend on.
#[derive(Default)]
pub struct ProcessWaits {
    pub are_traced: bool,
    pub has_goroutines: bool,
    pub pauses: Stops,
    pub throttles: Stops,
}

/// Gives a time budget to each request or served call in a trace. No more events will come for them.
pub fn close(open_trace: &mut OpenTrace, waits: &ProcessWaits, quotas: &Quotas) {
    open_trace.children.iter_mut().for_each(|children| close(children, waits, quotas));
    let is_served = open_trace.rpc().is_none_or(|rpc| rpc.ends.is_served());
    let Some(end) = open_trace.ended().filter(|_| is_served && waits.are_traced) else { return };
    for children in &mut open_trace.children {
        match children.ended() {
            Some(end) => open_trace
                .timeline
                .add(StateInterval::new(State::AwaitingService, [children.opened, end])),
            None => open_trace.timeline.intervals.append(&mut children.timeline.intervals),
        }
    }
    settle(open_trace, end, waits, quotas);
    open_trace.facts.0.extend(std::mem::take(&mut open_trace.timeline).into_budget().0);
}

pub fn settle(
    open_trace: &mut OpenTrace,
    until: KernelTime,
    waits: &ProcessWaits,
    quotas: &Quotas,
) {
    let (start, ended) = (open_trace.began(), open_trace.ended());
    ended.inspect(|end| open_trace.timeline.drop_unawaited(*end));
    let times = [open_trace.timeline.unsettled_since(start), until];
    let pauses = waits.pauses.during(times).map(|it| (State::Paused, it));
    let throttles =
        waits.throttles.during(times).filter_map(|it| match waits.pauses.during(it).next() {
            Some(_) => Some((State::Throttled, it)),
            None => was_held(&open_trace.timeline, it, until).then_some((State::Limited, it)),
        });
    let stalled =
        waits.throttles.during(times).flat_map(|it| cannot_have_run(&open_trace.timeline, it));
    let stops: Vec<_> =
        pauses.chain(throttles).chain(stalled.map(|it| (State::Throttled, it))).collect();
    for (state, [from, to]) in stops {
        open_trace.timeline.add(StateInterval::new(state, [from.max(times[0]), to.min(until)]));
    }
    for Wait { name, interval } in open_trace.timeline.settle(start, until) {
        if !open_trace.has_room(quotas) {
            break;
        }
        let link = match interval.state {
            State::Paused | State::Limited | State::Throttled => Evidence::Process,
            State::Unread => Evidence::Connection,
            State::AwaitingLock => Evidence::Content,
            State::Ready | State::Stalled => Evidence::Goroutine,
            State::Asleep if waits.has_goroutines => Evidence::Goroutine,
            _ => Evidence::Thread,
        };
        let site = interval.site.as_deref();
        let parent =
            site.and_then(|site| open_trace.tree.known_node(&site.call_path)).unwrap_or(ROOT);
        let leaf = Leaf::new(name, TraceType::Wait, link, interval.start, interval.end);
        open_trace
            .tree
            .add(parent, Leaf { more: site.map(|it| it.attributes.clone().into()), ..leaf });
    }
}

/// Otherwise it was waiting for something else all the same.
fn was_held(timeline: &Timeline, [from, to]: [KernelTime; 2], until: KernelTime) -> bool {
    let is_soon = |time: KernelTime| time.0.abs_diff(to.0) <= SOON;
    let shows_it = |it: &StateInterval| {
        is_soon(it.end) || it.state == State::Ready && it.start < to && from < it.end
    };
    is_soon(until) || timeline.intervals.iter().any(shows_it)
}

/// The parts of a throttle in which Go took a goroutine to be running. Another CPU can finish its
/// slice of the quota, but after that no thread of the cgroup runs.
fn cannot_have_run(
    timeline: &Timeline,
    [from, to]: [KernelTime; 2],
) -> impl Iterator<Item = [KernelTime; 2]> {
    let all_stopped = KernelTime(from.0 + SOON);
    let running = timeline.intervals.iter().filter(|it| it.state == State::Running);
    running
        .map(move |it| [it.start.max(all_stopped), it.end.min(to)])
        .filter(|[start, end]| start < end)
}

#[cfg(test)]
mod tests {
    use borehole_model::{event::SamplingDecision, span::Attr};

    use super::*;
    use crate::assemble::open_trace::Root;

    #[test]
    fn a_goroutine_that_seems_to_run_through_a_throttle_was_throttled() {
        let at = |milliseconds: u64| KernelTime(milliseconds * 1_000_000);
        let mut trace = OpenTrace::new(Root::Shared, SamplingDecision(0), at(0));
        trace.timeline.add(StateInterval::new(State::Running, [at(0), at(100)]));
        let mut waits = ProcessWaits::default();
        waits.throttles.add([at(5), at(95)]);
        settle(&mut trace, at(100), &waits, &Quotas::default());
        let budget = trace.timeline.into_budget();
        let parts = [Attr::OnCpu, Attr::Throttled].map(|part| budget.number(part));
        assert_eq!(parts, [Some(at(20).0), Some(at(80).0)]);
    }
}
