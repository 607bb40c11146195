//! The benchmarks behind `cargo xtask bench`.

pub mod accuracy;
pub mod cycles;
pub mod faults;
pub mod hop_cost;
pub mod incidents;
pub mod overhead;
pub mod scale;
pub mod slots;
