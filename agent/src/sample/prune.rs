//! Removes spans from a trace without leaving any that points at a missing parent.

use std::collections::HashMap;

use crate::span::{Span, Trace, key};

/// Each span that `keeps` picks hangs from its nearest kept ancestor, or becomes a root.
/// `keeps` sees every span with its original parent, parents first.
pub fn prune(mut trace: Trace, mut keeps: impl FnMut(&Span) -> bool) -> Option<Trace> {
    let incomplete = trace.spans.first()?.attributes.text(key::INCOMPLETE).map(str::to_owned);
    let mut stand_ins = HashMap::new();
    trace.spans.retain_mut(|span| {
        let (kept, original) = (keeps(span), span.parent);
        span.parent =
            original.and_then(|parent| stand_ins.get(&parent).copied().unwrap_or(Some(parent)));
        if !kept {
            stand_ins.insert(span.id, span.parent);
        } else if original.is_some() && span.parent.is_none() {
            span.attributes.remove(key::LINK);
            if span.attributes.text(key::INCOMPLETE).is_none() {
                span.attributes.set_some(key::INCOMPLETE, incomplete.clone());
            }
        }
        kept
    });
    (!trace.spans.is_empty()).then_some(trace)
}
