//! Pairs the requests and responses of one connection. Bodies are skipped by length, so nothing
//! in one is taken for a head. When the order is in doubt, pairing stops rather than guesses.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use borehole_model::{
    domains::Domains,
    event::{SocketAction, SocketCall, Task},
    span::Incomplete,
    time::KernelTime,
};

use super::exchange::{Break, Exchange, Progress, Response};
use crate::{
    http::{
        body::{Body, StreamSlice},
        head::{Collected, HeadBuffer, REQUEST_STARTS, RESPONSE_STARTS, RequestHead, ResponseHead},
    },
    products::RestCall,
    s3, trace_context,
};

const MAX_PIPELINED: usize = 1024;
/// A response whose end cannot be found is taken to have ended after this much silence.
const UNFRAMED_SILENCE: Duration = Duration::from_secs(2);
const TLS_HANDSHAKE: &[u8] = &[0x16, 0x03];

#[derive(Clone, Copy, PartialEq)]
enum Input {
    /// The place in the stream is unknown. The next request is one that starts a call after
    /// everything before it has been answered.
    Seeking {
        unanswered: bool,
    },
    Head,
    Body(Body),
    /// TLS, or a protocol that HTTP was upgraded to.
    Foreign,
}

pub struct Connection {
    domains: Arc<Domains>,
    /// With TLS, the two positions count plain text and are not TCP's.
    is_encrypted: bool,
    read_to: u32,
    written_to: u32,
    lost_before: u64,
    last_event: KernelTime,
    input: Input,
    request_head: HeadBuffer,
    request_start: KernelTime,
    response_head: HeadBuffer,
    response_start: KernelTime,
    response_body: Option<Body>,
    /// Requests without a finished response, oldest first.
    pending: VecDeque<Box<Exchange>>,
    pending_memory: usize,
    requests: u64,
}

impl Connection {
    /// Starts at `first`, wherever in the stream that is.
    pub fn new(first: &SocketCall, lost_before: u64, domains: Arc<Domains>) -> Self {
        Self {
            domains,
            is_encrypted: first.encrypted,
            read_to: first.read_at,
            written_to: first.write_at,
            lost_before,
            last_event: KernelTime::default(),
            input: Input::Seeking { unanswered: false },
            request_head: HeadBuffer::default(),
            request_start: KernelTime::default(),
            response_head: HeadBuffer::default(),
            response_start: KernelTime::default(),
            response_body: None,
            pending: VecDeque::new(),
            pending_memory: 0,
            requests: 0,
        }
    }

    /// The bytes held for unfinished heads and exchanges.
    pub fn memory(&self) -> usize {
        self.request_head.memory() + self.response_head.memory() + self.pending_memory
    }

