//! What the kernel program says of name servers, of other peers, and of TCP itself.

use std::net::SocketAddr;

use borehole_common::events::{NetworkEvent, step};

use super::{
    Context, KernelConstants, Task,
    decode::{peer, split},
};
use crate::time::KernelTime;

pub struct NetworkStep<'a> {
    pub task: Task,
    pub context: Context,
    pub start: KernelTime,
    /// For a name server, the descriptor.
    pub connection: u32,
    pub peer: SocketAddr,
    pub step: Step<'a>,
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    QuerySent(&'a [u8]),
    AnswerRead(&'a [u8]),
    /// The socket of a query has been closed.
    QueriesDropped,
    /// With 0, or an error's number.
    ConnectEnded(i64),
    PeerAnswered {
        is_read_by_asker: bool,
    },
    Accepted,
    Retransmitted(u64),
    FlowDisturbed {
        out_of_order: u64,
        window_full_ns: u64,
    },
}

pub(super) fn decode(record: &[u8], kernel: KernelConstants) -> Option<NetworkStep<'_>> {
    let (event, tail) = split::<NetworkEvent>(record)?;
    let (data, [first, second]) =
        (tail.get(..usize::try_from(event.tail_length).ok()?)?, event.values);
    Some(NetworkStep {
        task: event.task,
        context: event.context,
        start: KernelTime(event.start),
        connection: event.connection,
        peer: peer(event.endpoints),
        step: match event.step {
            step::QUERY_SENT => Step::QuerySent(data),
            step::ANSWER_READ => Step::AnswerRead(data),
            step::QUERIES_DROPPED => Step::QueriesDropped,
            step::CONNECT_ENDED => Step::ConnectEnded(first.try_into().ok()?),
            step::PEER_ANSWERED => Step::PeerAnswered { is_read_by_asker: first != 0 },
            step::ACCEPTED => Step::Accepted,
            step::RETRANSMITTED => Step::Retransmitted(first),
            step::FLOW_DISTURBED => Step::FlowDisturbed {
                out_of_order: first,
                window_full_ns: second.saturating_mul(kernel.tick_nanoseconds),
            },
            _ => return None,
        },
    })
}
