//! What the tasks of a request were doing at each moment, and the time budget that comes of it.
//! Where they did several things at once, the moment goes to the one that is first in [`State`].

use std::{cmp::Reverse, collections::BinaryHeap, rc::Rc};

use borehole_model::{
    span::{Attr, Attributes, name},
    time::KernelTime,
};

use super::task_tree::CallPath;

/// A shorter wait is only counted.
pub const MIN_WAIT_SPAN: u64 = 10_000_000;
/// For this long after the answer, a task may still be on its way out.
const WINDING_UP: u64 = 5_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Its thread is throttled, or a pause is drawn out by that.
    Throttled,
    Paused,
    /// Read from the socket, and not yet taken by a handler.
    Queued,
    /// Its thread is ready, and has no CPU.
    Preempted,
    InFileCall,
    /// The server says that it waited for a lock.
    AwaitingLock,
    /// A goroutine that Go takes to be running, whose thread sleeps.
    Stalled,
    Running,
    /// Its process is throttled.
    Limited,
    /// A goroutine that has no thread.
    Ready,
    /// Its bytes are in the socket, and the server has not read them.
    Unread,
    AwaitingClient,
    AwaitingService,
    Asleep,
    /// A thread's absences are all reported, so at any other moment it runs.
    Present,
}

impl State {
    /// Its part of the budget, and the name of its spans if they are not made elsewhere.
    fn names(self) -> (Attr, Option<&'static str>) {
        match self {
            Self::Paused => (Attr::Paused, Some(name::PAUSE)),
            Self::Queued => (Attr::Queued, Some("wait.Queue")),
            Self::Throttled | Self::Limited => (Attr::Throttled, Some("wait.Throttled")),
            Self::Preempted | Self::Ready => (Attr::CpuWait, Some("wait.Cpu")),
            Self::Unread => (Attr::InSocket, Some("wait.Unread")),
            Self::InFileCall => (Attr::OnDisk, None),
            Self::AwaitingLock => (Attr::Blocked, Some(name::LOCK)),
            Self::Stalled | Self::Asleep => (Attr::Blocked, Some("wait.Blocked")),
            Self::Running | Self::Present => (Attr::OnCpu, None),
            Self::AwaitingClient => (Attr::OnClient, None),
            Self::AwaitingService => (Attr::OnService, None),
        }
    }
}

/// Where a task slept.
#[derive(Default)]
pub struct Site {
    pub call_path: CallPath,
    pub attributes: Attributes,
}

#[derive(Clone)]
pub struct StateInterval {
    pub state: State,
    pub start: KernelTime,
    pub end: KernelTime,
    /// It is the task that answers, which is awaited even if it goes on afterwards.
    pub is_handler: bool,
    pub site: Option<Rc<Site>>,
}

impl StateInterval {
    pub fn new(state: State, [start, end]: [KernelTime; 2]) -> Self {
        Self { state, start, end, is_handler: false, site: None }
    }

    /// A server that answers at quorum did not wait for what was still at work.
    fn was_awaited(&self, answered: KernelTime) -> bool {
        match self.state {
            _ if self.is_handler => true,
            State::InFileCall | State::AwaitingService | State::Asleep => self.end <= answered,
            _ => self.end.0 <= answered.0.saturating_add(WINDING_UP),
        }
    }
}

/// A time for which the request did nothing but wait.
pub struct Wait {
    pub name: &'static str,
    pub interval: StateInterval,
}

#[derive(Default)]
pub struct Timeline {
    pub intervals: Vec<StateInterval>,
    /// Up to here, time has been shared out among the parts.
    settled: KernelTime,
    parts: Attributes,
}

impl Timeline {
    pub fn add(&mut self, interval: StateInterval) {
        match self.intervals.last_mut() {
            _ if interval.end <= interval.start => {}
            Some(last)
                if (last.state, last.is_handler) == (interval.state, interval.is_handler)
                    && (last.start..=last.end).contains(&interval.start)
                    && matches!(last.state, State::Running | State::AwaitingClient) =>
            {
                last.end = last.end.max(interval.end)
            }
            _ => self.intervals.push(interval),
        }
    }

    /// The time up to which half of the intervals would be settled.
    pub fn middle(&self) -> KernelTime {
        self.intervals.get(self.intervals.len() / 2).map_or(self.settled, |interval| interval.end)
    }

    pub fn unsettled_since(&self, opened: KernelTime) -> KernelTime {
        self.settled.max(opened)
    }

    pub fn drop_unawaited(&mut self, answered: KernelTime) {
        self.intervals.retain(|interval| interval.was_awaited(answered));
    }

