//! A trace that can still grow, and when it stops doing so.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use borehole_model::{
    event::{SamplingDecision, Task, Total},
    hop::Hop,
    profile::Kind,
    span::{Attr, Attributes, Evidence, Incomplete, Link, SpanId, TraceId},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{CorrelationKey, session::Exchange};

use super::{
    call_span::Rpc,
    quotas::Quotas,
    request_span::Endpoints,
    spans::trace_id,
    task_tree::{CallPath, Scope},
    timeline::Timeline,
    tree::{NodeId, Tree},
};

/// A server can answer at quorum while other drives still work, so a trace waits for quiet.
const LINGER: Duration = Duration::from_millis(500);
/// The same, while a known step of its work is still to come.
const EXTENDED_LINGER: Duration = Duration::from_secs(5);
/// Work that goes on this long after the response has a life of its own.
const MAX_LINGER: Duration = Duration::from_secs(30);
/// Endless background loops are cut into traces of this length.
const MAX_BACKGROUND_DURATION: Duration = Duration::from_secs(5);

pub type OpenTraceId = u64;

/// What gathers the work that no request caused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    Scope(u64),
    /// A scope that will end, and so is not cut short.
    Piece(u64),
    Task {
        slot: u64,
        goid: u64,
    },
}

impl Group {
    pub fn of(call_path: &CallPath, task: Task) -> Self {
        match call_path.outwards().last() {
            Some(scope) if scope.kind() == Kind::Layer => Self::Scope(scope.id),
            Some(scope) => Self::Piece(scope.id),
            None => Self::Task { slot: task.slot, goid: task.goid },
        }
    }
}

/// What a trace is about.
pub enum Root {
    /// An HTTP request. `stream` is 0 with HTTP/1.x. `exchange` is set once the request has ended.
    Request {
        connection: u32,
        stream: u64,
        exchange: Option<(Box<Exchange>, Endpoints)>,
    },
    /// A remote call, served or made.
    Call(Box<Rpc>),
    /// Something that concerns several of those, such as a pause or a file call that serves them all.
    Shared,
    /// It was taken for a request, and is none.
    Withdrawn,
    Background(Group),
}

/// The span that an open trace's own will hang from, and the evidence for that.
#[derive(Clone, Copy)]
pub struct ParentRef {
    pub open_trace: OpenTraceId,
    pub node: NodeId,
    pub link: Evidence,
}

pub struct OpenTrace {
    pub root: Root,
    pub sampling: SamplingDecision,
    /// Fixed early by a link to it, or by the report of a stuck request that its trace is to follow.
    pub id: Option<TraceId>,
    pub root_id: Option<SpanId>,
    pub links: Vec<Link>,
    pub correlation_keys: VecDeque<CorrelationKey>,
    pub expects_more: bool,
    /// The name of the work that its call began, and that the child calls go on with.
    pub gathers: Option<&'static str>,
    /// What the kernel added up, if it did so for this request alone.
    pub totals: Option<Vec<Total>>,
    /// The deep tier was off for some of its work.
    pub is_shallow: bool,
    /// It was opened while the deep tier was on only part of the time.
    pub is_intermittent: bool,
    /// The longest stall that has been reported.
    pub stuck_for: Duration,
    pub cpu_samples: u32,
    pub opened: KernelTime,
    /// When its first bytes arrived, if they then lay unread in the socket.
    pub arrived: Option<KernelTime>,
    pub last_activity: KernelTime,
    /// When the newest of its children began.
    pub last_call: KernelTime,

    pub tree: Tree,
    pub timeline: Timeline,
    /// More attributes for its request or call.
    pub facts: Attributes,
    pub incomplete: Option<Incomplete>,
    /// Its timed calls that may not have returned.
    timed_calls: Vec<Rc<Scope>>,
    pub parent_ref: Option<ParentRef>,
    /// The open traces that could each have been its parent.
    pub possible_causes: Vec<OpenTraceId>,
    /// How many of the open traces that are its children are still open, and those that have closed.
    pub awaited: usize,
    pub children: Vec<OpenTrace>,
}

impl OpenTrace {
    pub fn new(root: Root, sampling: SamplingDecision, opened: KernelTime) -> Self {
        Self {
            root,
            sampling,
            id: None,
            root_id: None,
            links: Vec::new(),
            correlation_keys: VecDeque::new(),
            expects_more: false,
            gathers: None,

            possible_causes: Vec::new(),
            totals: Some(Vec::new()),
            is_shallow: false,
            is_intermittent: false,
            stuck_for: Duration::ZERO,
            cpu_samples: 0,
            opened,
            arrived: None,
            last_activity: opened,
            last_call: KernelTime::default(),

            tree: Tree::default(),
            timeline: Timeline::default(),
            facts: Attributes::default(),
            incomplete: None,
            timed_calls: Vec::new(),
            parent_ref: None,
            awaited: 0,
            children: Vec::new(),
        }
    }

