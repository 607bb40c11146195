//! The types that the stages of the agent share: events, spans, profiles and loss counters.
//! It depends on no other stage.

pub mod bounded_map;
pub mod domains;
pub mod event;
pub mod hadoop_xml;
pub mod hop;
pub mod humanize;
pub mod live_finding;
pub mod loss;
mod named_enum;
pub mod operations;
pub mod outline;
pub mod profile;
pub mod request_row;
pub mod sampling;
pub mod server;
pub mod span;
pub mod stats;
pub mod syscalls;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
pub mod time;
pub mod trace_type;
pub mod usage;
