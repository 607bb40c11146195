//! Recordings: OTLP/JSON lines, as Borehole writes them and as other producers do.
//! docs/recordings.md describes the format, which every later release must read.

mod compact;
mod decompress;
mod dialects;
pub mod json;
mod lines;
pub mod notes;
mod rewrite;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod traces;
mod write;

pub use lines::{Line, Lines, ReadError};
pub use rewrite::{Rewrite, Survey};
pub use traces::traces_in;
pub use write::{compress, members, note_line, span_lines};
