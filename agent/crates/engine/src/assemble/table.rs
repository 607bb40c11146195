//! The open traces of one process. Only this table opens them, attaches work to them and closes them.

use std::{collections::BTreeMap, rc::Rc};

use borehole_model::{
    event::{SamplingDecision, Task},
    loss::Losses,
    span::{Attr, Evidence, Link},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::CorrelationKey;
use foldhash::HashMap;

use super::{
    correlation_index::CorrelationIndex,
    deep_coverage::{self, DeepCoverage},
    open_trace::{Group, OpenTrace, OpenTraceId, ParentRef, Root},
    pre_filter::PreFilter,
    quotas::Quotas,
    task_tree::CallPath,
    time_budget::{self, ProcessWaits},
    timeline::{MIN_WAIT_SPAN, State, StateInterval},
    tree::{Leaf, NodeId},
};
use crate::tier::Reason;

const MAX_CHILDREN: usize = 16_384;
/// Past this many keys a trace drops its oldest, as an upload does for the blocks that it has written.
const MAX_HELD: usize = 256;
pub const MAX_LINKS: usize = 128;
/// The open traces share this many intervals equally, but each may hold a number within the range.
const MAX_INTERVALS: usize = 1 << 19;
const INTERVALS_PER_TRACE: [usize; 2] = [16, 2048];

pub struct TraceTable {
    open_traces: BTreeMap<OpenTraceId, Box<OpenTrace>>,
    background: HashMap<Group, OpenTraceId>,
    correlation_keys: CorrelationIndex,
    last_id: OpenTraceId,
    pub quotas: Rc<Quotas>,
    pub pre_filter: PreFilter,
    pub deep_coverage: DeepCoverage,
    /// The gravest reason that a request has given for the deep tier, until that is taken.
    pub trigger: Option<Reason>,
    /// Requests that no target wants, and that the metrics have yet to count.
    #[expect(clippy::vec_box, reason = "each is boxed already, and too large to move cheaply")]
    pub uncounted: Vec<Box<OpenTrace>>,
    pub waits: ProcessWaits,
    /// While RPC is read, the kernel reports all of the process's work in detail.
    pub reads_rpc: bool,
    pub random: fastrand::Rng,
}

impl TraceTable {
    pub fn new(quotas: Rc<Quotas>, waits: ProcessWaits, random: fastrand::Rng) -> Self {
        let (open_traces, background, correlation_keys, pre_filter) = Default::default();
        Self {
            open_traces,
            background,
            correlation_keys,
            last_id: 0,
            quotas,
            pre_filter,
            deep_coverage: DeepCoverage::default(),
            trigger: None,
            uncounted: Vec::new(),
            waits,
            reads_rpc: false,
            random,
        }
    }

    pub fn losses(&self) -> &Losses {
        &self.quotas.losses
    }

    pub fn get(&self, id: OpenTraceId) -> Option<&OpenTrace> {
        self.open_traces.get(&id).map(|open_trace| &**open_trace)
    }

    pub fn get_mut(&mut self, id: OpenTraceId) -> Option<&mut OpenTrace> {
        self.open_traces.get_mut(&id).map(|open_trace| &mut **open_trace)
    }

    pub fn is_open(&self, id: OpenTraceId) -> bool {
        self.open_traces.contains_key(&id)
    }

    /// The oldest comes first.
    pub fn iter(&self) -> impl Iterator<Item = (OpenTraceId, &OpenTrace)> {
        self.open_traces.iter().map(|(id, open_trace)| (*id, &**open_trace))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (OpenTraceId, &mut OpenTrace)> {
        self.open_traces.iter_mut().map(|(id, open_trace)| (*id, &mut **open_trace))
    }

    /// Returns nothing, and counts a loss, when too many traces are open.
    pub fn open(
        &mut self,
        root: Root,
        sampling: SamplingDecision,
        time: KernelTime,
    ) -> Option<OpenTraceId> {
        let sampling = if self.reads_rpc { sampling.in_detail() } else { sampling };
        self.quotas.allows_open_trace().then(|| {
            self.quotas.open_traces.change(0, 1);
            self.last_id += 1;
            let mut open_trace = Box::new(OpenTrace::new(root, sampling, time));
            open_trace.is_intermittent = self.deep_coverage.is_intermittent;
            if open_trace.is_served() && !self.deep_coverage.covers(time) {
                open_trace.mark_shallow();
            }
            self.open_traces.insert(self.last_id, open_trace);
            self.last_id
        })
    }

    /// Opens a trace for something that concerns many requests. It is sampled by itself.
    pub fn open_shared(&mut self, time: KernelTime) -> Option<OpenTraceId> {
        let sampling = SamplingDecision(self.random.u64(..)).in_detail();
        self.open(Root::Shared, sampling, time)
    }

    /// Returns the request's trace, unless the work has left the request or has none. It then
    /// returns the trace that gathers such background work.
    pub fn open_trace_for(
        &mut self,
        request: Option<OpenTraceId>,
        call_path: &CallPath,
        task: Task,
        sampling: SamplingDecision,
        time: KernelTime,
    ) -> Option<OpenTraceId> {
        if request.is_some() && !call_path.detached {
            return request;
        }
        let group = Group::of(call_path, task);
        if let Some(id) = self.background(group) {
            return Some(id);
        }
        let id = self.open(Root::Background(group), sampling, time)?;
        self.background.insert(group, id);
        Some(id)
    }

    pub fn background(&self, group: Group) -> Option<OpenTraceId> {
        self.background.get(&group).copied()
    }

    /// Returns a group's trace. The group's later work will go to a new one.
    pub fn end_background(&mut self, group: Group) -> Option<OpenTraceId> {
        self.background.remove(&group)
    }

    pub fn end_all_background(&mut self) {
        self.background.clear();
    }

    /// Returns the span for the innermost function of `call_path`, if there is room for more spans.
    pub fn node_of(
        &mut self,
        id: OpenTraceId,
        call_path: &CallPath,
        drive: Option<&Rc<str>>,
    ) -> Option<NodeId> {
        let open_trace = self.open_traces.get_mut(&id)?;
        open_trace.has_room(&self.quotas).then_some(())?;
        let before = open_trace.tree.len();
        let node = open_trace.tree.node_of(call_path.outwards().next(), drive, open_trace.opened);
        self.quotas.nodes.change(before, open_trace.tree.len());
        Some(node)
    }

    pub fn has_room(&mut self, id: OpenTraceId) -> bool {
        self.open_traces.get_mut(&id).is_some_and(|open_trace| open_trace.has_room(&self.quotas))
    }

    /// Adds a finished span to a trace.
    pub fn add(&mut self, id: OpenTraceId, parent: NodeId, leaf: Leaf) -> Option<NodeId> {
        let state = match leaf.trace_type {
            TraceType::Os => Some(State::InFileCall),
            _ => leaf.sent.as_ref().map(|_| State::AwaitingService),
        };
        if let Some(state) = state {
            self.add_interval(id, StateInterval::new(state, [leaf.start, leaf.end]));
        }
        let open_trace = self.open_traces.get_mut(&id)?;
        open_trace.touch(leaf.end);
        // A call that was let in is finished even at the limit, or its new scopes would be empty.
        if matches!(leaf.trace_type, TraceType::Disk | TraceType::Wait)
            && !open_trace.has_room(&self.quotas)
        {
            return None;
        }
        let before = open_trace.tree.len();
        let node = open_trace.tree.add(parent, leaf);
        self.quotas.nodes.change(before, open_trace.tree.len());
        Some(node)
    }

    /// Adds a span that began under `request`. If that has closed since, it is background work.
    pub fn add_late(
        &mut self,
        request: Option<OpenTraceId>,
        call_path: &CallPath,
        task: Task,
        sampling: SamplingDecision,
        leaf: Leaf,
    ) -> Option<(OpenTraceId, NodeId)> {
        let request = request.filter(|request| self.is_open(*request));
        let id = self.open_trace_for(request, call_path, task, sampling, leaf.start)?;
        let parent = self.node_of(id, call_path, None)?;
        Some((id, self.add(id, parent, leaf)?))
    }

    /// Notes what a trace's work was doing for a while, for its time budget.
    pub fn add_interval(&mut self, id: OpenTraceId, interval: StateInterval) {
        let Some(open_trace) = self.open_traces.get_mut(&id).filter(|_| self.waits.are_traced)
        else {
            return;
        };
        if interval.end <= open_trace.began()
            || open_trace.ended().is_some_and(|end| interval.start >= end)
        {
            return;
        }
        let [fewest, most] = INTERVALS_PER_TRACE;
        let most = (MAX_INTERVALS / self.quotas.open_traces.get().max(1)).clamp(fewest, most);
        // Background work is settled only if it becomes part of a call.
        let is_served = open_trace.is_served();
        if is_served || self.reads_rpc && open_trace.timeline.intervals.len() < most {
            open_trace.timeline.add(interval);
        }
        if is_served && open_trace.timeline.intervals.len() > most {
            let (until, before) =
                (open_trace.ended().unwrap_or(open_trace.timeline.middle()), open_trace.tree.len());
            time_budget::settle(open_trace, until, &self.waits, &self.quotas);
            self.quotas.nodes.change(before, open_trace.tree.len());
            open_trace.timeline.intervals.truncate(most);
        }
    }

    /// Notes that some of a request's bytes lay in the socket before the server read them.
    pub fn add_unread_time(&mut self, id: OpenTraceId, [arrived, read]: [KernelTime; 2]) {
        let waited = read.0.saturating_sub(arrived.0);
        if let Some(open_trace) = self.get_mut(id).filter(|_| waited >= MIN_WAIT_SPAN) {
            open_trace.arrived.get_or_insert(arrived);
            open_trace.facts.add(Attr::Unread, waited);
            self.add_interval(id, StateInterval::new(State::Unread, [arrived, read]));
        }
    }

    /// Lets later work find this trace by a key that both carry.
    pub fn index(&mut self, id: OpenTraceId, correlation_key: CorrelationKey) {
        let Some(open_trace) = self
            .open_traces
            .get_mut(&id)
            .filter(|it| !it.correlation_keys.contains(&correlation_key))
        else {
            return;
        };
        open_trace.correlation_keys.push_back(correlation_key);
        self.correlation_keys.insert(correlation_key, id);
        if open_trace.correlation_keys.len() > MAX_HELD
            && let Some(oldest) = open_trace.correlation_keys.pop_front()
        {
            self.correlation_keys.remove(oldest, id);
        }
    }

    pub fn unindex(&mut self, id: OpenTraceId, correlation_key: CorrelationKey) {
        self.correlation_keys.remove(correlation_key, id);
    }

    pub fn has_correlation_keys(&self) -> bool {
        !self.correlation_keys.is_empty()
    }

    /// Returns the traces that have this key. With a time, only those that were being served then.
    pub fn traces_with(
        &self,
        correlation_key: CorrelationKey,
        during: Option<KernelTime>,
    ) -> Vec<OpenTraceId> {
        let was_open =
            |open_trace: &OpenTrace| during.is_none_or(|time| open_trace.was_open_at(time));
        self.correlation_keys
            .get(correlation_key)
            .filter(|id| self.get(*id).is_some_and(was_open))
            .collect()
    }

    /// Makes `child` a part of another trace. A child must be the newer, which rules out a cycle.
    pub fn attach_child(
        &mut self,
        (open_trace, node): (OpenTraceId, NodeId),
        child: OpenTraceId,
        link: Evidence,
    ) {
        let is_free = |it: &&OpenTrace| child > open_trace && it.parent_ref.is_none();
        let Some(began) = self.get(child).filter(is_free).map(|it| it.opened) else { return };
        let has_room = |it: &&mut OpenTrace| it.awaited + it.children.len() < MAX_CHILDREN;
        if let Some(parent) = self.get_mut(open_trace).filter(has_room) {
            parent.awaited += 1;
            parent.last_call = parent.last_call.max(began);
            self.open_traces
                .entry(child)
                .and_modify(|it| it.parent_ref = Some(ParentRef { open_trace, node, link }));
        }
    }

    /// Gives the root of `from` a span link to another trace.
    pub fn link(&mut self, from: OpenTraceId, to: Link) {
        self.open_traces.entry(from).and_modify(|open_trace| open_trace.links.push(to));
    }

    /// Fixes the ids of a trace's root, which has this type, so that others can link to it.
    pub fn link_to(&mut self, id: OpenTraceId, trace_type: TraceType) -> Option<Link> {
        Some(self.open_traces.get_mut(&id)?.link(trace_type, &mut self.random))
    }

    /// Notes whether a request that has just ended is a reason to switch the deep tier on.
    pub fn note_trigger(&mut self, id: OpenTraceId) {
        let open_trace = self.get(id).filter(|_| self.deep_coverage.is_intermittent);
        let trigger = open_trace.and_then(|it| deep_coverage::trigger_of(it, self.pre_filter));
        self.trigger = Reason::gravest(self.trigger, trigger);
    }

    /// Drops a request at once if no target can want it and no more work can join it.
    pub fn discard_if_unwanted(&mut self, id: OpenTraceId) -> bool {
        let is_unwanted =
            self.get(id).is_some_and(|open_trace| self.pre_filter.is_done_with(open_trace));
        if is_unwanted {
            let removed = self.open_traces.remove(&id);
            self.uncounted.extend(removed.filter(|_| self.pre_filter.counts));
            self.quotas.open_traces.change(1, 0);
        }
        is_unwanted
    }

    /// Closes the traces that `picks` chooses, and calls `on_close` for each. It returns those
    /// that are not part of another, and that some target may want.
    pub fn close(
        &mut self,
        picks: impl Fn(OpenTraceId, &mut OpenTrace) -> bool,
        mut on_close: impl FnMut(OpenTraceId, &mut OpenTrace),
    ) -> Vec<OpenTrace> {
        let mut taken: BTreeMap<_, _> =
            self.open_traces.extract_if(.., |id, open_trace| picks(*id, open_trace)).collect();
        let mut closed: Vec<_> = self.uncounted.drain(..).map(|it| *it).collect();
        // The newest goes first, since a child is newer than its parent.
        while let Some((id, mut open_trace)) = taken.pop_last() {
            self.quotas.open_traces.change(1, 0);
            on_close(id, &mut open_trace);
            open_trace
                .correlation_keys
                .iter()
                .for_each(|correlation_key| self.correlation_keys.remove(*correlation_key, id));
            if let Root::Background(group) = open_trace.root
                && self.background(group) == Some(id)
            {
                self.background.remove(&group);
            }
            let parent = open_trace.parent_ref.map(|it| it.open_trace);
            match parent.and_then(|id| taken.get_mut(&id).or(self.open_traces.get_mut(&id))) {
                Some(parent) => {
                    parent.awaited -= 1;
                    parent.children.push(*open_trace);
                }
                None => {
                    self.quotas.nodes.change(open_trace.nodes(), 0);
                    if self.pre_filter.counts || !self.pre_filter.passes_over(&open_trace) {
                        closed.push(*open_trace);
                    }
                }
            }
        }
        closed.reverse();
        closed
            .iter_mut()
            .for_each(|open_trace| time_budget::close(open_trace, &self.waits, &self.quotas));
        closed
    }
}
