//! Tells the requests that no target can want, so that they are never made into spans.

use std::time::Duration;

use borehole_model::profile::CLIENT_CLOSED_REQUEST;

use super::open_trace::OpenTrace;

/// The widest of the targets' wishes. By default it takes everything.
#[derive(Clone, Copy, Default)]
pub struct PreFilter {
    /// The lowest of any rate or rule.
    pub threshold: u64,
    /// The shortest time after which a request counts as slow.
    pub slow: Option<Duration>,
    pub errors: bool,
    /// Some target follows the callers that ask for a trace.
    pub callers: bool,
    /// Calls between processes are reported whatever their request's sampling decision.
    pub hops: bool,
    /// The metrics count every request, also those that no target wants.
    pub counts: bool,
}

impl PreFilter {
    /// It errs towards keeping; sampling decides exactly.
    pub(super) fn passes_over(&self, open_trace: &OpenTrace) -> bool {
        let Some(exchange) = open_trace.exchange() else { return false };
        let may_have_failed = || {
            let response = exchange.response.as_ref();
            exchange.broken.is_some()
                || response.is_none_or(|it| {
                    it.status >= CLIENT_CLOSED_REQUEST || it.reply.error_code().is_some()
                })
        };
        let is_bare = open_trace.tree.len() == 0
            && open_trace.children.is_empty()
            && open_trace.id.is_none()
            && exchange.caller.as_ref().is_none_or(|caller| caller.sampled == Some(false))
            && (exchange.between_nodes.is_none() || open_trace.is_shallow);
        is_bare
            && open_trace.sampling.random() < self.threshold
            && self.slow.is_none_or(|slow| exchange.end.since(open_trace.began()) < slow)
            && !(self.errors && may_have_failed())
    }

    /// The same, and nothing that comes later can belong to it, so it need not linger.
    pub(super) fn is_done_with(&self, open_trace: &OpenTrace) -> bool {
        let is_followed =
            self.slow.is_some() || self.errors || self.hops || open_trace.sampling.is_detailed();
        let may_grow = is_followed && !open_trace.is_shallow;
        let is_linked = open_trace.parent_ref.is_some()
            || open_trace.awaited > 0
            || !open_trace.correlation_keys.is_empty();
        !may_grow && !is_linked && self.passes_over(open_trace)
    }
}
