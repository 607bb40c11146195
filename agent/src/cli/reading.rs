//! The recordings that a command was given.

use std::{path::PathBuf, sync::atomic::Ordering::Relaxed};

use borehole_model::humanize;
use borehole_otlp::recording::{Lines, ReadError};

pub struct Inputs {
    pub files: Vec<Lines>,
}

impl Inputs {
    /// Opens all of them, so that a wrong name is found before any work is done.
    pub fn open(paths: &[PathBuf]) -> Result<Self, ReadError> {
        Ok(Self { files: paths.iter().map(|path| Lines::open(path)).collect::<Result<_, _>>()? })
    }

    /// Tells how far reading has come.
    pub fn share_read(&self) -> Box<dyn Fn() -> String + Send + Sync> {
        let sizes = self.files.iter().filter_map(|lines| Some(lines.path.metadata().ok()?.len()));
        let total: u64 = sizes.sum();
        let counters: Vec<_> = self.files.iter().map(|lines| lines.consumed.clone()).collect();
        Box::new(move || match counters.iter().map(|counter| counter.load(Relaxed)).sum() {
            read if read <= total && total > 0 => format!("{}%", 100 * read / total),
            read => humanize::size(read),
        })
    }
}
