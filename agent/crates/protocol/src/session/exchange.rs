//! One request with its response, as far as they were seen.

use borehole_model::{
    event::Task,
    span::{Caller, Incomplete},
    time::KernelTime,
};

use crate::{products::RestCall, s3};

#[derive(Clone)]
pub struct Exchange {
    /// Its place among the requests of its connection, or its stream.
    pub number: u64,
    pub is_http2: bool,
    pub request: s3::Request,
    pub caller: Option<Caller>,
    /// Set when another node of its cluster sent it.
    pub between_nodes: Option<RestCall>,
    /// The TCP sequence number just past its head, with HTTP/1 in plain text.
    pub past_head: Option<u32>,
    /// The task that read the end of the head.
    pub reader: Task,
    pub start: KernelTime,
    /// When its last byte moved, in either direction.
    pub end: KernelTime,
    pub request_bytes: u64,
    pub request_is_whole: bool,
    /// Nanoseconds for which the server could not go on until the client sent or took more.
    pub client_wait: u64,
    pub response: Option<Response>,
    /// The connection ended before the exchange did.
    pub broken: Option<Break>,
    /// Why the agent's view of it is partial.
    pub incomplete: Option<Incomplete>,
}

#[derive(Clone)]
pub struct Response {
    /// 0 when it is not known.
    pub status: u16,
    pub first_byte: KernelTime,
    pub bytes: u64,
    pub reply: s3::Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    Client,
    Server,
}

impl Exchange {
    /// Of a request that nothing is known of yet.
    pub fn new(number: u64, reader: Task, start: KernelTime, end: KernelTime) -> Self {
        Self {
            number,
            is_http2: false,
            request: s3::Request::unreadable(),
            caller: None,
            between_nodes: None,
            past_head: None,
            reader,
            start,
            end,
            request_bytes: 0,
            request_is_whole: false,
            client_wait: 0,
            response: None,
            broken: None,
            incomplete: None,
        }
    }

    pub fn memory(&self) -> usize {
        let reply = self.response.as_ref().map_or(0, |response| response.reply.memory());
        size_of::<Self>()
            + self.request.memory()
            + reply
            + self.caller.as_ref().map_or(0, |caller| caller.state.len())
    }
}

/// What a connection tells the next stage.
pub enum Progress {
    /// From this time the server works on the request with this number. HTTP/1.x answers in
    /// order, so a pipelined request begins when the one before it has been answered.
    Began {
        number: u64,
        reader: Task,
        at: KernelTime,
    },
    Ended(Box<Exchange>),
    /// What began as this stream may not have been an S3 request after all.
    Withdrawn {
        number: u64,
        reader: Task,
    },
    /// From this time it is not known what the server works on.
    LostTrack(KernelTime),
    /// From this time the connection speaks another protocol.
    Upgraded(KernelTime),
    WaitedForClient([KernelTime; 2]),
    /// The server had asked for more of the body, and did not read it when it came.
    BodyLayUnread {
        asked: KernelTime,
        times: [KernelTime; 2],
    },
    /// A response to a request that was not seen.
    Unpaired,
    Encrypted,
}
