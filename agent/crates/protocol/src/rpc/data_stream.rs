//! Ratis's data streams, which carry a block in packets of their own format. A stream is one call,
//! because the datanode writes a packet's bytes only after later ones have come.

use borehole_model::{hop::HopKey, span::Incomplete};

use super::{
    connection::Traffic,
    frame_buffer::FrameBuffer,
    pairing::{Pairing, Steps},
};
use crate::{
    call::{Call, CallId, Outcome, Reply, Step},
    products,
    protobuf::Message,
};

const MAX_HEADER_LENGTH: usize = 4096;
/// Of a packet's data: enough for the request that opens a stream.
const MAX_KEPT: usize = 8192;
const CLOSE: u8 = 1;

#[derive(Default)]
pub struct DataStreams {
    /// Of replies, and of requests.
    directions: [FrameBuffer; 2],
    /// With the offset of the packet that closed each.
    pub calls: Pairing<Option<u64>>,
    pub is_certain: bool,
}

/// What the start of a packet says so far.
enum Start<'a> {
    Foreign,
    Needs(usize),
    /// Its header, and where its data starts.
    Whole(Message<'a>, usize),
}

/// A request has its whole length first. Then both have their header's.
fn start_of(bytes: &[u8], is_request: bool) -> Start<'_> {
    let before = if is_request { 8 } else { 0 };
    let Some(length) = bytes.get(before..).and_then(|rest| rest.first_chunk()) else {
        return Start::Needs(before + 4);
    };
    let (length, before) = (u32::from_be_bytes(*length) as usize, before + 4);
    match bytes.get(before..).and_then(|rest| rest.get(..length)) {
        _ if length > MAX_HEADER_LENGTH => Start::Foreign,
        None => Start::Needs(before + length),
        Some(header @ [0x0a, _, 0x0a, 16, ..]) => Start::Whole(Message(header), before + length),
        Some(_) => Start::Foreign,
    }
}

impl DataStreams {
    pub fn is_in_step(&self) -> bool {
        self.directions.iter().any(|it| it.is_in_step)
    }

    pub fn memory(&self) -> usize {
        self.directions.iter().map(|it| it.kept.capacity()).sum::<usize>() + self.calls.memory()
    }

    pub fn feed(&mut self, mut traffic: Traffic, steps: &mut Steps) {
        let (index, is_request) = (usize::from(traffic.is_request), traffic.is_request);
        self.directions[index].is_in_step |= traffic.starts_call
            && matches!(start_of(traffic.bytes.seen, is_request), Start::Whole(..));
        while self.directions[index].is_in_step {
            let direction = &mut self.directions[index];
            let (end, is_whole) = match start_of(&direction.kept, is_request) {
                Start::Needs(end) if direction.has_kept_all() => (end as u64, false),
                Start::Whole(header, end) => {
                    (header.at(&[1]).number(5).unwrap_or(0).saturating_add(end as u64), true)
                }
                _ => return self.lose_place(traffic, steps),
            };
            if is_whole && direction.taken == end {
                let packet = direction.finish();
                self.follow(&packet, traffic, steps);
                continue;
            }
            if traffic.bytes.is_empty() {
                return;
            }
            direction.take_until(end, MAX_KEPT, &mut traffic);
        }
    }

    fn lose_place(&mut self, traffic: Traffic, steps: &mut Steps) {
        self.directions[usize::from(traffic.is_request)] = FrameBuffer::default();
        steps.out.extend(self.is_certain.then_some(Step::LostTrack));
        self.calls.end_all(.., &Outcome::unseen(Incomplete::ResponseUnseen, traffic.time), steps);
    }

    fn follow(&mut self, packet: &FrameBuffer, traffic: Traffic, steps: &mut Steps) -> Option<()> {
        let Start::Whole(outer, data) = start_of(&packet.kept, traffic.is_request) else {
            return None;
        };
        let header = outer.at(&[1]);
        let client = header.at(&[1]).0.last_chunk().map_or(0, |tail| u32::from_be_bytes(*tail));
        let (key, offset) =
            ((client, header.number(3).unwrap_or(0)), header.number(4).unwrap_or(0));
        let opens = header.number(2).is_none();
        if traffic.is_request && opens {
            let mut command = products::stream_command(Message(&packet.kept[data..]))?;
            // A datanode passes a stream on under the same ids.
            command.id = Some(CallId::OnConnection(HopKey::of(header.at(&[1]).0, &[key.1])));
            self.is_certain = true;
            let (system, start) = (Some("ratis_stream"), packet.start);
            let call = Call { command, system, method: None, start, request_bytes: packet.taken };
            self.calls.begin(key, vec![call], None, steps);
            return Some(());
        }
        let open = self.calls.open.get_mut(&key)?;
        if traffic.is_request {
            open.more_request_bytes += packet.taken;
            open.state = open.state.or(header.at(&[6]).0.contains(&CLOSE).then_some(offset));
            return Some(());
        }
        open.response_bytes += packet.taken;
        let reply = match outer.number(3) {
            None => Reply::fault("FAILURE"),
            _ if !opens && open.state == Some(offset) => Reply::success("SUCCESS"),
            _ => return None,
        };
        self.calls.end(key, Outcome::new(reply, traffic.time), steps);
        Some(())
    }
}
