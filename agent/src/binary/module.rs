//! Finds `runtime.firstmoduledata`, the Go runtime's own index of its tables.

use std::ops::Range;

use super::{Image, u32_at, u64_at};

/// Marks the function table's format since Go 1.20.
const TABLE_MAGIC: u32 = 0xffff_fff1;
const WORDS: usize = 48;
const MOST_SEGMENTS: usize = 8;
const MOST_CANDIDATES: usize = 1000;

pub struct Module {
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
    pub fn find(image: &Image) -> Option<Self> {
        image.writable().take(MOST_SEGMENTS).find_map(|segment| {
            let start = segment.start.checked_next_multiple_of(8)?;
            let data = image.read(start, segment.end.checked_sub(start)?)?;
            let candidates =
                (0..data.len()).step_by(8).filter_map(|at| data.get(at..at + WORDS * 8));
            let mut candidates =
                candidates.filter(|words| looks_right(words)).take(MOST_CANDIDATES);
            candidates.find_map(|words| Self::parse(image, words))
        })
    }

    fn parse(image: &Image, words: &[u8]) -> Option<Self> {
        let word = |index: usize| u64_at(words, index * 8);
        let slice = |index| Some(word(index)?..word(index)?.checked_add(word(index + 1)?)?);
        let header = image.read(word(0)?, 16)?;
        if u32_at(&header, 0)? != TABLE_MAGIC || header[7] != 8 {
            return None;
        }
        // Go 1.27 puts a length between the two ends of the types, and two words after them.
        let (types, function_data) = match word(38)? > word(37)? {
            true => (word(37)?..word(38)?, word(40)?),
            false => (word(37)?..word(39)?, word(43)?),
        };
        Some(Self {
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
