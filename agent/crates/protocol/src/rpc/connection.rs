//! One connection that may carry calls. Its protocol is told by its content, wherever it is joined.

use borehole_model::{
    event::{SocketAction, SocketCall, Task},
    time::KernelTime,
};

use super::{
    data_stream::DataStreams, encrypted::EncryptedTraffic, grpc::Grpc, hadoop::Hadoop,
    pairing::Steps,
};
use crate::{
    call::{Outcome, Reply, Step},
    http::StreamSlice,
};

/// A connection that moves this much with no frame in it is taken for another protocol.
const MAX_UNFRAMED: u64 = 1 << 20;
const TLS_DATA: u8 = 0x17;

/// Some bytes of one direction.
#[derive(Clone, Copy)]
pub struct Traffic<'a> {
    pub bytes: StreamSlice<'a>,
    pub is_request: bool,
    pub starts_call: bool,
    pub time: KernelTime,
    pub task: Task,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Wire {
    #[default]
    Unknown,
    Hadoop,
    Grpc,
    DataStreams,
    Tls,
}

#[derive(Default)]
pub struct Connection {
    wire: Wire,
    hadoop: Hadoop,
    grpc: Grpc,
    data_streams: DataStreams,
    encrypted: EncryptedTraffic,
    /// Whether TLS is taken for RPC, and whether a request has begun with a record.
    may_be_tls: bool,
    looks_like_tls: bool,
    /// Which directions have begun with a record of data. The plain text can follow a handshake.
    has_cipher_text: [bool; 2],
    /// How far the replies, and the requests, have come.
    positions: [Option<u32>; 2],
    calls: u64,
    unframed_bytes: u64,
    pub last_event: KernelTime,
}

impl Connection {
    pub fn new(may_be_tls: bool) -> Self {
        Self { may_be_tls, ..Self::default() }
    }

    /// Whether it is taken for RPC, to the exclusion of HTTP.
    pub fn is_claimed(&self) -> bool {
        self.wire != Wire::Unknown || (self.may_be_tls && self.looks_like_tls)
    }

    /// Otherwise the start of each call is enough, which is also where a frame would be found.
    pub fn is_wanted_whole(&self) -> bool {
        self.wire != Wire::Tls && self.unframed_bytes < MAX_UNFRAMED
    }

    pub fn memory(&self) -> usize {
        self.hadoop.memory() + self.grpc.memory() + self.data_streams.memory()
    }

    pub fn feed(&mut self, call: &SocketCall, time: KernelTime, out: &mut Vec<Step>) {
        self.last_event = self.last_event.max(time);
        let at = match call.action {
            SocketAction::Received => call.read_at,
            SocketAction::Sent => call.write_at,
            SocketAction::EndOfInput | SocketAction::Failed => return,
            SocketAction::Closed => {
                let is_retried = self.wire == Wire::Hadoop;
                let reply = Reply { is_retried, ..Reply::fault("connection_closed") };
                return self.end_all(&Outcome::new(reply, time), out);
            }
        };
        let is_request = call.dialled == (call.action == SocketAction::Sent);
        let position = self.positions[usize::from(is_request)].get_or_insert(at);
        let (ahead, mut bytes) = (at.wrapping_sub(*position) as i32, StreamSlice::of(call));
        bytes.take(ahead.min(0).unsigned_abs().into());
        let missed = StreamSlice { seen: &[], unseen: ahead.max(0) as u64 };
        *position = position.wrapping_add((missed.len() + bytes.len()) as u32);
        for (bytes, starts_call) in [(missed, false), (bytes, call.starts_call && ahead >= 0)] {
            if !bytes.is_empty() {
                self.transfer(
                    Traffic { bytes, is_request, starts_call, time, task: call.task },
                    out,
                );
            }
        }
    }

    fn transfer(&mut self, traffic: Traffic, out: &mut Vec<Step>) {
        let (steps, wire) = (&mut Steps { out, calls: &mut self.calls }, self.wire);
        if matches!(wire, Wire::Unknown | Wire::Hadoop) {
            self.hadoop.feed(traffic, &mut self.encrypted, steps);
        }
        if matches!(wire, Wire::Unknown | Wire::Grpc) {
            self.grpc.feed(traffic, steps);
        }
        if matches!(wire, Wire::Unknown | Wire::DataStreams) {
            self.data_streams.feed(traffic, steps);
        }
        if wire == Wire::Unknown {
            if traffic.starts_call
                && let [kind @ 0x14..=TLS_DATA, 3, 1..=3, ..] = traffic.bytes.seen
            {
                self.looks_like_tls |= traffic.is_request;
                self.has_cipher_text[usize::from(traffic.is_request)] |= *kind == TLS_DATA;
            }
            self.wire = match () {
                _ if self.hadoop.is_certain => Wire::Hadoop,
                _ if self.grpc.is_certain => Wire::Grpc,
                _ if self.data_streams.is_certain => Wire::DataStreams,
                _ if self.may_be_tls && self.has_cipher_text == [true; 2] => Wire::Tls,
                _ => Wire::Unknown,
            };
            let is_framed = self.wire != Wire::Unknown
                || self.hadoop.is_in_step()
                || self.grpc.is_in_step()
                || self.data_streams.is_in_step();
            self.unframed_bytes =
                if is_framed { 0 } else { self.unframed_bytes + traffic.bytes.len() };
        }
        if self.wire == Wire::Tls {
            self.encrypted.count(
                None,
                traffic.is_request,
                traffic.bytes.len(),
                traffic.time,
                steps,
            );
        }
    }

    pub fn tick(&mut self, now: KernelTime, out: &mut Vec<Step>) {
        self.encrypted.tick(now, out);
        let expired = [
            (Wire::Hadoop, self.hadoop.calls.expire(now)),
            (Wire::Grpc, self.grpc.calls.expire(now)),
        ];
        let unpaired = expired.into_iter().filter(|(wire, _)| *wire == self.wire);
        out.extend(unpaired.flat_map(|(_, count)| (0..count).map(|_| Step::Unpaired)));
    }

    /// Ends every open call so, and lets go of all that is held.
    pub fn end_all(&mut self, outcome: &Outcome, out: &mut Vec<Step>) {
        self.encrypted.finish(out);
        let steps = &mut Steps { out, calls: &mut self.calls };
        std::mem::take(&mut self.hadoop).calls.end_all(.., outcome, steps);
        std::mem::take(&mut self.grpc).calls.end_all(.., outcome, steps);
        std::mem::take(&mut self.data_streams).calls.end_all(.., outcome, steps);
    }
}
