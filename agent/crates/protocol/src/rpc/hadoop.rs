//! Hadoop RPC: frames with a length before them, whose replies name the call that they answer.

use borehole_model::{hop::HopKey, span::Incomplete, time::KernelTime};

use super::{
    connection::Traffic,
    encrypted::EncryptedTraffic,
    frame_buffer::FrameBuffer,
    pairing::{Answer, Pairing, Steps},
};
use crate::{
    CorrelationKey,
    call::{Call, CallId, Command, Outcome, Reply, Step},
    products::Service,
    protobuf::Message,
    trace_context,
};

const SYSTEM: &str = "hadoop_rpc";
const PREAMBLE: (&[u8], usize) = (b"hrpc\x09", 7);
const PREFIX: usize = 4;
const MAX_FRAME_LENGTH: u32 = 512 << 20;
const MAX_KEPT: usize = 64 << 10;
/// Enough of a frame's start to tell that it is one.
const SIGNS: usize = 32;
const CONTEXT_CALL: i32 = -3;
const SASL_CALL: i32 = -33;
const SASL_WRAP: u64 = 5;
/// Parts of the names of exceptions that a healthy server answers with.
const CALLERS_BUSINESS: [&str; 6] =
    ["AccessControl", "AlreadyExists", "NotEmpty", "NotFound", "NotLeader", "Standby"];
/// The same for those after which a client tries again.
const RETRIED: [&str; 4] = ["LeaderNotReady", "NotLeader", "Retriable", "Standby"];

#[derive(Default)]
pub struct Hadoop {
    /// Of replies, and of requests.
    directions: [FrameBuffer; 2],
    pub calls: Pairing<Option<Service>>,
    pub is_certain: bool,
    /// The user or the Kerberos principal that the client named when it connected.
    user: Option<String>,
}

fn frame_length(start: &[u8]) -> Option<u64> {
    let length = u32::from_be_bytes(*start.first_chunk()?);
    (1..=MAX_FRAME_LENGTH).contains(&length).then_some(u64::from(length) + PREFIX as u64)
}

/// Whether a frame starts here, with a header of the kind that this direction has.
fn starts_frame(start: &[u8], is_request: bool) -> bool {
    let header = frame_length(start).and_then(|_| Message::delimited(&mut &start[PREFIX..]));
    header.is_some_and(|header| match is_request {
        true => matches!(header.0, [0x08, 2, 0x10, 0, 0x18, ..]),
        false => {
            header.0.starts_with(&[0x08])
                && header.number(2).is_some_and(|status| status <= 2)
                && (header.number(3) == Some(9)
                    || header.number(1) == Some(SASL_CALL as u32 as u64))
        }
    })
}

/// Out of step, all that is kept is a length that was read by itself, as the server does.
fn seek(direction: &mut FrameBuffer, traffic: &mut Traffic) {
    let (seen, carried) = (traffic.bytes.seen, std::mem::take(&mut direction.kept));
    if !traffic.starts_call {
        return;
    }
    let start = [&carried, &seen[..seen.len().min(SIGNS)]].concat();
    if traffic.is_request && start.starts_with(PREAMBLE.0) {
        traffic.bytes.take((PREAMBLE.1 - carried.len()) as u64);
        direction.is_in_step = true;
    } else if starts_frame(&start, traffic.is_request) {
        (direction.is_in_step, direction.taken, direction.kept) =
            (true, carried.len() as u64, carried);
    } else if traffic.bytes.len() == PREFIX as u64 {
        (direction.kept, direction.start) = (seen.into(), traffic.time);
    } else {
        direction.is_in_step = starts_frame(seen, traffic.is_request);
    }
}

/// The next whole frame, or an error if the place is lost.
fn next_frame(
    direction: &mut FrameBuffer,
    traffic: &mut Traffic,
) -> Result<Option<FrameBuffer>, ()> {
    while !traffic.bytes.is_empty() {
        let has_length = direction.taken >= PREFIX as u64;
        let end = if has_length { frame_length(&direction.kept).ok_or(())? } else { PREFIX as u64 };
        direction.take_until(end, MAX_KEPT, traffic);
        if has_length && direction.taken == end {
            return Ok(Some(direction.finish()));
        }
    }
    Ok(None)
}

impl Hadoop {
    pub fn is_in_step(&self) -> bool {
        self.directions.iter().any(|it| it.is_in_step)
    }

    pub fn memory(&self) -> usize {
        self.directions.iter().map(|it| it.kept.capacity()).sum::<usize>() + self.calls.memory()
    }

