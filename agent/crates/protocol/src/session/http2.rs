//! Pairs the requests and responses of one connection by stream. What the header table does not
//! tell stays unknown.

use std::{collections::BTreeMap, sync::Arc};

use borehole_model::{
    domains::Domains,
    event::{SocketAction, SocketCall},
    operations::UNKNOWN,
    span::Incomplete,
    time::KernelTime,
};

use super::{Break, Exchange, Progress, Response};
use crate::{
    http::{Headers, RequestHead, ResponseHead, StreamSlice},
    http2::{
        PREFACE,
        frames::{self, DATA, Frames, HEADERS, Header, Piece, RESET},
        hpack::{Decoder, Fields},
    },
    s3, trace_context,
};

const MAX_STREAMS: usize = 1024;

#[derive(Default)]
struct Direction {
    at: u32,
    frames: Frames,
    decoder: Decoder,
    /// When the head that is being read began.
    head_start: KernelTime,
}

struct Stream {
    exchange: Box<Exchange>,
    has_unknown_request: bool,
    /// Whether its response was sure to be seen.
    is_watched: bool,
    /// The length that its response's head gave for the body.
    promised: Option<u64>,
}

pub struct Connection {
    domains: Arc<Domains>,
    input: Direction,
    output: Direction,
    streams: BTreeMap<u32, Stream>,
    streams_memory: usize,
    last_stream: u32,
    /// Set once the preface, or an answer on a stream that was seen to open, shows that this is HTTP/2.
    pub is_certain: bool,
}

impl Connection {
    /// A connection that starts at `first`, if that looks like HTTP/2.
    pub fn starting_at(first: &SocketCall, domains: &Arc<Domains>) -> Option<Self> {
        let is_certain = first.data.starts_with(&PREFACE[..14]);
        let is_start = first.action == SocketAction::Received && first.starts_call;
        (is_start && (is_certain || frames::starts_frame(StreamSlice::of(first)))).then_some(())?;
        let direction = |at| {
            let mut direction = Direction { at, ..Direction::default() };
            direction.frames.is_in_step = is_certain;
            direction
        };
        let mut output = direction(first.write_at);
        // The server may have begun to speak before it read the preface.
        output.frames.is_in_step = false;
        Some(Self {
            domains: domains.clone(),
            input: direction(first.read_at.wrapping_add(if is_certain {
                PREFACE.len() as u32
            } else {
                0
            })),
            output,
            streams: BTreeMap::new(),
            streams_memory: 0,
            last_stream: 0,
            is_certain,
        })
    }

    pub fn memory(&self) -> usize {
        let directions =
            [&self.input, &self.output].map(|it| it.frames.memory() + it.decoder.memory);
        directions.iter().sum::<usize>() + self.streams_memory
    }

    pub fn exchange(&self, number: u64) -> Option<&Exchange> {
        self.streams.get(&u32::try_from(number).ok()?).map(|stream| &*stream.exchange)
    }

    pub fn feed(&mut self, call: &SocketCall, time: KernelTime, out: &mut Vec<Progress>) {
        match call.action {
            SocketAction::Received | SocketAction::Sent => self.transfer(call, time, out),
            SocketAction::EndOfInput | SocketAction::Failed => {
                self.streams
                    .values_mut()
                    .for_each(|stream| stream.exchange.broken = Some(Break::Client));
            }
            SocketAction::Closed => self.end_all(time, out, |stream| match stream.is_watched {
                true => _ = stream.exchange.broken.get_or_insert(Break::Server),
                false => {
                    (stream.exchange.broken, stream.exchange.incomplete) =
                        (None, Some(Incomplete::ResponseUnseen))
                }
            }),
        }
    }

    /// Ends every open stream with what is known of it.
    pub fn abandon(&mut self, reason: Incomplete, now: KernelTime, out: &mut Vec<Progress>) {
        out.extend(
            (self.is_certain && !self.streams.is_empty()).then_some(Progress::LostTrack(now)),
        );
        self.end_all(now, out, |stream| stream.exchange.incomplete = Some(reason));
        for direction in [&mut self.input, &mut self.output] {
            *direction = Direction { at: direction.at, ..Direction::default() };
        }
    }

    fn end_all(&mut self, now: KernelTime, out: &mut Vec<Progress>, mark: impl Fn(&mut Stream)) {
        while let Some((id, stream)) = self.streams.iter_mut().next() {
            mark(stream);
            let id = *id;
            self.end(id, now, out);
        }
    }

