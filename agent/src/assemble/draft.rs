//! A trace that can still grow, and when it stops doing so.

use std::{rc::Rc, time::Duration};

use super::{
    budget::Budget,
    lineage::{Place, Scope},
    spans::Endpoints,
    tree::{NodeId, Tree},
};
use crate::{
    capture::{
        KernelTime,
        event::{Draw, Total},
    },
    protocol::http::Exchange,
    span::TraceId,
};

/// A server can answer at quorum while other drives still work, so a trace waits for quiet.
const LINGER: Duration = Duration::from_millis(500);
/// Work that goes on this long after the response has a life of its own.
const LONGEST_LINGER: Duration = Duration::from_secs(30);
/// Endless background loops are cut into traces of this length.
const LONGEST_BACKGROUND: Duration = Duration::from_secs(5);

pub type DraftId = u64;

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

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Request {
        connection: u32,
        stream: u64,
    },
    /// It was taken for a request, and is none.
    Withdrawn,
    Background(Group),
}

pub struct Draft {
    pub origin: Origin,
    pub draw: Draw,
    /// Fixed by the first report of a stuck request, so that its trace follows under the same id.
    pub id: Option<TraceId>,
    /// What the kernel added up, if it did so for this request alone.
    pub totals: Option<Vec<Total>>,
    /// The longest stall that has been reported.
    pub stuck_for: Duration,
    pub opened: KernelTime,
    pub last_activity: KernelTime,
    /// Set once the request has ended.
    pub exchange: Option<(Box<Exchange>, Endpoints)>,
    pub tree: Tree,
    pub incomplete: Option<&'static str>,
    /// Its timed calls that may not have returned.
    timed_calls: Vec<Rc<Scope>>,
    /// For a request that the process sent to itself: the client span that sent it.
    pub adopter: Option<(DraftId, NodeId)>,
    /// How many such requests of its own are still open, and those that have closed.
    pub awaited: usize,
    pub adopted: Vec<Draft>,
}

impl Draft {
    pub fn new(origin: Origin, draw: Draw, opened: KernelTime) -> Self {
        Self {
            origin,
            draw,
            id: None,
            totals: Some(Vec::new()),
            stuck_for: Duration::ZERO,
            opened,
            last_activity: opened,
            exchange: None,
            tree: Tree::default(),
            incomplete: None,
            timed_calls: Vec::new(),
            adopter: None,
            awaited: 0,
            adopted: Vec::new(),
        }
    }

    pub fn touch(&mut self, time: KernelTime) {
        self.last_activity = self.last_activity.max(time);
    }

    /// The node for the scope at `place`, if there is room for more.
    pub fn node_of(
        &mut self,
        place: &Place,
        drive: Option<&Rc<str>>,
        budget: &mut Budget,
    ) -> Option<NodeId> {
        self.has_room(budget).then_some(())?;
        budget.nodes -= self.tree.len();
        let node = self.tree.node_of(place.outwards().next(), drive, self.opened);
        budget.nodes += self.tree.len();
        Some(node)
    }

    pub fn has_room(&mut self, budget: &Budget) -> bool {
        let has_room = budget.allows_node(self.tree.is_full());
        if !has_room {
            self.incomplete.get_or_insert("span_limit");
        }
        has_room
    }

    /// With those of the drafts that it has adopted.
    pub fn nodes(&self) -> usize {
        self.tree.len() + self.adopted.iter().map(Self::nodes).sum::<usize>()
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
        let quiet = !waits && now.since(self.last_activity) >= LINGER;
        let age = now.since(self.opened);
        match (&self.exchange, self.origin) {
            (Some((exchange, _)), _) => quiet || now.since(exchange.end) >= LONGEST_LINGER,
            (None, Origin::Request { .. }) => false,
            (None, Origin::Withdrawn) => true,
            (None, Origin::Background(Group::Piece(_))) => quiet || age >= LONGEST_LINGER,
            (None, Origin::Background(_)) => {
                quiet || age >= if waits { LONGEST_LINGER } else { LONGEST_BACKGROUND }
            }
        }
    }
}
