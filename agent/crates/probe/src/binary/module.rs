//! Finds `runtime.firstmoduledata`, the Go runtime's own index of its tables.

use std::ops::Range;

use super::{BinaryError, Image, u32_at, u64_at};

/// Every Go program since 1.13 has this in its data.
pub const BUILD_INFO_MAGIC: &[u8] = b"\xff Go buildinf:";
const WORDS: usize = 48;
const MAX_SEGMENTS: usize = 8;
const MAX_CANDIDATES: usize = 1000;

/// The sizes and offsets in the runtime's tables that differ between releases of Go.
pub struct TableFormat {
    magic: u32,
    /// The size of `_func`. Its last byte is `nfuncdata`, and the offsets of its tables follow it.
    pub function_size: usize,
    /// The size of `inlinedCall`.
    pub call_size: usize,
    /// In `inlinedCall`: the callee's name, which the address of the call follows.
    pub call_name: usize,
    /// The index of the word `types` in `moduledata`.
    types_word: usize,
}

const FORMATS: [TableFormat; 2] = [
    // Go 1.18 and 1.19.
    TableFormat {
        magic: 0xffff_fff0,
        function_size: 40,
        call_size: 20,
        call_name: 12,
        types_word: 35,
    },
    // Go 1.20 and later.
    TableFormat {
        magic: 0xffff_fff1,
        function_size: 44,
        call_size: 16,
        call_name: 4,
        types_word: 37,
    },
];

pub struct Module {
    pub format: &'static TableFormat,
    pub names: Range<u64>,
    pub value_tables: Range<u64>,
    pub functions: Range<u64>,
    pub function_count: usize,
    /// What function entries are relative to. It is not always the start of `.text`.
    pub text: u64,
    pub types: Range<u64>,
    /// What inlining trees are relative to.
    pub function_data: u64,
    /// The size of the smallest instruction.
    pub quantum: u32,
}

impl Module {
    pub fn find(image: &Image) -> Result<Self, BinaryError> {
        let mut is_go = false;
        let module = image.writable().take(MAX_SEGMENTS).find_map(|segment| {
            let start = segment.start.checked_next_multiple_of(8)?;
            let data = image.read(start, segment.end.checked_sub(start)?)?;
            is_go |= memchr::memmem::find(&data, BUILD_INFO_MAGIC).is_some();
            let candidates =
                (0..data.len()).step_by(8).filter_map(|at| data.get(at..at + WORDS * 8));
            let mut candidates = candidates.filter(|words| looks_right(words)).take(MAX_CANDIDATES);
            candidates.find_map(|words| Self::parse(image, words))
        });
        module.ok_or(if is_go { BinaryError::UnsupportedGo } else { BinaryError::NotGo })
    }

    fn parse(image: &Image, words: &[u8]) -> Option<Self> {
        let word = |index: usize| u64_at(words, index * 8);
        let slice = |index| Some(word(index)?..word(index)?.checked_add(word(index + 1)?)?);
        let header = image.read(word(0)?, 16)?;
        let magic = u32_at(&header, 0).filter(|_| header[7] == 8)?;
        let format = FORMATS.iter().find(|format| format.magic == magic)?;
        let at = format.types_word;
        // Go 1.27 puts a length between the two ends of the types, and two words after them.
        let (types, function_data) = match word(at + 1)? > word(at)? {
            true => (word(at)?..word(at + 1)?, word(at + 3)?),
            false => (word(at)?..word(at + 2)?, word(at + 6)?),
        };
        Some(Self {
            format,
            names: slice(1)?,
            value_tables: slice(10)?,
            functions: slice(13)?,
            function_count: usize::try_from(u64_at(&header, 8)?).ok()?,
            text: word(22)?,
            types,
            function_data,
            quantum: header[6].into(),
        })
    }
}

/// It starts with a pointer to the table's header, then a full slice that lies just behind that.
fn looks_right(words: &[u8]) -> bool {
    let word = |index: usize| u64_at(words, index * 8).unwrap_or(0);
    (64..=128).contains(&word(1).wrapping_sub(word(0))) && word(2) != 0 && word(2) == word(3)
}
