//! Reports on the requests and remote calls that are still unanswered, for `--stuck-after` and `top`.

use std::time::Duration;

use borehole_model::{
    event::{Pid, Tick, UnfinishedCall},
    hop::Hop,
    span::{Incomplete, Trace},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{call::Outcome, session::Exchange};
use foldhash::HashMap;

use super::{
    attribution::Attribution,
    call_span::{Ends, Rpc},
    file_io::FileIo,
    http::OpenRequest,
    open_trace::{OpenTrace, OpenTraceId, ParentRef, Root},
    outbound::Outbound,
    sent::split_host,
    spans,
    tree::{Leaf, ROOT},
};

/// `top` shows the oldest requests, up to this many.
pub const MAX_SHOWN: usize = 1000;

pub struct Unanswered {
    pub pid: Pid,
    /// Its root alone, which ends now.
    pub report: Trace,
    /// When its connection last moved a byte.
    pub moved: KernelTime,
    /// Its bytes are still in the socket.
    pub is_unread: bool,
    pub is_received: bool,
    pub is_answering: bool,
    /// Its file calls, as places in the tick's.
    pub calls: Vec<usize>,
    pub awaited: Vec<AwaitedCall>,
}

/// A call to another node that has no answer yet.
pub struct AwaitedCall {
    pub host: String,
    pub hop: Hop,
    pub start: KernelTime,
}

/// An open trace that has no answer yet. Without a request, it is a remote call.
struct Waiting<'a> {
    id: OpenTraceId,
    request: Option<OpenRequest<'a>>,
    /// When it last made progress.
    moved: KernelTime,
}

fn unanswered_call(rpc: &Rpc, now: KernelTime) -> Root {
    Root::Call(Rpc { outcome: Some(Outcome::unseen(Incomplete::Stuck, now)), ..rpc.clone() }.into())
}

impl Waiting<'_> {
    /// Returns a trace that has only the root, which ends now.
    fn report(&self, open_trace: &OpenTrace, now: KernelTime) -> Option<OpenTrace> {
        let root = match &self.request {
            Some(OpenRequest { exchange, endpoints, .. }) => {
                let cut = Exchange {
                    end: now,
                    incomplete: Some(Incomplete::Stuck),
                    ..(*exchange).clone()
                };
                Root::Request { connection: 0, stream: 0, exchange: Some((cut.into(), *endpoints)) }
            }
            None => unanswered_call(open_trace.rpc()?, now),
        };
        Some(open_trace.blank_report(root))
    }
}

pub struct Reporter<'a> {
    pub work: Attribution<'a>,
    pub outbound: &'a Outbound,
    pub file_io: &'a mut FileIo,
}

