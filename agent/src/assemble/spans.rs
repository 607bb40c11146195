//! Turns a closed draft into spans with ids, wall times and attributes.

use std::net::SocketAddr;

use super::{
    draft::Draft,
    tree::{Node, ROOT},
};
use crate::{
    capture::{Moment, event::Draw},
    discover::Server,
    protocol::http::{Break, Exchange},
    span::{Attributes, Origin, SUMMARY, Span, SpanId, Trace, TraceId, key},
    trace_type::TraceType,
};

/// A request's draft gives one trace. Other work gives one for each outermost span.
pub fn traces(
    mut draft: Draft,
    server: &Server,
    clock: Moment,
    random: &mut fastrand::Rng,
) -> Vec<Trace> {
    let mut traces = Vec::new();
    let origin = Origin {
        began: draft.exchange.as_ref().map_or(draft.opened, |(exchange, _)| exchange.start),
        draw: draft.draw,
        caller: draft.exchange.as_mut().and_then(|(exchange, _)| exchange.caller.take()),
        stuck_for: None,
        profile: server.profile(),
    };
    let incomplete = draft.incomplete.or((!draft.draw.is_detailed()).then_some(SUMMARY));
    let begin = |traces: &mut Vec<Trace>, mut root: Span, id| {
        if root.attributes.text(key::INCOMPLETE).is_none() {
            root.attributes.set_some(key::INCOMPLETE, incomplete);
        }
        let (place, resource) = ((traces.len(), root.id), server.resource.clone());
        traces.push(Trace {
            id,
            resource,
            spans: vec![root],
            state: String::new(),
            origin: origin.clone(),
        });
        place
    };
    let root = draft.exchange.map(|(exchange, endpoints)| {
        for total in draft.totals.into_iter().flatten() {
            draft.tree.add_total(total, exchange.start, exchange.end);
        }
        let span = request_span(*exchange, endpoints, server, clock, SpanId::from(random.u64(1..)));
        begin(&mut traces, span, draft.id.unwrap_or_else(|| trace_id(draft.draw, random)))
    });
    let mut places = Vec::new();
    for node in draft.tree.into_nodes() {
        let parent = if node.parent == ROOT { root } else { Some(places[node.parent - 1]) };
        let span = node_span(node, clock, SpanId::from(random.u64(1..)), parent.map(|(_, id)| id));
        places.push(match parent {
            Some((trace, _)) => (trace, traces[trace].spans.push_mut(span).id),
            None => begin(&mut traces, span, trace_id(draft.draw, random)),
        });
    }
    traces
}

/// Its low 56 bits are the value that sampling goes by.
pub fn trace_id(draw: Draw, random: &mut fastrand::Rng) -> TraceId {
    TraceId::from(random.u128(1..1 << 72) << 56 | u128::from(draw.random()))
}

#[derive(Clone, Copy)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server_port: u16,
}

