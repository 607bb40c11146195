//! The spans of DNS lookups, of connects, and of waits for peers whose protocol is not read.

use std::time::Duration;

use borehole_model::{
    event::{
        SamplingDecision, Task,
        network::{NetworkStep, Step},
    },
    loss::Loss,
    span::{Attr, Incomplete, name},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::dns::Message;
use foldhash::HashMap;

use super::{
    attribution::{Attribution, link_through},
    errno::{self, Failure},
    open_trace::OpenTraceId,
    sent::Sent,
    table::TraceTable,
    task_tree::CallPath,
    tree::Leaf,
};

const MAX_LOOKUPS: usize = 1024;
/// Resolvers give up well before this.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(60);
const NO_ANSWER: Failure = Failure { name: "no_response", is_fault: true };

/// A span that has begun, and whose work it is.
struct Begun {
    leaf: Leaf,
    task: Task,
    sampling: SamplingDecision,
    request: Option<OpenTraceId>,
    call_path: CallPath,
}

impl Begun {
    fn new(work: &Attribution, event: &NetworkStep, name: &'static str) -> Self {
        let NetworkStep { task, context, start, .. } = *event;
        let sent = Sent { host: event.peer.to_string(), ..Sent::default() };
        let leaf = Leaf::new(name, TraceType::Network, link_through(task), start, start);
        Self {
            leaf: Leaf { sent: Some(sent.into()), ..leaf },
            task,
            sampling: SamplingDecision(context.sampling),
            request: work.request_of(task, context, start),
            call_path: work.task_tree.inherited_call_path(task),
        }
    }

    fn finish(self, table: &mut TraceTable, end: KernelTime, failure: Option<Failure>) {
        let Self { leaf, task, sampling, request, call_path } = self;
        table.add_late(request, &call_path, task, sampling, Leaf { end, failure, ..leaf });
    }
}

#[derive(Default)]
pub struct Network {
    /// The DNS queries that wait for an answer, by descriptor and id.
    lookups: HashMap<(u32, u16), Begun>,
}

impl Network {
    pub fn step(&mut self, work: &mut Attribution, event: &NetworkStep, time: KernelTime) {
        match event.step {
            Step::QuerySent(datagram) => self.begin_lookup(work, event, datagram),
            Step::AnswerRead(datagram) => {
                if let Some(answer) = Message::parse(datagram).filter(|it| it.is_answer)
                    && let Some(mut lookup) = self.lookups.remove(&(event.connection, answer.id))
                {
                    lookup
                        .leaf
                        .more
                        .get_or_insert_default()
                        .set(Attr::Answers, answer.answers as u64);
                    let failure = answer.error.map(|(name, is_fault)| Failure { name, is_fault });
                    lookup.finish(work.table, time, failure);
                }
            }
            Step::QueriesDropped => {
                self.end_lookups(work.table, time, |descriptor, _| descriptor == event.connection)
            }
            Step::ConnectEnded(error) => Begun::new(work, event, "network.Connect").finish(
                work.table,
                time,
                errno::failure(-error),
            ),
            Step::PeerAnswered { is_read_by_asker } => {
                let mut wait = Begun::new(work, event, "network.Wait");
                // A pool's writer keeps the context of whichever request started it.
                wait.request.take_if(|_| !is_read_by_asker);
                wait.finish(work.table, time, None);
            }
            Step::Retransmitted(count) => {
                if let Some(facts) = work.http.facts_of(work.table, event.connection) {
                    facts.add(Attr::Retransmits, count);
                }
            }
            Step::FlowDisturbed { out_of_order, window_full_ns } => {
                if let Some(facts) = work.http.facts_of(work.table, event.connection) {
                    facts.add(Attr::OutOfOrder, out_of_order);
                    facts.add(Attr::WindowFull, window_full_ns);
                }
            }
            Step::Accepted => {}
        }
    }

    fn begin_lookup(&mut self, work: &Attribution, event: &NetworkStep, datagram: &[u8]) {
        let Some(query) = Message::parse(datagram).filter(|it| !it.is_answer) else { return };
        if self.lookups.len() >= MAX_LOOKUPS {
            return work.table.losses().add(Loss::LookupTableFull, 1);
        }
        let mut lookup = Begun::new(work, event, name::LOOKUP);
        lookup.leaf.more.get_or_insert_default().set(Attr::Question, query.name);
        // A query that is sent again is the same lookup.
        self.lookups.entry((event.connection, query.id)).or_insert(lookup);
    }

    fn end_lookups(
        &mut self,
        table: &mut TraceTable,
        now: KernelTime,
        is_over: impl Fn(u32, &Leaf) -> bool,
    ) {
        for (_, lookup) in
            self.lookups.extract_if(|(descriptor, _), it| is_over(*descriptor, &it.leaf))
        {
            let failure = lookup.leaf.incomplete.is_none().then_some(NO_ANSWER);
            lookup.finish(table, now, failure);
        }
    }

    /// Ends the lookups whose end will not be seen: all for a `reason`, or else the oldest.
    pub fn sweep(&mut self, table: &mut TraceTable, reason: Option<Incomplete>, now: KernelTime) {
        self.lookups.values_mut().for_each(|lookup| lookup.leaf.incomplete = reason);
        self.end_lookups(table, now, |_, it| {
            reason.is_some() || now.since(it.start) > LOOKUP_TIMEOUT
        });
    }
}
