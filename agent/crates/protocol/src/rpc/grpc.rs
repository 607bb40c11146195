//! gRPC: messages in the streams of HTTP/2. On a connection that was joined midway no stream's
//! method is known, so its messages are told by their shape.

use std::collections::BTreeMap;

use borehole_model::{hop::HopKey, span::Incomplete, text::bounded, time::KernelTime};

use super::{
    connection::Traffic,
    pairing::{Answer, Pairing, Steps, on_stream},
};
use crate::{
    call::{Call, CallId, Command, Outcome, Reply, Step},
    http::StreamSlice,
    http2::{
        PREFACE,
        frames::{self, Frames, HEADERS, Header, Piece, RESET},
        hpack::{Decoder, Fields},
    },
    products::Service,
    protobuf::{Message, TruncatingReader},
};

pub const GRPC_SYSTEM: &str = "grpc";
/// A byte that says whether the message is compressed, and its length.
const PREFIX: usize = 5;
const MAX_STREAMS: usize = 4096;
const MAX_PATH_LENGTH: usize = 256;
pub const STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

#[derive(Default)]
struct Direction {
    frames: Frames,
    decoder: Decoder,
    is_inside_frame: bool,
}

/// The message that is being read in one direction of a stream.
#[derive(Default)]
struct Reading {
    prefix: Vec<u8>,
    left: u64,
    reader: TruncatingReader,
    start: KernelTime,
}

#[derive(Default)]
struct Stream {
    method: Option<String>,
    /// Its messages are not understood, so all of it is one call.
    is_one_call: bool,
    /// Of replies, and of requests. Absent while the place is unknown.
    readings: [Option<Reading>; 2],
    requests: u64,
    has_all_requests: bool,
}

pub struct Awaited {
    service: Option<Service>,
    /// The call lasts until replies of this size have come.
    bytes: u64,
}

impl Awaited {
    const WHOLE_STREAM: Self = Self { service: None, bytes: u64::MAX };
}

#[derive(Default)]
pub struct Grpc {
    directions: [Direction; 2],
    streams: BTreeMap<u32, Stream>,
    pub calls: Pairing<Awaited>,
    pub is_certain: bool,
}

fn starts_message(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0..=0x1f, _, _, _, message @ ..] if Service::may_start(Message(message)))
}

impl Reading {
    fn length(&self) -> u64 {
        self.prefix[1..].iter().fold(0, |length, byte| length << 8 | u64::from(*byte))
    }

    /// The next whole message, or an error if the place is lost.
    fn next(&mut self, bytes: &mut StreamSlice, time: KernelTime) -> Result<Option<Self>, ()> {
        if self.prefix.is_empty() {
            self.start = time;
        }
        if self.prefix.len() < PREFIX {
            let piece = bytes.take((PREFIX - self.prefix.len()) as u64);
            self.prefix.extend(piece.seen);
            match (&self.prefix[..], piece.unseen) {
                ([2..=0xff, ..], _) | (_, 1..) => return Err(()),
                (prefix, _) if prefix.len() < PREFIX => return Ok(None),
                _ => (self.left, self.reader.is_cut) = (self.length(), self.prefix[0] == 1),
            }
        }
        let piece = bytes.take(self.left);
        self.left -= piece.len();
        self.reader.feed(piece);
        Ok((self.left == 0).then(|| std::mem::take(self)))
    }
}

impl Grpc {
    pub fn is_in_step(&self) -> bool {
        self.directions.iter().any(|it| it.frames.is_in_step)
    }

    pub fn memory(&self) -> usize {
        let tables = self.directions.iter().map(|it| it.frames.memory() + it.decoder.memory);
        let readings = self.streams.values().flat_map(|stream| stream.readings.iter().flatten());
        tables.chain(readings.map(|it| size_of::<Stream>() + it.reader.memory())).sum::<usize>()
            + self.calls.memory()
    }

