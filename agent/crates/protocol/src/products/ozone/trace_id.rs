//! The trace context that Ozone's requests carry.

use borehole_model::span::Caller;

use crate::trace_context::{from_ids, hex, w3c};

/// Ozone's `traceID`: W3C's headers as `name=value;` pairs, or up to 2.0 Jaeger's
/// `trace:span:parent:flags`, whose numbers are not padded.
pub fn caller(context: &str) -> Option<Caller> {
    let values = |name| context.split(';').filter_map(move |it| it.trim().strip_prefix(name));
    if let Some(parent) = values("traceparent=").next() {
        return w3c(parent, values("tracestate="));
    }
    let [trace, span, _, flags] = context.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let number = |text: &str, most| hex(text, &[text.len().min(most)]);
    from_ids(number(trace, 32)?, number(span, 16)?, Some(number(flags, 2)? & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_give_the_ids_and_the_decision() {
        let w3c =
            "traceparent=00-000000000000000000000000000000ab-00000000000000cd-00;tracestate=a=1;";
        for (context, sampled, state) in [(w3c, false, "a=1"), ("ab:cd:0:1", true, "")] {
            let (trace, span, sampled) = (0xab.into(), 0xcd.into(), Some(sampled));
            assert_eq!(caller(context), Some(Caller { trace, span, sampled, state: state.into() }));
        }
        for bad in ["", "0:cd:0:1", "ab:cd:1", "ab:12345678901234567:0:1", "traceparent=;"] {
            assert_eq!(caller(bad), None, "{bad}");
        }
    }
}
