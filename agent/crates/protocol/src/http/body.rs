//! Finds where an HTTP/1.x body ends, from bytes that were mostly not copied.

use borehole_model::event::SocketCall;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// This many bytes are left.
    Sized(u64),
    Chunked(Chunk),
    UntilClose,
    /// Chunked, but a chunk's size was not seen, so the end cannot be found.
    Unframed,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunk {
    Size {
        so_far: u64,
        past_digits: bool,
    },
    Data(u64),
    /// The line break after the data, with how much of it is left.
    Break(u8),
    Trailer {
        line_is_empty: bool,
    },
}

const NEXT_CHUNK: Body = Body::Chunked(Chunk::Size { so_far: 0, past_digits: false });

/// A stretch of a stream: bytes that were copied, then some that were not.
#[derive(Clone, Copy, Debug)]
pub struct StreamSlice<'a> {
    pub seen: &'a [u8],
    pub unseen: u64,
}

impl<'a> StreamSlice<'a> {
    pub fn of(call: &SocketCall<'a>) -> Self {
        Self { seen: call.data, unseen: u64::from(call.length) - call.data.len() as u64 }
    }

    pub fn len(&self) -> u64 {
        self.seen.len() as u64 + self.unseen
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Splits off the first `most` bytes, or all if there are fewer.
    pub fn take(&mut self, most: u64) -> StreamSlice<'a> {
        let (seen, rest) = self.seen.split_at(most.min(self.seen.len() as u64) as usize);
        let unseen = (most - seen.len() as u64).min(self.unseen);
        *self = StreamSlice { seen: rest, unseen: self.unseen - unseen };
        StreamSlice { seen, unseen }
    }
}

impl Body {
    pub const CHUNKED: Self = NEXT_CHUNK;

    pub fn sized(length: u64) -> Self {
        if length == 0 { Self::Done } else { Self::Sized(length) }
    }

    /// Consumes `input` up to the body's end, passing on the payload without its framing.
    pub fn advance(&mut self, input: &mut StreamSlice, mut payload: impl FnMut(StreamSlice)) {
        let mut pass = |input: &mut StreamSlice, most: u64| {
            let taken = input.take(most);
            payload(taken);
            most - taken.len()
        };
        while !input.is_empty() {
            *self = match *self {
                Self::Done => return,
                Self::Sized(left) => Self::sized(pass(input, left)),
                Self::UntilClose | Self::Unframed => {
                    pass(input, u64::MAX);
                    *self
                }
                Self::Chunked(Chunk::Data(left)) => match pass(input, left) {
                    0 => Self::Chunked(Chunk::Break(2)),
                    left => Self::Chunked(Chunk::Data(left)),
                },
                Self::Chunked(Chunk::Break(left)) => match input.take(1).seen {
                    b"\r" | b"" if left == 2 => Self::Chunked(Chunk::Break(1)),
                    b"\n" | b"" => NEXT_CHUNK,
                    _ => Self::Unframed,
                },
                Self::Chunked(_) if input.seen.is_empty() => Self::Unframed,
                Self::Chunked(Chunk::Size { so_far, past_digits }) => {
                    size_line(so_far, past_digits, input.take(1).seen[0])
                }
                Self::Chunked(Chunk::Trailer { line_is_empty }) => match input.take(1).seen[0] {
                    b'\n' if line_is_empty => Self::Done,
                    b'\r' => *self,
                    byte => Self::Chunked(Chunk::Trailer { line_is_empty: byte == b'\n' }),
                },
            };
        }
    }
}

fn size_line(so_far: u64, past_digits: bool, byte: u8) -> Body {
    Body::Chunked(match char::from(byte).to_digit(16) {
        _ if byte == b'\n' && so_far == 0 => Chunk::Trailer { line_is_empty: true },
        _ if byte == b'\n' => Chunk::Data(so_far),
        Some(digit) if !past_digits => match so_far.checked_mul(16) {
            Some(shifted) => Chunk::Size { so_far: shifted | u64::from(digit), past_digits },
            None => return Body::Unframed,
        },
        _ => Chunk::Size { so_far, past_digits: true },
    })
}
