//! The running agent. Its loop takes events from the probes, through the engine, to the sinks.

pub mod agent;
pub mod deep_tier;
mod hung_calls;
pub mod in_flight;
mod intake;
mod joining;
pub mod manager;
mod meters;
pub mod notices;
mod pipeline;
mod scanner;
pub mod servers;
mod sink;
mod stats;
mod taps;
pub mod targets;
mod throttle;
pub mod trace;
