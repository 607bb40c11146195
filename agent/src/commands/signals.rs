//! Turns signals into flags that loops poll.

use std::{
    io,
    sync::{Arc, atomic::AtomicBool},
};

pub use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// Set whenever one of `signals` arrives.
pub fn flag(signals: &[i32]) -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in signals {
        signal_hook::flag::register(*signal, flag.clone())?;
    }
    Ok(flag)
}
