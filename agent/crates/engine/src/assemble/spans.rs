//! Turns a closed draft into spans with ids, wall times and attributes.

use std::net::SocketAddr;

use borehole_model::{
    domains::Ambiguity,
    event::Draw,
    profile::{self, CLIENT_CLOSED_REQUEST, Served},
    server::Server,
    span::{Attr, Attributes, Incomplete, Origin, Span, SpanId, SpanKind, Trace, TraceId},
    time::Moment,
    trace_type::TraceType,
};
use borehole_protocol::{
    iceberg,
    products::REST_SYSTEM,
    session::{Break, Exchange},
};

use super::{
    call_span::{call_span, gather_calls},
    clues::Adopter,
    draft::Draft,
    tree::{Node, ROOT},
};
use borehole_model::span::Evidence;

/// A request's draft gives one trace. Other work gives one for each outermost span.
pub fn traces(
    mut draft: Draft,
    server: &Server,
    clock: Moment,
    random: &mut fastrand::Rng,
) -> Vec<Trace> {
    let mut traces = Vec::new();
    if let Some(arrived) = draft.arrived {
        draft.exchange.iter_mut().for_each(|(it, _)| it.start = it.start.min(arrived));
        draft.rpc.iter_mut().for_each(|it| it.call.start = it.call.start.min(arrived));
    }
    let origin = Origin {
        pid: server.pid,
        began: draft.began(),
        draw: draft.draw,
        caller: match (&mut draft.exchange, &mut draft.rpc) {
            (Some((exchange, _)), _) => exchange.caller.take(),
            (_, rpc) => rpc.as_mut().and_then(|rpc| rpc.call.command.caller.take()),
        },
        is_routine: draft.rpc().is_some_and(|rpc| {
            rpc.call.command.is_routine && !rpc.outcome.as_ref().is_some_and(|it| it.reply.has_news)
        }),
        forwarded_for: draft
            .exchange
            .as_mut()
            .map(|(it, _)| std::mem::take(&mut it.request.forwarded_for))
            .unwrap_or_default(),
        ambiguity: (draft.exchange.as_ref())
            .map_or(Ambiguity::None, |(it, endpoints)| ambiguity_of(it, *endpoints, server)),
        profile: server.profile,
        ..Origin::default()
    };
    let incomplete =
        draft.incomplete.or((!draft.draw.is_detailed()).then_some(Incomplete::Summary));
    // What was fixed early is the first root's.
    let (mut fixed_id, mut root_id, mut links) = (draft.id, draft.root_id, draft.links);
    let mut begin = |traces: &mut Vec<Trace>, mut root: Span, id| {
        (root.id, root.links) = (root_id.take().unwrap_or(root.id), std::mem::take(&mut links));
        if root.attributes.incomplete().is_none() {
            root.attributes.set_some(Attr::Incomplete, incomplete);
        }
        let (place, resource) = ((traces.len(), root.id), server.resource.get());
        traces.push(Trace {
            id: fixed_id.take().unwrap_or(id),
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
        request_span(*exchange, endpoints, server, clock, SpanId::from(random.u64(1..)))
    });
    let root = root.or_else(|| Some(call_span(*draft.rpc?, clock, SpanId::from(random.u64(1..)))));
    let root = root.map(|mut span| {
        span.attributes.0.append(&mut draft.facts.0);
        begin(&mut traces, span, trace_id(draft.draw, random))
    });
    let mut places = Vec::with_capacity(draft.tree.len());
    traces.iter_mut().for_each(|trace| trace.spans.reserve_exact(draft.tree.len()));
    for node in draft.tree.into_nodes() {
        let parent = if node.parent == ROOT { root } else { Some(places[node.parent - 1]) };
        let span = node_span(node, clock, SpanId::from(random.u64(1..)), parent.map(|(_, id)| id));
        places.push(match parent {
            Some((trace, _)) => (trace, traces[trace].spans.push_mut(span).id),
            None => begin(&mut traces, span, trace_id(draft.draw, random)),
        });
    }
    draft.adopted.sort_by_key(|adopted| adopted.opened);
    for adopted in draft.adopted {
        let place = |Adopter { node, link, .. }| {
            Some((if node == ROOT { root? } else { places[node - 1] }, link))
        };
        let Some(((trace, parent), link)) = adopted.adopter.and_then(place) else { continue };
        for inner in self::traces(adopted, server, clock, random) {
            graft(&mut traces[trace], parent, link, inner);
        }
    }
    if let Some(name) = draft.gathers {
        gather_calls(&mut traces[0], name, SpanId::from(random.u64(1..)));
    }
    traces
}

/// Hangs one trace from a span of another. Background work is then known to be about the object
/// of the request that it sent, and a request about the trace that its calls were part of.
fn graft(trace: &mut Trace, parent: SpanId, link: Evidence, inner: Trace) {
    let (origin, mut spans) = (&mut trace.origin, inner.spans);
    origin.ambiguity = origin.ambiguity.max(inner.origin.ambiguity);
    spans[0].parent = Some(parent);
    spans[0].attributes.set(Attr::Evidence, link);
    if let Some(caller) = inner.origin.caller.filter(|_| spans[0].kind == SpanKind::Client)
        && origin
            .caller
            .as_ref()
            .is_none_or(|own| own.trace == caller.trace && !origin.traced_calls.is_empty())
    {
        origin.traced_calls.push((spans[0].id, caller.span));
        origin.caller = Some(caller);
    }
    let root = &mut trace.spans[0];
    for name in [Attr::Bucket, Attr::Key].into_iter().filter(|_| root.kind == SpanKind::Internal) {
        let value = spans[0].attributes.text(name).filter(|_| root.attributes.text(name).is_none());
        root.attributes.set_some(name, value.map(str::to_owned));
    }
    trace.spans.extend(spans);
}

/// Its low 56 bits are the value that sampling goes by.
pub fn trace_id(draw: Draw, random: &mut fastrand::Rng) -> TraceId {
    TraceId::from(random.u128(1..1 << 72) << 56 | u128::from(draw.random()))
}

#[derive(Clone, Copy)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server_port: u16,
    pub encrypted: bool,
}

