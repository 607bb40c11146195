//! A trace that can still grow, and when it stops doing so.

use std::time::Duration;

use super::{spans::Endpoints, tree::Tree};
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
    Task { slot: u64, goid: u64 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Request { connection: u32 },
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
        }
    }

    pub fn touch(&mut self, time: KernelTime) {
        self.last_activity = self.last_activity.max(time);
    }

    /// `waits` says whether one of its calls or block requests is still in flight.
    pub fn is_due(&self, now: KernelTime, waits: bool) -> bool {
        let quiet = !waits && now.since(self.last_activity) >= LINGER;
        let age = now.since(self.opened);
        match (&self.exchange, self.origin) {
            (Some((exchange, _)), _) => quiet || now.since(exchange.end) >= LONGEST_LINGER,
            (None, Origin::Request { .. }) => false,
            (None, Origin::Background(_)) => {
                quiet || age >= if waits { LONGEST_LINGER } else { LONGEST_BACKGROUND }
            }
        }
    }
}
