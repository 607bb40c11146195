//! Makes a span of each election in which a process stands as a candidate. It lasts from the old
//! leader's last message until the process leads, hears from a new leader, or stops asking for votes.

use borehole_model::{
    bounded_map::BoundedMap,
    span::{Attr, Attributes, Evidence, name},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{CorrelationKey, call::RaftMessage};

use super::{
    open_trace::OpenTraceId,
    table::TraceTable,
    tree::{Leaf, NodeId, ROOT},
};

const MAX_GROUPS: usize = 1024;

#[derive(Default)]
struct Group {
    /// When a leader was last heard from, unless an election has covered the time since.
    last_heard: Option<KernelTime>,
    election: Option<(OpenTraceId, NodeId)>,
}

#[derive(Default)]
pub struct Elections(BoundedMap<CorrelationKey, Group, MAX_GROUPS>);

fn outcome(status: &'static str) -> Option<Box<Attributes>> {
    let mut attributes = Attributes::default();
    attributes.set(Attr::Timing, "inferred");
    attributes.set(Attr::RpcStatus, status);
    Some(attributes.into())
}

impl Elections {
    /// Takes a message that the process has received or sent. For a request for a vote that it
    /// sends, it returns the election's span.
    pub fn note(
        &mut self,
        table: &mut TraceTable,
        message: RaftMessage,
        is_received: bool,
        time: KernelTime,
    ) -> Option<(OpenTraceId, NodeId)> {
        let (RaftMessage::Append(key) | RaftMessage::Vote(key)) = message;
        let mut group = self.0.remove(&key).unwrap_or_default();
        group.election.take_if(|(id, _)| !table.is_open(*id));
        let is_vote = matches!(message, RaftMessage::Vote(_));
        if is_vote && !is_received && group.election.is_none() {
            let start = group.last_heard.take().unwrap_or(time);
            let leaf = Leaf::new(name::ELECTION, TraceType::Rpc, Evidence::Content, start, time);
            let leaf = Leaf { more: outcome("NOT_ELECTED"), ..leaf };
            group.election =
                table.open_shared(time).and_then(|id| Some((id, table.add(id, ROOT, leaf)?)));
        }
        if let Some((id, node)) = group.election
            && let Some(open_trace) = table.get_mut(id)
        {
            open_trace.tree.prolong(node, time);
            open_trace.touch(time);
            open_trace.expects_more = is_vote;
            if !is_vote && !is_received {
                open_trace.tree.leaf(node).more = outcome(name::ELECTED);
            }
        }
        if !is_vote {
            group = Group { last_heard: is_received.then_some(time), election: None };
        }
        let span = group.election.filter(|_| !is_received);
        // A group that has been closed says nothing more.
        self.0.insert_uncounted(key, group);
        span
    }
}
