//! What the socket adds to a request between nodes: the key that names it, and its last byte,
//! which can come long after the sender has its answer's head.

use borehole_model::{
    event::{SocketAction, SocketCall, Task},
    hop::Hop,
    time::KernelTime,
};
use borehole_protocol::{
    http::{Collected, HeadBuffer, REQUEST_STARTS, RequestHead, StreamSlice},
    products::RestCall,
};
use foldhash::HashMap;

use super::pending::Outgoing;
use crate::assemble::{
    open_trace::OpenTraceId,
    table::TraceTable,
    timeline::{self, State},
    tree::NodeId,
};

/// Where the span of a connection's request is.
#[derive(Clone, Copy)]
enum Holder {
    Waiting(Task),
    Answered(OpenTraceId, NodeId),
}

struct Wire {
    holder: Holder,
    /// Until the request's head has been read.
    head: Option<HeadBuffer>,
}

/// By connection. Each belongs to an open request or an open trace, which bounds them.
#[derive(Default)]
pub struct OutboundConns(HashMap<u32, Wire>);

impl OutboundConns {
    pub fn begin(&mut self, connection: u32, task: Task) {
        let head = Some(HeadBuffer::default());
        self.0.insert(connection, Wire { holder: Holder::Waiting(task), head });
    }

    /// The request of `task` has become this span, or none.
    pub fn answered(&mut self, connection: u32, task: Task, span: Option<(OpenTraceId, NodeId)>) {
        let is_own = |wire: &&mut Wire| matches!(wire.holder, Holder::Waiting(own) if own == task);
        match (self.0.get_mut(&connection).filter(is_own), span) {
            (Some(wire), Some((open_trace, node))) => {
                wire.holder = Holder::Answered(open_trace, node)
            }
            (Some(_), None) => self.forget(connection),
            (None, _) => {}
        }
    }

    pub fn forget(&mut self, connection: u32) {
        self.0.remove(&connection);
    }

    pub fn socket_call(
        &mut self,
        table: &mut TraceTable,
        outgoing: &mut Outgoing,
        call: &SocketCall,
        time: KernelTime,
    ) -> Option<()> {
        let wire = self.0.get_mut(&call.connection)?;
        let (holder, mut named, mut sequence) = (wire.holder, None, None);
        let direction = match call.action {
            SocketAction::Sent => 0,
            SocketAction::Received => 1,
            _ => {
                self.forget(call.connection);
                return None;
            }
        };
        if let Some(head) = wire.head.as_mut().filter(|_| direction == 0) {
            let mut bytes = StreamSlice::of(call);
            match head.collect(&mut bytes, REQUEST_STARTS) {
                Collected::NeedsMore => {}
                // TLS is known by its first plain text, which is reported after its cipher text.
                Collected::Foreign => return None,
                Collected::Whole(head) | Collected::Cut(head) => {
                    let past_head = call.write_at.wrapping_add(call.length - bytes.len() as u32);
                    sequence = (!call.encrypted).then_some(past_head);
                    named = RequestHead::parse(&head).and_then(|it| RestCall::of(&it, sequence));
                    wire.head = None;
                }
            }
        }
        let leaf = match holder {
            Holder::Waiting(task) => &mut outgoing.of(task)?.leaf,
            Holder::Answered(open_trace, node) => table.get_mut(open_trace)?.tree.leaf(node),
        };
        let sent = leaf.sent.as_mut()?;
        sent.sizes[direction] += u64::from(call.length);
        if let Some(RestCall { hop, method }) = named {
            (sent.hop, sent.operation) = (hop, method);
        } else if let Some(past_head) = sequence.filter(|_| sent.system.is_none()) {
            sent.hop = Some(Hop::of_request(call.local.port(), call.peer, past_head));
        }
        if let (Holder::Answered(open_trace, node), 1) = (holder, direction) {
            let waited = [call.waiting_since.unwrap_or(time), time];
            table.add_interval(
                open_trace,
                timeline::StateInterval::new(State::AwaitingService, waited),
            );
            let open_trace = table.get_mut(open_trace)?;
            open_trace.touch(time);
            open_trace.tree.prolong(node, time);
        }
        Some(())
    }

    pub fn sweep(&mut self, table: &TraceTable, outgoing: &mut Outgoing) {
        self.0.retain(|_, wire| match wire.holder {
            Holder::Waiting(task) => outgoing.of(task).is_some(),
            Holder::Answered(open_trace, _) => table.is_open(open_trace),
        });
    }
}
