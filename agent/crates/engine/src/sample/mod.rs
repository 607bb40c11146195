//! Decides what of a trace each target gets, and in what form. It does no I/O.

mod filter;
mod governor;
mod policy;
mod proxies;
mod prune;
mod redact;
mod selection;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

pub use filter::{Filter, Network};
pub use governor::{CpuBudget, Governor};
pub use policy::{depth_for, interest, kernel_policy};
pub use redact::Redaction;
pub use selection::{Allowance, Choice, Selection};
