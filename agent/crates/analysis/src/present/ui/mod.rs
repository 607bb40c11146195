//! The terminal interface. `state` takes keys, `pages` makes lines of it, and `draw` shows those.

mod draw;
mod pages;
mod state;

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use ratatui::crossterm::event::{self, Event, KeyEventKind};
use state::State;

use crate::analyze::{Analysis, overview::Overview};

const POLL: Duration = Duration::from_millis(200);

/// Runs until the user quits or `stop` is set, and leaves the terminal as it was.
pub fn run(analysis: &Analysis, overview: &Overview, stop: &AtomicBool) -> io::Result<()> {
    let in_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut state = State::new(analysis, overview);
    let mut interact = || {
        let mut terminal = ratatui::try_init()?;
        while !state.has_quit {
            terminal.draw(|frame| draw::draw(frame, &mut state, in_colour))?;
            if state.apply_filter() {
                continue;
            }
            while !event::poll(POLL)? {
                if stop.load(Relaxed) {
                    return Ok(());
                }
            }
            if let Event::Key(key) = event::read()?
                && key.kind == KeyEventKind::Press
            {
                state.press(key);
            }
        }
        Ok(())
    };
    let outcome = interact();
    ratatui::try_restore().and(outcome)
}
