//! Removes spans from a trace without leaving any that points at a missing parent.

use borehole_model::span::{Span, SpanId, Trace, key};
use foldhash::HashMap;

/// Each span that `keeps` picks hangs from its nearest kept ancestor, or becomes a root.
/// `keeps` sees every span with its original parent, parents first. Returns that ancestor for each
/// span that was removed.
pub fn prune(
    trace: &mut Trace,
    mut keeps: impl FnMut(&Span) -> bool,
) -> HashMap<SpanId, Option<SpanId>> {
    let incomplete = trace.spans[0].attributes.text(key::INCOMPLETE).map(str::to_owned);
    let mut stand_ins = HashMap::default();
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
    stand_ins
}
