//! The flight recorder's flags, and both ends of `dump`.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use borehole_model::{loss::Losses, text};

use super::{analyze::print, output_file::OutputFile};
use crate::{
    config::{Entry, Key, Scope},
    control::{self, Answer, Request},
    sinks::{DumpDirectory, FlightRecorder},
};

/// A trace lingers, and then waits for the next flush.
const LAST_TRACES: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Flight recorder")]
#[group(id = "flights")]
pub struct Options {
    /// Keep the latest traces in memory, and save them when a request takes this long [without a value: 2s]
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "on")]
    flight: Option<String>,
    /// Save the flight recorder's files in this directory [default: flights, beside the live changes]
    #[arg(long, value_name = "DIR")]
    flight_dir: Option<PathBuf>,
    /// Keep this much history in memory, up to 32 MiB
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = history)]
    flight_history: Duration,
    /// Keep at most this many files, and remove the oldest
    #[arg(long, value_name = "COUNT", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    flight_max_files: u16,
    /// Keep the files' total size below this, and remove the oldest
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = disk)]
    flight_max_size: u64,
}

fn history(typed: &str) -> Result<Duration, &'static str> {
    let is_allowed = |time: &Duration| (5..=3600).contains(&time.as_secs());
    text::duration(typed).ok().filter(is_allowed).ok_or("give a time from 5s to 1h")
}

fn disk(typed: &str) -> Result<u64, &'static str> {
    Some(text::size(typed)?).filter(|size| *size >= 1_000_000).ok_or("give at least 1MB")
}

impl Options {
    pub fn entry(&self) -> Option<Entry> {
        let typed = text::unquote(self.flight.as_ref()?);
        Some(Entry::new(&Scope::Target("flight".into()), Key::Flight, typed, "--flight"))
    }

    pub fn recorder(&self, state: &Path, losses: Arc<Losses>) -> Result<Arc<FlightRecorder>> {
        let dir = self.flight_dir.clone().unwrap_or_else(|| state.with_file_name("flights"));
        let (max_files, max_bytes) = (self.flight_max_files.into(), self.flight_max_size);
        let directory = DumpDirectory { dir: std::path::absolute(dir)?, max_files, max_bytes };
        Ok(FlightRecorder::new(self.flight_history, directory, losses))
    }
}

pub fn dump(socket: &Path, copy: Option<&Path>, replace: bool) -> Result<()> {
    let copy = copy.map(|path| OutputFile::create(path, replace)).transpose()?;
    // Fails before the wait if no agent is there.
    control::ask(socket, &Request::Get)?;
    std::thread::sleep(LAST_TRACES);
    let path = match control::ask(socket, &Request::Dump)? {
        Answer::Dumped(path) => path,
        Answer::Refused(reason) => bail!("nothing was saved: {reason}"),
        _ => bail!("the agent did not say where it saved its history"),
    };
    let Some(mut copy) = copy else { return print(&format!("{}\n", path.display())) };
    File::open(&path).and_then(|mut file| std::io::copy(&mut file, &mut copy.file)).with_context(
        || format!("the history is in {path:?}, but cannot be copied to {:?}", copy.path),
    )?;
    copy.keep()
}
