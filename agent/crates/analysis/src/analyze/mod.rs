//! Reads recordings, sums them up, and says what made their requests slow.
//! It knows span types and attributes, and nothing of how results are shown.

mod activity;
mod breakdown;
pub mod compare;
mod contrast;
mod critical_path;
mod detail;
pub mod drives;
pub mod estimate;
pub mod filter;
pub mod findings;
pub mod groups;
mod hardware;
pub mod heat_map;
mod hosts;
mod index;
mod labels;
mod latencies;
mod links;
pub mod load;
mod loads;
mod mean;
pub mod overview;
mod readings;
pub mod region;
mod request_log;
mod stalls;
pub mod store;
#[cfg(test)]
mod tests;
mod time_set;
pub mod time_spent;
pub mod tree;
mod usage;
mod weights;

pub use critical_path::critical_path;
pub use index::{Analysis, Unit, count_of};