fn request_span(
    exchange: Exchange,
    endpoints: Endpoints,
    server: &Server,
    clock: Moment,
    id: SpanId,
) -> Span {
    let Exchange { request, response, .. } = exchange;
    let announced = response.as_ref().and_then(|response| response.reply.server.as_deref());
    let mut routes = server.profile().into_iter().flat_map(|profile| &profile.routes);
    let route = routes.find(|route| route.matches(request.method, &request.route, announced));

    let mut attributes = Attributes::default();
    if route.is_some() {
        // Only the fixed part: the rest of a path can hold a user's name or a token.
        attributes.set_some(
            key::ROUTE,
            route.and_then(|route| route.path.as_deref().or(route.prefix.as_deref())),
        );
    } else {
        attributes.set_some(key::BUCKET, request.bucket);
        attributes.set_some(key::KEY, request.key);
        attributes.set_some(key::PREFIX, request.prefix);
        attributes.set_some(key::COPY_SOURCE, request.copy_source);
        attributes.set_some(key::UPLOAD_ID, request.upload_id);
        attributes.set_some(key::PART_NUMBER, request.part_number);
        attributes.set_some(key::RANGE, request.range);
    }
    attributes.set(key::METHOD, request.method);
    attributes.set(key::URL_SCHEME, "http");
    let decoded_size = request
        .decoded_size
        .filter(|size| exchange.request_is_whole && *size <= exchange.request_bytes);
    attributes.set(key::REQUEST_SIZE, decoded_size.unwrap_or(exchange.request_bytes));
    attributes.set_some(key::USER, request.access_key);
    attributes.set_some(key::USER_AGENT, request.user_agent);
    attributes.set(key::CLIENT_ADDRESS, endpoints.client.ip().to_string());
    attributes.set(key::CLIENT_PORT, u64::from(endpoints.client.port()));
    attributes.set(key::SERVER_PORT, u64::from(endpoints.server_port));
    attributes.set_some(key::CLIENT_WAIT, Some(exchange.client_wait).filter(|wait| *wait > 0));
    attributes.set_some(key::INCOMPLETE, exchange.incomplete);

    let status = response.as_ref().map_or(0, |response| response.status);
    let code = response.as_ref().and_then(|response| response.reply.error_code());
    // One key's refusal among a DeleteObjects' results is the client's business, like a 4xx.
    let failed_late = status < 300 && code.is_some() && request.operation != "s3.DeleteObjects";
    let error = match exchange.broken {
        Some(Break::Client) => Some("client_disconnected".to_owned()),
        Some(Break::Server) => Some("connection_closed".to_owned()),
        None => code.or_else(|| (status >= 500).then(|| status.to_string())),
    };
    attributes.set_some(key::ERROR, error);
    if let Some(response) = response {
        attributes.set(key::STATUS, u64::from(status));
        attributes.set(key::RESPONSE_SIZE, response.bytes);
        attributes.set(key::FIRST_BYTE, response.first_byte.0.saturating_sub(exchange.start.0));
        attributes.set_some(key::REQUEST_ID, response.reply.request_id);
    }
    Span {
        id,
        parent: None,
        name: route.map_or(request.operation, |route| &route.name).into(),
        trace_type: route.map_or(TraceType::S3, |route| route.trace_type),
        served: true,
        start: clock.to_unix(exchange.start),
        end: clock.to_unix(exchange.end),
        failed: status >= 500 || failed_late || exchange.broken.is_some(),
        attributes,
        drive_length: None,
    }
}

fn node_span(node: Node, clock: Moment, id: SpanId, parent: Option<SpanId>) -> Span {
    let call = node.call;
    let mut attributes = Attributes::default();
    let subject = if call.trace_type == TraceType::Os { key::FILE_PATH } else { key::DEVICE };
    attributes.set_some(subject, call.subject);
    attributes.set_some(key::DESTINATION, call.destination);
    attributes.set_some(key::DRIVE, node.drive.map(|drive| drive.to_string()));
    attributes.set_some(key::BYTES, call.bytes);
    attributes.set_some(key::ERROR, call.failure.map(|failure| failure.name));
    attributes.set_some(key::LINK, parent.map(|_| call.link));
    attributes.set_some(key::TIMING, node.inferred.then_some("inferred"));
    attributes.set_some(key::INCOMPLETE, call.incomplete);
    if node.count > 1 || (node.inferred && node.busy > 0) {
        attributes.set(key::COUNT, node.count);
        attributes.set_some(key::BUSY, Some(node.busy).filter(|busy| *busy > 0));
        attributes.set_some(key::SLOWEST, Some(node.slowest).filter(|slowest| *slowest > 0));
    }
    Span {
        id,
        parent,
        name: call.name.into(),
        trace_type: call.trace_type,
        served: false,
        start: clock.to_unix(call.start.min(call.end)),
        end: clock.to_unix(call.end),
        failed: call.failure.is_some_and(|failure| failure.is_fault),
        attributes,
        drive_length: call.drive_length,
    }
}
