//! Counts of every request and file call, and the agent's own health, for Prometheus and OTLP.
//! docs/metrics.md lists them.

mod family;
pub mod health;
mod histogram;
mod ledger;
pub mod otlp;
mod pace;
mod port;
#[cfg(test)]
mod tests;
pub mod text;

pub use family::Family;
pub use ledger::{Drive, Ledger, Request};
pub use pace::{Pace, paces};
pub use port::Port;
