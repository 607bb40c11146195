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

/// Set when a command that has nothing to reload is to flush and exit.
pub fn stop_or_hangup() -> io::Result<Arc<AtomicBool>> {
    // `nohup` asks for a hangup to be ignored, and a handler would undo that.
    flag(if is_ignored(SIGHUP) { &[SIGINT, SIGTERM] } else { &[SIGINT, SIGTERM, SIGHUP] })
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: `sigaction` is plain data. With no new action, the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
