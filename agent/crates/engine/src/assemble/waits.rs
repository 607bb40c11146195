//! Puts what the schedulers report on the timelines of requests.

use std::{collections::VecDeque, rc::Rc};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{
        CallId, Draw, Task,
        schedule::{Schedule, Thread},
    },
    loss::Losses,
    span::{Attr, Attributes, name},
    time::KernelTime,
    trace_type::TraceType::Wait,
};

use super::{
    budget::Budget,
    connections::LONGEST_SILENCE,
    draft::{DraftId, Origin},
    process::Process,
    timeline::{SHORTEST_SPAN, Site, State, Stretch},
    tree::{Leaf, ROOT},
};
use borehole_model::span::Evidence;

const MAX_THREADS: usize = 4096;
/// Of one thread of an RPC server, and of the whole process.
const MOST_REMEMBERED: (usize, usize) = (64, 4096);

/// The times at which a whole process could not run, in order.
#[derive(Default)]
pub struct Stops(VecDeque<[KernelTime; 2]>);

impl Stops {
    fn add(&mut self, [mut start, mut end]: [KernelTime; 2]) {
        let first = self.0.partition_point(|[_, to]| *to < start);
        let after = self.0.partition_point(|[from, _]| *from <= end).max(first);
        for [from, to] in self.0.drain(first..after) {
            (start, end) = (start.min(from), end.max(to));
        }
        self.0.insert(first, [start, end]);
        self.0.drain(..self.0.len().saturating_sub(MOST_REMEMBERED.1));
    }

    pub fn during(&self, [start, end]: [KernelTime; 2]) -> impl Iterator<Item = [KernelTime; 2]> {
        let later = self.0.range(self.0.partition_point(|[_, to]| *to <= start)..);
        later.copied().take_while(move |[from, _]| *from < end)
    }
}

/// A thread of an RPC server. Which call it serves is known only once it replies.
#[derive(Default)]
struct Handler {
    last_event: KernelTime,
    last_reply: KernelTime,
    absences: VecDeque<Stretch>,
}

#[derive(Default)]
pub struct Waits {
    pub are_traced: bool,
    pub has_goroutines: bool,
    pub pauses: Stops,
    pub throttles: Stops,
    handlers: BoundedMap<u64, Handler, MAX_THREADS>,
    /// By thread, the longest sleep of a file call that has not been reported yet.
    in_calls: BoundedMap<u32, (KernelTime, Leaf), MAX_THREADS>,
}

impl Waits {
    pub fn new(has_goroutines: bool) -> Self {
        Self { has_goroutines, ..Self::default() }
    }

    fn note_in_call(&mut self, call: CallId, sleep: Leaf, losses: &Losses) {
        let took = |leaf: &Leaf| leaf.end.since(leaf.start);
        let known = self.in_calls.get(&call.thread);
        if known.is_none_or(|(start, known)| *start != call.start || took(known) < took(&sleep)) {
            self.in_calls.insert(call.thread, (call.start, sleep), losses);
        }
    }

    pub fn sleep_in(&mut self, call: CallId) -> Option<Leaf> {
        let (start, sleep) = self.in_calls.remove(&call.thread)?;
        (start == call.start).then_some(sleep)
    }

    fn handler(&mut self, task: Task, time: KernelTime, losses: &Losses) -> &mut Handler {
        // No event says that a thread has exited.
        self.handlers.expire(|handler| time.since(handler.last_event) > LONGEST_SILENCE);
        let handler = self.handlers.entry(task.slot, losses);
        handler.last_event = time;
        handler
    }
}

fn names_of(thread: Thread, task: Task) -> Attributes {
    let mut attributes = Attributes::default();
    attributes.set_some(Attr::Function, thread.kernel_function);
    // Go's threads all have one name.
    attributes.set_some(Attr::Thread, thread.name.filter(|_| task.goid == 0));
    attributes.set_some(Attr::Waker, thread.waker.filter(|_| task.goid == 0));
    attributes
}

impl Process {
    pub fn schedule(&mut self, mut event: Schedule, time: KernelTime, budget: &mut Budget) {
        let stretches = match event.thread.take() {
            Some(thread) => self.thread_absent(&event, thread, &budget.losses),
            None => self.goroutine_changed(&event, time),
        };
        let Schedule { task, context, running_since, .. } = event;
        let stretches = stretches.into_iter().flatten().filter(|it| it.start < it.end);
        let stretches = stretches.map(|it| Stretch {
            is_handler: context.branched == 0 && it.state != State::Asleep,
            ..it
        });
        // A connection's reader can go from one request to the next without a break.
        let [first, last] = [running_since, time].map(|at| self.request_of(task, context, at));
        for id in last.into_iter().chain(first.filter(|_| first != last)) {
            stretches.clone().for_each(|stretch| self.add_stretch(id, stretch, budget));
        }
        if self.reads_rpc && last.is_none() {
            let absences = &mut self.waits.handler(task, time, &budget.losses).absences;
            absences.extend(stretches);
            absences.drain(..absences.len().saturating_sub(MOST_REMEMBERED.0));
        }
    }

