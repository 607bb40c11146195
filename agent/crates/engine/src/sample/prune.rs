//! Removes spans from a trace without leaving any that points at a missing parent.

use borehole_model::span::{Attr, DroppedSpans, Span, SpanId, Trace};

/// Each span that `keeps` picks hangs from its nearest kept ancestor, or becomes a root.
/// `keeps` sees every span with its original parent, parents first.
pub fn prune(trace: &mut Trace, mut keeps: impl FnMut(&Span) -> bool) -> DroppedSpans<SpanId> {
    let incomplete = trace.spans[0].attributes.incomplete();
    let mut dropped = DroppedSpans::default();
    trace.spans.retain_mut(|span| {
        let (kept, original) = (keeps(span), span.parent);
        span.parent = original.and_then(|parent| dropped.nearest_kept(parent));
        if !kept {
            dropped.insert(span.id, span.parent);
        } else if original.is_some() && span.parent.is_none() {
            span.attributes.remove(Attr::Evidence);
            if span.attributes.incomplete().is_none() {
                span.attributes.set_some(Attr::Incomplete, incomplete);
            }
        }
        kept
    });
    dropped
}