/// Some products have other APIs that only the response tells from S3. Their paths can hold any name.
fn ambiguity_of(exchange: &Exchange, endpoints: Endpoints, server: &Server) -> Ambiguity {
    let mut routes = server.profile.into_iter().flat_map(|profile| &profile.routes);
    let may_not_be_s3 = exchange.response.is_none()
        && server.s3_port != Some(endpoints.server_port)
        && routes.any(|route| route.server.is_some());
    if may_not_be_s3 { Ambiguity::Any } else { exchange.request.ambiguity }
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
    let mut routes = server.profile.into_iter().flat_map(|profile| &profile.routes);
    let served = Served {
        method: request.method,
        path: &request.route,
        port: endpoints.server_port,
        s3_port: server.s3_port,
        server: announced,
    };
    let route = routes.find(|route| route.matches(served));
    let serves_s3 = server.role.is_none_or(|role| role.serves_s3);
    let table = iceberg::request(request.method, &request.route).filter(|_| serves_s3);
    let (name, trace_type) = match (&table, route) {
        (Some(table), _) => (table.operation, TraceType::Tables),
        (_, Some(route)) => (&*route.name, route.trace_type),
        _ if !serves_s3 => ("web.Request", TraceType::Admin),
        _ => (request.operation, TraceType::S3),
    };

    let mut attributes = Attributes(Vec::with_capacity(16));
    if let Some(table) = table {
        attributes.set_some(Attr::Bucket, table.warehouse);
        attributes.set_some(Attr::Key, table.subject);
    } else if route.is_some() || !serves_s3 {
        attributes.set_some(Attr::Bucket, request.queried_bucket);
        // Only the fixed part: the rest of a path can hold a user's name or a token.
        attributes.set_some(
            Attr::Route,
            route.and_then(|route| route.path.as_deref().or(route.prefix.as_deref())),
        );
    } else {
        attributes.set_some(Attr::Bucket, request.bucket);
        attributes.set_some(Attr::Key, request.key);
        attributes.set_some(Attr::Prefix, request.prefix);
        attributes.set_some(Attr::CopySource, request.copy_source);
        attributes.set_some(Attr::UploadId, request.upload_id);
        attributes.set_some(Attr::PartNumber, request.part_number);
        attributes.set_some(Attr::Range, request.range);
    }
    let between_nodes = exchange.between_nodes.filter(|_| server.has_internode_calls);
    attributes.set_some(Attr::RpcSystem, between_nodes.map(|_| REST_SYSTEM));
    attributes.set_some(Attr::RpcMethod, between_nodes.and_then(|call| call.method));
    attributes.set(Attr::Method, request.method);
    attributes.set(Attr::UrlScheme, if endpoints.encrypted { "https" } else { "http" });
    attributes.set_some(Attr::ProtocolVersion, exchange.is_http2.then_some("2"));
    let decoded_size = request
        .decoded_size
        .filter(|size| exchange.request_is_whole && *size <= exchange.request_bytes);
    attributes.set(Attr::RequestSize, decoded_size.unwrap_or(exchange.request_bytes));
    attributes.set_some(Attr::User, request.access_key);
    attributes.set_some(Attr::UserAgent, request.user_agent);
    attributes.set(Attr::ClientAddress, endpoints.client.ip());
    attributes.set(Attr::ClientPort, u64::from(endpoints.client.port()));
    attributes.set(Attr::ServerPort, u64::from(endpoints.server_port));
    attributes.set_some(Attr::ClientWait, Some(exchange.client_wait).filter(|wait| *wait > 0));
    attributes.set_some(Attr::Incomplete, exchange.incomplete);

    let status = response.as_ref().map_or(0, |response| response.status);
    let code = response.as_ref().and_then(|response| response.reply.error_code());
    // One key's refusal among a DeleteObjects' results is the client's business, like a 4xx.
    let failed_late = status < 300 && code.is_some() && request.operation != "s3.DeleteObjects";
    // A node that has its quorum cancels its other calls, which is no failure.
    let gave_up = status == CLIENT_CLOSED_REQUEST && between_nodes.is_none();
    let mut broken = exchange.broken.or(gave_up.then_some(Break::Client));
    // A subscription always ends with its client leaving.
    broken.take_if(|side| matches!(side, Break::Client) && profile::is_long_running(name));
    let error = match broken {
        Some(Break::Client) => Some("client_disconnected".to_owned()),
        Some(Break::Server) => Some("connection_closed".to_owned()),
        None => code.or_else(|| (status >= 500).then(|| status.to_string())),
    };
    attributes.set_some(Attr::Error, error);
    if let Some(response) = response {
        attributes.set_some(Attr::Status, (status != 0).then_some(u64::from(status)));
        attributes.set(Attr::ResponseSize, response.bytes);
        attributes.set(Attr::FirstByte, response.first_byte.0.saturating_sub(exchange.start.0));
        attributes.set_some(Attr::RequestId, response.reply.request_id);
    }
    Span {
        id,
        parent: None,
        name: name.into(),
        trace_type,
        kind: SpanKind::Server,
        start: clock.to_unix(exchange.start),
        end: clock.to_unix(exchange.end),
        failed: status >= 500 || failed_late || broken.is_some(),
        attributes,
        links: Vec::new(),
        drive_length: None,
        hop: between_nodes.and_then(|call| call.hop),
    }
}

