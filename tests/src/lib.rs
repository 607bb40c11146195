//! The rig that tests, demos and benchmarks share. It starts real servers, clients and
//! collectors on loopback, and knows Borehole only as a command.

pub mod agent;
pub mod backends;
pub mod bench;
pub mod clients;
pub mod faults;
pub mod fleet;
pub mod hosts;
pub mod process;
pub mod recording;
pub mod scenarios;
pub mod servers;
pub mod service;
pub mod spans;
pub mod tools;

use std::path::Path;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("this crate is a directory of the workspace")
}
