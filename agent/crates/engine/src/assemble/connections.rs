//! Follows a process's connections, and opens a trace for each request on them.

use std::{collections::hash_map::Entry, time::Duration};

use borehole_model::{
    event::{Context, SocketAction, SocketCall, Task},
    loss::Loss,
    span::Incomplete,
    time::KernelTime,
};
use borehole_protocol::{
    Clue,
    session::{Progress, Session},
};

use super::{
    budget::Budget,
    draft::{DraftId, Origin},
    process::Process,
    requests::Served,
    spans::Endpoints,
    timeline::{State, Stretch},
};

/// A connection this quiet is forgotten. If it wakes, it is joined like one that was already open.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(15 * 60);
/// A handshake takes fewer calls than this, so the plain text of more is not being reported.
const LONGEST_HANDSHAKE: u32 = 32;

impl Process {
    /// The request that `task` works for, where the evidence allows only one answer.
    pub fn request_of(&self, task: Task, context: Context, time: KernelTime) -> Option<DraftId> {
        if context.connection == Context::SERVES_CALL {
            return self.served_calls.get(&context.stream).copied();
        }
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

    pub fn socket_call(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        lost_before: u64,
        budget: &mut Budget,
    ) {
        let moves_bytes = matches!(call.action, SocketAction::Received | SocketAction::Sent);
        if let Entry::Vacant(entry) = self.connections.entry(call.connection) {
            if !moves_bytes || !budget.allows_connection() {
                return;
            }
            budget.connections += 1;
            let endpoints = Endpoints {
                client: call.peer,
                server_port: call.local.port(),
                encrypted: call.encrypted,
            };
            entry.insert(Served::new(
                Session::new(call, lost_before, self.server.domains.clone()),
                endpoints,
            ));
        }
        self.note_life(call, time);
        let was_encrypted = self.connections[&call.connection].endpoints.encrypted;
        if call.encrypted && !was_encrypted {
            let session = Session::new(call, lost_before, self.server.domains.clone());
            self.drive(call.connection, budget, |served, out| {
                served.http.abandon(Incomplete::ResponseUnseen, time, out);
                (served.http, served.endpoints.encrypted, served.unread_calls) =
                    (session, true, None);
            });
        } else if was_encrypted && !call.encrypted && moves_bytes {
            return;
        }
        if call.action == SocketAction::Received {
            self.note_draw(call);
        } else if call.action == SocketAction::Sent && self.server.profile.is_none() {
            // A request that moves between threads shows that none of them is its own.
            let reader = self.connections[&call.connection].current.map(|(.., reader)| reader);
            self.shares_threads |= reader.is_some_and(|it| it.goid == 0 && it != call.task);
        }
        self.drive(call.connection, budget, |served, out| {
            served.closed = call.action == SocketAction::Closed;
            served.http.feed(call, time, lost_before, out);
        });
        let patience = if self.reads_tls { LONGEST_HANDSHAKE } else { 0 };
        if let Some(served) = self.connections.get_mut(&call.connection) {
            served.unread_calls = served.unread_calls.map(|calls| calls + 1);
            let is_lost = served.unread_calls.take_if(|calls| *calls > patience).is_some();
            budget.losses.add(Loss::TlsConnection, is_lost.into());
        }
        if self.connections.get(&call.connection).is_some_and(|served| served.http.memory() > 0)
            && !budget.allows_buffers()
        {
            self.drive(call.connection, budget, |served, out| {
                served.http.abandon(Incomplete::MemoryLimit, time, out)
            });
        }
        self.drop_if_done(call.connection, budget);
    }

    /// The kernel can draw again inside a request, when a pipelined body looks like a method.
    fn note_draw(&mut self, call: &SocketCall) -> Option<()> {
        let served = self.connections.get_mut(&call.connection)?;
        (served.draw, served.arrived) = (call.draw, call.arrived);
        let draft = self.drafts.get_mut(&served.current?.1)?;
        if draft.draw.is_detailed()
            && !call.draw.is_detailed()
            && !served.unanswered().next()?.1.request_is_whole
        {
            draft.incomplete.get_or_insert(Incomplete::Summary);
        }
        Some(())
    }

    /// Runs `step` on a connection, and acts on what that brings.
    fn drive(
        &mut self,
        connection: u32,
        budget: &mut Budget,
        step: impl FnOnce(&mut Served, &mut Vec<Progress>),
    ) {
        let Some(served) = self.connections.get_mut(&connection) else { return };
        let mut progress = Vec::new();
        budget.connection_memory -= served.http.memory();
        step(served, &mut progress);
        budget.connection_memory += served.http.memory();
        for step in progress {
            self.follow(connection, step, budget);
        }
    }

    fn follow(&mut self, connection: u32, progress: Progress, budget: &mut Budget) -> Option<()> {
        let origin = Origin::Request { connection, stream: 0 };
        match progress {
            Progress::Began { number, reader, at }
                if self.connections.get(&connection)?.http.has_streams() =>
            {
                self.note_opened_by(reader);
                // Stands until the kernel has drawn for the stream's handler, if it can.
                let draw = self.connections.get(&connection)?.draw.derived(number);
                let draft =
                    self.open(Origin::Request { connection, stream: number }, draw, at, budget)?;
                self.connections.get_mut(&connection)?.streams.insert(number, draft);
                self.note_clues(connection, number, draft);
                self.note_arrival(connection, draft, at, budget);
                self.note_setup(connection);
            }
            Progress::Withdrawn { number, reader } => {
                self.note_closed_by(reader);
                let draft = self.connections.get_mut(&connection)?.streams.remove(&number)?;
                self.drafts.get_mut(&draft)?.origin = Origin::Withdrawn;
            }
            Progress::Began { number, reader, at } => {
                let served = self.connections.get_mut(&connection)?;
                served.end_turn(at);
                let (draw, previous) = (served.draw, served.last_draft());
                let draft = self.open(origin, draw, at, budget)?;
                // Pipelined requests share a draw, and so would share its totals.
                if let Some(previous) = previous
                    .filter(|id| self.drafts.get(id).is_some_and(|other| other.draw == draw))
                {
                    for id in [previous, draft] {
                        self.drafts.get_mut(&id)?.totals = None;
                    }
                }
                let served = self.connections.get_mut(&connection)?;
                served.begin_turn(draft, at);
                served.current = Some((number, draft, reader));
                self.note_opened_by(reader);
                self.note_clues(connection, number, draft);
                self.note_arrival(connection, draft, at, budget);
                self.note_setup(connection);
            }
            Progress::Ended(exchange) => {
                let served = self.connections.get_mut(&connection)?;
                let (endpoints, draw) = (served.endpoints, served.draw);
                if !exchange.is_http2 {
                    served.last_end = exchange.end;
                }
                let draft = match served.current.take_if(|(number, ..)| *number == exchange.number)
                {
                    Some((_, draft, reader)) => {
                        let is_watched =
                            self.drafts.get(&draft).is_some_and(|it| it.draw.is_detailed());
                        if is_watched && reader.goid == 0 && self.is_on_one_request(reader) {
                            let present =
                                Stretch::new(State::Present, [exchange.start, exchange.end]);
                            self.add_stretch(draft, present, budget);
                        }
                        self.note_closed_by(reader);
                        draft
                    }
                    None if exchange.is_http2 => {
                        let draft = served.streams.get(&exchange.number).copied();
                        self.note_closed_by(exchange.reader);
                        draft?
                    }
                    None => self.open(origin, draw, exchange.start, budget)?,
                };
                let (id, draft) = (draft, self.drafts.get_mut(&draft)?);
                draft.touch(exchange.end);
                draft.exchange = Some((exchange, endpoints));
                if draft.origin == origin && self.interest.is_done_with(draft) {
                    self.drafts.remove(&id);
                    budget.drafts -= 1;
                    self.connections.get_mut(&connection)?.forget(id, 0);
                }
            }
            Progress::LostTrack(at) => {
                self.connections.get_mut(&connection)?.end_turn(at);
                budget.losses.add(Loss::StreamLost, 1);
            }
            Progress::Upgraded(at) => {
                let served = self.connections.get_mut(&connection)?;
                served.is_upgraded = true;
                served.end_turn(at);
            }
            Progress::BodyLayUnread(times) => {
                let (_, draft, _) = self.connections.get(&connection)?.current?;
                self.add_unread_time(draft, times, budget);
            }
            Progress::WaitedForClient(times) => {
                let (_, draft, _) = self.connections.get(&connection)?.current?;
                self.add_stretch(draft, Stretch::new(State::AwaitingClient, times), budget);
            }
            Progress::Unpaired => budget.losses.add(Loss::ResponseUnpaired, 1),
            Progress::Encrypted => self.connections.get_mut(&connection)?.unread_calls = Some(0),
        }
        Some(())
    }

    /// Goroutines are better evidence, so a Go server's requests need none.
    fn note_clues(&mut self, connection: u32, number: u64, draft: DraftId) -> Option<()> {
        (!self.server.has_goroutines).then_some(())?;
        let request = &self.connections.get(&connection)?.http.exchange(number)?.0.request;
        let names = request.bucket.as_ref().zip(request.key.as_ref());
        let object = names.map(|(bucket, key)| Clue::object(&format!("{bucket}/{key}")));
        [request.signature, object].into_iter().flatten().for_each(|clue| self.hold(draft, clue));
        Some(())
    }

    fn note_opened_by(&mut self, reader: Task) {
        if reader.goid == 0 {
            *self.threads.entry(reader.slot).or_default() += 1;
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

    pub fn drop_if_done(&mut self, connection: u32, budget: &mut Budget) {
        if self
            .connections
            .get(&connection)
            .is_some_and(|served| served.closed && !served.has_turns())
        {
            budget.connection_memory -=
                self.connections.remove(&connection).map_or(0, |served| served.http.memory());
            budget.connections -= 1;
        }
    }

    /// Ends the connections that `is_over` picks, and the requests on them.
    pub fn end_connections(
        &mut self,
        reason: Incomplete,
        now: KernelTime,
        budget: &mut Budget,
        is_over: impl Fn(&Served) -> bool,
    ) {
        for connection in self.connections_where(is_over) {
            self.end_connection(connection, reason, now, budget);
        }
    }

    pub fn end_connection(
        &mut self,
        connection: u32,
        reason: Incomplete,
        now: KernelTime,
        budget: &mut Budget,
    ) {
        self.drive(connection, budget, |served, out| {
            served.http.abandon(reason, now, out);
            out.retain(|progress| {
                matches!(progress, Progress::Ended(_) | Progress::Withdrawn { .. })
            });
            served.closed = true;
        });
        self.drop_if_done(connection, budget);
    }

    fn connections_where(&self, holds: impl Fn(&Served) -> bool) -> Vec<u32> {
        self.connections.iter().filter(|(_, served)| holds(served)).map(|(id, _)| *id).collect()
    }

    pub fn sweep_connections(&mut self, now: KernelTime, budget: &mut Budget) {
        for connection in self.connections_where(|served| served.http.needs_ticks()) {
            self.drive(connection, budget, |served, out| served.http.tick(now, out));
        }
        self.end_connections(Incomplete::ConnectionSilent, now, budget, |served| {
            now.since(served.http.last_event()) > LONGEST_SILENCE
        });
    }
}
