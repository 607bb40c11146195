//! Turns a line that an agent has written back into traces, so that a terminal can draw them.

use std::sync::Arc;

use borehole_model::{
    span::{Attr, Attributes, Resource, Span, SpanId, SpanKind, Trace, TraceId, Value},
    trace_type::TraceType,
};

use super::json;

/// Each process's part of a trace is a trace of its own. Links are left out, and a resource keeps
/// only its names.
pub fn traces_in(line: &[u8]) -> Result<Vec<Trace>, String> {
    let mut traces = Vec::<Trace>::new();
    for group in &json::parse(line)?.resource_spans {
        let pairs = group.resource.iter().flat_map(|it| &it.attributes);
        let names = pairs.filter_map(|pair| {
            let name = ["service.name", "host.name"].into_iter().find(|it| *it == pair.key)?;
            Some((name, value_of(&pair.value)))
        });
        let resource: Arc<Resource> = Attributes(names.collect()).into();
        for written in group.scope_spans.iter().flat_map(|scope| &scope.spans) {
            let (id, Some(span)) = (TraceId::from_bytes(written.trace_id.0), span_of(written))
            else {
                continue;
            };
            let is_above = |trace: &&mut Trace| {
                trace.id == id && trace.spans.iter().rev().any(|it| Some(it.id) == span.parent)
            };
            match traces.last_mut().filter(is_above) {
                Some(trace) => trace.spans.push(span),
                None => traces.push(Trace {
                    id,
                    resource: resource.clone(),
                    spans: vec![span],
                    state: String::new(),
                    origin: Default::default(),
                }),
            }
        }
    }
    Ok(traces)
}

fn value_of(written: &json::Value) -> Value {
    written.number().map_or_else(|| written.text().into_owned().into(), Value::Number)
}

/// Nothing if its type is unknown.
fn span_of(written: &json::Span) -> Option<Span> {
    let known = written.attributes.iter().filter_map(|pair| {
        let attr = Attr::ALL.iter().find(|attr| attr.name() == pair.key)?;
        Some((*attr, value_of(&pair.value)))
    });
    let attributes = Attributes(known.collect());
    let type_name = attributes.text(Attr::Type)?;
    Some(Span {
        id: SpanId::from_bytes(written.span_id.0),
        parent: written.parent_span_id.map(|id| SpanId::from_bytes(id.0)),
        name: written.name.to_string().into(),
        trace_type: *TraceType::ALL.iter().find(|it| it.name() == type_name)?,
        kind: match written.kind.unsigned() {
            json::SERVER_KIND => SpanKind::Server,
            json::CLIENT_KIND => SpanKind::Client,
            _ => SpanKind::Internal,
        },
        start: written.start_time_unix_nano.unsigned(),
        end: written.end_time_unix_nano.unsigned(),
        failed: written.status.as_ref().is_some_and(|it| it.code.unsigned() == json::ERROR_STATUS),
        attributes,
        links: Vec::new(),
        drive_length: None,
        hop: None,
    })
}
