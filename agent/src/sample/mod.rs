//! Decides what of a trace a destination gets. It does no I/O.

use std::collections::HashMap;

use crate::{
    span::{Trace, key},
    trace_type::TypeSet,
};

/// Keeps the spans of `types`. Each hangs from its nearest kept ancestor, or becomes a root.
pub fn keep_types(mut trace: Trace, types: TypeSet) -> Option<Trace> {
    let incomplete = trace.spans.first()?.attributes.text(key::INCOMPLETE).map(str::to_owned);
    let mut stand_ins = HashMap::new();
    trace.spans.retain_mut(|span| {
        let original = span.parent;
        span.parent =
            span.parent.and_then(|parent| stand_ins.get(&parent).copied().unwrap_or(Some(parent)));
        if !types.contains(span.trace_type) {
            stand_ins.insert(span.id, span.parent);
            return false;
        }
        if original.is_some() && span.parent.is_none() {
            span.attributes.0.retain(|(name, _)| *name != key::LINK);
            if span.attributes.text(key::INCOMPLETE).is_none() {
                span.attributes.set_some(key::INCOMPLETE, incomplete.clone());
            }
        }
        true
    });
    (!trace.spans.is_empty()).then_some(trace)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{span::SpanId, trace_type::TraceType::*};

    fn parents(types: &str) -> Vec<(SpanId, Option<SpanId>)> {
        let kept = keep_types(Trace::chain(&[S3, Object, Storage, Os]), types.parse().unwrap());
        kept.iter().flat_map(|trace| &trace.spans).map(|span| (span.id, span.parent)).collect()
    }

    #[test]
    fn no_span_points_at_a_parent_that_was_filtered_out() {
        let id = SpanId::from;
        assert_eq!(parents("s3,os"), [(id(1), None), (id(4), Some(id(1)))]);
        assert_eq!(parents("storage,os"), [(id(3), None), (id(4), Some(id(3)))]);
        assert_eq!(parents("healing"), []);
    }
}
