//! Reads recordings, finds what made their requests slow, and shows that.

pub mod analyze;
pub mod present;
