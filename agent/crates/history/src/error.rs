//! What can be wrong with a history, and how to fix it.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error("{0:?} holds no history; give the --history-dir of `borehole run`")]
    Absent(PathBuf),
    #[error("only the agent's user may read the history in {0:?}; use sudo")]
    Denied(PathBuf),
    #[error("the history in {0:?} is from a newer borehole; upgrade, or move it away")]
    Newer(PathBuf),
    #[error("{0:?} holds other files than a history; give --history-dir an empty or new directory")]
    Occupied(PathBuf),
    #[error("another agent keeps its history in {0:?}; give this one its own --history-dir")]
    InUse(PathBuf),
    #[error(
        "the file system of {0:?} is nearly full; free some space, or give another --history-dir"
    )]
    DiskFull(PathBuf),
    #[error("one second of traffic does not fit in the history; raise --history-max-size")]
    TooSmall,
    #[error("cannot use {0:?}: {1}; check its drive and its permissions")]
    Io(PathBuf, io::Error),
    #[error("{0:?} is damaged ({1}), so its requests are missing; remove it")]
    Damaged(PathBuf, String),
}

impl HistoryError {
    pub fn is_a_full_disk(&self) -> bool {
        matches!(self, Self::Io(_, error) if error.kind() == io::ErrorKind::StorageFull)
    }

    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Io(path.into(), error)
    }
}
