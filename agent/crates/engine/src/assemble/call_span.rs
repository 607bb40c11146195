//! A remote call while its trace is open, and the span that it becomes.

use std::{net::SocketAddr, rc::Rc};

use borehole_model::{
    hop::{Callee, Hop, HopKey},
    span::{Attr, Attributes, Evidence, Span, SpanId, SpanKind, Trace, Value},
    time::Moment,
    trace_type::TraceType,
};
use borehole_protocol::call::{Call, CallId, Outcome};

use super::sent::split_host;

#[derive(Clone)]
pub enum Ends {
    Socket {
        client: SocketAddr,
        server: SocketAddr,
        is_served: bool,
    },
    /// It is served for the node of this `host:port`.
    Named(Rc<str>),
}

impl Ends {
    pub fn is_served(&self) -> bool {
        matches!(self, Self::Socket { is_served: true, .. } | Self::Named(_))
    }

    pub fn hop(&self, id: CallId) -> Option<Hop> {
        let Self::Socket { client, server, .. } = self else { return None };
        let key = match id {
            CallId::Global(key) => key,
            CallId::OnConnection(key) => {
                HopKey::of(format!("{client} {server}").as_bytes(), &[key.0])
            }
        };
        Some(Hop { key, callee: Callee::at(*server) })
    }
}

#[derive(Clone)]
pub struct Rpc {
    pub call: Call,
    pub trace_type: TraceType,
    pub hop: Option<Hop>,
    pub ends: Ends,
    pub outcome: Option<Outcome>,
}

impl Rpc {
    /// Whether it is served, and is no heartbeat, replicated log entry or endless stream.
    pub fn is_for_client(&self) -> bool {
        let command = &self.call.command;
        self.ends.is_served()
            && self.trace_type == TraceType::Rpc
            && !command.is_routine
            && command.sent_as.is_none()
            && (!command.is_stream || command.block.is_some())
    }
}

pub fn call_span(
    Rpc { call, trace_type, hop, ends, outcome }: Rpc,
    clock: Moment,
    id: SpanId,
) -> Span {
    let (command, outcome) = (call.command, outcome.unwrap_or_default());
    let (reply, mut attributes) = (outcome.reply, Attributes::default());
    attributes.set_some(Attr::RpcSystem, call.system);
    attributes.set_some(Attr::RpcMethod, call.method);
    attributes.set_some(Attr::Volume, command.volume);
    attributes.set_some(Attr::Bucket, command.bucket);
    attributes.set_some(Attr::Key, command.key);
    attributes.set_some(Attr::Prefix, command.prefix);
    attributes.set_some(Attr::User, command.user);
    attributes.set_some(Attr::Container, command.container.or(reply.container));
    attributes.set_some(Attr::Block, command.block.or(reply.block));
    attributes.set_some(Attr::Offset, command.offset);
    attributes.set_some(Attr::Bytes, command.size.or(reply.size));
    attributes.set_some(Attr::LogIndex, command.log_index.or(reply.log_index));
    attributes.set_some(Attr::LockWait, reply.lock_times.map(|[waited, _]| waited));
    attributes.set_some(Attr::LockHeld, reply.lock_times.map(|[_, held]| held));
    match ends {
        Ends::Socket { client, server, is_served } => {
            attributes.set(Attr::RpcRequestSize, call.request_bytes + outcome.more_request_bytes);
            attributes.set(Attr::RpcResponseSize, outcome.response_bytes);
            if is_served {
                attributes.set(Attr::ClientAddress, client.ip());
                attributes.set(Attr::ClientPort, u64::from(client.port()));
            } else {
                attributes.set(Attr::ServerAddress, server.ip().to_string());
            }
            attributes.set(Attr::ServerPort, u64::from(server.port()));
        }
        Ends::Named(ref node) => {
            attributes.set(Attr::ClientAddress, Value::host(split_host(node).0))
        }
    }
    attributes.set_some(Attr::Error, reply.status.clone().filter(|_| reply.is_refusal));
    attributes.set_some(Attr::RpcStatus, reply.status);
    attributes.set_some(Attr::Incomplete, outcome.incomplete);
    for (name, figure) in [Attr::Count, Attr::Busy, Attr::Slowest]
        .into_iter()
        .zip(outcome.turns.into_iter().flatten())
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
    let is_about_key = |(name, _): &&(Attr, _)| {
        [Attr::Volume, Attr::Bucket, Attr::Key, Attr::User, Attr::Container].contains(name)
    };
    attributes.0.extend(first.attributes.0.iter().filter(is_about_key).cloned());
    attributes.set(Attr::Timing, "inferred");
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
    trace.spans[0].attributes.set(Attr::Evidence, Evidence::Content);
    for span in trace.spans.iter_mut().filter(|it| it.parent.is_none_or(|parent| parent == first)) {
        span.parent = Some(id);
    }
    trace.spans.insert(0, root);
}
