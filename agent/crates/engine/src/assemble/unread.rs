//! Reports the requests that a server has not read at all. They are known only from the host's
//! socket table, so their reports have no operation.

use std::{net::SocketAddr, time::Duration};

use borehole_model::{
    event::{SamplingDecision, UnreadSocket},
    operations::UNKNOWN,
    server::Server,
    span::{Attr, Attributes, Incomplete, Origin, Span, SpanKind, Trace},
    time::Moment,
    trace_type::TraceType,
};
use foldhash::HashMap;

use super::{rpc::OTHER_NAME, spans::trace_id};

/// The sockets that the last scan found, by their client's and their server's address.
#[derive(Default)]
pub struct UnreadSockets(HashMap<(SocketAddr, SocketAddr), Entry>);

struct Entry {
    socket: UnreadSocket,
    /// The longest `stuck_after` that it has been reported for.
    reported: Duration,
}

impl UnreadSockets {
    /// Takes the result of a scan of the socket table, in place of the one before.
    pub fn replace(&mut self, sockets: impl Iterator<Item = UnreadSocket>) {
        let before = std::mem::take(&mut self.0);
        for socket in sockets {
            let ends = (socket.client, socket.server);
            let same = before.get(&ends).filter(|it| it.socket.since == socket.since);
            let reported = same.map_or(Duration::ZERO, |it| it.reported);
            self.0.insert(ends, Entry { socket, reported });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = UnreadSocket> {
        self.0.values().map(|entry| entry.socket)
    }

    /// Returns the next of `limits` if this socket has newly been unread for that long.
    pub fn newly_stuck(&mut self, socket: UnreadSocket, limits: &[Duration]) -> Option<Duration> {
        let entry = self.0.get_mut(&(socket.client, socket.server))?;
        let next = limits.iter().copied().find(|limit| *limit > entry.reported);
        entry.reported = next.filter(|limit| socket.seen.since(socket.since) >= *limit)?;
        Some(entry.reported)
    }
}

pub fn report(
    socket: UnreadSocket,
    server: &Server,
    now: Moment,
    random: &mut fastrand::Rng,
) -> Trace {
    let serves_s3 = server.role.is_none_or(|role| role.serves_s3);
    let (name, trace_type) =
        if serves_s3 { (UNKNOWN, TraceType::S3) } else { (OTHER_NAME, TraceType::Rpc) };
    let mut attributes = Attributes::default();
    attributes.set(Attr::ClientAddress, socket.client.ip());
    attributes.set(Attr::ClientPort, u64::from(socket.client.port()));
    attributes.set(Attr::ServerPort, u64::from(socket.server.port()));
    attributes.set(Attr::Unread, socket.seen.since(socket.since).as_nanos() as u64);
    attributes.set(Attr::Incomplete, Incomplete::Stuck);
    let span = Span {
        id: random.u64(1..).into(),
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
    let (sampling, profile) = (SamplingDecision(random.u64(..)), server.profile);
    Trace {
        id: trace_id(sampling, random),
        resource: server.resource.get(),
        spans: vec![span],
        state: String::new(),
        origin: Origin {
            pid: socket.pid,
            began: socket.since,
            sampling,
            profile,
            ..Origin::default()
        },
    }
}
