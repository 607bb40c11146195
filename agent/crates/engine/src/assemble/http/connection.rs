//! Which request a connection was serving at each moment.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use borehole_model::{
    event::{Context, SamplingDecision, SocketCall, Task},
    time::KernelTime,
};
use borehole_protocol::session::{Exchange, Session};
use foldhash::HashSet;

use crate::assemble::{open_trace::OpenTraceId, request_span::Endpoints};

/// The first byte of a TLS record that changes the cipher, and of one of the handshake.
const HANDSHAKE_RECORDS: [u8; 2] = [0x14, 0x16];
/// A request that is read this soon after its TLS handshake was waiting for that handshake.
const RIGHT_AFTER_HANDSHAKE: Duration = Duration::from_millis(100);

/// The time during which new work on a connection belongs to one request. It lasts past the
/// response, since a handler can go on after its last byte.
struct RequestWindow {
    open_trace: OpenTraceId,
    since: KernelTime,
    until: Option<KernelTime>,
}

pub struct HttpConn {
    pub http: Session,
    pub endpoints: Endpoints,
    pub closed: bool,
    /// The sampling that the kernel gave its last read.
    pub sampling: SamplingDecision,
    /// The request that has begun and not ended: its number, its open trace and its reader.
    pub current: Option<(u64, OpenTraceId, Task)>,
    windows: VecDeque<RequestWindow>,
    /// With HTTP/2, each stream whose trace is still open.
    pub streams: BTreeMap<u64, OpenTraceId>,
    /// How many calls have moved TLS that was not read, until that has been counted as a loss.
    pub unread_calls: Option<u32>,
    /// The first and last calls of its TLS handshake, until its first request.
    pub handshake: Option<[KernelTime; 2]>,
    /// When the client's side of that handshake arrived, if it lay unread.
    pub handshake_arrived: Option<KernelTime>,
    /// When the bytes of its last read arrived, if they lay unread.
    pub arrived: Option<KernelTime>,
    /// When its last HTTP/1.x request ended.
    pub last_end: KernelTime,
    /// It speaks a protocol that HTTP was upgraded to.
    pub is_upgraded: bool,
}

impl HttpConn {
    pub fn new(http: Session, endpoints: Endpoints) -> Self {
        Self {
            http,
            endpoints,
            closed: false,
            sampling: SamplingDecision::default(),
            current: None,
            windows: VecDeque::new(),
            streams: BTreeMap::new(),
            unread_calls: None,
            handshake: None,
            handshake_arrived: None,
            arrived: None,
            last_end: KernelTime::default(),
            is_upgraded: false,
        }
    }

    pub fn is_grpc(&self, grpc_ports: &HashSet<u16>) -> bool {
        self.http.has_streams() && grpc_ports.contains(&self.endpoints.server.port())
    }

    pub fn begin_window(&mut self, open_trace: OpenTraceId, since: KernelTime) {
        self.end_window(since);
        self.windows.push_back(RequestWindow { open_trace, since, until: None });
    }

    pub fn end_window(&mut self, at: KernelTime) {
        if let Some(last) = self.windows.back_mut() {
            last.until.get_or_insert(at);
        }
    }

    pub fn forget(&mut self, open_trace: OpenTraceId, stream: u64) {
        self.streams.remove(&stream);
        if let Ok(index) =
            self.windows.binary_search_by_key(&open_trace, |window| window.open_trace)
        {
            self.windows.remove(index);
        }
    }

    pub fn last_open_trace(&self) -> Option<OpenTraceId> {
        self.windows.back().map(|window| window.open_trace)
    }

    /// The latest request on it, while that request's trace is open.
    pub fn latest_request(&self) -> Option<OpenTraceId> {
        self.last_open_trace().or(self.streams.values().next_back().copied())
    }

    /// Notes a read or write that may be part of a TLS handshake.
    pub fn note_handshake(&mut self, call: &SocketCall, time: KernelTime) {
        let is_handshake = call.data.first().is_some_and(|it| HANDSHAKE_RECORDS.contains(it));
        if call.starts_call && !call.encrypted && is_handshake && !self.http.has_had_request() {
            self.handshake.get_or_insert([time; 2])[1] = time;
            self.handshake_arrived = self.handshake_arrived.or(call.arrived);
        }
    }

    /// When the head that was `read` at this time had arrived, if it lay unread.
    pub fn arrival_of_head(&self, read: KernelTime) -> Option<KernelTime> {
        let handshake = self.handshake.filter(|[_, end]| read.since(*end) <= RIGHT_AFTER_HANDSHAKE);
        let arrived = handshake.and(self.handshake_arrived).or(self.arrived)?;
        // A pipelined request is not the server's to read until the one before it has ended.
        Some(arrived.max(self.last_end))
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.is_empty() || !self.streams.is_empty()
    }

    /// Each unanswered request that is being served, and when it last moved a byte.
    pub fn unanswered(&self) -> impl Iterator<Item = (OpenTraceId, &Exchange, KernelTime)> {
        let streams = self.streams.iter().map(|(number, open_trace)| (*number, *open_trace));
        let all = self
            .current
            .map(|(number, open_trace, _)| (number, open_trace))
            .into_iter()
            .chain(streams);
        all.filter_map(|(number, open_trace)| {
            self.http.exchange(number).map(|(exchange, moved)| (open_trace, exchange, moved))
        })
    }

    /// The request that a task with this context works for at `time`.
    pub fn request_of(&self, context: Context, time: KernelTime) -> Option<OpenTraceId> {
        if context.stream != 0 {
            return self.streams.get(&context.stream).copied();
        }
        // The reader is ahead of the events, so a request's head may have been lost.
        if !self.http.has_read_to(context.read_to) {
            return None;
        }
        let time = if context.branched == 0 { time } else { KernelTime(context.branched) };
        let earlier = || {
            self.windows
                .get(self.windows.partition_point(|window| window.since <= time).checked_sub(1)?)
        };
        let window = self.windows.back().filter(|last| last.since <= time).or_else(earlier)?;
        window.until.is_none_or(|until| time < until).then_some(window.open_trace)
    }
}
