//! The span of a remote call.

use borehole_model::{
    span::{Attributes, Span, SpanId, SpanKind, Trace, key},
    time::Moment,
    trace_type::TraceType,
};

use super::{
    calls::{Ends, Rpc},
    outgoing::split_host,
};

pub fn call_span(
    Rpc { call, trace_type, hop, ends, outcome }: Rpc,
    clock: Moment,
    id: SpanId,
) -> Span {
    let (command, outcome) = (call.command, outcome.unwrap_or_default());
    let (reply, mut attributes) = (outcome.reply, Attributes::default());
    attributes.set_some(key::RPC_SYSTEM, call.system);
    attributes.set_some(key::RPC_METHOD, call.method);
    attributes.set_some(key::VOLUME, command.volume);
    attributes.set_some(key::BUCKET, command.bucket);
    attributes.set_some(key::KEY, command.key);
    attributes.set_some(key::PREFIX, command.prefix);
    attributes.set_some(key::USER, command.user);
    attributes.set_some(key::CONTAINER, command.container.or(reply.container));
    attributes.set_some(key::BLOCK, command.block.or(reply.block));
    attributes.set_some(key::OFFSET, command.offset);
    attributes.set_some(key::BYTES, command.size.or(reply.size));
    attributes.set_some(key::LOG_INDEX, command.log_index.or(reply.log_index));
    match ends {
        Ends::Socket { client, server, is_served } => {
            attributes.set(key::RPC_REQUEST_SIZE, call.request_bytes + outcome.more_request_bytes);
            attributes.set(key::RPC_RESPONSE_SIZE, outcome.response_bytes);
            if is_served {
                attributes.set(key::CLIENT_ADDRESS, client.ip().to_string());
                attributes.set(key::CLIENT_PORT, u64::from(client.port()));
            } else {
                attributes.set(key::SERVER_ADDRESS, server.ip().to_string());
            }
            attributes.set(key::SERVER_PORT, u64::from(server.port()));
        }
        Ends::Named(ref node) => attributes.set(key::CLIENT_ADDRESS, split_host(node).0),
    }
    attributes.set_some(key::ERROR, reply.status.clone().filter(|_| reply.is_refusal));
    attributes.set_some(key::RPC_STATUS, reply.status);
    attributes.set_some(key::INCOMPLETE, outcome.incomplete);
    for (name, figure) in
        [key::COUNT, key::BUSY, key::SLOWEST].into_iter().zip(outcome.turns.into_iter().flatten())
    {
        attributes.set(name, figure);
    }
    Span {
        id,
        parent: None,
        name: command.name,
        trace_type,
        kind: if ends.is_served() { SpanKind::Server } else { SpanKind::Client },
        start: clock.to_unix(call.start),
        end: clock.to_unix(outcome.end.max(call.start)),
        failed: reply.is_fault,
        attributes,
        links: Vec::new(),
        drive_length: None,
        hop,
    }
}

/// Puts a client's first call, and the later ones that hang from it, under a span for them all.
pub fn gather_calls(trace: &mut Trace, name: &'static str, id: SpanId) {
    let (first, mut attributes) = (&trace.spans[0], Attributes::default());
    let is_about_key =
        |(name, _): &&(&str, _)| [key::VOLUME, key::BUCKET, key::KEY, key::USER].contains(name);
    attributes.0.extend(first.attributes.0.iter().filter(is_about_key).cloned());
    attributes.set(key::TIMING, "inferred");
    let root = Span {
        id,
        parent: None,
        name: name.into(),
        trace_type: TraceType::Rpc,
        kind: SpanKind::Internal,
        start: first.start,
        end: trace.spans.iter().map(|span| span.end).max().unwrap_or(first.end),
        failed: false,
        attributes,
        links: Vec::new(),
        drive_length: None,
        hop: None,
    };
    let first = first.id;
    trace.spans[0].attributes.set(key::LINK, "content");
    for span in trace.spans.iter_mut().filter(|it| it.parent.is_none_or(|parent| parent == first)) {
        span.parent = Some(id);
    }
    trace.spans.insert(0, root);
}