impl<'a> Reporter<'a> {
    fn waiting(&self) -> Vec<Waiting<'a>> {
        let requests = self.work.http.unanswered();
        let requests = requests.map(|it| Waiting { id: it.id, moved: it.moved, request: Some(it) });
        let calls =
            self.work.table.iter().filter(|(_, open_trace)| open_trace.unanswered_rpc().is_some());
        requests
            .chain(calls.map(|(id, it)| Waiting { id, request: None, moved: it.last_activity }))
            .collect()
    }

    /// Reports each one that has newly made no progress for one of `limits`, which are in rising order.
    pub fn stuck(
        &mut self,
        tick: &Tick,
        limits: &[Duration],
        random: &mut fastrand::Rng,
    ) -> Vec<Trace> {
        let (now, mut reports) = (tick.now.kernel, Vec::new());
        for waiting in self.waiting() {
            let Some(open_trace) = self.work.table.get_mut(waiting.id) else { continue };
            let next = limits.iter().find(|limit| **limit > open_trace.stuck_for);
            // A call that is part of another trace is in that trace's report.
            let is_root = waiting.request.is_some() || open_trace.parent_ref.is_none();
            let Some(&limit) = next.filter(|limit| is_root && now.since(waiting.moved) >= **limit)
            else {
                continue;
            };
            let Some(mut report) = waiting.report(open_trace, now) else { continue };
            (report.id, open_trace.stuck_for) = (Some(open_trace.fixed_id(random)), limit);
            self.add_unfinished_calls(waiting.id, &mut report, tick);
            self.add_unanswered_hops(waiting.id, &mut report, now);
            for mut trace in spans::traces(report, self.work.server, tick.now, random) {
                trace.origin.stuck_for = Some(limit);
                trace.spans.iter_mut().for_each(|span| span.hop = span.hop.map(Hop::of_report));
                reports.push(trace);
            }
        }
        reports
    }

    /// Returns the oldest ones, and how many there are.
    pub fn unanswered(&self, tick: &Tick, random: &mut fastrand::Rng) -> (Vec<Unanswered>, usize) {
        let (mut all, table, pid) = (self.waiting(), &self.work.table, self.work.server.pid);
        all.sort_by_key(|waiting| waiting.id);
        let owner = |call: &UnfinishedCall| {
            (call.pid == pid)
                .then(|| Some(self.file_io.owner_of_unfinished(&self.work, call)?.0))?
        };
        let owners: Vec<_> = tick.in_flight.iter().map(owner).collect();
        let mut awaited = self.awaited_calls();
        let shown = all.iter().take(MAX_SHOWN).filter_map(|waiting| {
            let report = waiting.report(table.get(waiting.id)?, tick.now.kernel)?;
            let exchange = waiting.request.as_ref().map(|request| request.exchange);
            Some(Unanswered {
                pid,
                report: spans::traces(report, self.work.server, tick.now, random).pop()?,
                moved: waiting.moved,
                is_unread: false,
                is_received: exchange.is_none_or(|exchange| exchange.request_is_whole),
                is_answering: exchange.is_some_and(|exchange| exchange.response.is_some()),
                calls: (0..owners.len()).filter(|at| owners[*at] == Some(waiting.id)).collect(),
                awaited: awaited.remove(&waiting.id).unwrap_or_default(),
            })
        });
        (shown.collect(), all.len())
    }

    /// By the trace that has made them.
    fn awaited_calls(&self) -> HashMap<OpenTraceId, Vec<AwaitedCall>> {
        let sent = self.outbound.unanswered().filter_map(|(id, leaf)| {
            let host = split_host(&leaf.sent.as_ref()?.host).0;
            Some((id, AwaitedCall { host, hop: leaf.hop()?, start: leaf.start }))
        });
        let remote = self.work.table.iter().filter_map(|(_, call)| {
            let rpc = call.rpc().filter(|rpc| rpc.outcome.is_none())?;
            let Ends::Socket { server, is_served: false, .. } = rpc.ends else { return None };
            let awaited =
                AwaitedCall { host: server.ip().to_string(), hop: rpc.hop?, start: rpc.call.start };
            Some((call.parent_ref?.open_trace, awaited))
        });
        let mut by_trace = HashMap::<_, Vec<_>>::default();
        sent.chain(remote).for_each(|(id, call)| by_trace.entry(id).or_default().push(call));
        by_trace
    }

    /// The callees' own reports will be children of these.
    fn add_unanswered_hops(&self, id: OpenTraceId, report: &mut OpenTrace, now: KernelTime) {
        for (_, leaf) in
            self.outbound.unanswered().filter(|(it, leaf)| *it == id && leaf.hop().is_some())
        {
            report
                .tree
                .add(ROOT, Leaf { end: now, incomplete: Some(Incomplete::Stuck), ..leaf.clone() });
        }
        for (_, call) in self.work.table.iter() {
            let parent_ref = call.parent_ref.filter(|parent_ref| parent_ref.open_trace == id);
            if let Some((parent_ref, rpc)) =
                parent_ref.zip(call.rpc().filter(|it| it.outcome.is_none()))
            {
                let copy = OpenTrace::new(unanswered_call(rpc, now), call.sampling, call.opened);
                report.children.push_mut(copy).parent_ref =
                    Some(ParentRef { node: ROOT, ..parent_ref });
            }
        }
    }

    fn add_unfinished_calls(&mut self, id: OpenTraceId, report: &mut OpenTrace, tick: &Tick) {
        for call in tick.in_flight.iter().filter(|call| call.pid == self.work.server.pid) {
            let Some((_, link)) = self
                .file_io
                .owner_of_unfinished(&self.work, call)
                .filter(|(owner, _)| *owner == id)
            else {
                continue;
            };
            let drive_length = call.path.as_ref().and_then(|path| self.file_io.drive_length(path));
            let mut leaf =
                Leaf::new(call.span_name, TraceType::Os, link, call.start, tick.now.kernel);
            (leaf.subject, leaf.drive_length, leaf.incomplete) =
                (call.path.clone(), drive_length, Some(Incomplete::Stuck));
            report.tree.add(ROOT, leaf);
        }
    }
}
