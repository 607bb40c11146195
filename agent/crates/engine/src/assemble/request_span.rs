//! The span of an HTTP request that a process has served.

use std::net::SocketAddr;

use borehole_model::{
    domains::Ambiguity,
    hop::Hop,
    profile::{self, CLIENT_CLOSED_REQUEST, Served},
    server::Server,
    span::{Attr, Attributes, Span, SpanId, SpanKind},
    time::Moment,
    trace_type::TraceType,
};
use borehole_protocol::{
    iceberg,
    products::REST_SYSTEM,
    session::{Break, Exchange},
};

#[derive(Clone, Copy)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub encrypted: bool,
}

/// Some products have other APIs that only the response tells from S3. Their paths can hold any name.
pub fn ambiguity_of(exchange: &Exchange, endpoints: Endpoints, server: &Server) -> Ambiguity {
    let mut routes = server.profile.into_iter().flat_map(|profile| profile.routes.iter());
    let may_not_be_s3 = exchange.response.is_none()
        && server.s3_port != Some(endpoints.server.port())
        && routes.any(|route| route.server.is_some());
    if may_not_be_s3 { Ambiguity::Any } else { exchange.request.ambiguity }
}

/// `may_join` says that another process of the server's product may have sent it.
pub fn request_span(
    exchange: Exchange,
    endpoints: Endpoints,
    server: &Server,
    may_join: bool,
    clock: Moment,
    id: SpanId,
) -> Span {
    let Exchange { request, response, .. } = exchange;
    let announced = response.as_ref().and_then(|response| response.reply.server.as_deref());
    let served = Served {
        method: request.method,
        path: &request.route,
        port: endpoints.server.port(),
        s3_port: server.s3_port,
        server: announced,
        is_anonymous: request.access_key.is_none(),
    };
    let route = server.profile.and_then(|profile| profile.routes.find(served));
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
    attributes.set(Attr::ServerPort, u64::from(endpoints.server.port()));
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
    let past_head = exchange.past_head.filter(|_| may_join && trace_type == TraceType::Internal);
    let hop = past_head.map(|at| Hop::of_request(endpoints.client.port(), endpoints.server, at));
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
        hop: between_nodes.and_then(|call| call.hop).or(hop),
    }
}
