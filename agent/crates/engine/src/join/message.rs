//! What a caller's side tells its callee's. It holds ids, times and decisions, and no names.

use std::sync::Arc;

use borehole_model::{
    hop::{HopKey, digest},
    span::{SpanId, TraceId},
};

/// Targets of one name are taken for one target on every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetId(pub u64);

impl TargetId {
    pub fn named(name: &str) -> Self {
        Self(digest(&[name.as_bytes()]))
    }
}

/// How one target takes the callee's subtrace of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParentContext {
    pub trace: TraceId,
    /// The nearest span above the call that the target gets.
    pub parent: Option<SpanId>,
    pub random: u64,
    /// Otherwise only a span rule can want any of it.
    pub is_sampled: bool,
    /// It was kept for being slow or failed, so no rule thins it.
    pub is_whole: bool,
    /// Of the rate that kept it, if one did.
    pub threshold: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RemoteDecision {
    /// The targets that sampled the caller's trace. Those without a parent context do not want it.
    pub deciders: Arc<[TargetId]>,
    pub parent_contexts: Vec<(TargetId, ParentContext)>,
    /// The start and the end of the caller's span, and how far they were moved from its clock.
    pub times: [u64; 2],
    pub shift: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DecisionMessage {
    /// The caller's trace is still open.
    Pending(HopKey),
    Decided(HopKey, RemoteDecision),
}

impl DecisionMessage {
    /// Its size, in keys and parent contexts.
    pub fn weight(&self) -> usize {
        if let Self::Decided(_, decision) = self {
            decision.parent_contexts.len().max(1)
        } else {
            1
        }
    }
}

/// How far the callee's clock is ahead of the caller's, give or take `error`, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Skew {
    pub ahead: i64,
    pub error: u64,
}

/// What has been decided elsewhere about a trace, for one target.
#[derive(Clone, Debug, PartialEq)]
pub enum Inherited {
    /// Nothing: it is sampled by itself.
    Open,
    Adopted(ParentContext),
    Declined,
    /// It is work for several calls. These are the ones that the target gets, as they now are.
    Serves(Vec<borehole_model::span::Link>),
}
