//! What is kept of a request's trace for the diagnosis, once the trace has been read.

use borehole_model::{
    span::{Attr, name},
    trace_type::TraceType,
};

use super::{
    breakdown::{Part, Place},
    labels::{Label, Labels},
    store::Span,
    tree::Tree,
};

/// A request that is quicker than this many nanoseconds has no time to lose.
const NOTABLE: u64 = 1_500_000;
const PACKET_COUNTS: [Attr; 3] = [Attr::Retransmits, Attr::OutOfOrder, Attr::WindowFull];

/// A request's nanoseconds in one place.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub place: Place,
    pub host: Label,
    pub time: f32,
    /// How much time healthy hardware could take there.
    pub allowance: f32,
}

#[derive(Default)]
pub struct Detail {
    /// They add up to its length. There are none if its trace shows nothing.
    pub waits: Box<[Wait]>,
    /// Files and directories that it opened.
    pub opens: u64,
    /// Packets that were sent again or came out of order.
    pub lost_packets: f32,
    pub window_full: f32,
    /// The service or name server of its last outgoing call that failed, and the error.
    pub failed_call: Option<(Place, Label)>,
}

impl Detail {
    /// There can be many millions of requests that are quick, or that have only their own span.
    pub fn is_worth_having(tree: &Tree, top: usize) -> bool {
        let (span, is_alone) = (&tree[top], tree.0.len() == 1);
        let is_empty = || {
            is_alone
                && (span.is(TraceType::S3) || span.client_wait() + span.unread() < NOTABLE)
                && span.text(Attr::Incomplete).is_none()
                && Attr::TIME_BUDGET
                    .iter()
                    .chain(&PACKET_COUNTS)
                    .all(|it| span.number(*it).is_none())
        };
        span.took >= NOTABLE && !is_empty() || tree.from(top).skip(1).any(|at| tree[at].failed)
    }

    /// For a request that has no detail: the time that it waited for its client, and lay unread.
    pub fn waits_of_span(span: &Span) -> [f32; 2] {
        let unread = span.unread();
        let waits = [span.client_wait().min(span.took - unread), unread];
        if waits[0] + waits[1] < NOTABLE { [0.0; 2] } else { waits.map(|time| time as f32) }
    }

    pub fn new(tree: &Tree, top: usize, parts: &[Part], labels: &mut Labels) -> Self {
        if parts.is_empty() {
            return Self::default();
        }
        let mut waits = Vec::<Wait>::new();
        for Part { place, host, time, allowance, .. } in parts {
            let (place, time, allowance) =
                (place.labelled(|it| labels.of_detail(it)), *time as f32, *allowance as f32);
            match waits.iter_mut().find(|known| (known.place, known.host) == (place, *host)) {
                Some(known) => {
                    (known.time, known.allowance) = (known.time + time, known.allowance + allowance)
                }
                None => waits.push(Wait { place, host: *host, time, allowance }),
            }
        }
        waits.retain(|wait| wait.time > 0.0);
        let failed =
            tree.from(top).filter(|at| tree[*at].failed && tree[*at].outgoing).filter_map(|at| {
                let place = match tree[at]
                    .text(Attr::ServerAddress)
                    .filter(|_| tree[at].name == name::LOOKUP)
                {
                    Some(server) => Place::NameServer(server.to_owned()),
                    None => Place::Service(tree.service_called_by(at)?),
                };
                Some((place, tree[at].text(Attr::Error).unwrap_or_default()))
            });
        // A failed lookup makes the call that needed it fail too.
        let failed = failed.max_by_key(|(place, _)| matches!(place, Place::NameServer(_)));
        let count = |attr| tree[top].number(attr).unwrap_or(0) as f32;
        Self {
            waits: waits.into(),
            opens: tree.opens(top),
            lost_packets: count(Attr::Retransmits) + count(Attr::OutOfOrder),
            window_full: count(Attr::WindowFull),
            failed_call: failed.map(|(place, error)| {
                (place.labelled(|it| labels.of_detail(it)), labels.of_detail(error))
            }),
        }
    }

    pub fn time_in(&self, place: Place) -> f32 {
        self.waits.iter().filter(|wait| wait.place == place).map(|wait| wait.time).sum()
    }
}
