//! The running agent's history: the sink of the target that has `history`. Capture only fills a
//! bounded inbox. One thread encodes it, and another writes, so a sick disk stalls neither capture
//! nor the live findings. The `borehole-history` crate has the files.

mod disk;
mod encoder;
mod placement;
mod recent;
mod sink;
mod target;

pub use disk::Disk;
use sink::HistoryConfig;
pub use sink::HistorySink;
pub use target::HistoryTarget;
