//! Turns traces into OTLP requests that a collector will accept in one piece.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value},
    resource::v1::Resource,
    trace::v1::{self as otlp, ResourceSpans, ScopeSpans, status::StatusCode},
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
        self.push_to(index, span);
    }

    fn push_to(&mut self, index: usize, span: otlp::Span) {
        self.spans += 1;
        self.bytes += span.encoded_len();
        self.request.resource_spans[index].scope_spans[0].spans.push(span);
    }
}

pub fn batches(traces: Vec<Trace>, added: &[(String, String)]) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for Trace { id, resource, spans, state, .. } in traces {
        for span in spans {
            with_room(&mut batches).push(&resource, added, encode_span(id, &state, span));
        }
    }
    batches
}

/// Regroups requests of any size into batches, and drops groups that have no spans.
#[derive(Default)]
pub struct Batcher(Vec<Batch>);

impl Batcher {
    pub fn add(
        &mut self,
        request: ExportTraceServiceRequest,
        mut keeps: impl FnMut(&mut otlp::Span) -> bool,
    ) {
        for mut group in request.resource_spans {
            for mut scope in std::mem::take(&mut group.scope_spans) {
                let spans = std::mem::take(&mut scope.spans);
                let empty = ResourceSpans { scope_spans: vec![scope], ..group.clone() };
                let mut is_open = false;
                for span in
                    spans.into_iter().filter_map(|mut span| keeps(&mut span).then_some(span))
                {
                    let batch = with_room(&mut self.0);
                    if !std::mem::replace(&mut is_open, true) || batch.spans == 0 {
                        batch.bytes += empty.encoded_len();
                        batch.request.resource_spans.push(empty.clone());
                    }
                    batch.push_to(batch.request.resource_spans.len() - 1, span);
                }
            }
        }
    }

    pub fn take_full(&mut self) -> Vec<Batch> {
        self.0.drain(..self.0.len().saturating_sub(1)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.0)
    }
}

fn with_room(batches: &mut Vec<Batch>) -> &mut Batch {
    if batches.last().is_none_or(|batch| batch.bytes >= BATCH_BYTES) {
        batches.push(Batch::default());
    }
    let last = batches.len() - 1;
    &mut batches[last]
}

fn empty_group(resource: &Attributes, added: &[(String, String)]) -> ResourceSpans {
    let attributes = resource.overridden_by(added).into_iter().map(attribute).collect();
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
        Value::Signed(number) => any_value::Value::IntValue(number),
        Value::Number(number) => any_value::Value::IntValue(number.try_into().unwrap_or(i64::MAX)),
    });
    if key::is_list(name) {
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
        kind: span.kind as i32,
        start_time_unix_nano: span.start,
        end_time_unix_nano: span.end,
        attributes: attributes.map(attribute).collect(),
        links: (span.links.iter())
            .map(|link| otlp::span::Link {
                trace_id: link.trace.to_bytes().into(),
                span_id: link.span.to_bytes().into(),
                ..Default::default()
            })
            .collect(),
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