    pub fn feed(
        &mut self,
        mut traffic: Traffic,
        encrypted: &mut EncryptedTraffic,
        steps: &mut Steps,
    ) {
        let index = usize::from(traffic.is_request);
        if !self.directions[index].is_in_step {
            seek(&mut self.directions[index], &mut traffic);
        }
        while self.directions[index].is_in_step {
            let understood = match next_frame(&mut self.directions[index], &mut traffic) {
                Ok(None) => return,
                Ok(Some(frame)) => self.follow(frame, traffic, encrypted, steps),
                Err(()) => None,
            };
            if understood.is_none() {
                self.directions[index] = FrameBuffer::default();
                steps.out.extend(self.is_certain.then_some(Step::LostTrack));
                if !traffic.is_request {
                    self.calls.end_all(
                        ..,
                        &Outcome::unseen(Incomplete::ResponseUnseen, traffic.time),
                        steps,
                    );
                }
            }
        }
    }

    fn follow(
        &mut self,
        FrameBuffer { kept: frame, taken: length, start, .. }: FrameBuffer,
        Traffic { is_request, time, task, .. }: Traffic,
        encrypted: &mut EncryptedTraffic,
        steps: &mut Steps,
    ) -> Option<()> {
        let mut rest = &frame[PREFIX..];
        let header = Message::delimited(&mut rest)?;
        let id = match is_request {
            true => header.number(3).map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))?,
            false => header.number(2).and(header.number(1))? as i32,
        };
        self.is_certain |= is_request;
        match id {
            SASL_CALL if Message::delimited(&mut rest)?.number(2) == Some(SASL_WRAP) => {
                encrypted.count(Some(SYSTEM), is_request, length, time, steps)
            }
            CONTEXT_CALL => {
                self.user = Message::delimited(&mut rest).and_then(|it| it.at(&[2]).text(1))
            }
            ..0 => {}
            _ if is_request => {
                let (mut call, service) = Self::call(header, id as u64, rest, length, start);
                call.command.user = call.command.user.or_else(|| self.user.clone());
                for answer in self.calls.begin((0, id as u64), vec![call], service, steps) {
                    self.answer(answer, steps);
                }
            }
            _ => self.answer(Answer { stream: 0, message: frame, length, time, task }, steps),
        }
        Some(())
    }

    fn call(
        header: Message,
        id: u64,
        mut rest: &[u8],
        length: u64,
        start: KernelTime,
    ) -> (Call, Option<Service>) {
        let [names, payload] = [(); 2].map(|()| Message::delimited(&mut rest).unwrap_or_default());
        let (protocol, method) =
            (names.text(2).unwrap_or_default(), names.text(1).unwrap_or_default());
        let service = Service::of_hadoop(&protocol);
        let mut command = match service {
            Some(service) => service.command(payload, id),
            None => {
                let family = if protocol.contains(".hdfs.") { "hdfs" } else { "hadoop" };
                Command {
                    name: format!("{family}.{method}").into(),
                    is_routine: ["heartbeat", "renewlease", "monitorhealth", "getservicestatus"]
                        .iter()
                        .any(|word| method.to_ascii_lowercase().ends_with(word)),
                    ..Command::default()
                }
            }
        };
        command.caller = command.caller.or_else(|| trace_context::of_hadoop(header.get(6)?));
        let attempt = [id, header.number(5).unwrap_or(0)];
        command.id = header.get(4).map(|client| CallId::Global(HopKey::of(client.0, &attempt)));
        command.continues = header.get(4).map(|client| CorrelationKey::of((client.0, id)));
        let method = Some(format!("{protocol}/{method}"));
        (Call { command, system: Some(SYSTEM), method, start, request_bytes: length }, service)
    }

    fn answer(&mut self, answer: Answer, steps: &mut Steps) {
        let mut rest = &answer.message[PREFIX..];
        let [header, payload] = [(); 2].map(|()| Message::delimited(&mut rest).unwrap_or_default());
        let key = (0, header.number(1).unwrap_or_default());
        let Some(open) = self.calls.open.get_mut(&key) else {
            return self.calls.hold(answer, steps);
        };
        open.response_bytes = answer.length;
        let reply = match (header.number(2), open.state) {
            (Some(0), Some(service)) => service.reply(payload),
            (Some(0), None) => Reply::success("SUCCESS"),
            _ => {
                let class = header.text(4).unwrap_or_else(|| "ERROR".into());
                Reply {
                    is_fault: !CALLERS_BUSINESS.iter().any(|it| class.contains(it)),
                    is_retried: RETRIED.iter().any(|it| class.contains(it)),
                    ..Reply::fault(class)
                }
            }
        };
        let outcome = Outcome { task: Some(answer.task), ..Outcome::new(reply, answer.time) };
        self.calls.end(key, outcome, steps);
    }
}
