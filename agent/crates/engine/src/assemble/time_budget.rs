//! Settles the timeline of a request: its budget goes on its span, and its long waits below that.

use borehole_model::{time::KernelTime, trace_type::TraceType};

use super::{
    budget::Budget,
    draft::{Draft, DraftId, Origin},
    process::Process,
    timeline::{State, Stretch, Timeline, Wait},
    tree::{Leaf, ROOT},
    waits::Waits,
};
use borehole_model::span::Evidence;

/// Each draft has an equal share of the first, but holds between the other two.
const MOST_STRETCHES: (usize, usize, usize) = (1 << 19, 16, 2048);
/// A request that moves this soon after its process was throttled had been held up by that.
const SOON: u64 = 10_000_000;

impl Process {
    pub fn add_stretch(&mut self, id: DraftId, stretch: Stretch, budget: &mut Budget) {
        let Some(draft) = self.drafts.get_mut(&id).filter(|_| self.waits.are_traced) else {
            return;
        };
        if stretch.end <= draft.began() || draft.ended().is_some_and(|end| stretch.start >= end) {
            return;
        }
        let (shared, fewest, most) = MOST_STRETCHES;
        let most = (shared / budget.drafts.max(1)).clamp(fewest, most);
        // Background work is settled only if a call adopts it.
        let is_served = matches!(draft.origin, Origin::Request { .. } | Origin::Call);
        if is_served || self.reads_rpc && draft.timeline.stretches.len() < most {
            draft.timeline.add(stretch);
        }
        if is_served && draft.timeline.stretches.len() > most {
            let until = draft.ended().unwrap_or(draft.timeline.middle());
            budget.nodes -= draft.tree.len();
            draft.settle(until, &self.waits, budget);
            budget.nodes += draft.tree.len();
            draft.timeline.stretches.truncate(most);
        }
    }
}

impl Draft {
    /// Gives its budget to each request or served call in it. No more events will come for them.
    pub fn close_timeline(&mut self, waits: &Waits, budget: &Budget) {
        self.adopted.iter_mut().for_each(|adopted| adopted.close_timeline(waits, budget));
        let is_served = self.rpc().is_none_or(|rpc| rpc.ends.is_served());
        let Some(end) = self.ended().filter(|_| is_served && waits.are_traced) else { return };
        for adopted in &mut self.adopted {
            match adopted.ended() {
                Some(end) => {
                    self.timeline.add(Stretch::new(State::AwaitingService, [adopted.opened, end]))
                }
                None => self.timeline.stretches.append(&mut adopted.timeline.stretches),
            }
        }
        self.settle(end, waits, budget);
        self.facts.0.extend(std::mem::take(&mut self.timeline).into_budget().0);
    }

    fn settle(&mut self, until: KernelTime, waits: &Waits, budget: &Budget) {
        let (start, ended) = (self.began(), self.ended());
        ended.inspect(|end| self.timeline.drop_unawaited(*end));
        let times = [self.timeline.unsettled_since(start), until];
        let pauses = waits.pauses.during(times).map(|it| (State::Paused, it));
        let throttles =
            waits.throttles.during(times).filter_map(|it| match waits.pauses.during(it).next() {
                Some(_) => Some((State::Throttled, it)),
                None => was_held(&self.timeline, it, until).then_some((State::Limited, it)),
            });
        let stops: Vec<_> = pauses.chain(throttles).collect();
        for (state, [from, to]) in stops {
            self.timeline.add(Stretch::new(state, [from.max(times[0]), to.min(until)]));
        }
        for Wait { name, stretch } in self.timeline.settle(start, until) {
            if !self.has_room(budget) {
                break;
            }
            let link = match stretch.state {
                State::Paused | State::Limited | State::Throttled => Evidence::Process,
                State::Unread => Evidence::Connection,
                State::Ready | State::Stalled => Evidence::Goroutine,
                State::Asleep if waits.has_goroutines => Evidence::Goroutine,
                _ => Evidence::Thread,
            };
            let site = stretch.site.as_deref();
            let parent = site.and_then(|site| self.tree.known_node(&site.place)).unwrap_or(ROOT);
            let leaf = Leaf::new(name, TraceType::Wait, link, stretch.start, stretch.end);
            self.tree
                .add(parent, Leaf { more: site.map(|it| it.attributes.clone().into()), ..leaf });
        }
    }
}

/// Otherwise it was waiting for something else all the same.
fn was_held(timeline: &Timeline, [from, to]: [KernelTime; 2], until: KernelTime) -> bool {
    let is_soon = |time: KernelTime| time.0.abs_diff(to.0) <= SOON;
    let shows_it = |it: &Stretch| {
        is_soon(it.end) || it.state == State::Ready && it.start < to && from < it.end
    };
    is_soon(until) || timeline.stretches.iter().any(shows_it)
}
