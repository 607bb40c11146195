//! Finds servers, reads their executables, loads the kernel program and drains its events.
//! It is the only crate that uses aya.

pub mod binary;
pub mod capture;
pub mod clock;
pub mod discover;
pub mod error;
pub mod host;
pub mod resources;