    pub fn feed(&mut self, mut traffic: Traffic, steps: &mut Steps) {
        let index = usize::from(traffic.is_request);
        let frames = &mut self.directions[index].frames;
        if !frames.is_in_step && traffic.starts_call {
            if traffic.bytes.seen.starts_with(PREFACE) {
                traffic.bytes.take(PREFACE.len() as u64);
                frames.is_in_step = true;
            }
            frames.is_in_step |= frames::starts_frame(traffic.bytes)
                || frames::first_data(traffic.bytes.seen).is_some_and(starts_message);
        }
        while let Some(piece) = self.directions[index].frames.next(&mut traffic.bytes) {
            let is_data = matches!(piece, Piece::Data(..));
            let starts_frame =
                !std::mem::replace(&mut self.directions[index].is_inside_frame, is_data);
            match piece {
                Piece::Lost => self.lose_place(traffic, steps),
                Piece::Data(header, bytes) => {
                    _ = self.data(header.stream, Traffic { bytes, ..traffic }, starts_frame, steps)
                }
                Piece::End(header) => self.frame_ended(header, None, traffic, steps),
                Piece::Block(header, block) => {
                    match self.directions[index].decoder.decode(&block) {
                        Some(fields) => {
                            if traffic.is_request && header.kind == HEADERS {
                                self.open(header.stream, &fields, traffic.time, steps);
                            }
                            self.frame_ended(header, Some(&fields), traffic, steps);
                        }
                        None => self.lose_place(traffic, steps),
                    }
                }
            }
        }
    }

    fn lose_place(&mut self, traffic: Traffic, steps: &mut Steps) {
        let index = usize::from(traffic.is_request);
        self.directions[index] = Direction::default();
        self.streams.values_mut().for_each(|stream| stream.readings[index] = None);
        steps.out.extend(self.is_certain.then_some(Step::LostTrack));
        if !traffic.is_request {
            self.calls.end_all(
                ..,
                &Outcome::unseen(Incomplete::ResponseUnseen, traffic.time),
                steps,
            );
        }
        self.streams.retain(|_, stream| stream.readings.iter().any(Option::is_some));
    }

    fn stream(&mut self, id: u32, steps: &mut Steps) -> Option<&mut Stream> {
        if self.streams.len() >= MAX_STREAMS && !self.streams.contains_key(&id) {
            // The oldest are the long-lived ones, so one from the middle is most likely dead.
            let middle = *self.streams.keys().nth(MAX_STREAMS / 2)?;
            self.streams.remove(&middle);
            steps.out.push(Step::LostTrack);
        }
        Some(self.streams.entry(id).or_default())
    }

    fn open(
        &mut self,
        id: u32,
        fields: &Fields,
        start: KernelTime,
        steps: &mut Steps,
    ) -> Option<()> {
        let is_grpc = fields.text("content-type").map(|kind| kind.starts_with("application/grpc"));
        is_grpc.unwrap_or(fields.has_unknown).then_some(())?;
        self.is_certain |= is_grpc.is_some();
        let path = fields.text(":path").map(|path| path.trim_start_matches('/'));
        let method = path.map(|path| bounded(path.as_bytes(), MAX_PATH_LENGTH));
        let stream = self.stream(id, steps)?;
        stream.readings.iter_mut().for_each(|reading| _ = reading.get_or_insert_default());
        stream.method = method.clone();
        let whole =
            method.as_deref().filter(|it| is_grpc.is_some() && Service::of_grpc(it).is_none())?;
        stream.is_one_call = true;
        let family = if whole.starts_with("ratis.") { "ratis" } else { "grpc" };
        let (first, rest) = whole.rsplit('/').next()?.split_at_checked(1)?;
        let command = Command {
            name: format!("{family}.{}{rest}", first.to_ascii_uppercase()).into(),
            is_routine: whole.starts_with("opentelemetry.") || whole.starts_with("grpc.health."),
            is_stream: true,
            id: Some(CallId::OnConnection(HopKey::of(whole.as_bytes(), &[id.into()]))),
            ..Command::default()
        };
        let call = Call { command, system: Some(GRPC_SYSTEM), method, start, request_bytes: 0 };
        self.calls.begin((id, 0), vec![call], Awaited::WHOLE_STREAM, steps);
        Some(())
    }

    fn data(
        &mut self,
        id: u32,
        mut traffic: Traffic,
        starts_frame: bool,
        steps: &mut Steps,
    ) -> Option<()> {
        let index = usize::from(traffic.is_request);
        if starts_frame && starts_message(traffic.bytes.seen) {
            self.stream(id, steps)?.readings[index].get_or_insert_default();
        }
        while !traffic.bytes.is_empty() {
            let stream = self.streams.get_mut(&id)?;
            if stream.is_one_call {
                let open = self.calls.open.get_mut(&(id, 0))?;
                *if traffic.is_request {
                    &mut open.more_request_bytes
                } else {
                    &mut open.response_bytes
                } += traffic.bytes.len();
                break;
            }
            let reading = &mut stream.readings[index];
            match reading.as_mut()?.next(&mut traffic.bytes, traffic.time) {
                Ok(None) => {}
                Ok(Some(whole)) if traffic.is_request => _ = self.request(id, &whole, steps),
                Ok(Some(whole)) => {
                    let (message, length) = (whole.reader.message().0.into(), whole.length());
                    let Traffic { time, task, .. } = traffic;
                    self.answer(Answer { stream: id, message, length, time, task }, steps);
                }
                Err(()) => {
                    *reading = None;
                    steps.out.extend(self.is_certain.then_some(Step::LostTrack));
                }
            }
        }
        Some(())
    }

