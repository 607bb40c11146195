//! Follows the HTTP connections that a process serves, and opens a trace for each request on them.

mod connection;

use std::{collections::hash_map::Entry, sync::Arc};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Context, SocketAction, SocketCall, Task},
    loss::Loss,
    server::Server,
    span::{Attr, Attributes, Incomplete},
    time::KernelTime,
};
use borehole_protocol::{
    Clue,
    session::{Exchange, Progress, Session},
};
use connection::Served;
use foldhash::HashMap;

use super::{
    LONGEST_SILENCE,
    budget::Budget,
    draft::{DraftId, Root},
    request_span::Endpoints,
    table::TraceTable,
    timeline::{State, Stretch},
};
use borehole_model::loss::Losses;

/// A handshake takes fewer calls than this, so the plain text of more is not being reported.
const LONGEST_HANDSHAKE: u32 = 32;
const MAX_ACCEPTED: usize = 16_384;

pub struct Http {
    server: Arc<Server>,
    connections: HashMap<u32, Served>,
    /// The nanoseconds that each connection spent in the accept queue, until its first request.
    accept_waits: BoundedMap<u32, u64, MAX_ACCEPTED>,
    /// How many unanswered requests each plain thread has read.
    threads: HashMap<u64, u32>,
    shares_threads: bool,
    /// Whether the plain text of the server's TLS is reported.
    pub reads_tls: bool,
}

/// A request that has begun and not ended.
pub struct OpenRequest<'a> {
    pub id: DraftId,
    pub exchange: &'a Exchange,
    pub endpoints: Endpoints,
    /// When it last moved a byte.
    pub moved: KernelTime,
}

impl Http {
    pub fn new(server: Arc<Server>) -> Self {
        let (connections, accept_waits, threads) = Default::default();
        Self {
            shares_threads: server.shares_threads,
            server,
            connections,
            accept_waits,
            threads,
            reads_tls: false,
        }
    }

    pub fn request_of(&self, task: Task, context: Context, time: KernelTime) -> Option<DraftId> {
        let served = self.connections.get(&context.connection)?;
        let draft = served.request_of(context, time)?;
        let is_reader =
            || served.current.is_some_and(|(_, open, reader)| (open, reader) == (draft, task));
        (task.goid != 0 || (is_reader() && self.is_on_one_request(task))).then_some(draft)
    }

    /// A thread may be an event loop, so it is evidence only while it has no other request open.
    fn is_on_one_request(&self, thread: Task) -> bool {
        !self.shares_threads && self.threads.get(&thread.slot) == Some(&1)
    }

    pub fn has_had_request(&self, connection: u32) -> bool {
        self.connections.get(&connection).is_some_and(|served| served.http.has_had_request())
    }

