//! What slow requests get that others do not: the kernel's totals, and a report while they hang.

use std::time::Duration;

use borehole_model::{
    event::{Draw, Tick, Total},
    hop::Hop,
    span::Trace,
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{call::Outcome, session::Exchange};

use super::{
    Assembler,
    calls::Rpc,
    clues::Adopter,
    draft::{Draft, DraftId},
    process::Process,
    spans,
    tree::{Leaf, ROOT},
};
use borehole_model::span::Incomplete;

/// As a report shows it.
pub fn unanswered_request(exchange: &Exchange, now: KernelTime) -> Box<Exchange> {
    Exchange { end: now, incomplete: Some(Incomplete::Stuck), ..exchange.clone() }.into()
}

pub fn unanswered_call(rpc: &Rpc, now: KernelTime) -> Box<Rpc> {
    Rpc { outcome: Some(Outcome::unseen(Incomplete::Stuck, now)), ..rpc.clone() }.into()
}

impl Assembler {
    /// Asks for the totals of each unsampled request that has taken `slow` or longer. That is
    /// done on every tick, because the kernel keeps only those of recent requests.
    pub fn fetch_totals(
        &mut self,
        slow: Duration,
        now: KernelTime,
        fetch: impl Fn(Draw) -> Option<Vec<Total>>,
    ) {
        for process in self.processes.values_mut() {
            let unanswered = process.connections.values().flat_map(|served| served.unanswered());
            let unanswered: foldhash::HashSet<_> = unanswered.map(|(id, ..)| id).collect();
            for (id, draft) in
                process.drafts.iter_mut().filter(|(_, draft)| !draft.draw.is_detailed())
            {
                let ended = draft.exchange.as_ref().map(|(exchange, _)| exchange.end);
                let until = ended.or(unanswered.contains(id).then_some(now));
                let took = until.map(|until| until.since(draft.began()));
                if let Some(totals) =
                    draft.totals.as_mut().filter(|_| took.is_some_and(|took| took >= slow))
                    && let Some(fresh) = fetch(draft.draw)
                {
                    *totals = fresh;
                }
            }
        }
    }

    /// A report for each request whose connection has newly been silent for one of `limits`, which
    /// are in rising order, and for each remote call that has been unanswered for as long.
    pub fn stuck(&mut self, tick: &Tick, limits: &[Duration]) -> Vec<Trace> {
        let (now, mut reports) = (tick.now.kernel, Vec::new());
        for process in self.processes.values_mut().filter(|_| !limits.is_empty()) {
            reports.extend(process.stuck_unread(tick.now, limits));
            for (id, limit, mut report) in process.stalled(now, limits) {
                let Some(draft) = process.drafts.get_mut(&id) else { continue };
                (report.id, draft.stuck_for) = (Some(draft.fixed_id(&mut self.random)), limit);
                process.add_unfinished_calls(id, &mut report, tick);
                process.add_unanswered_hops(id, &mut report, now);
                for mut trace in spans::traces(report, &process.server, tick.now, &mut self.random)
                {
                    trace.origin.stuck_for = Some(limit);
                    trace.spans.iter_mut().for_each(|span| span.hop = span.hop.map(Hop::of_report));
                    reports.push(trace);
                }
            }
        }
        reports
    }
}

impl Process {
    fn stalled(&self, now: KernelTime, limits: &[Duration]) -> Vec<(DraftId, Duration, Draft)> {
        let blank = |id, moved| {
            let draft = self.drafts.get(&id)?;
            let limit = limits.iter().find(|limit| **limit > draft.stuck_for);
            let limit = limit.filter(|limit| now.since(moved) >= **limit)?;
            Some((id, *limit, draft.blank_report()))
        };
        let requests = self.connections.values().flat_map(|served| {
            served.unanswered().filter_map(|(id, exchange, moved)| {
                let (id, limit, mut report) = blank(id, moved)?;
                report.exchange = Some((unanswered_request(exchange, now), served.endpoints));
                Some((id, limit, report))
            })
        });
        let calls = self.drafts.iter().filter_map(|(id, draft)| {
            let rpc = draft.unanswered_rpc()?;
            let (id, limit, mut report) =
                blank(*id, draft.last_activity).filter(|_| draft.adopter.is_none())?;
            report.rpc = Some(unanswered_call(rpc, now));
            Some((id, limit, report))
        });
        requests.chain(calls).collect()
    }

    /// The callees' own reports will hang from these.
    fn add_unanswered_hops(&self, id: DraftId, report: &mut Draft, now: KernelTime) {
        for open in self.outgoing.all().filter(|it| it.draft == Some(id) && it.leaf.hop().is_some())
        {
            report.tree.add(
                ROOT,
                Leaf { end: now, incomplete: Some(Incomplete::Stuck), ..open.leaf.clone() },
            );
        }
        for (_, call) in self.drafts.range(id..) {
            let adopter = call.adopter.filter(|adopter| adopter.draft == id);
            if let Some((adopter, rpc)) = adopter.zip(call.rpc().filter(|it| it.outcome.is_none()))
            {
                let copy = report.adopted.push_mut(Draft::new(call.origin, call.draw, call.opened));
                copy.adopter = Some(Adopter { node: ROOT, ..adopter });
                copy.rpc = Some(unanswered_call(rpc, now));
            }
        }
    }

    fn add_unfinished_calls(&mut self, id: DraftId, report: &mut Draft, tick: &Tick) {
        for call in tick.in_flight.iter().filter(|call| call.pid == self.server.pid) {
            let Some((_, link)) = self.owner_of_unfinished(call).filter(|(owner, _)| *owner == id)
            else {
                continue;
            };
            let drive = call.path.as_ref().and_then(|path| self.drives.of(path));
            let mut leaf =
                Leaf::new(call.span_name, TraceType::Os, link, call.start, tick.now.kernel);
            (leaf.subject, leaf.drive_length, leaf.incomplete) =
                (call.path.clone(), drive.map(|drive| drive.len()), Some(Incomplete::Stuck));
            report.tree.add(ROOT, leaf);
        }
    }
}
