//! Reads protocol buffers without their schema, and without holding the bulk of a large one.

use borehole_model::text::bounded;
use prost::encoding::{decode_varint, encode_varint};

use crate::http::StreamSlice;

const MAX_TEXT_LENGTH: usize = 2048;

/// A message whose end may be missing. A field that is cut gives what there is of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message<'a>(pub &'a [u8]);

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl<'a> Message<'a> {
    /// Takes a message that has its length before it.
    pub fn delimited(input: &mut &'a [u8]) -> Option<Self> {
        let length = decode_varint(input).ok()?.min(input.len() as u64);
        input.split_off(..length as usize).map(Self)
    }

    fn fields(self) -> impl Iterator<Item = (u64, Field<'a>)> {
        let mut rest = self.0;
        let next = move || {
            let tag = decode_varint(&mut rest).ok().filter(|tag| tag >> 3 != 0)?;
            let field = match tag & 7 {
                0 => Field::Number(decode_varint(&mut rest).ok()?),
                1 => Field::Bytes(rest.split_off(..8)?),
                2 => Field::Bytes(Self::delimited(&mut rest)?.0),
                5 => Field::Bytes(rest.split_off(..4)?),
                _ => return None,
            };
            Some((tag >> 3, field))
        };
        std::iter::from_fn(next).fuse()
    }

    pub fn number(self, wanted: u64) -> Option<u64> {
        self.fields().find_map(|(number, field)| match field {
            Field::Number(value) if number == wanted => Some(value),
            _ => None,
        })
    }

    /// The fields that are messages or strings, with their numbers.
    pub fn inner(self) -> impl Iterator<Item = (u64, Self)> {
        self.fields().filter_map(|(number, field)| match field {
            Field::Bytes(bytes) => Some((number, Self(bytes))),
            Field::Number(_) => None,
        })
    }

    pub fn all(self, wanted: u64) -> impl Iterator<Item = Self> {
        self.inner().filter(move |(number, _)| *number == wanted).map(|(_, inner)| inner)
    }

    pub fn get(self, wanted: u64) -> Option<Self> {
        self.all(wanted).next()
    }

    /// The message at the end of a path of field numbers. One that is absent is empty.
    pub fn at(self, path: &[u64]) -> Self {
        path.iter().fold(self, |outer, number| outer.get(*number).unwrap_or_default())
    }

    pub fn text(self, wanted: u64) -> Option<String> {
        self.get(wanted).filter(|it| !it.0.is_empty()).map(|it| bounded(it.0, MAX_TEXT_LENGTH))
    }
}

/// How much of a field is kept, while less than so much has been kept in all.
const KEPT: [(usize, u64); 2] = [(256 << 10, 16 << 10), (2 << 20, 1 << 10)];

/// Takes a message in pieces, and makes a shorter one with only the start of each long field.
#[derive(Default)]
pub struct TruncatingReader {
    kept: Vec<u8>,
    /// The tag, and the length or value, of the field that is being read.
    head: Vec<u8>,
    to_keep: u64,
    to_skip: u64,
    /// The later fields were not seen, or there was no room for them.
    pub is_cut: bool,
}

impl TruncatingReader {
    pub fn message(&self) -> Message<'_> {
        Message(&self.kept)
    }

    pub fn memory(&self) -> usize {
        self.kept.capacity()
    }

    pub fn feed(&mut self, mut bytes: StreamSlice) {
        while !bytes.is_empty() && !self.is_cut {
            if self.to_keep > 0 {
                let taken = bytes.take(self.to_keep);
                self.kept.extend(taken.seen);
                self.to_keep -= taken.len();
                self.is_cut = taken.unseen > 0;
            } else if self.to_skip > 0 {
                self.to_skip -= bytes.take(self.to_skip).len();
            } else {
                let byte = bytes.take(1).seen.first();
                self.is_cut = byte.and_then(|byte| self.read_head(*byte)).is_none();
            }
        }
    }

    fn read_head(&mut self, byte: u8) -> Option<()> {
        self.head.push(byte);
        if byte >= 0x80 {
            return (self.head.len() < 20).then_some(());
        }
        let (_, most) = KEPT.into_iter().find(|(total, _)| self.kept.len() < *total)?;
        let mut rest = &self.head[..];
        let tag = decode_varint(&mut rest).ok()?;
        let value = match (tag & 7, rest.is_empty()) {
            (0 | 2, true) => return Some(()),
            (0 | 2, false) => Some(decode_varint(&mut rest).ok()?),
            (1 | 5, _) => None,
            _ => return None,
        };
        (self.to_keep, self.to_skip) = match (tag & 7, value) {
            (2, Some(length)) => (length.min(most), length.saturating_sub(most)),
            (1, _) => (8, 0),
            (5, _) => (4, 0),
            _ => (0, 0),
        };
        encode_varint(tag, &mut self.kept);
        if let Some(value) = value {
            encode_varint(value - self.to_skip, &mut self.kept);
        }
        self.head.clear();
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{nested, number};

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn fields_after_bulk_survive_any_split(bulk in 0..60_000usize, piece in 1..5000usize, last: u64) {
            let entry = nested(4, &[&number(2, 7), &nested(3, &[&vec![b'x'; bulk]])]);
            let mut reader = TruncatingReader::default();
            for seen in [&entry[..], &entry, &number(5, last)].concat().chunks(piece) {
                reader.feed(StreamSlice { seen, unseen: 0 });
            }
            let message = reader.message();
            prop_assert_eq!(message.all(4).map(|it| it.number(2)).collect::<Vec<_>>(), [Some(7); 2]);
            prop_assert_eq!(message.number(5), Some(last));
            prop_assert!(message.0.len() < 33_000 && !reader.is_cut);
        }

        #[test]
        fn any_bytes_keep_no_more_than_came(seen in prop::collection::vec(any::<u8>(), 0..300)) {
            let mut reader = TruncatingReader::default();
            reader.feed(StreamSlice { seen: &seen, unseen: 1 << 40 });
            prop_assert!(reader.message().0.len() <= seen.len());
            prop_assert!(Message(&seen).inner().all(|(_, inner)| inner.0.len() < seen.len()));
        }
    }
}
