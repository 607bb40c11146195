//! Turns traces into OTLP requests that a collector will accept in one piece.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value},
    resource::v1::Resource,
    trace::v1::{self as otlp, ResourceSpans, ScopeSpans, span::SpanKind, status::StatusCode},
};
use prost::Message;

use crate::span::{Attributes, Span, Trace, TraceId, Value, key};

/// Well below the 4 MiB at which gRPC servers commonly stop.
const BATCH_BYTES: usize = 2 << 20;
const SAMPLED: u32 = 1;

#[derive(Default)]
pub struct Batch {
    pub request: ExportTraceServiceRequest,
    pub spans: usize,
    bytes: usize,
    resources: Vec<Arc<Attributes>>,
}

impl Batch {
    fn push(&mut self, resource: &Arc<Attributes>, added: &[(String, String)], span: otlp::Span) {
        let index =
            self.resources.iter().position(|known| known == resource).unwrap_or_else(|| {
                self.resources.push(resource.clone());
                self.request.resource_spans.push(empty_group(resource, added));
                self.resources.len() - 1
            });
        self.spans += 1;
        self.bytes += span.encoded_len();
        self.request.resource_spans[index].scope_spans[0].spans.push(span);
    }
}

pub fn batches(traces: Vec<Trace>, added: &[(String, String)]) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for Trace { id, resource, spans, state, .. } in traces {
        for span in spans {
            let batch = match batches.last_mut() {
                Some(batch) if batch.bytes < BATCH_BYTES => batch,
                _ => batches.push_mut(Batch::default()),
            };
            batch.push(&resource, added, encode_span(id, &state, span));
        }
    }
    batches
}

fn empty_group(resource: &Attributes, added: &[(String, String)]) -> ResourceSpans {
    let mut attributes: Vec<_> = resource.0.iter().cloned().map(attribute).collect();
    for (name, value) in added {
        attributes.retain(|known| known.key != *name);
        attributes.push(attribute((name, value.clone().into())));
    }
    let scope = InstrumentationScope {
        name: "borehole".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    ResourceSpans {
        resource: Some(Resource { attributes, ..Default::default() }),
        scope_spans: vec![ScopeSpans { scope: Some(scope), ..Default::default() }],
        ..Default::default()
    }
}

fn attribute((name, value): (&str, Value)) -> KeyValue {
    let any = |value| AnyValue { value: Some(value) };
    let mut value = any(match value {
        Value::Text(text) => any_value::Value::StringValue(text.into_owned()),
        Value::Number(number) => any_value::Value::IntValue(number.try_into().unwrap_or(i64::MAX)),
    });
    // The conventions make every header a list.
    if name == key::RANGE {
        value = any(any_value::Value::ArrayValue(ArrayValue { values: vec![value] }));
    }
    KeyValue { key: name.into(), value: Some(value), ..Default::default() }
}

fn encode_span(trace: TraceId, state: &str, span: Span) -> otlp::Span {
    let attributes =
        [(key::TYPE, span.trace_type.name().into())].into_iter().chain(span.attributes.0);
    otlp::Span {
        trace_id: trace.to_bytes().into(),
        span_id: span.id.to_bytes().into(),
        parent_span_id: span.parent.map_or(Vec::new(), |parent| parent.to_bytes().into()),
        trace_state: state.into(),
        flags: SAMPLED,
        name: span.name.into_owned(),
        kind: if span.served { SpanKind::Server } else { SpanKind::Internal }.into(),
        start_time_unix_nano: span.start,
        end_time_unix_nano: span.end,
        attributes: attributes.map(attribute).collect(),
        status: span
            .failed
            .then(|| otlp::Status { code: StatusCode::Error.into(), ..Default::default() }),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace_type::TraceType::Os;

    #[test]
    fn a_huge_trace_is_split_below_the_grpc_limit() {
        let mut trace = Trace::chain(&[Os; 5000]);
        trace
            .spans
            .iter_mut()
            .for_each(|span| span.attributes.set(key::FILE_PATH, "x".repeat(2000)));
        let batches = batches(vec![trace], &[]);
        assert_eq!(batches.iter().map(|batch| batch.spans).sum::<usize>(), 5000);
        assert!(batches.iter().all(|batch| batch.request.encoded_len() < 3 << 20));
    }
}
