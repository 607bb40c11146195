//! Accounts for the time that a request lies in its socket before the server reads it.
//!
//! The kernel program reports that time with the read. A request that has not been read at all is
//! known only from the host's socket table, so its report has no operation.

use std::{net::SocketAddr, time::Duration};

use borehole_model::{
    event::{Draw, UnreadSocket},
    span::{Attr, Attributes, Origin, Span, SpanKind, Trace},
    time::{KernelTime, Moment},
    trace_type::TraceType,
};
use foldhash::HashMap;

use super::{
    Assembler,
    budget::Budget,
    calls::OTHER_NAME,
    draft::DraftId,
    process::Process,
    spans::trace_id,
    timeline::{SHORTEST_SPAN, State, Stretch},
};
use borehole_model::operations::UNKNOWN;
use borehole_model::span::Incomplete;

/// A request that is read this soon after its TLS handshake was waiting for that handshake.
const RIGHT_AFTER_HANDSHAKE: Duration = Duration::from_millis(100);

/// The sockets that the last scan found, by their client's and their server's address.
#[derive(Default)]
pub struct UnreadSockets(HashMap<(SocketAddr, SocketAddr), Entry>);

struct Entry {
    socket: UnreadSocket,
    /// The longest `stuck_after` that it has been reported for.
    reported: Duration,
}

impl Assembler {
    /// Takes the result of a scan of the socket table, in place of the one before.
    pub fn set_unread_sockets(&mut self, sockets: &[UnreadSocket]) {
        for (pid, process) in &mut self.processes {
            let before = std::mem::take(&mut process.unread_sockets.0);
            for &socket in sockets.iter().filter(|socket| socket.pid == *pid) {
                let ends = (socket.client, socket.server);
                let same = before.get(&ends).filter(|it| it.socket.since == socket.since);
                let reported = same.map_or(Duration::ZERO, |it| it.reported);
                process.unread_sockets.0.insert(ends, Entry { socket, reported });
            }
        }
    }
}

impl Process {
    /// Starts a request at the arrival of its head, which was `read` later.
    pub fn note_arrival(
        &mut self,
        connection: u32,
        draft: DraftId,
        read: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        let served = self.connections.get(&connection)?;
        let handshake =
            served.handshake.filter(|[_, end]| read.since(*end) <= RIGHT_AFTER_HANDSHAKE);
        let arrived = handshake.and(served.handshake_arrived).or(served.arrived)?;
        // A pipelined request is not the server's to read until the one before it has ended.
        self.add_unread_time(draft, [arrived.max(served.last_end), read], budget)
    }

    pub fn add_unread_time(
        &mut self,
        id: DraftId,
        [arrived, read]: [KernelTime; 2],
        budget: &mut Budget,
    ) -> Option<()> {
        let waited = read.0.checked_sub(arrived.0).filter(|waited| *waited >= SHORTEST_SPAN)?;
        let draft = self.drafts.get_mut(&id)?;
        draft.arrived.get_or_insert(arrived);
        draft.facts.add(Attr::Unread, waited);
        self.add_stretch(id, Stretch::new(State::Unread, [arrived, read]), budget);
        Some(())
    }

    /// A report for each request that has newly been unread for one of `limits`.
    pub fn stuck_unread(&mut self, now: Moment, limits: &[Duration]) -> Vec<Trace> {
        let mut reports = Vec::new();
        for socket in self.unread_requests() {
            let Some(entry) = self.unread_sockets.0.get_mut(&(socket.client, socket.server)) else {
                continue;
            };
            let next = limits.iter().find(|limit| **limit > entry.reported);
            if let Some(&limit) = next.filter(|limit| socket.seen.since(socket.since) >= **limit) {
                entry.reported = limit;
                reports.push_mut(self.unread_report(socket, now)).origin.stuck_for = Some(limit);
            }
        }
        reports
    }

    /// A report for each request that is unread now.
    pub fn unread_now(&mut self, now: Moment) -> Vec<Trace> {
        self.unread_requests().into_iter().map(|socket| self.unread_report(socket, now)).collect()
    }

    /// Leaves out the sockets whose bytes belong to a known request, or to none.
    fn unread_requests(&self) -> Vec<UnreadSocket> {
        let holds_request = |socket: &UnreadSocket| {
            let served = self.connections.get(&socket.connection);
            let last_event = served.map(|served| served.http.last_event());
            let last_event = last_event.max(self.channels.last_event(socket.connection));
            served.is_none_or(|served| !served.is_upgraded && served.unanswered().next().is_none())
                && last_event.is_none_or(|time| time <= socket.since)
        };
        self.unread_sockets.0.values().map(|entry| entry.socket).filter(holds_request).collect()
    }

    fn unread_report(&mut self, socket: UnreadSocket, now: Moment) -> Trace {
        let serves_s3 = self.server.role.is_none_or(|role| role.serves_s3);
        let (name, trace_type) =
            if serves_s3 { (UNKNOWN, TraceType::S3) } else { (OTHER_NAME, TraceType::Rpc) };
        let mut attributes = Attributes::default();
        attributes.set(Attr::ClientAddress, socket.client.ip());
        attributes.set(Attr::ClientPort, u64::from(socket.client.port()));
        attributes.set(Attr::ServerPort, u64::from(socket.server.port()));
        attributes.set(Attr::Unread, socket.seen.since(socket.since).as_nanos() as u64);
        attributes.set(Attr::Incomplete, Incomplete::Stuck);
        let span = Span {
            id: self.random.u64(1..).into(),
            parent: None,
            name: name.into(),
            trace_type,
            kind: SpanKind::Server,
            start: now.to_unix(socket.since),
            end: now.to_unix(socket.seen),
            failed: false,
            attributes,
            links: Vec::new(),
            drive_length: None,
            hop: None,
        };
        let (draw, profile) = (Draw(self.random.u64(..)), self.server.profile);
        Trace {
            id: trace_id(draw, &mut self.random),
            resource: self.server.resource.get(),
            spans: vec![span],
            state: String::new(),
            origin: Origin {
                pid: socket.pid,
                began: socket.since,
                draw,
                profile,
                ..Origin::default()
            },
        }
    }
}
