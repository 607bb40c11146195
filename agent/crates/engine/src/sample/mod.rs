//! Decides what of a trace each target gets, and in what form. It does no I/O.

mod adaptive_rate;
mod filter;
mod policy;
mod proxies;
mod prune;
mod redact;
mod rows;
mod sampler;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod totals;

pub use adaptive_rate::{AdaptiveRate, CpuBudget};
pub use filter::{Filter, Network};
pub use policy::{depth_for, kernel_policy, pre_filter};
pub use proxies::{ProxyDetector, client_of, see_through};
pub use redact::Redaction;
pub use rows::row_of;
pub use sampler::{Sampled, Sampler, TokenBucket};
pub use totals::{RequestTotals, ServerTotals};
