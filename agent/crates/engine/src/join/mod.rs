//! Holds the callee's subtrace of each call until its caller's trace has been sampled, on this node or
//! on another. It does no I/O, and has no clock but the one that it is given.

mod message;
mod ready;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use borehole_model::{
    bounded_map::BoundedMap,
    hop::{Callee, Hop, HopKey},
    loss::{Loss, Losses},
    span::{Attr, SpanId, SpanKind, Trace},
    time::KernelTime,
    trace_type::TraceType,
};
pub use message::{DecisionMessage, Inherited, ParentContext, RemoteDecision, Skew, TargetId};
pub use ready::{LinkTarget, Ready};

/// How often a caller says that it is still undecided, and how long a subtrace waits without a message.
pub const REMINDER_PERIOD: Duration = Duration::from_secs(2);
pub const DECISION_TIMEOUT: Duration = Duration::from_secs(6);
/// A subtrace can linger for 30 s after its call.
const RETENTION: Duration = Duration::from_secs(40);
const MAX_HELD_BYTES: usize = 32 << 20;
const MAX_REMEMBERED: usize = 65_536;
pub const MAX_CALLEES: usize = 256;

/// Whose decision a subtrace can wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Nobody,
    ThisNode,
    Peers,
}

struct Held {
    trace: Trace,
    /// Without one it is shared work, which waits for the calls that it links to.
    key: Option<HopKey>,
    /// It came while the deep tiers were on only in slots, so its caller's may have missed the call.
    is_from_slots: bool,
    last_message: KernelTime,
    bytes: usize,
}

pub struct Joiner {
    pub reach: Reach,
    pub uses_slots: bool,
    /// The subtraces that wait for a decision, oldest first.
    held: BTreeMap<u64, Held>,
    by_key: HashMap<HopKey, u64>,
    held_bytes: usize,
    numbered: u64,
    /// The decisions that came before their subtraces.
    decisions: BoundedMap<HopKey, (KernelTime, RemoteDecision, Skew), MAX_REMEMBERED>,
    link_targets: BoundedMap<SpanId, (KernelTime, LinkTarget), MAX_REMEMBERED>,
    /// The names by which this node has been called.
    callees: BoundedMap<Callee, (), MAX_CALLEES>,
    ready: VecDeque<Ready>,
    losses: Arc<Losses>,
}

impl Joiner {
    pub fn new(losses: Arc<Losses>) -> Self {
        Self {
            reach: Reach::Nobody,
            uses_slots: false,
            held: BTreeMap::new(),
            by_key: HashMap::new(),
            held_bytes: 0,
            numbered: 0,
            decisions: BoundedMap::default(),
            link_targets: BoundedMap::default(),
            callees: BoundedMap::default(),
            ready: VecDeque::new(),
            losses,
        }
    }

    pub fn callees(&self) -> impl Iterator<Item = Callee> {
        self.callees.keys().copied()
    }