    fn request(&mut self, id: u32, whole: &Reading, steps: &mut Steps) -> Option<()> {
        let (stream, message) = (self.streams.get_mut(&id)?, whole.reader.message());
        let named = stream.method.as_deref().and_then(Service::of_grpc);
        steps.out.extend((whole.reader.is_cut && self.is_certain).then_some(Step::LostTrack));
        let service = named.or_else(|| Service::of_shape(message))?;
        self.is_certain = true;
        stream.requests += 1;
        let mut commands = service.commands(message);
        for (index, command) in (0..).zip(&mut commands) {
            let about = [command.block, command.offset].map(Option::unwrap_or_default);
            let place = HopKey::of(command.name.as_bytes(), &[id.into(), about[0], about[1]]);
            let own = service.request_key(message, index).map(CallId::Global);
            command.id = own.or(Some(CallId::OnConnection(place)));
        }
        let is_streamed = |command: &&Command| command.is_stream;
        let bytes = commands.first().filter(is_streamed).and_then(|it| it.size).unwrap_or(0);
        stream.is_one_call = service.has_one_call_per_stream();
        let (key, awaited) = match stream.is_one_call {
            true => ((id, 0), Awaited::WHOLE_STREAM),
            false => (
                (id, service.request_id(message).unwrap_or(stream.requests)),
                Awaited { service: Some(service), bytes },
            ),
        };
        let request_bytes = whole.length() / commands.len().max(1) as u64;
        let call = |command| Call {
            command,
            system: Some(GRPC_SYSTEM),
            method: stream.method.clone(),
            start: whole.start,
            request_bytes,
        };
        let calls = commands.into_iter().map(call).collect();
        for answer in self.calls.begin(key, calls, awaited, steps) {
            self.answer(answer, steps);
        }
        Some(())
    }

    fn answer(&mut self, answer: Answer, steps: &mut Steps) {
        let message = Message(&answer.message);
        let oldest = self.calls.open.range(on_stream(answer.stream)).next();
        let found = oldest.and_then(|(oldest, open)| {
            let service = open.state.service?;
            let id = service.reply_id(message).unwrap_or(oldest.1);
            Some((service, (answer.stream, id)))
        });
        let Some((service, key, open)) =
            found.and_then(|(service, key)| Some((service, key, self.calls.open.get_mut(&key)?)))
        else {
            return self.calls.hold(answer, steps);
        };
        open.response_bytes += answer.length;
        let reply = service.reply(message);
        if open.response_bytes >= open.state.bytes || reply.is_refusal {
            self.calls.end(key, Outcome::new(reply, answer.time), steps);
        }
    }

    fn frame_ended(
        &mut self,
        header: Header,
        fields: Option<&Fields>,
        traffic: Traffic,
        steps: &mut Steps,
    ) {
        let (id, time) = (header.stream, traffic.time);
        let outcome = match (header.kind, header.ends_stream(), traffic.is_request) {
            (RESET, ..) => Outcome::new(Reply::fault(STATUSES[1]), time),
            (_, true, false) => {
                let code =
                    fields.and_then(|fields| fields.text("grpc-status")?.parse::<usize>().ok());
                match code.map(|code| (code, *STATUSES.get(code).unwrap_or(&STATUSES[2]))) {
                    Some((0, ok)) => Outcome::new(Reply::success(ok), time),
                    Some((_, status)) => Outcome::new(Reply::fault(status), time),
                    None => Outcome::unseen(Incomplete::HeaderTableUnknown, time),
                }
            }
            (_, ends, _) => {
                // Its end may have been reported already, with an early reply.
                let Some(stream) = self.streams.get_mut(&id) else { return };
                stream.has_all_requests |= ends;
                if stream.has_all_requests && self.calls.open.range(on_stream(id)).next().is_none()
                {
                    self.streams.remove(&id);
                }
                return;
            }
        };
        self.calls.end_all(on_stream(id), &outcome, steps);
        // A request that is still being reported has not been matched with its early reply yet.
        let is_asking =
            |stream: &Stream| stream.readings[1].as_ref().is_some_and(|it| !it.prefix.is_empty());
        if header.kind == RESET || !self.streams.get(&id).is_some_and(is_asking) {
            self.streams.remove(&id);
        }
    }
}
