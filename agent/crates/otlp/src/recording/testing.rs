//! Recordings for tests.

use std::io::Cursor;

use super::Lines;

/// A recording that the first release of format 1 wrote.
pub const FORMAT_1: &[u8] = include_bytes!("format-1.jsonl.gz");

pub fn lines_of(bytes: Vec<u8>) -> Lines {
    Lines::new("file".as_ref(), Cursor::new(bytes)).unwrap()
}
