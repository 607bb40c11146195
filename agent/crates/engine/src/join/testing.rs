//! The two sides of a call between nodes, for tests.

use std::borrow::Cow;

use borehole_model::trace_type::TraceType::{Internal, Os, S3, Storage};

use super::*;
use crate::sample::{Sampled, TokenBucket, testing::sampler};

pub const HOP: Hop = Hop { key: HopKey(0x1234_5678), callee: Callee(7) };
pub const TARGET: TargetId = TargetId(1);
pub const SECOND: u64 = 1_000_000_000;

pub fn at(seconds: u64) -> KernelTime {
    KernelTime(seconds * SECOND)
}

/// A request, with ids 1 and 2, that makes a call from 10 s to 11 s.
pub fn request() -> Trace {
    let mut trace = Trace { id: 0xaa.into(), ..Trace::chain(&[S3, Internal]) };
    let call = &mut trace.spans[1];
    (call.kind, call.hop, call.start, call.end) =
        (SpanKind::Client, Some(HOP), 10 * SECOND, 11 * SECOND);
    trace
}

/// Its callee's subtrace, with ids from 11, by a clock that is `ahead`.
pub fn subtrace(ahead: u64) -> Trace {
    let mut trace = Trace::chain(&[Internal, Storage, Os]);
    for (id, span) in (11..).zip(&mut trace.spans) {
        (span.id, span.parent) = (id.into(), span.parent.map(|_| (id - 1).into()));
        (span.start, span.end) = (10 * SECOND + 5 + ahead, 10 * SECOND + 9 + ahead);
    }
    trace.spans[0].hop = Some(HOP);
    trace
}

pub fn select(settings: &str, trace: &Trace, inherited: Inherited) -> Option<Sampled> {
    let sampler = sampler(settings);
    sampler.select(Cow::Borrowed(trace), inherited, &mut TokenBucket::default(), &Losses::default())
}

pub fn decided(settings: &str, request: &Trace) -> DecisionMessage {
    let callees = select(settings, request, Inherited::Open).into_iter().flat_map(|it| it.callees);
    let parent_contexts = callees.map(|parent_context| (TARGET, parent_context)).collect();
    let times = [request.spans[1].start, request.spans[1].end];
    DecisionMessage::Decided(
        HOP.key,
        RemoteDecision { deciders: [TARGET].into(), parent_contexts, times, shift: 0 },
    )
}

pub fn joiner() -> (Joiner, Arc<Losses>) {
    let losses = Arc::<Losses>::default();
    (Joiner { reach: Reach::Peers, ..Joiner::new(losses.clone()) }, losses)
}