    /// An empty open trace for a report on this one while it is unanswered.
    pub fn blank_report(&self, root: Root) -> Self {
        let mut report = Self::new(root, self.sampling, self.opened);
        report.arrived = self.arrived;
        report.facts.set_some(Attr::Unread, self.facts.number(Attr::Unread));
        report
    }

    pub fn is_served(&self) -> bool {
        matches!(self.root, Root::Request { .. } | Root::Call(_))
    }

    /// Whether all of its calls are reported.
    pub fn is_whole(&self) -> bool {
        self.sampling.is_detailed() && !self.is_shallow
    }

    /// Notes that the deep tier has missed some of its work. Its totals would then be too low.
    pub fn mark_shallow(&mut self) {
        (self.is_shallow, self.totals) = (true, None);
    }

    pub fn rpc(&self) -> Option<&Rpc> {
        if let Root::Call(rpc) = &self.root { Some(rpc) } else { None }
    }

    pub fn rpc_mut(&mut self) -> Option<&mut Rpc> {
        if let Root::Call(rpc) = &mut self.root { Some(rpc) } else { None }
    }

    /// Its HTTP request and response, once that has ended.
    pub fn exchange(&self) -> Option<&Exchange> {
        let Root::Request { exchange: Some((exchange, _)), .. } = &self.root else { return None };
        Some(exchange)
    }

    /// Its remote call, while that waits for an answer. A stream has none to wait for.
    pub fn unanswered_rpc(&self) -> Option<&Rpc> {
        self.rpc().filter(|rpc| rpc.outcome.is_none() && !rpc.call.command.is_stream)
    }

    pub fn began(&self) -> KernelTime {
        let read = self.exchange().map_or(self.opened, |exchange| exchange.start);
        self.arrived.map_or(read, |arrived| arrived.min(read))
    }

    /// When its request or call was over.
    pub fn ended(&self) -> Option<KernelTime> {
        let of_call = || Some(self.rpc()?.outcome.as_ref()?.end);
        self.exchange().map(|exchange| exchange.end).or_else(of_call)
    }

    pub fn was_open_at(&self, time: KernelTime) -> bool {
        self.opened <= time
            && (self.gathers.is_some() || self.ended().is_none_or(|end| time <= end))
    }

    pub fn fixed_id(&mut self, random: &mut fastrand::Rng) -> TraceId {
        *self.id.get_or_insert_with(|| trace_id(self.sampling, random))
    }

    /// A link to its root, which has this type.
    pub fn link(&mut self, trace_type: TraceType, random: &mut fastrand::Rng) -> Link {
        let span = *self.root_id.get_or_insert_with(|| random.u64(1..).into());
        Link { trace: self.fixed_id(random), span, trace_type }
    }

    pub fn touch(&mut self, time: KernelTime) {
        self.last_activity = self.last_activity.max(time);
    }

    pub fn has_room(&mut self, quotas: &Quotas) -> bool {
        let has_room = quotas.allows_node(self.tree.is_full());
        if !has_room {
            self.incomplete.get_or_insert(Incomplete::SpanLimit);
        }
        has_room
    }

    /// With those of the open traces that are its children.
    pub fn nodes(&self) -> usize {
        self.tree.len() + self.children.iter().map(Self::nodes).sum::<usize>()
    }

    /// Adds the calls that it has made, and those that the open traces it has adopted have.
    pub fn list_hops(&self, into: &mut Vec<Hop>) {
        into.extend(self.rpc().filter(|rpc| !rpc.ends.is_served()).and_then(|rpc| rpc.hop));
        into.extend(self.tree.hops());
        self.children.iter().for_each(|children| children.list_hops(into));
    }

    pub fn await_return(&mut self, scope: Rc<Scope>) {
        self.timed_calls.retain(|call| !call.has_returned());
        self.timed_calls.extend(Some(scope).filter(|scope| scope.kind().is_timed()));
    }

    pub fn has_open_calls(&self) -> bool {
        self.awaited > 0 || self.timed_calls.iter().any(|call| !call.has_returned())
    }

    /// `waits` says whether one of its calls or block requests is still in flight.
    pub fn is_due(&self, now: KernelTime, waits: bool) -> bool {
        let linger = if self.expects_more { EXTENDED_LINGER } else { LINGER };
        let quiet = !waits && now.since(self.last_activity) >= linger;
        let age = now.since(self.opened);
        match (self.ended(), &self.root) {
            _ if self.gathers.is_some() => quiet,
            (Some(end), _) => quiet || now.since(end) >= MAX_LINGER,
            (None, Root::Request { .. } | Root::Call(_)) => false,
            (None, Root::Withdrawn) => true,
            (None, Root::Background(Group::Piece(_)) | Root::Shared) => quiet || age >= MAX_LINGER,
            (None, Root::Background(_)) => {
                quiet || age >= if waits { MAX_LINGER } else { MAX_BACKGROUND_DURATION }
            }
        }
    }
}