    pub fn serves(&self, callee: Callee) -> bool {
        self.callees.get(&callee).is_some()
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn oldest_held(&self) -> Option<KernelTime> {
        self.held.values().map(|held| held.trace.origin.began).min()
    }

    /// The calls that the held subtraces have made, whose callees wait in turn.
    pub fn open_hops(&self) -> impl Iterator<Item = Hop> {
        self.held.values().flat_map(|held| held.trace.calls().map(|(hop, _)| hop))
    }

    /// `trusts_callers` says that a context on the wire settles it for every target.
    pub fn offer(&mut self, trace: Trace, trusts_callers: bool, now: KernelTime) {
        let root = &trace.spans[0];
        if root.trace_type == TraceType::Os && !root.links.is_empty() {
            return self.hold(trace, None, now);
        }
        let hop = root.hop.filter(|_| root.kind == SpanKind::Server && self.reach != Reach::Nobody);
        let Some(Hop { key, callee }) = hop else {
            return self.ready.push_back(Ready::alone(trace));
        };
        // Anyone can send a request with any name in it, but only a node's is accepted.
        if root.attributes.number(Attr::Status).is_none_or(|status| (200..300).contains(&status)) {
            self.callees.insert_uncounted(callee, ());
        }
        match self.decisions.remove(&key) {
            Some((_, decision, skew)) => {
                self.ready.push_back(Ready::decided(trace, decision, skew))
            }
            None if self.by_key.contains_key(&key)
                || trusts_callers && trace.origin.caller.is_some() =>
            {
                self.ready.push_back(Ready::alone(trace))
            }
            None => self.hold(trace, Some(key), now),
        }
    }

    fn hold(&mut self, trace: Trace, key: Option<HopKey>, last_message: KernelTime) {
        let bytes = size_of::<Held>() + trace.memory();
        (self.numbered, self.held_bytes) = (self.numbered + 1, self.held_bytes + bytes);
        self.by_key.extend(key.map(|key| (key, self.numbered)));
        let is_from_slots = self.uses_slots;
        self.held.insert(self.numbered, Held { trace, key, is_from_slots, last_message, bytes });
        while self.held_bytes > MAX_HELD_BYTES
            && let Some(&oldest) = self.held.keys().next()
        {
            self.losses.add(Loss::HopTableFull, 1);
            self.give_up(oldest);
        }
    }

    fn release(&mut self, number: u64) -> Option<Held> {
        let held = self.held.remove(&number)?;
        self.held_bytes -= held.bytes;
        held.key.inspect(|key| _ = self.by_key.remove(key));
        Some(held)
    }

    pub fn give_up(&mut self, number: u64) {
        let Some(Held { trace, key, is_from_slots, .. }) = self.release(number) else { return };
        self.ready.push_back(match key {
            Some(_) if self.reach == Reach::Peers && is_from_slots => Ready::unsampled(trace),
            Some(key) if self.reach == Reach::Peers => {
                self.losses.add(Loss::HopUnjoined, 1);
                Ready::unjoined(trace, key)
            }
            Some(_) => Ready::alone(trace),
            None => {
                let links = trace.spans[0].links.iter();
                let link_targets = links
                    .filter_map(|link| Some((*link, self.link_targets.get(&link.span)?.1.clone())));
                let link_targets = link_targets.collect();
                Ready::shared(trace, link_targets)
            }
        });
    }

    pub fn hear(&mut self, message: DecisionMessage, skew: Skew, now: KernelTime) {
        let (DecisionMessage::Pending(key) | DecisionMessage::Decided(key, _)) = message;
        match (message, self.by_key.get(&key).copied()) {
            (DecisionMessage::Pending(_), Some(number)) => {
                self.held.entry(number).and_modify(|held| held.last_message = now);
            }
            (DecisionMessage::Pending(_), None) => {}
            (DecisionMessage::Decided(_, decision), Some(number)) => {
                let subtrace = self.release(number).map(|held| held.trace);
                self.ready
                    .extend(subtrace.map(|subtrace| Ready::decided(subtrace, decision, skew)));
            }
            // Most that are never claimed are for other nodes. One that is missed counts as unjoined.
            (DecisionMessage::Decided(_, decision), None) => {
                self.decisions.insert_uncounted(key, (now, decision, skew))
            }
        }
    }

    /// Notes what became of a call that shared work links to.
    pub fn settle(&mut self, linked_as: SpanId, link_target: LinkTarget, now: KernelTime) {
        self.link_targets.insert_uncounted(linked_as, (now, link_target));
    }

    /// Lets go of what has waited long enough, or has nothing left to wait for.
    pub fn tick(&mut self, now: KernelTime) {
        let is_due = |held: &Held| match held.key {
            Some(_) => now.since(held.last_message) > DECISION_TIMEOUT,
            None => {
                now.since(held.last_message) > RETENTION / 2
                    || held.trace.spans[0]
                        .links
                        .iter()
                        .all(|it| self.link_targets.get(&it.span).is_some())
            }
        };
        let due = self.held.iter().filter(|(_, held)| is_due(held)).map(|(number, _)| *number);
        due.collect::<Vec<_>>().into_iter().for_each(|number| self.give_up(number));
        self.decisions.expire(|(since, ..)| now.since(*since) > RETENTION);
        self.link_targets.expire(|(since, _)| now.since(*since) > RETENTION);
    }

    pub fn has_subtraces(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// The order in which to give up on all. The subtrace that was called first may be the caller of
    /// another, and shared work waits for subtraces.
    pub fn held_in_order(&self) -> Vec<u64> {
        let mut numbers: Vec<_> = self.held.keys().copied().collect();
        numbers.sort_by_key(|it| (self.held[it].key.is_none(), self.held[it].trace.origin.began));
        numbers
    }

    pub fn next_ready(&mut self) -> Option<Ready> {
        self.ready.pop_front()
    }
}