    /// Shares out the time up to `until`, and lets go of the intervals that end before.
    pub fn settle(&mut self, opened: KernelTime, until: KernelTime) -> Vec<Wait> {
        let mut cursor = self.unsettled_since(opened);
        self.intervals.sort_unstable_by_key(|interval| interval.start);
        self.take_in_latecomers(opened);
        // Of several sleeps, the one that ends first is the one that lets the request go on.
        let (mut active, mut next, mut waits) = (BinaryHeap::new(), 0, Vec::<Wait>::new());
        while cursor < until {
            while let Some(begun) = self.intervals.get(next).filter(|it| it.start <= cursor) {
                active.push(Reverse((begun.state, begun.end, next)));
                next += 1;
            }
            while active.peek().is_some_and(|Reverse((_, end, _))| *end <= cursor) {
                active.pop();
            }
            let first = active.peek().map(|Reverse((.., index))| &self.intervals[*index]);
            let change = first
                .map(|it| it.end)
                .into_iter()
                .chain(self.intervals.get(next).map(|it| it.start));
            let end = change.fold(until, Ord::min);
            let (part, name) = first.map_or((Attr::Unexplained, None), |it| it.state.names());
            self.parts.add(part, end.0 - cursor.0);
            if let Some((name, first)) = name.zip(first) {
                note(
                    &mut waits,
                    Wait { name, interval: StateInterval { start: cursor, end, ..first.clone() } },
                );
            }
            cursor = end;
        }
        self.settled = cursor;
        self.intervals.retain(|interval| interval.end > cursor);
        self.intervals.iter_mut().for_each(|interval| interval.start = interval.start.max(cursor));
        waits.retain(Wait::is_long);
        waits
    }

    /// An interval is reported as it ends, when its start may have been settled. It then takes the
    /// time in which nothing better was known.
    fn take_in_latecomers(&mut self, opened: KernelTime) {
        let mut late: Vec<_> =
            self.intervals.iter().take_while(|it| it.start < self.settled).collect();
        late.sort_by_key(|interval| interval.state);
        for interval in late {
            let mut left =
                interval.end.min(self.settled).since(interval.start.max(opened)).as_nanos() as u64;
            let sources = [Attr::Unexplained, Attr::Blocked];
            for &source in &sources[..if interval.state < State::Asleep { 2 } else { 1 }] {
                let held = self.parts.number(source).unwrap_or(0);
                let taken = held.min(left);
                self.parts.remove(source);
                self.parts.add(source, held - taken);
                self.parts.add(interval.state.names().0, taken);
                left -= taken;
            }
        }
    }

    /// What is unexplained is always given, so that a reader knows that there is a budget.
    pub fn into_budget(mut self) -> Attributes {
        if self.parts.number(Attr::Unexplained).is_none() {
            self.parts.set(Attr::Unexplained, 0);
        }
        self.parts
    }
}

impl Wait {
    fn is_long(&self) -> bool {
        self.interval.end.0 - self.interval.start.0 >= MIN_WAIT_SPAN
    }
}

fn note(waits: &mut Vec<Wait>, wait: Wait) {
    let site = |it: &Wait| it.interval.site.as_ref().map(Rc::as_ptr);
    match waits.last_mut() {
        Some(last)
            if (last.name, last.interval.end, site(last))
                == (wait.name, wait.interval.start, site(&wait)) =>
        {
            last.interval.end = wait.interval.end
        }
        Some(last) if !last.is_long() => *last = wait,
        _ => waits.push(wait),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STATES: [State; 5] =
        [State::Paused, State::InFileCall, State::Running, State::Ready, State::Asleep];

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn the_parts_add_up_and_each_moment_goes_to_the_first_state(
            intervals in prop::collection::vec((0..5usize, 0..120u64, 0..40u64), 0..30),
            most in 2..40usize,
        ) {
            let (mut timeline, [start, end]) = (Timeline::default(), [10, 100].map(KernelTime));
            for (state, from, length) in &intervals {
                timeline.add(StateInterval::new(STATES[*state], [*from, from + length].map(KernelTime)));
                if timeline.intervals.len() > most {
                    timeline.settle(start, timeline.middle().min(end));
                }
            }
            timeline.settle(start, end);
            let budget = timeline.into_budget();
            prop_assert_eq!(Attr::TIME_BUDGET.iter().filter_map(|it| budget.number(*it)).sum::<u64>(), 90);
            let first_at = |time: u64| {
                let active = intervals.iter().filter(|(_, from, length)| (*from..from + length).contains(&time));
                active.map(|(state, ..)| *state).min()
            };
            for (index, state) in STATES.iter().enumerate().filter(|_| intervals.len() <= most) {
                let moments = (10..100).filter(|time| first_at(*time) == Some(index)).count();
                prop_assert_eq!(budget.number(state.names().0).unwrap_or(0), moments as u64);
            }
        }
    }
}
