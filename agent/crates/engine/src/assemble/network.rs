//! The spans of DNS lookups, of connects, and of waits for peers whose protocol is not read.

use std::time::Duration;

use borehole_model::{
    event::{
        Draw, Task,
        network::{NetworkStep, Step},
    },
    loss::Loss,
    span::{Attr, Attributes, name},
    time::KernelTime,
    trace_type::TraceType::Network,
};
use borehole_protocol::dns::Message;
use foldhash::HashMap;

use super::{
    budget::Budget,
    draft::DraftId,
    errno::{self, Failure},
    lineage::Place,
    outgoing::Sent,
    process::Process,
    tree::Leaf,
    work::link_through,
};
use borehole_model::span::Incomplete;

const MOST_LOOKUPS: usize = 1024;
/// Resolvers give up well before this.
const LONGEST_LOOKUP: Duration = Duration::from_secs(60);
const NO_ANSWER: Failure = Failure { name: "no_response", is_fault: true };

/// A span that has begun, and whose work it is.
struct Begun {
    leaf: Leaf,
    task: Task,
    draw: Draw,
    request: Option<DraftId>,
    place: Place,
}

/// By descriptor and id.
#[derive(Default)]
pub struct Lookups(HashMap<(u32, u16), Begun>);

impl Process {
    pub fn network_step(
        &mut self,
        event: &NetworkStep,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        match event.step {
            Step::QuerySent(datagram) => self.begin_lookup(event, datagram, budget)?,
            Step::AnswerRead(datagram) => {
                let answer = Message::parse(datagram).filter(|it| it.is_answer)?;
                let mut lookup = self.lookups.0.remove(&(event.connection, answer.id))?;
                lookup.leaf.failure =
                    answer.error.map(|(name, is_fault)| Failure { name, is_fault });
                lookup.leaf.more.as_mut()?.set(Attr::Answers, answer.answers as u64);
                self.finish(lookup, time, budget)?
            }
            Step::QueriesDropped => {
                self.end_lookups(time, budget, |descriptor, _| descriptor == event.connection)
            }
            Step::ConnectEnded(error) => {
                let mut connect = self.begin(event, "network.Connect");
                connect.leaf.failure = errno::failure(-error);
                self.finish(connect, time, budget)?
            }
            Step::PeerAnswered { .. } if self.is_own_cluster(event) => {}
            Step::PeerAnswered { is_read_by_asker } => {
                let mut wait = self.begin(event, "network.Wait");
                // A pool's writer keeps the context of whichever request started it.
                wait.request.take_if(|_| !is_read_by_asker);
                self.finish(wait, time, budget)?
            }
            Step::Accepted => {
                let waited = time.since(event.start).as_nanos() as u64;
                self.accept_waits.insert(event.connection, waited, &budget.losses);
            }
            Step::Retransmitted(count) => {
                self.facts_of(event.connection)?.add(Attr::Retransmits, count)
            }
            Step::FlowDisturbed { out_of_order, window_full_ns } => {
                let facts = self.facts_of(event.connection)?;
                facts.add(Attr::OutOfOrder, out_of_order);
                facts.add(Attr::WindowFull, window_full_ns);
            }
        }
        Some(())
    }

    /// Each call that shares such a connection has a span of its own.
    fn is_own_cluster(&self, event: &NetworkStep) -> bool {
        self.cluster_ports.contains(&event.peer.port())
    }

    fn begin(&self, event: &NetworkStep, name: &'static str) -> Begun {
        let NetworkStep { task, context, start, .. } = *event;
        let sent = Sent { host: event.peer.to_string(), ..Sent::default() };
        let leaf = Leaf::new(name, Network, link_through(task), start, start);
        Begun {
            leaf: Leaf { sent: Some(sent.into()), ..leaf },
            task,
            draw: Draw(context.draw),
            request: self.request_of(task, context, start),
            place: self.lineage.inherited_place(task),
        }
    }

    fn finish(&mut self, begun: Begun, end: KernelTime, budget: &mut Budget) -> Option<()> {
        let Begun { leaf, task, draw, request, place } = begun;
        let request = request.filter(|id| self.drafts.contains_key(id));
        let id = self.draft_for(request, &place, task, draw, leaf.start, budget)?;
        let parent = self.drafts.get_mut(&id)?.node_of(&place, None, budget)?;
        self.add(id, parent, Leaf { end, ..leaf }, budget).map(drop)
    }

    fn begin_lookup(
        &mut self,
        event: &NetworkStep,
        datagram: &[u8],
        budget: &Budget,
    ) -> Option<()> {
        let query = Message::parse(datagram).filter(|it| !it.is_answer)?;
        if self.lookups.0.len() >= MOST_LOOKUPS {
            budget.losses.add(Loss::LookupTableFull, 1);
            return None;
        }
        let mut lookup = self.begin(event, name::LOOKUP);
        lookup.leaf.more = Some(Attributes(vec![(Attr::Question, query.name.into())]).into());
        // A query that is sent again is the same lookup.
        self.lookups.0.entry((event.connection, query.id)).or_insert(lookup);
        Some(())
    }

    fn end_lookups(
        &mut self,
        now: KernelTime,
        budget: &mut Budget,
        is_over: impl Fn(u32, &Leaf) -> bool,
    ) {
        let over = self.lookups.0.extract_if(|(descriptor, _), it| is_over(*descriptor, &it.leaf));
        for (_, mut lookup) in over.collect::<Vec<_>>() {
            lookup.leaf.failure = lookup.leaf.incomplete.is_none().then_some(NO_ANSWER);
            self.finish(lookup, now, budget);
        }
    }

    /// Ends the lookups whose end will not be seen: all for a `reason`, or else the oldest.
    pub fn sweep_lookups(
        &mut self,
        reason: Option<Incomplete>,
        now: KernelTime,
        budget: &mut Budget,
    ) {
        self.lookups.0.values_mut().for_each(|lookup| lookup.leaf.incomplete = reason);
        self.end_lookups(now, budget, |_, it| {
            reason.is_some() || now.since(it.start) > LONGEST_LOOKUP
        });
    }
}
