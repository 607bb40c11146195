//! Follows the HTTP connections that a process serves, and opens a trace for each request on them.

mod connection;

use std::{collections::hash_map::Entry, sync::Arc};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Context, SocketAction, SocketCall, Task},
    loss::{Loss, Losses},
    server::Server,
    span::{Attr, Attributes, Incomplete},
    time::KernelTime,
};
use borehole_protocol::{
    CorrelationKey,
    session::{Exchange, Progress, Session},
};
use connection::HttpConn;
use foldhash::{HashMap, HashSet};

use super::{
    IDLE_TIMEOUT,
    open_trace::{OpenTraceId, Root},
    quotas::Quotas,
    request_span::Endpoints,
    table::TraceTable,
    timeline::{State, StateInterval},
};

/// A handshake takes fewer calls than this, so the plain text of more is not being reported.
const MAX_HANDSHAKE_CALLS: u32 = 32;
const MAX_ACCEPTED: usize = 16_384;
/// The most connections that are looked through for each sample of the CPU.
const MAX_SEARCHED: usize = 2048;

pub struct Http {
    server: Arc<Server>,
    connections: HashMap<u32, HttpConn>,
    /// The nanoseconds that each connection spent in the accept queue, until its first request.
    accept_waits: BoundedMap<u32, u64, MAX_ACCEPTED>,
    /// How many unanswered requests each plain thread, or task of tokio, has read.
    readers: HashMap<Task, u32>,
    shares_threads: bool,
    /// One task of tokio has had two requests open at once, so a task is no evidence.
    shares_tasks: bool,
    /// The ports at which grpc-go has served a stream. Its probes report those calls.
    grpc_ports: HashSet<u16>,
    /// Whether the plain text of the server's TLS is reported.
    pub reads_tls: bool,
}

/// A request that has begun and not ended.
pub struct OpenRequest<'a> {
    pub id: OpenTraceId,
    pub exchange: &'a Exchange,
    pub endpoints: Endpoints,
    /// When it last moved a byte.
    pub moved: KernelTime,
}

impl Http {
    pub fn new(server: Arc<Server>) -> Self {
        let (connections, accept_waits, readers) = Default::default();
        Self {
            shares_threads: server.shares_threads,
            server,
            connections,
            accept_waits,
            readers,
            shares_tasks: false,
            grpc_ports: HashSet::default(),
            reads_tls: false,
        }
    }

    pub fn request_of(
        &self,
        task: Task,
        context: Context,
        time: KernelTime,
    ) -> Option<OpenTraceId> {
        let conn = self.connections.get(&context.connection)?;
        let open_trace = conn.request_of(context, time)?;
        let is_reader =
            || conn.current.is_some_and(|(_, open, reader)| (open, reader) == (open_trace, task));
        let is_evidence = match task.goid {
            0 => is_reader() && self.is_on_one_request(task),
            _ => !(task.is_of_tokio() && self.shares_tasks),
        };
        is_evidence.then_some(open_trace)
    }

    /// The request whose handler is this task, or started it. This needs no probe of the deep tier.
    pub fn request_run_by(&self, task: Task, parent_goid: u64) -> Option<OpenTraceId> {
        let is_its_handler = |reader: Task| match reader.goid {
            0 => reader == task && self.is_on_one_request(task),
            goid => goid == task.goid || goid == parent_goid,
        };
        let mut open = self.connections.values().take(MAX_SEARCHED).filter_map(|conn| conn.current);
        open.find(|(.., reader)| is_its_handler(*reader)).map(|(_, id, _)| id)
    }

    /// A thread may be an event loop, so it is evidence only while it has no other request open.
    fn is_on_one_request(&self, thread: Task) -> bool {
        !self.shares_threads && self.readers.get(&thread) == Some(&1)
    }

    pub fn has_had_request(&self, connection: u32) -> bool {
        self.connections.get(&connection).is_some_and(|conn| conn.http.has_had_request())
    }

