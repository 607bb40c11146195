//! Puts what the kernel's and Go's schedulers report on the timelines of requests.

use std::{collections::VecDeque, rc::Rc};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{
        CallId, Task,
        schedule::{Schedule, Thread},
    },
    loss::Losses,
    span::{Attr, Attributes, Evidence, name},
    time::KernelTime,
    trace_type::TraceType::Wait,
};

use super::{
    IDLE_TIMEOUT,
    attribution::Attribution,
    open_trace::OpenTraceId,
    table::TraceTable,
    timeline::{MIN_WAIT_SPAN, Site, State, StateInterval},
    tree::{Leaf, ROOT},
};

const MAX_THREADS: usize = 4096;
/// How many times off the CPU are remembered for one thread of an RPC server.
const MAX_ABSENCES: usize = 64;

/// A thread of an RPC server. Which call it serves is known only once it replies.
#[derive(Default)]
struct Handler {
    last_event: KernelTime,
    last_reply: KernelTime,
    absences: VecDeque<StateInterval>,
}

#[derive(Default)]
pub struct Scheduler {
    handlers: BoundedMap<u64, Handler, MAX_THREADS>,
    /// By thread, the longest sleep of a file call that has not been reported yet.
    in_calls: BoundedMap<u32, (KernelTime, Leaf), MAX_THREADS>,
}

fn names_of(thread: Thread, task: Task) -> Attributes {
    let mut attributes = Attributes::default();
    attributes.set_some(Attr::Function, thread.kernel_function);
    // Go's threads all have one name.
    attributes.set_some(Attr::Thread, thread.name.filter(|_| task.goid == 0));
    attributes.set_some(Attr::Waker, thread.waker.filter(|_| task.goid == 0));
    attributes
}

impl Scheduler {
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
        self.handlers.expire(|handler| time.since(handler.last_event) > IDLE_TIMEOUT);
        let handler = self.handlers.entry(task.slot, losses);
        handler.last_event = time;
        handler
    }

    pub fn schedule(&mut self, work: &mut Attribution, mut event: Schedule, time: KernelTime) {
        let intervals = match event.thread.take() {
            Some(thread) => self.thread_absent(work.table, &event, thread),
            None => Self::goroutine_changed(work, &event, time),
        };
        let Schedule { task, context, running_since, .. } = event;
        let intervals = intervals.into_iter().flatten().filter(|it| it.start < it.end);
        let intervals = intervals.map(|it| StateInterval {
            is_handler: context.branched == 0 && it.state != State::Asleep,
            ..it
        });
        // A connection's reader can go from one request to the next without a break.
        let [first, last] = [running_since, time].map(|at| work.request_of(task, context, at));
        for id in last.into_iter().chain(first.filter(|_| first != last)) {
            // A goroutine whose last change was missed would seem to have run ever since.
            if running_since == KernelTime(0) && work.table.get(id).is_some_and(|it| it.is_shallow)
            {
                continue;
            }
            intervals.clone().for_each(|interval| work.table.add_interval(id, interval));
        }
        if work.table.reads_rpc && last.is_none() {
            let absences = &mut self.handler(task, time, work.table.losses()).absences;
            absences.extend(intervals);
            absences.drain(..absences.len().saturating_sub(MAX_ABSENCES));
        }
    }

    fn goroutine_changed(
        work: &mut Attribution,
        event: &Schedule,
        time: KernelTime,
    ) -> [Option<StateInterval>; 3] {
        let mut sleep = StateInterval::new(State::Asleep, [event.asleep_since, event.ready_since]);
        let Schedule { task, context, stack, asleep_since, .. } = *event;
        if !event.stack.0.is_empty() && work.request_of(task, context, asleep_since).is_some() {
            let mut site = Site {
                call_path: work.locate(task, context, stack, asleep_since).1,
                ..Site::default()
            };
            let mut frames = event.stack.0.iter().map(|address| u64::from_ne_bytes(*address));
            let function = frames.find_map(|address| work.server.symbols.function_before(address));
            site.attributes.set_some(Attr::Function, function);
            sleep.site = Some(site.into());
        }
        if work.task_tree.inherited_call_path(event.task).detached {
            return Default::default();
        }
        let ready = StateInterval::new(State::Ready, [event.ready_since, event.running_since]);
        [sleep, ready, StateInterval::new(State::Running, [event.running_since, time])].map(Some)
    }

    fn thread_absent(
        &mut self,
        table: &mut TraceTable,
        event: &Schedule,
        thread: Thread,
    ) -> [Option<StateInterval>; 3] {
        let (asleep, ready) =
            ([event.asleep_since, event.ready_since], [event.ready_since, event.running_since]);
        if thread.is_throttled {
            table.waits.throttles.add(ready);
        }
        let state = if thread.is_throttled { State::Throttled } else { State::Preempted };
        let (call, names) = (thread.call, names_of(thread, event.task));
        let sleep = match call {
            Some(call) if asleep[1].0.saturating_sub(asleep[0].0) >= MIN_WAIT_SPAN => {
                let leaf = Leaf::new("wait.Kernel", Wait, Evidence::Thread, asleep[0], asleep[1]);
                self.note_in_call(call, Leaf { more: Some(names.into()), ..leaf }, table.losses());
                None
            }
            Some(_) => None,
            None => {
                let site = Site { attributes: names, ..Site::default() };
                let state = if event.task.goid == 0 { State::Asleep } else { State::Stalled };
                let site = (!site.attributes.0.is_empty()).then(|| Rc::new(site));
                Some(StateInterval { site, ..StateInterval::new(state, asleep) })
            }
        };
        [sleep, Some(StateInterval::new(state, ready)), None]
    }

    /// A thread has replied to a call. With the call's open trace, it is also the one that ran it.
    pub fn replied(
        &mut self,
        table: &mut TraceTable,
        task: Task,
        call: Option<OpenTraceId>,
        [start, end]: [KernelTime; 2],
    ) {
        if !table.waits.are_traced {
            return;
        }
        let handler = self.handler(task, end, table.losses());
        let last_reply = std::mem::replace(&mut handler.last_reply, end);
        let absences = std::mem::take(&mut handler.absences);
        let Some(call) = call else { return };
        // It took the call once it was done with the one before, or was woken for it.
        let idle = absences.iter().find(|it| it.state == State::Asleep && it.end >= start);
        let woken = idle.filter(|idle| idle.start <= start).map(|idle| idle.end);
        let taken = woken.unwrap_or(start).max(last_reply);
        let own = [(State::Queued, [start, taken]), (State::Present, [taken, end])];
        let own = own.map(|(state, times)| StateInterval::new(state, times));
        // Between slots a thread's absences are not reported, so it is not known to have run.
        let known = if table.get(call).is_some_and(|it| it.is_shallow) { 1 } else { own.len() };
        for interval in own.into_iter().take(known).chain(absences) {
            table.add_interval(call, interval);
        }
    }
}

/// A long pause is also a trace of its own, for the calls that could not be read meanwhile.
pub fn pause(table: &mut TraceTable, [start, end]: [KernelTime; 2]) {
    table.waits.pauses.add([start, end]);
    if end.0.saturating_sub(start.0) >= MIN_WAIT_SPAN
        && let Some(id) = table.open_shared(start)
    {
        table.add(id, ROOT, Leaf::new(name::PAUSE, Wait, Evidence::Process, start, end));
    }
}
