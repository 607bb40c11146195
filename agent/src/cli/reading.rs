//! The recordings that a command was given.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
};

use borehole_model::humanize;
use borehole_otlp::recording::{Lines, ReadError};

pub struct Inputs {
    pub files: Vec<Lines>,
}

/// In a directory, these are the files that are read.
const EXTENSIONS: [&str; 6] =
    [".jsonl.gz", ".jsonl", ".json.gz", ".json", ".jsonl.zst", ".json.zst"];

/// A directory stands for the recordings in it.
fn files_at(path: &Path) -> Result<Vec<PathBuf>, ReadError> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let unreadable = |error| ReadError::Unreadable(path.into(), error);
    let is_recording = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && EXTENSIONS.iter().any(|it| name.ends_with(it)) && file.is_file()
    };
    let entries = fs::read_dir(path).map_err(unreadable)?.flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(is_recording).collect();
    files.sort();
    match files.is_empty() {
        true => Err(unreadable(io::Error::other(
            "the directory holds no history, and no .jsonl.gz or .json file",
        ))),
        false => Ok(files),
    }
}

impl Inputs {
    /// It opens none of them, since a pipe can be read only once.
    pub fn check(paths: &[PathBuf]) -> Result<(), ReadError> {
        let check = |path: &PathBuf| {
            path.metadata().map(drop).map_err(|it| ReadError::Unreadable(path.clone(), it))
        };
        paths.iter().try_for_each(check)
    }

    /// Opens all of them, so that a wrong name is found before any work is done.
    pub fn open(paths: &[PathBuf]) -> Result<Self, ReadError> {
        let paths =
            paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>, _>>()?.concat();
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
