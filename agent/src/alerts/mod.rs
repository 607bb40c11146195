//! Live findings: diagnoses the recent history every few seconds, and tells of what opens and resolves.
//! docs/alerts.md describes them.

mod monitor;
mod notify;
mod tracker;

pub use monitor::Monitor;
pub use notify::{Notifier, Receivers};
