//! Counts of every request and file call, and the agent's own health, for Prometheus and OTLP.
//! docs/metrics.md lists them.

mod family;
pub mod health;
mod histogram;
pub mod otlp;
mod peers;
mod port;
mod rate_summary;
mod registry;
#[cfg(test)]
mod tests;
pub mod text;
mod usage;

pub use family::Family;
pub use peers::PeerCalls;
pub use port::MetricsServer;
pub use rate_summary::{RateSummary, rate_summaries};
pub use registry::{Drive, OldestCall, Registry, Request};
pub use usage::UsageTable;
