//! How long calls took to pass between each two hosts: the caller's time less the callee's, so
//! that neither a drive nor a difference of clocks is in it. Also the connects that were refused.

use std::collections::BTreeSet;

use borehole_model::{span::Attr, trace_type::TraceType::S3};
use indexmap::IndexMap;

use super::{
    drives::Example,
    labels::{Label, Labels},
    latencies::Latencies,
    store::{Span, TraceIndex},
    tree::Tree,
    weights::Weight,
};

const MAX_LINKS: usize = u16::MAX as usize;
/// A longer answer goes at the pace of whoever reads it.
const MAX_ANSWER_LENGTH: u64 = 64 << 10;
/// The errors of a connect that found nobody there.
const UNREACHABLE: [&str; 4] = ["ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH", "ETIMEDOUT"];

pub struct FailedConnects {
    pub count: u64,
    pub times: [u64; 2],
    pub error: &'static str,
    pub example: Example,
}

#[derive(Default)]
pub struct Links {
    /// By the two hosts, in order.
    pub transits: IndexMap<[Label; 2], Latencies, foldhash::fast::RandomState>,
    /// By address and port.
    pub failed_connects: IndexMap<(Label, u64), FailedConnects, foldhash::fast::RandomState>,
    /// Those on which the servers take S3 requests, as their peers do too.
    pub s3_ports: BTreeSet<u64>,
}

/// Whether all the time that a call has beyond its callee's was spent on the way.
pub fn is_in_transit(caller: &Span) -> bool {
    caller.number(Attr::RpcResponseSize).unwrap_or(0) <= MAX_ANSWER_LENGTH
}

impl Links {
    pub fn add(&mut self, tree: &Tree, hosts: &[Label], weights: &[Weight]) {
        for node in tree.0.iter().filter(|node| node.span.served) {
            let port = node.span.number(Attr::ServerPort).filter(|_| node.span.is(S3));
            self.s3_ports.extend(port.filter(|port| *port <= u16::MAX.into()));
            let Some(call) = node.parent.filter(|parent| tree[*parent].outgoing) else { continue };
            let (caller, callee) = (&tree[call], &node.span);
            let mut ends = [caller, callee].map(|span| hosts[span.resource as usize]);
            ends.sort();
            let is_plain =
                [caller, callee].iter().all(|it| !it.failed && it.text(Attr::Incomplete).is_none());
            if is_plain
                && is_in_transit(caller)
                && ends[0] != ends[1]
                && (self.transits.len() < MAX_LINKS || self.transits.contains_key(&ends))
            {
                let transit = caller.took.saturating_sub(callee.took);
                self.transits.entry(ends).or_default().add(1, transit, weights[call].of_span);
            }
        }
    }

    pub fn add_failures(&mut self, trace: TraceIndex, tree: &Tree, labels: &mut Labels) {
        for call in tree.0.iter().map(|node| &node.span).filter(|it| it.outgoing && it.failed) {
            let error = UNREACHABLE.into_iter().find(|it| call.text(Attr::Error) == Some(it));
            let address = call.text(Attr::ServerAddress).zip(call.number(Attr::ServerPort));
            if let Some((error, (host, port))) = error.zip(address)
                && self.failed_connects.len() < MAX_LINKS
            {
                let new =
                    FailedConnects { count: 0, times: [call.start; 2], error, example: (trace, 0) };
                let known = self.failed_connects.entry((labels.of(host), port)).or_insert(new);
                known.count += call.count();
                known.times = [known.times[0].min(call.start), known.times[1].max(call.end())];
            }
        }
    }
}
