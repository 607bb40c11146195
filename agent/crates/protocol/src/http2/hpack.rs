//! Decodes header blocks (RFC 7541) when only the newest part of the dynamic table is known.
//! A library would need all of it. An index counts from the newest entry, and an encoder never
//! names one that it has evicted, so the entries seen since joining are right whatever came before.

use std::{collections::VecDeque, rc::Rc};

use httlib_huffman::DecoderSpeed;

/// The size that a table starts with, and the most that is kept. An entry past it is unknown, not wrong.
const TABLE_BYTES: (usize, usize) = (4 << 10, 16 << 10);
const ENTRY_OVERHEAD: usize = 32;
const MAX_FIELDS: usize = 1024;

/// RFC 7541, appendix A.
#[rustfmt::skip]
const STATIC_TABLE: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""), ("cache-control", ""),
    ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""), ("date", ""), ("etag", ""),
    ("expect", ""), ("expires", ""), ("from", ""), ("host", ""), ("if-match", ""), ("if-modified-since", ""),
    ("if-none-match", ""), ("if-range", ""), ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""),
    ("location", ""), ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""), ("via", ""),
    ("www-authenticate", ""),
];

/// A name and a value, or nothing where the name is not known.
type Field = Option<(Rc<str>, Rc<[u8]>)>;

#[derive(Default)]
pub struct Fields {
    pub known: Vec<(Rc<str>, Rc<[u8]>)>,
    pub has_unknown: bool,
}

impl Fields {
    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(&self.known.iter().find(|(known, _)| **known == *name)?.1).ok()
    }
}

#[derive(Default)]
pub struct Decoder {
    /// The newest first.
    table: VecDeque<Field>,
    pub memory: usize,
    announced_size: usize,
}

fn size(field: &Field) -> usize {
    ENTRY_OVERHEAD + field.as_ref().map_or(0, |(name, value)| name.len() + value.len())
}

impl Decoder {
    /// After a block that is not valid, nothing of the table is known.
    pub fn decode(&mut self, block: &[u8]) -> Option<Fields> {
        let fields = self.fields(block);
        if fields.is_none() {
            *self = Self::default();
        }
        fields
    }

    fn fields(&mut self, mut block: &[u8]) -> Option<Fields> {
        let (mut fields, input) = (Fields::default(), &mut block);
        while let Some(first) = input.first() {
            let field = match first {
                0x80.. => self.entry(integer(input, 7)?)?,
                0x40.. => {
                    let field = self.literal(input, 6)?;
                    self.insert(field.clone());
                    field
                }
                0x20.. => {
                    self.announced_size = integer(input, 5)?;
                    continue;
                }
                _ => self.literal(input, 4)?,
            };
            fields.has_unknown |= field.is_none() || fields.known.len() >= MAX_FIELDS;
            fields.known.extend(field.filter(|_| fields.known.len() < MAX_FIELDS));
        }
        Some(fields)
    }

    fn entry(&self, index: usize) -> Option<Field> {
        Some(match STATIC_TABLE.get(index.checked_sub(1)?) {
            Some((name, value)) => Some(((*name).into(), value.as_bytes().into())),
            None => self.table.get(index - 1 - STATIC_TABLE.len()).cloned().flatten(),
        })
    }

    fn literal(&self, input: &mut &[u8], bits: u32) -> Option<Field> {
        let name = match integer(input, bits)? {
            0 => Some(String::from_utf8_lossy(&string(input)?).into()),
            index => self.entry(index)?.map(|(name, _)| name),
        };
        Some(name.zip(Some(string(input)?.into())))
    }

    fn insert(&mut self, field: Field) {
        self.memory += size(&field);
        self.table.push_front(field);
        while self.memory > self.announced_size.clamp(TABLE_BYTES.0, TABLE_BYTES.1)
            && let Some(oldest) = self.table.pop_back()
        {
            self.memory -= size(&oldest);
        }
    }
}

fn integer(input: &mut &[u8], bits: u32) -> Option<usize> {
    let mask = (1 << bits) - 1;
    let start = usize::from(*input.split_off_first()?) & mask;
    if start < mask {
        return Some(start);
    }
    usize::try_from(prost::encoding::decode_varint(input).ok()?).ok()?.checked_add(start)
}

fn string(input: &mut &[u8]) -> Option<Vec<u8>> {
    let is_coded = input.first()? & 0x80 != 0;
    let length = integer(input, 7)?;
    let (bytes, mut text) = (input.split_off(..length)?, Vec::new());
    if is_coded {
        httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FiveBits).ok().map(|()| text)
    } else {
        Some(bytes.into())
    }
}