    fn direction(&mut self, sends: bool) -> &mut Direction {
        if sends { &mut self.output } else { &mut self.input }
    }

    fn transfer(&mut self, call: &SocketCall, time: KernelTime, out: &mut Vec<Progress>) {
        let (sends, mut bytes) = (call.action == SocketAction::Sent, StreamSlice::of(call));
        let direction = self.direction(sends);
        let ahead =
            if sends { call.write_at } else { call.read_at }.wrapping_sub(direction.at) as i32;
        bytes.take(ahead.min(0).unsigned_abs().into());
        let missed = StreamSlice { seen: &[], unseen: ahead.max(0) as u64 };
        direction.at = direction.at.wrapping_add((missed.len() + bytes.len()) as u32);
        for (mut bytes, starts_call) in [(missed, false), (bytes, call.starts_call)] {
            let frames = &mut self.direction(sends).frames;
            frames.is_in_step |= starts_call && frames::starts_frame(bytes);
            loop {
                let direction = self.direction(sends);
                if !direction.frames.has_part_of_a_head() {
                    direction.head_start = time;
                }
                let Some(piece) = direction.frames.next(&mut bytes) else { break };
                self.follow(piece, call, time, out);
            }
        }
    }

    fn follow(
        &mut self,
        piece: Piece,
        call: &SocketCall,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) {
        let sends = call.action == SocketAction::Sent;
        let header = match piece {
            Piece::Lost => return self.lose_place(sends, time, out),
            Piece::Data(header, payload) => {
                return self.count(header.stream, payload, sends, time).unwrap_or(());
            }
            Piece::End(header) => header,
            Piece::Block(header, block) => {
                match (self.direction(sends).decoder.decode(&block), header.kind, sends) {
                    (None, ..) => return self.lose_place(sends, time, out),
                    (Some(fields), HEADERS, false) => self.open(header, &fields, call, time, out),
                    (Some(fields), HEADERS, true) => {
                        _ = self.answer(header.stream, &fields, time, out)
                    }
                    _ => {}
                }
                header
            }
        };
        let Some(stream) = self.streams.get_mut(&header.stream) else { return };
        match (header.kind, header.ends_stream(), sends) {
            (RESET, ..) => {
                stream.exchange.broken = Some(if sends { Break::Server } else { Break::Client })
            }
            (DATA | HEADERS, true, false) => return stream.exchange.request_is_whole = true,
            (_, true, true) if stream.exchange.response.is_none() => {
                stream.exchange.incomplete.get_or_insert(Incomplete::ResponseUnseen);
            }
            (_, true, true) => stream.exchange.broken = None,
            _ => return,
        }
        self.end(header.stream, time, out);
    }

    /// Any header block may have gone by, so the table is no longer known.
    fn lose_place(&mut self, sends: bool, time: KernelTime, out: &mut Vec<Progress>) {
        let direction = self.direction(sends);
        *direction = Direction { at: direction.at, ..Direction::default() };
        out.extend(self.is_certain.then_some(Progress::LostTrack(time)));
        if sends {
            return self.end_all(time, out, |stream| {
                stream.exchange.incomplete = Some(Incomplete::ResponseUnseen)
            });
        }
        for stream in self.streams.values_mut().filter(|stream| !stream.exchange.request_is_whole) {
            stream.exchange.incomplete = Some(Incomplete::FramingUnseen);
        }
    }

    fn open(
        &mut self,
        header: Header,
        fields: &Fields,
        call: &SocketCall,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) {
        // Otherwise these are trailers.
        let is_new = header.stream > self.last_stream
            && (fields.text(":method").is_some() || fields.has_unknown);
        if !is_new || self.streams.contains_key(&header.stream) {
            return;
        }
        self.last_stream = if self.is_certain { header.stream } else { 0 };
        if fields.text("content-type").is_some_and(|kind| kind.starts_with("application/grpc")) {
            return;
        }
        if self.streams.len() >= MAX_STREAMS
            && let Some((&oldest, stream)) = self.streams.iter_mut().next()
        {
            stream.exchange.incomplete = Some(Incomplete::TooManyPipelined);
            self.end(oldest, time, out);
        }
        // Under a domain, the host says whether the path starts with the bucket.
        let has_host = self.domains.known.is_empty()
            || !fields.has_unknown
            || fields.text(":authority").is_some();
        let head = fields.text(":path").filter(|_| has_host).map(|target| RequestHead {
            method: fields.text(":method").unwrap_or_default(),
            target,
            headers: headers(fields),
        });
        let mut exchange =
            Box::new(Exchange::new(header.stream.into(), call.task, self.input.head_start, time));
        exchange.is_http2 = true;
        if let Some(head) = &head {
            (exchange.request, exchange.caller) =
                (s3::Request::new(head, &self.domains), trace_context::of_request(head));
        }
        exchange.incomplete = fields.has_unknown.then_some(Incomplete::HeaderTableUnknown);
        self.streams_memory += exchange.memory();
        out.push(Progress::Began { number: exchange.number, reader: call.task, at: time });
        let is_watched = self.output.frames.is_in_step || self.is_certain;
        self.streams.insert(
            header.stream,
            Stream {
                exchange,
                has_unknown_request: fields.has_unknown,
                is_watched,
                promised: None,
            },
        );
    }