    fn goroutine_changed(&mut self, event: &Schedule, time: KernelTime) -> [Option<Stretch>; 3] {
        let mut sleep = Stretch::new(State::Asleep, [event.asleep_since, event.ready_since]);
        let sighting = self.sighting(event.task, event.context, event.stack, event.asleep_since);
        if !event.stack.0.is_empty() && sighting.purpose.is_some() {
            let mut site =
                Site { place: self.lineage.locate(&self.server, &sighting), ..Site::default() };
            let mut frames = event.stack.0.iter().map(|address| u64::from_ne_bytes(*address));
            let function = frames.find_map(|address| self.server.symbols.function_before(address));
            site.attributes.set_some(Attr::Function, function);
            sleep.site = Some(site.into());
        }
        if self.lineage.inherited_place(event.task).detached {
            return Default::default();
        }
        let ready = Stretch::new(State::Ready, [event.ready_since, event.running_since]);
        [sleep, ready, Stretch::new(State::Running, [event.running_since, time])].map(Some)
    }

    fn thread_absent(
        &mut self,
        event: &Schedule,
        thread: Thread,
        losses: &Losses,
    ) -> [Option<Stretch>; 3] {
        let (asleep, ready) =
            ([event.asleep_since, event.ready_since], [event.ready_since, event.running_since]);
        if thread.is_throttled {
            self.waits.throttles.add(ready);
        }
        let state = if thread.is_throttled { State::Throttled } else { State::Preempted };
        let (call, names) = (thread.call, names_of(thread, event.task));
        let sleep = match call {
            Some(call) if asleep[1].0.saturating_sub(asleep[0].0) >= SHORTEST_SPAN => {
                let leaf = Leaf::new("wait.Kernel", Wait, Evidence::Thread, asleep[0], asleep[1]);
                self.waits.note_in_call(call, Leaf { more: Some(names.into()), ..leaf }, losses);
                None
            }
            Some(_) => None,
            None => {
                let site = Site { attributes: names, ..Site::default() };
                let state = if event.task.goid == 0 { State::Asleep } else { State::Stalled };
                let site = (!site.attributes.0.is_empty()).then(|| Rc::new(site));
                Some(Stretch { site, ..Stretch::new(state, asleep) })
            }
        };
        [sleep, Some(Stretch::new(state, ready)), None]
    }

    /// A thread has replied to a call. With the call's draft, it is also the one that ran it.
    pub fn replied(
        &mut self,
        task: Task,
        call: Option<DraftId>,
        [start, end]: [KernelTime; 2],
        budget: &mut Budget,
    ) -> Option<()> {
        self.waits.are_traced.then_some(())?;
        let handler = self.waits.handler(task, end, &budget.losses);
        let last_reply = std::mem::replace(&mut handler.last_reply, end);
        let absences = std::mem::take(&mut handler.absences);
        let call = call?;
        // It took the call once it was done with the one before, or was woken for it.
        let idle = absences.iter().find(|it| it.state == State::Asleep && it.end >= start);
        let woken = idle.filter(|idle| idle.start <= start).map(|idle| idle.end);
        let taken = woken.unwrap_or(start).max(last_reply);
        let own = [(State::Queued, [start, taken]), (State::Present, [taken, end])];
        for stretch in
            own.map(|(state, times)| Stretch::new(state, times)).into_iter().chain(absences)
        {
            self.add_stretch(call, stretch, budget);
        }
        Some(())
    }

    /// A long pause is also a trace of its own, for the calls that could not be read meanwhile.
    pub fn pause(&mut self, [start, end]: [KernelTime; 2], budget: &mut Budget) -> Option<()> {
        self.waits.pauses.add([start, end]);
        (end.0.saturating_sub(start.0) >= SHORTEST_SPAN).then_some(())?;
        let draw = Draw(self.random.u64(..)).in_detail();
        let id = self.open(Origin::Shared, draw, start, budget)?;
        self.add(id, ROOT, Leaf::new(name::PAUSE, Wait, Evidence::Process, start, end), budget)
            .map(drop)
    }
}
