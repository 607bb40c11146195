//! The requests and remote calls that are unanswered now, as they would be reported.

use borehole_model::{
    event::{Pid, Tick, UnfinishedCall},
    span::Trace,
    time::KernelTime,
};

use super::{
    Assembler,
    slow::{unanswered_call, unanswered_request},
    spans,
};

/// The oldest are kept.
const MOST_SHOWN: usize = 1000;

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
}

impl Assembler {
    /// Also returns how many there are.
    pub fn unanswered(&mut self, tick: &Tick) -> (Vec<Unanswered>, usize) {
        let (now, mut all) = (tick.now.kernel, Vec::new());
        for process in self.processes.values() {
            for served in process.connections.values() {
                let requests = served.unanswered();
                all.extend(requests.map(|(id, it, moved)| {
                    (it.start, process, id, Some((it, served.endpoints, moved)))
                }));
            }
            let calls = process.drafts.iter().filter(|(_, draft)| draft.unanswered_rpc().is_some());
            all.extend(calls.map(|(id, draft)| (draft.opened, process, *id, None)));
        }
        all.sort_by_key(|(start, ..)| *start);
        let owner = |call: &UnfinishedCall| {
            Some((call.pid, self.processes.get(&call.pid)?.owner_of_unfinished(call)?.0))
        };
        let owners: Vec<_> = tick.in_flight.iter().map(owner).collect();
        let shown = all.iter().take(MOST_SHOWN).filter_map(|&(_, process, id, request)| {
            let (draft, pid) = (process.drafts.get(&id)?, process.server.pid);
            let mut report = draft.blank_report();
            report.exchange =
                request.map(|(it, endpoints, _)| (unanswered_request(it, now), endpoints));
            report.rpc = draft.rpc().map(|rpc| unanswered_call(rpc, now));
            Some(Unanswered {
                pid,
                report: spans::traces(report, &process.server, tick.now, &mut self.random).pop()?,
                moved: request.map_or(draft.last_activity, |(.., moved)| moved),
                is_unread: false,
                is_received: request.is_none_or(|(exchange, ..)| exchange.request_is_whole),
                is_answering: request.is_some_and(|(exchange, ..)| exchange.response.is_some()),
                calls: (0..owners.len()).filter(|at| owners[*at] == Some((pid, id))).collect(),
            })
        });
        let (mut shown, mut count): (Vec<_>, _) = (shown.collect(), all.len());
        for process in self.processes.values_mut() {
            for report in process.unread_now(tick.now) {
                count += 1;
                shown.push(Unanswered {
                    pid: process.server.pid,
                    moved: report.origin.began,
                    report,
                    is_unread: true,
                    is_received: false,
                    is_answering: false,
                    calls: Vec::new(),
                });
            }
        }
        shown.sort_by_key(|request| request.report.origin.began);
        shown.truncate(MOST_SHOWN);
        (shown, count)
    }
}
