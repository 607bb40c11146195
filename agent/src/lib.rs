//! Borehole's command line and its running agent. The stages are the crates in `agent/crates`;
//! docs/architecture.md is the map.
//!
//! The interface is the command line. This crate's only public item is [`main`].

// libFuzzer brings its own.
#![cfg_attr(all(test, fuzzing), no_main)]

mod alerts;
mod cli;
mod config;
#[cfg(test)]
mod contract;
mod control;
mod daemon;
#[cfg(test)]
mod fuzz;
mod history;
mod kubernetes;
mod metrics;
mod peer;
mod peer_secret;
mod query;
#[cfg(test)]
mod reference;
mod signals;
mod sinks;
mod tap;
mod top;

pub use cli::main;