fn node_span(node: Node, clock: Moment, id: SpanId, parent: Option<SpanId>) -> Span {
    let (hop, call) = (node.call.hop(), node.call);
    let mut attributes = Attributes::default();
    let subject = if call.trace_type == TraceType::Os { Attr::FilePath } else { Attr::Device };
    attributes.set_some(subject, call.subject);
    attributes.set_some(Attr::Destination, call.destination);
    attributes.set_some(Attr::Drive, node.drive.map(|drive| drive.to_string()));
    if let Some(object) = node.object {
        attributes.set_some(Attr::Bucket, object.bucket);
        attributes.set_some(Attr::Key, object.key);
    }
    let kind = if call.sent.is_some() { SpanKind::Client } else { SpanKind::Internal };
    call.sent.into_iter().for_each(|sent| sent.describe(&mut attributes));
    attributes.0.extend(call.more.into_iter().flat_map(|more| more.0));
    attributes.set_some(Attr::Bytes, call.bytes);
    attributes.set_some(Attr::Error, call.failure.map(|failure| failure.name));
    attributes.set_some(Attr::Evidence, parent.map(|_| call.link));
    attributes.set_some(Attr::Timing, (node.inferred && !node.is_timed).then_some("inferred"));
    attributes.set_some(Attr::Incomplete, call.incomplete);
    if node.count > 1 || (node.inferred && node.busy > 0) {
        attributes.set(Attr::Count, node.count);
        attributes.set_some(Attr::Busy, Some(node.busy).filter(|busy| *busy > 0));
        attributes.set_some(Attr::Slowest, Some(node.slowest).filter(|slowest| *slowest > 0));
    }
    Span {
        id,
        parent,
        name: call.name.into(),
        trace_type: call.trace_type,
        kind,
        start: clock.to_unix(call.start.min(call.end)),
        end: clock.to_unix(call.end),
        failed: call.failure.is_some_and(|failure| failure.is_fault),
        attributes,
        links: Vec::new(),
        drive_length: call.drive_length,
        hop,
    }
}
