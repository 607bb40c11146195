//! Recordings: OTLP/JSON lines, as Borehole writes them and as other producers do.
//! docs/recordings.md describes the format, which every later release must read.

mod compact;
mod decompress;
mod dialects;
#[cfg(test)]
pub mod fuzz;
pub mod json;
mod lines;
pub mod notes;
mod rewrite;
#[cfg(test)]
pub mod tests;
mod write;

pub use lines::{Line, Lines, ReadError};
pub use rewrite::{Rewrite, Survey};
#[cfg(test)]
pub use write::span_lines;
pub use write::{compress, members, note_line};
