//! The flags of the history that `run` keeps.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use borehole_history::{Limits, Writer};
use borehole_model::{loss::Losses, text};

use crate::{
    config::{ConfigError, Entry, Key, Scope, random_secret},
    history::{Disk, HistorySink},
};

const DEFAULT_MAX_BYTES: u64 = 1 << 30;
/// A directory in memory takes from the servers.
const DEFAULT_MAX_BYTES_IN_MEMORY: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "History")]
pub struct HistoryFlags {
    /// Keep a row for every request, some traces and the findings on disk [default: on]
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    history: Option<String>,
    /// Keep the history in this directory [default: history, beside the live changes]
    #[arg(long, value_name = "DIR")]
    history_dir: Option<PathBuf>,
    /// Keep the history below this size, and remove the oldest [default: 1GiB, or 64MiB on a tmpfs]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    history_max_size: Option<u64>,
    /// Remove what is older than this
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = age)]
    history_max_age: Duration,
}

fn size(typed: &str) -> Result<u64, &'static str> {
    Some(text::size(typed)?).filter(|size| *size >= 1_000_000).ok_or("give at least 1MB")
}

fn age(typed: &str) -> Result<Duration, &'static str> {
    Some(text::duration(typed)?).filter(|age| age.as_secs() >= 10).ok_or("give at least 10s")
}

/// Where the history is, unless the agent is told otherwise.
pub fn usual_dir(state: &Path) -> PathBuf {
    state.with_file_name("history")
}

fn is_in_memory(dir: &Path) -> bool {
    let file_system = dir.ancestors().find_map(|it| rustix::fs::statfs(it).ok());
    file_system.is_some_and(|it| it.f_type == libc::TMPFS_MAGIC)
}

impl HistoryFlags {
    pub fn entry(&self) -> Option<Entry> {
        Some(Entry::new(
            &Scope::history_target(),
            Key::History,
            self.history.as_ref()?,
            "--history",
        ))
    }

    /// Also returns the secret of its hashes. Only a directory that the operator has named must be usable.
    pub fn open(
        &self,
        state: &Path,
        is_on: bool,
        losses: Arc<Losses>,
    ) -> Result<(Arc<HistorySink>, Option<String>)> {
        let dir =
            std::path::absolute(self.history_dir.clone().unwrap_or_else(|| usual_dir(state)))?;
        let usual =
            if is_in_memory(&dir) { DEFAULT_MAX_BYTES_IN_MEMORY } else { DEFAULT_MAX_BYTES };
        let limits = Limits {
            max_bytes: self.history_max_size.unwrap_or(usual),
            max_age: self.history_max_age,
        };
        let open = || {
            let writer = Writer::open(&dir, limits)?;
            writer.redact_key(&const_hex::encode(random_secret())).map(|key| (writer, key))
        };
        let (writer, key) = match is_on.then(open).transpose() {
            Err(error) if self.history_dir.is_some() && !error.is_a_full_disk() => {
                return Err(ConfigError(error.to_string()).into());
            }
            opened => opened
                .inspect_err(|error| log::warn!("there is no history for now: {error}"))
                .unwrap_or(None)
                .unzip(),
        };
        Ok((HistorySink::new(Disk::start(dir, limits, writer, losses.clone()), losses), key))
    }
}
