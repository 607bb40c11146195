//! The benchmarks behind `cargo xtask bench`.

pub mod accuracy;
pub mod alerts;
pub mod cycles;
pub mod faults;
pub mod history_rows;
pub mod hop_cost;
pub mod incidents;
pub mod overhead;
pub mod scale;
pub mod slots;
