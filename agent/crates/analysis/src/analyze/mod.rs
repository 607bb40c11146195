//! Reads recordings, sums them up, and says what made their requests slow.
//! It knows span types and attributes, and nothing of how results are shown.

mod activity;
pub mod compare;
mod critical_path;
mod delays;
pub mod drives;
pub mod estimate;
pub mod filter;
pub mod findings;
pub mod groups;
mod index;
mod labels;
mod latencies;
mod links;
pub mod load;
mod loads;
pub mod overview;
mod stalls;
pub mod store;
#[cfg(test)]
mod tests;
pub mod time_spent;
pub mod tree;
mod weights;

pub use critical_path::critical_path;
pub use index::{Analysis, Unit, count_of};