    pub fn has_had_request(&self) -> bool {
        self.requests > 0
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The request that is being served.
    pub fn current(&self) -> Option<&Exchange> {
        self.pending.front().map(|exchange| &**exchange)
    }

    pub fn has_read_to(&self, sequence: u32) -> bool {
        self.read_to.wrapping_sub(sequence) as i32 >= 0
    }

    pub fn feed(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        lost_before: u64,
        out: &mut Vec<Progress>,
    ) {
        let (received, sent) =
            (call.action == SocketAction::Received, call.action == SocketAction::Sent);
        // The other direction's position can include a call that is still to be reported, so it
        // is believed only when events have been lost.
        let after_loss = lost_before > self.lost_before;
        self.lost_before = self.lost_before.max(lost_before);
        let gap = |to: &mut u32, at: u32| {
            let unseen = (at.wrapping_sub(*to) as i32).max(0) as u32;
            *to = to.wrapping_add(unseen);
            StreamSlice { seen: &[], unseen: unseen.into() }
        };
        if received || after_loss {
            let missed = gap(&mut self.read_to, call.read_at);
            self.receive(missed, false, call.task, self.last_event, out);
        }
        if sent || after_loss {
            let missed = gap(&mut self.written_to, call.write_at);
            self.send(missed, false, self.last_event, out);
        }
        self.note_wait(call, time, out);
        let mut bytes = StreamSlice::of(call);
        let mut advance = |to: &mut u32, at: u32| {
            let repeated = bytes.take(to.wrapping_sub(at).into());
            *to = to.wrapping_add(bytes.len() as u32);
            (bytes, call.starts_call && repeated.is_empty())
        };
        match call.action {
            SocketAction::Received => {
                let (bytes, starts_call) = advance(&mut self.read_to, call.read_at);
                self.receive(bytes, starts_call, call.task, time, out);
            }
            SocketAction::Sent => {
                let (bytes, starts_call) = advance(&mut self.written_to, call.write_at);
                self.send(bytes, starts_call, time, out);
            }
            // A client may shut its side after a whole request and still read the answer.
            SocketAction::EndOfInput => {
                if let Some(last) = self.pending.back_mut().filter(|last| !last.request_is_whole) {
                    last.broken = Some(Break::Client);
                }
            }
            SocketAction::Failed => {
                self.pending.iter_mut().for_each(|exchange| exchange.broken = Some(Break::Client));
                if let Some(first) = self.pending.front_mut() {
                    first.end = time;
                }
            }
            SocketAction::Closed => self.close(time, out),
        }
        self.last_event = time;
    }

    /// A server also reads while it works, to notice a client that leaves. That is no wait.
    fn note_wait(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) -> Option<()> {
        let since = call.waiting_since?.max(self.last_event);
        let (reads, writes) = (matches!(self.input, Input::Body(_)), self.response_body.is_some());
        let exchange = match call.action {
            SocketAction::Received | SocketAction::EndOfInput if reads => self.pending.back_mut(),
            SocketAction::Failed if reads || writes => self.pending.front_mut(),
            SocketAction::Sent => self.pending.front_mut(),
            _ => None,
        };
        let until = call.arrived.map_or(time, |arrived| arrived.max(since).min(time));
        exchange?.client_wait += until.0.saturating_sub(since.0);
        out.push(Progress::WaitedForClient([since, until]));
        let unread = Progress::BodyLayUnread { asked: since, times: [until, time] };
        out.extend((until < time).then_some(unread));
        Some(())
    }

    pub fn tick(&mut self, now: KernelTime, out: &mut Vec<Progress>) {
        if self.response_body == Some(Body::Unframed)
            && now.since(self.last_event) > UNFRAMED_SILENCE
        {
            self.finish_first(out);
        }
    }

    /// Ends every open exchange with what is known of it.
    pub fn abandon(&mut self, reason: Incomplete, now: KernelTime, out: &mut Vec<Progress>) {
        if !self.pending.is_empty() {
            out.push(Progress::LostTrack(now));
        }
        for exchange in &mut self.pending {
            exchange.incomplete = Some(reason);
            exchange.end = exchange.end.max(now);
        }
        self.flush(out);
        if self.input != Input::Foreign {
            self.input = Input::Seeking { unanswered: true };
        }
    }

    fn close(&mut self, time: KernelTime, out: &mut Vec<Progress>) {
        if matches!(self.response_body, Some(Body::UntilClose | Body::Unframed)) {
            self.finish_first(out);
        }
        for exchange in &mut self.pending {
            exchange.broken.get_or_insert(Break::Server);
            exchange.end = time;
        }
        self.flush(out);
    }

    fn flush(&mut self, out: &mut Vec<Progress>) {
        out.extend(std::mem::take(&mut self.pending).into_iter().map(Progress::Ended));
        (self.request_head, self.response_head) = Default::default();
        (self.response_body, self.pending_memory) = (None, 0);
    }

    fn receive(
        &mut self,
        mut bytes: StreamSlice,
        mut starts_call: bool,
        reader: Task,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) {
        let is_request =
            |bytes: StreamSlice| HeadBuffer::default().accepts(bytes.seen, REQUEST_STARTS);
        if starts_call && self.response_body == Some(Body::Unframed) && self.input == Input::Head {
            self.finish_first(out);
        }
        while !bytes.is_empty() {
            match self.input {
                Input::Foreign => return,
                Input::Seeking { unanswered: false }
                    if starts_call && self.pending.is_empty() && is_request(bytes) =>
                {
                    self.input = Input::Head;
                }
                Input::Seeking { unanswered } => {
                    let first_bytes = starts_call && !unanswered && self.requests == 0;
                    if first_bytes && bytes.seen.starts_with(TLS_HANDSHAKE) {
                        self.input = Input::Foreign;
                        return out.push(Progress::Encrypted);
                    }
                    self.input = Input::Seeking { unanswered: true };
                    return;
                }
                Input::Head => self.receive_head(&mut bytes, reader, time, out),
                Input::Body(mut body) => {
                    // The request is gone from the queue if it was answered early.
                    let mut exchange = self.pending.back_mut();
                    body.advance(&mut bytes, |payload| {
                        if let Some(exchange) = &mut exchange {
                            exchange.request_bytes += payload.len();
                            exchange.end = exchange.end.max(time);
                        }
                    });
                    self.expect_body(body);
                    starts_call = false;
                }
            }
        }
    }

    fn expect_body(&mut self, body: Body) {
        self.input = if body == Body::Done { Input::Head } else { Input::Body(body) };
        match (self.pending.back_mut(), body) {
            (Some(exchange), Body::Done) => exchange.request_is_whole = true,
            (Some(exchange), Body::Unframed) => {
                exchange.incomplete = Some(Incomplete::FramingUnseen)
            }
            (None, Body::Unframed) => self.input = Input::Seeking { unanswered: false },
            _ => {}
        }
    }

    fn receive_head(
        &mut self,
        bytes: &mut StreamSlice,
        reader: Task,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) {
        if self.request_head.is_empty() {
            self.request_start = time;
        }
        let (head, is_whole) = match self.request_head.collect(bytes, REQUEST_STARTS) {
            Collected::NeedsMore => return,
            Collected::Foreign => {
                bytes.take(u64::MAX);
                self.input = Input::Seeking { unanswered: true };
                return out.push(Progress::LostTrack(time));
            }
            Collected::Whole(head) => (head, true),
            Collected::Cut(head) => (head, false),
        };
        if self.pending.len() >= MAX_PIPELINED {
            return self.abandon(Incomplete::TooManyPipelined, time, out);
        }
        let parsed = RequestHead::parse(&head);
        self.requests += 1;
        let mut exchange = Box::new(Exchange::new(self.requests, reader, self.request_start, time));
        if let Some(head) = &parsed {
            (exchange.request, exchange.caller) =
                (s3::Request::new(head, &self.domains), trace_context::of_request(head));
            let past_head = self.read_to.wrapping_sub(bytes.len() as u32);
            exchange.past_head = (!self.is_encrypted).then_some(past_head);
            exchange.between_nodes = RestCall::of(head, exchange.past_head);
        }
        if self.pending.is_empty() {
            out.push(Progress::Began { number: exchange.number, reader, at: time });
        }
        self.pending_memory += exchange.memory();
        let exchange = self.pending.push_back_mut(exchange);
        match parsed.filter(|_| is_whole) {
            Some(head) => self.expect_body(head.headers.body().unwrap_or(Body::Done)),
            None => {
                exchange.incomplete =
                    Some(if is_whole { Incomplete::HeadMalformed } else { Incomplete::HeadCut });
                self.input = Input::Seeking { unanswered: true };
            }
        }
    }

    fn send(
        &mut self,
        mut bytes: StreamSlice,
        starts_call: bool,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) {
        while !bytes.is_empty() && self.input != Input::Foreign {
            if let Input::Seeking { unanswered } = &mut self.input {
                *unanswered = false;
            }
            let Some(first) = self.pending.front_mut() else {
                if starts_call && bytes.seen.starts_with(RESPONSE_STARTS[0]) {
                    out.push(Progress::Unpaired);
                }
                return;
            };
            let (Some(body), Some(response)) = (&mut self.response_body, &mut first.response)
            else {
                self.send_head(&mut bytes, time, out);
                continue;
            };
            let held = response.reply.memory();
            body.advance(&mut bytes, |payload| {
                response.bytes += payload.len();
                response.reply.absorb(payload);
            });
            self.pending_memory += response.reply.memory() - held;
            first.end = first.end.max(time);
            match body {
                Body::Done => self.finish_first(out),
                Body::Unframed => first.incomplete = Some(Incomplete::FramingUnseen),
                _ => {}
            }
        }
    }

    fn send_head(&mut self, bytes: &mut StreamSlice, time: KernelTime, out: &mut Vec<Progress>) {
        if self.response_head.is_empty() {
            self.response_start = time;
        }
        let collected = self.response_head.collect(bytes, RESPONSE_STARTS);
        let head = match &collected {
            Collected::NeedsMore => return,
            Collected::Whole(head) => ResponseHead::parse(head),
            Collected::Foreign | Collected::Cut(_) => None,
        };
        let (Some(head), Some(first)) = (head, self.pending.front_mut()) else {
            return self.abandon(Incomplete::ResponseUnseen, time, out);
        };
        let upgrades =
            head.status == 101 || (first.request.method == "CONNECT" && head.status == 200);
        if head.status < 200 && !upgrades {
            return;
        }
        let has_no_body =
            upgrades || first.request.method == "HEAD" || matches!(head.status, 204 | 304);
        let body =
            if has_no_body { Body::Done } else { head.headers.body().unwrap_or(Body::UntilClose) };
        let reply = s3::Reply::new(&first.request, &head);
        self.pending_memory += reply.memory();
        first.response = Some(Response {
            status: head.status,
            first_byte: self.response_start,
            bytes: 0,
            reply,
        });
        first.end = first.end.max(time);
        self.response_body = Some(body);
        if body == Body::Done {
            self.finish_first(out);
        }
        if upgrades {
            self.input = Input::Foreign;
            out.push(Progress::Upgraded(time));
        }
    }

    fn finish_first(&mut self, out: &mut Vec<Progress>) {
        let Some(finished) = self.pending.pop_front() else { return };
        self.pending_memory -= finished.memory();
        self.response_body = None;
        let at = finished.end;
        out.push(Progress::Ended(finished));
        match self.pending.front() {
            Some(next) => {
                out.push(Progress::Began { number: next.number, reader: next.reader, at })
            }
            None if self.input == Input::Body(Body::Unframed) => {
                self.input = Input::Seeking { unanswered: false }
            }
            None => {}
        }
    }
}

#[cfg(test)]
mod tests;