    pub fn unanswered(&self) -> impl Iterator<Item = OpenRequest<'_>> {
        self.connections.values().flat_map(|conn| {
            let endpoints = conn.endpoints;
            conn.unanswered().map(move |(id, exchange, moved)| OpenRequest {
                id,
                exchange,
                endpoints,
                moved,
            })
        })
    }

    /// Whether bytes that have lain on this connection since then would begin a new request.
    pub fn awaits_request(&self, connection: u32, since: KernelTime) -> bool {
        self.connections.get(&connection).is_none_or(|conn| {
            !conn.is_upgraded
                && conn.unanswered().next().is_none()
                && conn.http.last_event() <= since
        })
    }

    /// The last request on the loopback connection with this client port and server port.
    pub fn request_on_loopback(&self, ports: [u16; 2]) -> Option<OpenTraceId> {
        let conn = self.connections.values().find(|conn| {
            let ends = conn.endpoints;
            !conn.closed
                && ends.client.ip().is_loopback()
                && [ends.client.port(), ends.server.port()] == ports
        });
        conn?.last_open_trace()
    }

    /// The attributes of the latest request on a connection, while its trace is open.
    pub fn facts_of<'a>(
        &self,
        table: &'a mut TraceTable,
        connection: u32,
    ) -> Option<&'a mut Attributes> {
        Some(&mut table.get_mut(self.connections.get(&connection)?.latest_request()?)?.facts)
    }

    pub fn note_accepted(&mut self, connection: u32, waited_ns: u64, losses: &Losses) {
        self.accept_waits.insert(connection, waited_ns, losses);
    }

    pub fn forget_accepted(&mut self, connection: u32) {
        self.accept_waits.remove(&connection);
    }

    /// Stops reading HTTP/2 at a port, and withdraws the requests that it seemed to carry.
    /// HTTP/1.x is still read there, since a server can have both on one port.
    pub fn note_grpc_port(&mut self, table: &mut TraceTable, port: u16, now: KernelTime) {
        if !self.grpc_ports.insert(port) {
            return;
        }
        for connection in self.connections_where(|conn| conn.is_grpc(&self.grpc_ports)) {
            self.end_connection(table, connection, Incomplete::ResponseUnseen, now);
            for id in
                self.connections.get(&connection).into_iter().flat_map(|it| it.streams.values())
            {
                table.get_mut(*id).into_iter().for_each(|it| it.root = Root::Withdrawn);
            }
            self.connections.entry(connection).and_modify(|conn| conn.streams.clear());
            self.drop_if_done(connection, &table.quotas);
        }
    }

    pub fn socket_call(
        &mut self,
        table: &mut TraceTable,
        call: &SocketCall,
        time: KernelTime,
        lost_before: u64,
    ) {
        let (id, moves_bytes) =
            (call.connection, matches!(call.action, SocketAction::Received | SocketAction::Sent));
        let session = || Session::new(call, lost_before, self.server.domains.clone());
        let conn = match self.connections.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if moves_bytes && table.quotas.allows_connection() => {
                table.quotas.connections.change(0, 1);
                entry.insert(HttpConn::new(
                    session(),
                    Endpoints { client: call.peer, server: call.local, encrypted: call.encrypted },
                ))
            }
            Entry::Vacant(_) => return,
        };
        if moves_bytes && conn.is_grpc(&self.grpc_ports) {
            return;
        }
        let was_encrypted = conn.endpoints.encrypted;
        if moves_bytes {
            conn.note_handshake(call, time);
        } else if let Some(open_trace) = conn.latest_request().and_then(|id| table.get_mut(id))
            && open_trace.facts.get(Attr::ClosedBy).is_none()
        {
            let closer = if call.action == SocketAction::Closed { "server" } else { "client" };
            open_trace.facts.set(Attr::ClosedBy, closer);
        }
        if call.encrypted && !was_encrypted {
            let session = session();
            self.drive(table, id, |conn, out| {
                conn.http.abandon(Incomplete::ResponseUnseen, time, out);
                (conn.http, conn.endpoints.encrypted, conn.unread_calls) = (session, true, None);
            });
        } else if was_encrypted && !call.encrypted && moves_bytes {
            return;
        }
        self.note_task(table, call);
        self.drive(table, id, |conn, out| {
            conn.closed = call.action == SocketAction::Closed;
            conn.http.feed(call, time, lost_before, out);
        });
        let Some(conn) = self.connections.get_mut(&id) else { return };
        let allowed_calls = if self.reads_tls { MAX_HANDSHAKE_CALLS } else { 0 };
        conn.unread_calls = conn.unread_calls.map(|calls| calls + 1);
        if conn.unread_calls.take_if(|calls| *calls > allowed_calls).is_some() {
            table.losses().add(Loss::TlsConnection, 1);
        }
        if conn.http.memory() > 0 && !table.quotas.allows_buffers() {
            self.drive(table, id, |conn, out| {
                conn.http.abandon(Incomplete::MemoryLimit, time, out)
            });
        }
        self.drop_if_done(id, &table.quotas);
    }

    /// Notes what a call shows of the task that made it: its sampling decision, and its thread.
    fn note_task(&mut self, table: &mut TraceTable, call: &SocketCall) {
        let Some(conn) = self.connections.get_mut(&call.connection) else { return };
        if call.action == SocketAction::Received {
            (conn.sampling, conn.arrived) = (call.sampling, call.arrived);
            // The kernel can decide again inside a request, when a pipelined body looks like a method.
            if let Some(open_trace) = conn.current.and_then(|(_, id, _)| table.get_mut(id))
                && open_trace.sampling.is_detailed()
                && !call.sampling.is_detailed()
                && conn.unanswered().next().is_some_and(|(_, it, _)| !it.request_is_whole)
            {
                open_trace.incomplete.get_or_insert(Incomplete::Summary);
            }
        } else if call.action == SocketAction::Sent && self.server.profile.is_none() {
            // A request that moves between threads shows that none of them is its own.
            self.shares_threads |=
                conn.current.is_some_and(|(.., it)| it.goid == 0 && it != call.task);
        }
    }

    /// Runs `step` on a connection, and acts on what that brings.
    fn drive(
        &mut self,
        table: &mut TraceTable,
        connection: u32,
        step: impl FnOnce(&mut HttpConn, &mut Vec<Progress>),
    ) {
        let Some(conn) = self.connections.get_mut(&connection) else { return };
        let (mut progress, before) = (Vec::new(), conn.http.memory());
        step(conn, &mut progress);
        table.quotas.connection_memory.change(before, conn.http.memory());
        progress.into_iter().for_each(|step| self.follow(table, connection, step));
    }

    fn follow(&mut self, table: &mut TraceTable, connection: u32, progress: Progress) {
        let Some(conn) = self.connections.get_mut(&connection) else { return };
        let current = conn.current.map(|(_, id, _)| id);
        match progress {
            Progress::Began { number, reader, at } => {
                self.begin_request(table, connection, number, reader, at)
            }
            Progress::Ended(exchange) => self.end_request(table, connection, exchange),
            Progress::Withdrawn { number, reader } => {
                if let Some(open_trace) =
                    conn.streams.remove(&number).and_then(|id| table.get_mut(id))
                {
                    open_trace.root = Root::Withdrawn;
                }
                self.note_closed_by(reader);
            }
            Progress::LostTrack(at) => {
                conn.end_window(at);
                table.losses().add(Loss::StreamLost, 1);
            }
            Progress::Upgraded(at) => {
                conn.is_upgraded = true;
                conn.end_window(at);
            }
            Progress::BodyLayUnread { asked, times } => {
                // Jetty 9 looks for the body and then calls another service, so it is not waiting.
                let was_waiting = |id: &_| table.get(*id).is_some_and(|it| it.last_call < asked);
                current
                    .filter(was_waiting)
                    .into_iter()
                    .for_each(|id| table.add_unread_time(id, times))
            }
            Progress::WaitedForClient(times) => current.into_iter().for_each(|id| {
                table.add_interval(id, StateInterval::new(State::AwaitingClient, times))
            }),
            Progress::Unpaired => table.losses().add(Loss::ResponseUnpaired, 1),
            Progress::Encrypted => conn.unread_calls = Some(0),
        }
    }

    fn begin_request(
        &mut self,
        table: &mut TraceTable,
        connection: u32,
        number: u64,
        reader: Task,
        at: KernelTime,
    ) {
        let Some(conn) = self.connections.get_mut(&connection) else { return };
        let is_stream = conn.http.has_streams();
        // Go serves S3 over HTTP/2 only with TLS, so this is gRPC whose headers were sent long ago.
        let is_unread =
            |(it, _): (&Exchange, _)| it.incomplete == Some(Incomplete::HeaderTableUnknown);
        let is_old_grpc = self.server.has_grpc
            && !conn.endpoints.encrypted
            && conn.http.exchange(number).is_some_and(is_unread);
        if is_old_grpc || conn.is_grpc(&self.grpc_ports) {
            return;
        }
        // A stream's decision stands until the kernel has made one for its handler, if it can.
        let (stream, sampling) =
            if is_stream { (number, conn.sampling.derived(number)) } else { (0, conn.sampling) };
        let opened = table.open(Root::Request { connection, stream, exchange: None }, sampling, at);
        let is_thread = reader.goid == 0;
        let is_counted = match is_stream {
            true => is_thread,
            false => opened.is_some() && (is_thread || reader.is_of_tokio()),
        };
        if is_counted {
            let open = self.readers.entry(reader).or_default();
            *open += 1;
            self.shares_tasks |= !is_thread && *open > 1;
        }
        conn.end_window(at);
        let Some(id) = opened else { return };
        if is_stream {
            conn.streams.insert(number, id);
        } else {
            // Pipelined requests share a sampling decision, and so would share its totals.
            let previous = conn
                .last_open_trace()
                .filter(|it| table.get(*it).is_some_and(|it| it.sampling == sampling));
            for sharer in previous.into_iter().flat_map(|previous| [previous, id]) {
                table.get_mut(sharer).into_iter().for_each(|open_trace| open_trace.totals = None);
            }
            conn.begin_window(id, at);
            conn.current = Some((number, id, reader));
        }
        // Goroutines are better evidence, and a profile's paths do not end in the key.
        if (self.server.speaks_rpc || !self.server.has_goroutines && self.server.profile.is_none())
            && let Some((Exchange { request, .. }, _)) = conn.http.exchange(number)
        {
            let names = request.bucket.as_ref().zip(request.key.as_ref());
            let object =
                names.map(|(bucket, key)| CorrelationKey::object(&format!("{bucket}/{key}")));
            [request.signature, object]
                .into_iter()
                .flatten()
                .for_each(|correlation_key| table.index(id, correlation_key));
        }
        if let Some(arrived) = conn.arrival_of_head(at) {
            table.add_unread_time(id, [arrived, at]);
        }
        // Only the first request on a connection has waited for these.
        let handshake = conn.handshake.take().map(|[start, end]| end.0.saturating_sub(start.0));
        if let Some(open_trace) = table.get_mut(id) {
            open_trace.facts.set_some(Attr::AcceptWait, self.accept_waits.remove(&connection));
            open_trace.facts.set_some(Attr::Handshake, handshake);
        }
    }

    fn end_request(&mut self, table: &mut TraceTable, connection: u32, ended: Box<Exchange>) {
        let Some(conn) = self.connections.get_mut(&connection) else { return };
        let (endpoints, is_http2) = (conn.endpoints, ended.is_http2);
        if !is_http2 {
            conn.last_end = ended.end;
        }
        let id = match conn.current.take_if(|(number, ..)| *number == ended.number) {
            Some((_, id, reader)) => {
                let is_watched = table.get(id).is_some_and(|it| it.is_whole());
                if is_watched && reader.goid == 0 && self.is_on_one_request(reader) {
                    table.add_interval(
                        id,
                        StateInterval::new(State::Present, [ended.start, ended.end]),
                    );
                }
                self.note_closed_by(reader);
                Some(id)
            }
            None if is_http2 => {
                let id = conn.streams.get(&ended.number).copied();
                self.note_closed_by(ended.reader);
                id
            }
            None => table.open(
                Root::Request { connection, stream: 0, exchange: None },
                conn.sampling,
                ended.start,
            ),
        };
        let Some((id, open_trace)) = id.and_then(|id| Some((id, table.get_mut(id)?))) else {
            return;
        };
        open_trace.touch(ended.end);
        if let Root::Request { exchange, .. } = &mut open_trace.root {
            *exchange = Some((ended, endpoints));
        }
        table.note_trigger(id);
        if !is_http2 && table.discard_if_unwanted(id) {
            self.connections.entry(connection).and_modify(|conn| conn.forget(id, 0));
        }
    }

    fn note_closed_by(&mut self, reader: Task) {
        if let Entry::Occupied(mut open) = self.readers.entry(reader) {
            *open.get_mut() -= 1;
            if *open.get() == 0 {
                open.remove();
            }
        }
    }

    /// Forgets a request whose trace has closed.
    pub fn forget_request(
        &mut self,
        connection: u32,
        stream: u64,
        id: OpenTraceId,
        quotas: &Quotas,
    ) {
        self.connections.entry(connection).and_modify(|conn| conn.forget(id, stream));
        self.drop_if_done(connection, quotas);
    }

    fn drop_if_done(&mut self, connection: u32, quotas: &Quotas) {
        if let Entry::Occupied(conn) = self.connections.entry(connection)
            && conn.get().closed
            && !conn.get().has_windows()
        {
            quotas.connection_memory.change(conn.remove().http.memory(), 0);
            quotas.connections.change(1, 0);
        }
    }

    /// Ends a connection, and the requests on it.
    pub fn end_connection(
        &mut self,
        table: &mut TraceTable,
        connection: u32,
        reason: Incomplete,
        now: KernelTime,
    ) {
        self.drive(table, connection, |conn, out| {
            conn.http.abandon(reason, now, out);
            out.retain(|progress| {
                matches!(progress, Progress::Ended(_) | Progress::Withdrawn { .. })
            });
            conn.closed = true;
        });
        self.drop_if_done(connection, &table.quotas);
    }

    pub fn end_all(&mut self, table: &mut TraceTable, reason: Incomplete, now: KernelTime) {
        for connection in self.connections_where(|_| true) {
            self.end_connection(table, connection, reason, now);
        }
    }

    fn connections_where(&self, holds: impl Fn(&HttpConn) -> bool) -> Vec<u32> {
        self.connections.iter().filter(|(_, conn)| holds(conn)).map(|(id, _)| *id).collect()
    }

    pub fn sweep(&mut self, table: &mut TraceTable, now: KernelTime) {
        for connection in self.connections_where(|conn| conn.http.needs_ticks()) {
            self.drive(table, connection, |conn, out| conn.http.tick(now, out));
        }
        for connection in
            self.connections_where(|it| now.since(it.http.last_event()) > IDLE_TIMEOUT)
        {
            self.end_connection(table, connection, Incomplete::ConnectionSilent, now);
        }
    }
}