    fn answer(
        &mut self,
        id: u32,
        fields: &Fields,
        time: KernelTime,
        out: &mut Vec<Progress>,
    ) -> Option<()> {
        let status = fields.text(":status").and_then(|status| status.parse().ok());
        let Some(stream) = self.streams.get_mut(&id) else {
            let is_grpc = fields
                .text("content-type")
                .is_some_and(|kind| kind.starts_with("application/grpc"));
            out.extend(
                (self.is_certain && status.is_some() && !is_grpc && id > self.last_stream)
                    .then_some(Progress::Unpaired),
            );
            return None;
        };
        (self.is_certain, stream.is_watched) = (true, true);
        let exchange = &mut stream.exchange;
        // A head whose status is unknown may have been an interim one.
        if status.is_some_and(|status| status < 200)
            || exchange.response.as_ref().is_some_and(|it| it.status != 0 || status.is_none())
        {
            return None;
        }
        let head = ResponseHead { status: status.unwrap_or(0), headers: headers(fields) };
        let reply = s3::Reply::new(&exchange.request, &head);
        stream.promised = match exchange.request.method {
            "HEAD" => Some(0),
            _ => head.headers.number("content-length"),
        };
        exchange.response = Some(Response {
            status: head.status,
            first_byte: self.output.head_start,
            bytes: 0,
            reply,
        });
        exchange.incomplete =
            exchange.incomplete.or(fields.has_unknown.then_some(Incomplete::HeaderTableUnknown));
        exchange.end = time;
        Some(())
    }

    fn count(
        &mut self,
        id: u32,
        payload: StreamSlice,
        sends: bool,
        time: KernelTime,
    ) -> Option<()> {
        let exchange = &mut self.streams.get_mut(&id)?.exchange;
        exchange.end = time;
        if !sends {
            exchange.request_bytes += payload.len();
            return Some(());
        }
        let response = exchange.response.as_mut()?;
        let held = response.reply.memory();
        response.bytes += payload.len();
        response.reply.absorb(payload);
        self.streams_memory += response.reply.memory() - held;
        Some(())
    }

    fn end(&mut self, id: u32, time: KernelTime, out: &mut Vec<Progress>) {
        let Some(Stream { mut exchange, has_unknown_request, promised, .. }) =
            self.streams.remove(&id)
        else {
            return;
        };
        // A client that has all of the body need not wait for the empty frame that ends it.
        if exchange.response.as_ref().is_some_and(|it| Some(it.bytes) == promised) {
            exchange.broken.take_if(|side| matches!(side, Break::Client));
        }
        self.streams_memory -= exchange.memory();
        exchange.end = time;
        let request = &mut exchange.request;
        // A header that was not seen can turn an empty upload into a copy, and a POST into gRPC.
        if has_unknown_request
            && request.method == "PUT"
            && request.key.is_some()
            && exchange.request_bytes == 0
            && request.copy_source.is_none()
        {
            request.operation = UNKNOWN;
        }
        let may_be_grpc =
            has_unknown_request && request.method == "POST" && request.operation == UNKNOWN;
        match self.is_certain && !may_be_grpc {
            true => out.push(Progress::Ended(exchange)),
            false => out.push(Progress::Withdrawn { number: id.into(), reader: exchange.reader }),
        }
    }
}

fn headers(fields: &Fields) -> Headers<'_> {
    Headers::new(
        fields.known.iter().map(|(name, value)| {
            (if **name == *":authority" { "host" } else { &**name }, &**value)
        }),
    )
}

#[cfg(test)]
mod tests;
