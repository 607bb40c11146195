//! Cuts one direction of a connection into frames, and finds its place again after a gap.

use crate::http::StreamSlice;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const PUSH_PROMISE: u8 = 5;
pub const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

const HEADER_SIZE: usize = 9;
const MAX_BLOCK_SIZE: usize = 66 * 1024;

#[derive(Clone, Copy, Default)]
pub struct Header {
    length: u32,
    pub kind: u8,
    flags: u8,
    pub stream: u32,
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let [a, b, c, kind, flags, stream @ ..] = *bytes.first_chunk::<HEADER_SIZE>()?;
        Some(Self {
            length: u32::from_be_bytes([0, a, b, c]),
            kind,
            flags,
            stream: u32::from_be_bytes(stream),
        })
    }

    pub fn ends_stream(self) -> bool {
        matches!(self.kind, DATA | HEADERS) && self.flags & END_STREAM != 0
    }

    /// Stricter than the protocol, so that other bytes almost never pass.
    fn is_usual(self) -> bool {
        let (is_clients, only) =
            (self.stream % 2 == 1 && self.stream >> 31 == 0, |flags: u8| self.flags & !flags == 0);
        match (self.kind, self.length) {
            (DATA, 0..=0x10_0000) => is_clients && only(END_STREAM | PADDED),
            (HEADERS, 1..=0x4000) => {
                is_clients && only(END_STREAM | END_HEADERS | PADDED | PRIORITY)
            }
            (RESET, 4) => is_clients && only(0),
            (4, 0..=60) if self.length.is_multiple_of(6) => self.stream == 0 && only(1),
            (6, 8) => self.stream == 0 && only(1),
            (8, 4) => (is_clients || self.stream == 0) && only(0),
            _ => false,
        }
    }
}

/// Whether a call's bytes start with a frame. A DATA frame's header alone is too easy to fake.
pub fn starts_frame(bytes: StreamSlice) -> bool {
    Header::parse(bytes.seen).filter(|header| header.is_usual()).is_some_and(|header| {
        let end = HEADER_SIZE + header.length as usize;
        let next = bytes.seen.get(end..).and_then(Header::parse);
        match next {
            Some(next) => next.is_usual() || next.kind == CONTINUATION,
            None => header.kind != DATA || end as u64 == bytes.len(),
        }
    })
}

/// What follows the header, if these bytes start as a DATA frame does.
pub fn first_data(bytes: &[u8]) -> Option<&[u8]> {
    Header::parse(bytes).filter(|header| header.kind == DATA && header.is_usual())?;
    Some(&bytes[HEADER_SIZE..])
}

pub enum Piece<'a> {
    /// A whole header block, with the header of the frame that began it.
    Block(Header, Vec<u8>),
    /// Some of a DATA frame's payload.
    Data(Header, StreamSlice<'a>),
    /// The end of any other frame.
    End(Header),
    /// The place in the stream is no longer known.
    Lost,
}

#[derive(Default)]
pub struct Frames {
    pub is_in_step: bool,
    header: Vec<u8>,
    /// The frame that is being read, what is left of it, and how much of that is padding.
    frame: Option<(Header, u32, u32)>,
    /// The header block that is being gathered, and where its last fragment starts.
    block: Option<(Header, Vec<u8>, usize)>,
}

impl Frames {
    pub fn memory(&self) -> usize {
        self.block.as_ref().map_or(0, |(_, bytes, _)| bytes.capacity())
    }

    pub fn has_part_of_a_head(&self) -> bool {
        self.block.is_some() || !self.header.is_empty()
    }

    /// The next piece of `bytes`, or nothing once they are used up.
    pub fn next<'a>(&mut self, bytes: &mut StreamSlice<'a>) -> Option<Piece<'a>> {
        while self.is_in_step {
            let piece = match self.frame {
                Some((header, 0, _)) => self.finish(header),
                _ if bytes.is_empty() => return None,
                Some((header, left, padding)) => self.read_payload(header, left, padding, bytes),
                None => self.read_header(bytes),
            };
            if let Some(Piece::Lost) = piece {
                *self = Self::default();
            }
            if piece.is_some() {
                return piece;
            }
        }
        None
    }

    fn read_header(&mut self, bytes: &mut StreamSlice) -> Option<Piece<'static>> {
        let taken = bytes.take((HEADER_SIZE - self.header.len()) as u64);
        if taken.unseen > 0 {
            return Some(Piece::Lost);
        }
        self.header.extend(taken.seen);
        let header = Header::parse(&self.header)?;
        self.header.clear();
        self.frame = Some((header, header.length, 0));
        match (&mut self.block, header.kind) {
            (None, HEADERS | PUSH_PROMISE) => self.block = Some((header, Vec::new(), 0)),
            (Some((first, block, start)), CONTINUATION) if first.stream == header.stream => {
                *start = block.len()
            }
            (Some(_), _) | (_, CONTINUATION) => return Some(Piece::Lost),
            _ => {}
        }
        // Extensions have numbers near the first ten. Anything else is not a frame.
        (header.kind > 0x20 || header.stream >> 31 != 0).then_some(Piece::Lost)
    }

    fn read_payload<'a>(
        &mut self,
        header: Header,
        left: u32,
        mut padding: u32,
        bytes: &mut StreamSlice<'a>,
    ) -> Option<Piece<'a>> {
        let is_pad_length =
            header.kind == DATA && header.flags & PADDED != 0 && left == header.length;
        let is_data = header.kind == DATA && !is_pad_length && left > padding;
        let taken = bytes.take(
            if is_pad_length {
                1
            } else if is_data {
                left - padding
            } else {
                left
            }
            .into(),
        );
        if is_pad_length {
            padding = taken.seen.first().map_or(0, |length| (*length).into());
        }
        self.frame = Some((header, left - taken.len() as u32, padding));
        if let Some((_, block, _)) = &mut self.block {
            if taken.unseen > 0 || block.len() + taken.seen.len() > MAX_BLOCK_SIZE {
                return Some(Piece::Lost);
            }
            block.extend(taken.seen);
        }
        is_data.then_some(Piece::Data(header, taken))
    }

    fn finish(&mut self, header: Header) -> Option<Piece<'static>> {
        self.frame = None;
        let Some((_, block, start)) = &mut self.block else { return Some(Piece::End(header)) };
        if header.kind != CONTINUATION {
            let is_padded = header.flags & PADDED != 0;
            let padding =
                block.first().filter(|_| is_padded).map_or(0, |length| usize::from(*length));
            let fields = if header.kind == PUSH_PROMISE {
                4
            } else {
                5 * usize::from(header.flags & PRIORITY != 0)
            };
            match block
                .get(*start + usize::from(is_padded) + fields..block.len().wrapping_sub(padding))
            {
                Some(fragment) => *block = fragment.to_vec(),
                None => return Some(Piece::Lost),
            }
        }
        self.block
            .take_if(|_| header.flags & END_HEADERS != 0)
            .map(|(first, block, _)| Piece::Block(first, block))
    }
}
