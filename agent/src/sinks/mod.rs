//! Where a target's traces go, other than to a collector. Each sink has a thread and a bounded
//! queue of its own, so a slow one costs only its own spans.

mod flight;
mod flight_files;
mod outbox;
mod recorder;
mod stats;
mod tap;
pub mod terminal;

pub use flight::{FlightConfig, FlightRecorder};
pub use flight_files::DumpDirectory;
pub use outbox::SinkBuffer;
pub use recorder::{FLUSH_PERIOD, FLUSH_SPANS, Full, Recorder, Tally, file_name, first_note, note};
pub use stats::{ServerAttributes, StatsNote, StatsWriter};
pub use tap::RemoteSink;
