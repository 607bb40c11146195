//! A line of progress on standard error: redrawn in a terminal, and repeated rarely elsewhere.

use std::{
    io::{IsTerminal, Write, stderr},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use borehole_model::text::{self, Escaped};

const REDRAW: Duration = Duration::from_millis(200);
const REPEAT: Duration = Duration::from_secs(2);
const RAREST: Duration = Duration::from_secs(30);

static IS_DRAWN: AtomicBool = AtomicBool::new(false);

/// What to print before another line, so that it does not join the progress line.
pub fn eraser() -> &'static str {
    if IS_DRAWN.swap(false, Relaxed) { "\r\x1b[K" } else { "" }
}

pub struct Progress {
    redraws: bool,
    period: Duration,
    shown: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let redraws =
            stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self { redraws, period: if redraws { REDRAW } else { REPEAT }, shown: Instant::now() }
    }

    pub fn show(&mut self, line: impl FnOnce() -> String) {
        if self.shown.elapsed() < self.period {
            return;
        }
        self.shown = Instant::now();
        if !self.redraws {
            self.period = (self.period * 2).min(RAREST);
            return log::info!("{}", line());
        }
        let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col);
        let width = if columns == 0 { 79 } else { usize::from(columns) - 1 };
        let _ = write!(stderr(), "\r{}\x1b[K", text::fit(&Escaped(&line()).to_string(), width));
        IS_DRAWN.store(true, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let _ = write!(stderr(), "{}", eraser());
    }
}
