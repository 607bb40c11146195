//! A real terminal: a tmux server of our own, with one window.

use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::{output, wait_for};

pub struct Terminal(TempDir);

impl Terminal {
    /// Runs a shell command at 80 by 24. The window stays when it ends, and shows its exit code.
    pub fn start(command: &str) -> Result<Self> {
        let terminal = Self(tempfile::tempdir()?);
        let script = format!("trap : INT; {command}; echo \"exit $?\"; sleep 600");
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", &script])?;
        Ok(terminal)
    }

    pub fn tmux(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("socket"));
        output(
            command
                .args(arguments)
                .env("BOREHOLE_DRIVE_USERS", "off")
                .env_remove("NO_COLOR")
                .env("LC_ALL", "C.UTF-8"),
        )
    }

    /// Returns the screen once it shows `text`.
    pub fn shows(&self, text: &str) -> Result<String> {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        let found =
            wait_for(&format!("{text:?}"), || Ok(Some(screen()?).filter(|it| it.contains(text))));
        found.with_context(|| screen().unwrap_or_default())?;
        // A capture can fall in the middle of a redraw.
        let mut last = String::new();
        wait_for("the screen to settle", || {
            let before = std::mem::replace(&mut last, screen()?);
            Ok((before == last).then_some(before))
        })
    }

    /// Sends keys by tmux's names, split at spaces, and waits for `text`.
    pub fn press(&self, keys: &str, text: &str) -> Result<String> {
        self.tmux(&["send-keys"].into_iter().chain(keys.split(' ')).collect::<Vec<_>>())?;
        self.shows(text)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]);
    }
}
