//! Turns a closed open trace into spans with ids, wall times and attributes.

use borehole_model::{
    event::SamplingDecision,
    server::Server,
    span::{
        Attr, Attributes, Evidence, Incomplete, Origin, Span, SpanId, SpanKind, Trace, TraceId,
        name,
    },
    time::Moment,
    trace_type::TraceType,
};

use super::{
    call_span::{call_span, gather_calls},
    open_trace::{OpenTrace, ParentRef, Root},
    request_span::{ambiguity_of, request_span},
    tree::{Node, ROOT},
};

/// A request's open trace gives one trace. Other work gives one for each outermost span.
pub fn traces(
    mut open_trace: OpenTrace,
    server: &Server,
    clock: Moment,
    random: &mut fastrand::Rng,
) -> Vec<Trace> {
    let mut traces = Vec::new();
    let began = open_trace.began();
    let mut origin = Origin {
        pid: server.pid,
        began,
        sampling: open_trace.sampling,
        profile: server.profile,
        cpu_samples: open_trace.cpu_samples,
        ..Origin::default()
    };
    match &mut open_trace.root {
        Root::Request { exchange: Some((exchange, endpoints)), .. } => {
            exchange.start = began;
            origin.caller = exchange.caller.take();
            origin.forwarded_for = std::mem::take(&mut exchange.request.forwarded_for);
            origin.ambiguity = ambiguity_of(exchange, *endpoints, server);
        }
        Root::Call(rpc) => {
            rpc.call.start = rpc.call.start.min(began);
            origin.caller = rpc.call.command.caller.take();
            let has_news = rpc.outcome.as_ref().is_some_and(|it| it.reply.has_news);
            origin.is_routine = rpc.call.command.is_routine && !has_news;
            origin.is_served_call = rpc.is_for_client();
        }
        _ => {}
    }
    let incomplete =
        open_trace.incomplete.or((!open_trace.is_whole()).then_some(Incomplete::Summary));
    // One that is not whole is not worth holding for its caller's decision.
    let may_join = server.has_grpc && open_trace.is_whole();
    let may_be_of_request = open_trace.is_intermittent
        && open_trace.parent_ref.is_none()
        && matches!(open_trace.root, Root::Background(_));
    // What was fixed early is the first root's.
    let (mut fixed_id, mut root_id, mut links) =
        (open_trace.id, open_trace.root_id, open_trace.links);
    let mut begin = |traces: &mut Vec<Trace>, mut root: Span, id| {
        (root.id, root.links) = (root_id.take().unwrap_or(root.id), std::mem::take(&mut links));
        // A goroutine that began between slots is background work only if its stack says so.
        let is_unattributed = may_be_of_request && is_used_by_requests(root.trace_type);
        let incomplete = is_unattributed.then_some(Incomplete::ParentUnseen).or(incomplete);
        if root.attributes.incomplete().is_none() {
            root.attributes.set_some(Attr::Incomplete, incomplete);
        }
        let (place, resource) = ((traces.len(), root.id), server.resource.get());
        traces.push(Trace {
            id: fixed_id.take().unwrap_or(id),
            resource,
            spans: vec![root],
            state: String::new(),
            origin: Origin { is_routine: origin.is_routine || is_unattributed, ..origin.clone() },
        });
        place
    };
    let root = match open_trace.root {
        Root::Request { exchange: Some((exchange, endpoints)), .. } => {
            for total in open_trace.totals.into_iter().flatten() {
                open_trace.tree.add_total(total, exchange.start, exchange.end);
            }
            Some(request_span(
                *exchange,
                endpoints,
                server,
                may_join,
                clock,
                random.u64(1..).into(),
            ))
        }
        Root::Call(rpc) => Some(call_span(*rpc, clock, random.u64(1..).into())),
        _ => None,
    };
    let root = root.map(|mut span| {
        span.attributes.0.append(&mut open_trace.facts.0);
        begin(&mut traces, span, trace_id(open_trace.sampling, random))
    });
    let mut places = Vec::with_capacity(open_trace.tree.len());
    traces.iter_mut().for_each(|trace| trace.spans.reserve_exact(open_trace.tree.len()));
    for node in open_trace.tree.into_nodes() {
        let parent = if node.parent == ROOT { root } else { Some(places[node.parent - 1]) };
        let span = node_span(node, clock, SpanId::from(random.u64(1..)), parent.map(|(_, id)| id));
        places.push(match parent {
            Some((trace, _)) => (trace, traces[trace].spans.push_mut(span).id),
            None => begin(&mut traces, span, trace_id(open_trace.sampling, random)),
        });
    }
    let was_retried = !open_trace.children.is_empty();
    let gathers = open_trace.gathers.filter(|work| *work != name::RETRIED_CALL || was_retried);
    open_trace.children.sort_by_key(|children| children.opened);
    for children in open_trace.children {
        let place = |ParentRef { node, link, .. }| {
            Some((if node == ROOT { root? } else { places[node - 1] }, link))
        };
        let Some(((trace, parent), link)) = children.parent_ref.and_then(place) else { continue };
        for inner in self::traces(children, server, clock, random) {
            graft(&mut traces[trace], parent, link, inner);
        }
    }
    if let Some(name) = gathers {
        gather_calls(&mut traces[0], name, SpanId::from(random.u64(1..)));
    }
    traces
}

pub fn is_used_by_requests(trace_type: TraceType) -> bool {
    use TraceType::{Disk, Iam, Internal, Kms, Network, Object, Os, Storage};
    matches!(trace_type, Object | Storage | Os | Disk | Network | Internal | Iam | Kms)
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
pub fn trace_id(sampling: SamplingDecision, random: &mut fastrand::Rng) -> TraceId {
    TraceId::from(random.u128(1..1 << 72) << 56 | u128::from(sampling.random()))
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
