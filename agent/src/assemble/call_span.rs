//! The span of a remote call.

use super::calls::Rpc;
use crate::{
    capture::Moment,
    span::{Attributes, Span, SpanId, SpanKind, key},
    trace_type::TraceType,
};

pub fn call_span(Rpc { call, ends, outcome }: Rpc, clock: Moment, id: SpanId) -> Span {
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
    attributes.set(key::RPC_REQUEST_SIZE, call.request_bytes + outcome.more_request_bytes);
    attributes.set(key::RPC_RESPONSE_SIZE, outcome.response_bytes);
    let (address, port) = (ends.peer.ip().to_string(), u64::from(ends.peer.port()));
    if ends.is_served {
        attributes.set(key::CLIENT_ADDRESS, address);
        attributes.set(key::CLIENT_PORT, port);
        attributes.set(key::SERVER_PORT, u64::from(ends.local_port));
    } else {
        attributes.set(key::SERVER_ADDRESS, address);
        attributes.set(key::SERVER_PORT, port);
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
        trace_type: TraceType::Rpc,
        kind: if ends.is_served { SpanKind::Server } else { SpanKind::Client },
        start: clock.to_unix(call.start),
        end: clock.to_unix(outcome.end.max(call.start)),
        failed: reply.is_fault,
        attributes,
        links: Vec::new(),
        drive_length: None,
    }
}