    pub fn unanswered(&self) -> impl Iterator<Item = OpenRequest<'_>> {
        self.connections.values().flat_map(|served| {
            let endpoints = served.endpoints;
            served.unanswered().map(move |(id, exchange, moved)| OpenRequest {
                id,
                exchange,
                endpoints,
                moved,
            })
        })
    }

    /// Whether bytes that have lain on this connection since then would begin a new request.
    pub fn awaits_request(&self, connection: u32, since: KernelTime) -> bool {
        self.connections.get(&connection).is_none_or(|served| {
            !served.is_upgraded
                && served.unanswered().next().is_none()
                && served.http.last_event() <= since
        })
    }

    /// The last request on the loopback connection with this client port and server port.
    pub fn request_on_loopback(&self, ports: [u16; 2]) -> Option<DraftId> {
        let served = self.connections.values().find(|served| {
            let ends = served.endpoints;
            !served.closed
                && ends.client.ip().is_loopback()
                && [ends.client.port(), ends.server_port] == ports
        });
        served?.last_draft()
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
        let served = match self.connections.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if moves_bytes && table.budget.allows_connection() => {
                table.budget.connections.change(0, 1);
                let (client, server_port) = (call.peer, call.local.port());
                entry.insert(Served::new(
                    session(),
                    Endpoints { client, server_port, encrypted: call.encrypted },
                ))
            }
            Entry::Vacant(_) => return,
        };
        let was_encrypted = served.endpoints.encrypted;
        if moves_bytes {
            served.note_handshake(call, time);
        } else if let Some(draft) = served.latest_request().and_then(|id| table.get_mut(id))
            && draft.facts.get(Attr::ClosedBy).is_none()
        {
            let closer = if call.action == SocketAction::Closed { "server" } else { "client" };
            draft.facts.set(Attr::ClosedBy, closer);
        }
        if call.encrypted && !was_encrypted {
            let session = session();
            self.drive(table, id, |served, out| {
                served.http.abandon(Incomplete::ResponseUnseen, time, out);
                (served.http, served.endpoints.encrypted, served.unread_calls) =
                    (session, true, None);
            });
        } else if was_encrypted && !call.encrypted && moves_bytes {
            return;
        }
        self.note_task(table, call);
        self.drive(table, id, |served, out| {
            served.closed = call.action == SocketAction::Closed;
            served.http.feed(call, time, lost_before, out);
        });
        let Some(served) = self.connections.get_mut(&id) else { return };
        let allowed_calls = if self.reads_tls { LONGEST_HANDSHAKE } else { 0 };
        served.unread_calls = served.unread_calls.map(|calls| calls + 1);
        if served.unread_calls.take_if(|calls| *calls > allowed_calls).is_some() {
            table.losses().add(Loss::TlsConnection, 1);
        }
        if served.http.memory() > 0 && !table.budget.allows_buffers() {
            self.drive(table, id, |served, out| {
                served.http.abandon(Incomplete::MemoryLimit, time, out)
            });
        }
        self.drop_if_done(id, &table.budget);
    }

    /// Notes what a call shows of the task that made it: its sampling decision, and its thread.
    fn note_task(&mut self, table: &mut TraceTable, call: &SocketCall) {
        let Some(served) = self.connections.get_mut(&call.connection) else { return };
        if call.action == SocketAction::Received {
            (served.draw, served.arrived) = (call.draw, call.arrived);
            // The kernel can decide again inside a request, when a pipelined body looks like a method.
            if let Some(draft) = served.current.and_then(|(_, id, _)| table.get_mut(id))
                && draft.draw.is_detailed()
                && !call.draw.is_detailed()
                && served.unanswered().next().is_some_and(|(_, it, _)| !it.request_is_whole)
            {
                draft.incomplete.get_or_insert(Incomplete::Summary);
            }
        } else if call.action == SocketAction::Sent && self.server.profile.is_none() {
            // A request that moves between threads shows that none of them is its own.
            self.shares_threads |=
                served.current.is_some_and(|(.., it)| it.goid == 0 && it != call.task);
        }
    }

    /// Runs `step` on a connection, and acts on what that brings.
    fn drive(
        &mut self,
        table: &mut TraceTable,
        connection: u32,
        step: impl FnOnce(&mut Served, &mut Vec<Progress>),
    ) {
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let (mut progress, before) = (Vec::new(), served.http.memory());
        step(served, &mut progress);
        table.budget.connection_memory.change(before, served.http.memory());
        progress.into_iter().for_each(|step| self.follow(table, connection, step));
    }

    fn follow(&mut self, table: &mut TraceTable, connection: u32, progress: Progress) {
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let current = served.current.map(|(_, id, _)| id);
        match progress {
            Progress::Began { number, reader, at } => {
                self.begin_request(table, connection, number, reader, at)
            }
            Progress::Ended(exchange) => self.end_request(table, connection, exchange),
            Progress::Withdrawn { number, reader } => {
                if let Some(draft) = served.streams.remove(&number).and_then(|id| table.get_mut(id))
                {
                    draft.root = Root::Withdrawn;
                }
                self.note_closed_by(reader);
            }
            Progress::LostTrack(at) => {
                served.end_turn(at);
                table.losses().add(Loss::StreamLost, 1);
            }
            Progress::Upgraded(at) => {
                served.is_upgraded = true;
                served.end_turn(at);
            }
            Progress::BodyLayUnread(times) => {
                current.into_iter().for_each(|id| table.add_unread_time(id, times))
            }
            Progress::WaitedForClient(times) => current
                .into_iter()
                .for_each(|id| table.add_stretch(id, Stretch::new(State::AwaitingClient, times))),
            Progress::Unpaired => table.losses().add(Loss::ResponseUnpaired, 1),
            Progress::Encrypted => served.unread_calls = Some(0),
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
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let is_stream = served.http.has_streams();
        // A stream's decision stands until the kernel has made one for its handler, if it can.
        let (stream, draw) =
            if is_stream { (number, served.draw.derived(number)) } else { (0, served.draw) };
        let opened = table.open(Root::Request { connection, stream, exchange: None }, draw, at);
        if reader.goid == 0 && (is_stream || opened.is_some()) {
            *self.threads.entry(reader.slot).or_default() += 1;
        }
        served.end_turn(at);
        let Some(id) = opened else { return };
        if is_stream {
            served.streams.insert(number, id);
        } else {
            // Pipelined requests share a sampling decision, and so would share its totals.
            let previous =
                served.last_draft().filter(|it| table.get(*it).is_some_and(|it| it.draw == draw));
            for sharer in previous.into_iter().flat_map(|previous| [previous, id]) {
                table.get_mut(sharer).into_iter().for_each(|draft| draft.totals = None);
            }
            served.begin_turn(id, at);
            served.current = Some((number, id, reader));
        }
        // Goroutines are better evidence, so a Go server's requests need no keys.
        if !self.server.has_goroutines
            && let Some((Exchange { request, .. }, _)) = served.http.exchange(number)
        {
            let names = request.bucket.as_ref().zip(request.key.as_ref());
            let object = names.map(|(bucket, key)| Clue::object(&format!("{bucket}/{key}")));
            [request.signature, object].into_iter().flatten().for_each(|clue| table.hold(id, clue));
        }
        if let Some(arrived) = served.arrival_of_head(at) {
            table.add_unread_time(id, [arrived, at]);
        }
        // Only the first request on a connection has waited for these.
        let handshake = served.handshake.take().map(|[start, end]| end.0.saturating_sub(start.0));
        if let Some(draft) = table.get_mut(id) {
            draft.facts.set_some(Attr::AcceptWait, self.accept_waits.remove(&connection));
            draft.facts.set_some(Attr::Handshake, handshake);
        }
    }

    fn end_request(&mut self, table: &mut TraceTable, connection: u32, ended: Box<Exchange>) {
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let (endpoints, is_http2) = (served.endpoints, ended.is_http2);
        if !is_http2 {
            served.last_end = ended.end;
        }
        let id = match served.current.take_if(|(number, ..)| *number == ended.number) {
            Some((_, id, reader)) => {
                let is_watched = table.get(id).is_some_and(|it| it.draw.is_detailed());
                if is_watched && reader.goid == 0 && self.is_on_one_request(reader) {
                    table.add_stretch(id, Stretch::new(State::Present, [ended.start, ended.end]));
                }
                self.note_closed_by(reader);
                Some(id)
            }
            None if is_http2 => {
                let id = served.streams.get(&ended.number).copied();
                self.note_closed_by(ended.reader);
                id
            }
            None => table.open(
                Root::Request { connection, stream: 0, exchange: None },
                served.draw,
                ended.start,
            ),
        };
        let Some((id, draft)) = id.and_then(|id| Some((id, table.get_mut(id)?))) else { return };
        draft.touch(ended.end);
        if let Root::Request { exchange, .. } = &mut draft.root {
            *exchange = Some((ended, endpoints));
        }
        if !is_http2 && table.discard_if_unwanted(id) {
            self.connections.entry(connection).and_modify(|served| served.forget(id, 0));
        }
    }

    fn note_closed_by(&mut self, reader: Task) {
        if let Entry::Occupied(mut open) = self.threads.entry(reader.slot) {
            *open.get_mut() -= 1;
            if *open.get() == 0 {
                open.remove();
            }
        }
    }

    /// Forgets a request whose trace has closed.
    pub fn forget_request(&mut self, connection: u32, stream: u64, id: DraftId, budget: &Budget) {
        self.connections.entry(connection).and_modify(|served| served.forget(id, stream));
        self.drop_if_done(connection, budget);
    }

    fn drop_if_done(&mut self, connection: u32, budget: &Budget) {
        if let Entry::Occupied(served) = self.connections.entry(connection)
            && served.get().closed
            && !served.get().has_turns()
        {
            budget.connection_memory.change(served.remove().http.memory(), 0);
            budget.connections.change(1, 0);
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
        self.drive(table, connection, |served, out| {
            served.http.abandon(reason, now, out);
            out.retain(|progress| {
                matches!(progress, Progress::Ended(_) | Progress::Withdrawn { .. })
            });
            served.closed = true;
        });
        self.drop_if_done(connection, &table.budget);
    }

    pub fn end_all(&mut self, table: &mut TraceTable, reason: Incomplete, now: KernelTime) {
        for connection in self.connections_where(|_| true) {
            self.end_connection(table, connection, reason, now);
        }
    }

    fn connections_where(&self, holds: impl Fn(&Served) -> bool) -> Vec<u32> {
        self.connections.iter().filter(|(_, served)| holds(served)).map(|(id, _)| *id).collect()
    }

    pub fn sweep(&mut self, table: &mut TraceTable, now: KernelTime) {
        for connection in self.connections_where(|served| served.http.needs_ticks()) {
            self.drive(table, connection, |served, out| served.http.tick(now, out));
        }
        for connection in
            self.connections_where(|it| now.since(it.http.last_event()) > LONGEST_SILENCE)
        {
            self.end_connection(table, connection, Incomplete::ConnectionSilent, now);
        }
    }
}
