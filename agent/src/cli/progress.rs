//! A line of progress on standard error: redrawn in a terminal, and repeated rarely elsewhere.

use std::{
    io::{self, Write},
    sync::LazyLock,
    time::{Duration, Instant},
};

use borehole_model::text::Escaped;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// Outside a terminal, the line is logged at periods that double from the first to the second.
const FIRST_PERIOD: Duration = Duration::from_secs(2);
const MAX_PERIOD: Duration = Duration::from_secs(30);
const REDRAW_PERIOD: Duration = Duration::from_millis(200);

static TERMINAL: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// indicatif leaves the cursor at the right edge. The `^C` that a terminal echoes would wrap from
/// there, and the wrong line would then be cleared.
fn return_cursor() {
    if !TERMINAL.is_hidden() {
        _ = io::stderr().write_all(b"\r");
    }
}

/// Standard error, for the log. Its lines go above the line of progress.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        TERMINAL.suspend(|| io::stderr().write_all(line))?;
        return_cursor();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Progress {
    bar: ProgressBar,
    period: Duration,
    shown: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        let period = if TERMINAL.is_hidden() { FIRST_PERIOD } else { REDRAW_PERIOD };
        Self { bar: TERMINAL.add(bar), period, shown: Instant::now() }
    }

    pub fn show(&mut self, line: impl FnOnce() -> String) {
        if self.shown.elapsed() < self.period {
            return;
        }
        self.shown = Instant::now();
        if TERMINAL.is_hidden() {
            self.period = (self.period * 2).min(MAX_PERIOD);
            log::info!("{}", line());
        } else {
            self.bar.set_message(Escaped(&line()).to_string());
            return_cursor();
        }
    }
}
