//! The directory in which an agent keeps its requests, traces, statistics and findings.
//! docs/history.md describes the format, which every later release must read.
//!
//! It reads no clock, and does not look inside the recordings that it stores.

mod blocks;
mod columns;
mod error;
mod journal;
mod layout;
mod minutes;
mod reader;
mod retention;
#[cfg(test)]
mod tests;
mod writer;

pub use error::HistoryError;
pub use journal::append_row;
pub use layout::{Class, Kind};
pub use minutes::MinuteTotals;
pub use reader::{Detail, History, Rows};
pub use writer::{Limits, Writer};
