//! What slow requests get that others do not: the kernel's totals, and a report while they hang.

use std::time::Duration;

use super::{
    Assembler,
    draft::Draft,
    spans,
    tree::{Leaf, ROOT},
    work::link_through,
};
use crate::{
    capture::{
        KernelTime,
        event::{Draw, Tick, Total},
    },
    span::Trace,
    trace_type::TraceType,
};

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
            let unanswered = process.connections.values().flat_map(|served| {
                served.unanswered().map(|(id, exchange, _)| (id, exchange.start))
            });
            let unanswered: std::collections::HashMap<_, _> = unanswered.collect();
            for (id, draft) in
                process.drafts.iter_mut().filter(|(_, draft)| !draft.draw.is_detailed())
            {
                let ended =
                    draft.exchange.as_ref().map(|(exchange, _)| exchange.end.since(exchange.start));
                let took = ended.or_else(|| Some(now.since(*unanswered.get(id)?)));
                if let Some(totals) =
                    draft.totals.as_mut().filter(|_| took.is_some_and(|took| took >= slow))
                    && let Some(fresh) = fetch(draft.draw)
                {
                    *totals = fresh;
                }
            }
        }
    }

    /// A report for each request whose connection has newly been silent for one of `limits`,
    /// which are in rising order. It shows the calls that the request is in.
    pub fn stuck(&mut self, tick: &Tick, limits: &[Duration]) -> Vec<Trace> {
        let (now, mut reports) = (tick.now.kernel, Vec::new());
        for (pid, process) in self.processes.iter_mut().filter(|_| !limits.is_empty()) {
            let unanswered = process
                .connections
                .values()
                .flat_map(|served| served.unanswered().map(|it| (it, served.endpoints)));
            let stalled = unanswered.filter_map(|((id, exchange, moved), endpoints)| {
                let reported = process.drafts.get(&id)?.stuck_for;
                let limit = limits
                    .iter()
                    .find(|limit| **limit > reported)
                    .filter(|limit| now.since(moved) >= **limit)?;
                Some((id, *limit, Box::new(exchange.clone()), endpoints))
            });
            for (id, limit, mut exchange, endpoints) in stalled.collect::<Vec<_>>() {
                let Some(draft) = process.drafts.get_mut(&id) else { continue };
                let mut report = Draft::new(draft.origin, draft.draw, draft.opened);
                report.id = Some(
                    *draft.id.get_or_insert_with(|| spans::trace_id(draft.draw, &mut self.random)),
                );
                draft.stuck_for = limit;
                (exchange.end, exchange.incomplete) = (now, Some("stuck"));
                report.exchange = Some((exchange, endpoints));
                for call in tick.in_flight.iter().filter(|call| call.pid == *pid) {
                    if process.request_of(call.task, call.context, call.start) == Some(id) {
                        let link = link_through(call.task);
                        let drive = call.path.as_ref().and_then(|path| process.drives.of(path));
                        let mut leaf =
                            Leaf::new(call.span_name, TraceType::Os, link, call.start, now);
                        (leaf.subject, leaf.drive_length, leaf.incomplete) =
                            (call.path.clone(), drive.map(|drive| drive.len()), Some("stuck"));
                        report.tree.add(ROOT, leaf);
                    }
                }
                for mut trace in spans::traces(report, &process.server, tick.now, &mut self.random)
                {
                    trace.origin.stuck_for = Some(limit);
                    reports.push(trace);
                }
            }
        }
        reports
    }
}
