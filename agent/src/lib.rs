//! Borehole's agent. Data moves one way through its stages:
//! `discover` → `capture` → `protocol` → `assemble` → `sample` → `export`.
//! Recordings go through `recording` → `analyze` → `present`.
//!
//! The interface is the command line. This crate's only public item is [`main`].

// libFuzzer brings its own.
#![cfg_attr(all(test, fuzzing), no_main)]

mod analyze;
mod assemble;
mod binary;
mod bounded_map;
mod capture;
mod commands;
mod config;
#[cfg(test)]
mod contract;
mod control;
mod discover;
mod export;
mod figures;
#[cfg(test)]
mod fuzz;
mod hadoop_xml;
mod hop;
mod in_flight;
mod join;
mod kubernetes;
mod loss;
mod metrics;
mod peer;
mod present;
mod profile;
mod protocol;
mod recording;
mod sample;
mod span;
mod span_label;
mod text;
mod trace_type;

pub use commands::main;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
