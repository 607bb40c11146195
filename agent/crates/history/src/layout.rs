//! The names of a history's files. A file is a segment: the data of one kind from some minutes.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use borehole_model::{humanize::moment, time::SECOND};

use crate::HistoryError;

/// Holds the number of the format.
pub const FORMAT_FILE: &str = "format";
pub const FORMAT: u32 = 1;
/// Holds the segments that are still being written.
pub const OPEN_DIR: &str = "open";
pub const JOURNAL: &str = ".journal";
const PARQUET: &str = ".parquet";
/// A file takes up whole blocks of its file system.
const BLOCK_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Ordinary,
    SlowOrFailed,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Ordinary, Self::SlowOrFailed];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Requests(Class),
    Traces(Class),
    /// A recording's statistics, for each second.
    Stats,
    /// The same, for each minute.
    Totals,
    Findings,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Requests(Class::Ordinary),
        Self::Requests(Class::SlowOrFailed),
        Self::Traces(Class::Ordinary),
        Self::Traces(Class::SlowOrFailed),
        Self::Stats,
        Self::Totals,
        Self::Findings,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Requests(Class::Ordinary) => "ordinary-requests",
            Self::Requests(Class::SlowOrFailed) => "slow-or-failed-requests",
            Self::Traces(Class::Ordinary) => "ordinary-traces",
            Self::Traces(Class::SlowOrFailed) => "slow-or-failed-traces",
            Self::Stats => "per-second-totals",
            Self::Totals => "per-minute-totals",
            Self::Findings => "findings",
        }
    }

    pub(crate) fn dir(self) -> &'static str {
        match self {
            Self::Requests(_) => "requests",
            Self::Traces(_) => "traces",
            Self::Stats | Self::Totals => "totals",
            Self::Findings => "findings",
        }
    }

    pub(crate) fn is_recording(self) -> bool {
        matches!(self, Self::Traces(_) | Self::Stats | Self::Totals)
    }

    fn open_extension(self) -> &'static str {
        match self {
            Self::Requests(_) => JOURNAL,
            Self::Findings => ".jsonl",
            _ => ".jsonl.gz",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub kind: Kind,
    /// When its first and its last data were written.
    pub start: u64,
    pub end: u64,
    pub path: PathBuf,
    pub length: u64,
}

/// Such as `20261231T030000.250Z`.
fn stamp(unix_nanos: u64) -> String {
    moment(unix_nanos).replace(['-', ':'], "")
}

pub fn space_for(length: u64) -> u64 {
    length.next_multiple_of(BLOCK_BYTES)
}

impl Segment {
    /// An empty one, in the directory of those that are open.
    pub fn begin(history: &Path, kind: Kind, now: u64) -> Self {
        let name = format!("{}.{}{}", stamp(now), kind.name(), kind.open_extension());
        let (path, start) = (history.join(OPEN_DIR).join(name), now - now % (SECOND / 1000));
        Self { kind, start, end: now, path, length: 0 }
    }

    /// Where it goes once it is closed.
    pub fn closed_path(&self, history: &Path, as_parquet: bool) -> PathBuf {
        let extension = if as_parquet { PARQUET } else { self.kind.open_extension() };
        let [start, end] = [self.start, self.end].map(stamp);
        history.join(self.kind.dir()).join(format!("{start}_{end}.{}{extension}", self.kind.name()))
    }

    pub fn is_parquet(&self) -> bool {
        self.path.to_string_lossy().ends_with(PARQUET)
    }

    /// Nothing if the file is not a segment, or has gone.
    fn of(entry: fs::DirEntry) -> Option<Self> {
        let name = entry.file_name().into_string().ok()?;
        let (times, rest) = name.split_once("Z.")?;
        let (kind, extension) =
            Kind::ALL.into_iter().find_map(|kind| Some((kind, rest.strip_prefix(kind.name())?)))?;
        [kind.open_extension(), PARQUET].contains(&extension).then_some(())?;
        let time = |stamp: &str| {
            let time: jiff::Timestamp = format!("{stamp}Z").parse().ok()?;
            u64::try_from(time.as_nanosecond()).ok()
        };
        let file = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        let (start, end) = match times.split_once("Z_") {
            Some((start, end)) => (time(start)?, time(end)?),
            None => (time(times)?, (file.mtime().max(0) as u64 + 1).saturating_mul(SECOND)),
        };
        Some(Self { kind, start, end: end.max(start), path: entry.path(), length: file.len() })
    }
}

/// The segments in one of a history's directories, the oldest first.
pub fn list(history: &Path, dir: &str) -> Result<Vec<Segment>, HistoryError> {
    let dir = history.join(dir);
    let mut segments: Vec<_> = match fs::read_dir(&dir) {
        // Not every tool copies an empty directory.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(HistoryError::at(&dir))?.flatten().filter_map(Segment::of).collect(),
    };
    segments.sort_by_key(|segment| segment.start);
    Ok(segments)
}

pub fn check_format(history: &Path) -> Result<(), HistoryError> {
    let path = history.join(FORMAT_FILE);
    match fs::read_to_string(&path).map(|text| text.trim().parse()) {
        Ok(Ok(FORMAT)) => Ok(()),
        Ok(Ok(format)) if format > FORMAT => Err(HistoryError::Newer(history.into())),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(HistoryError::Denied(history.into()))
        }
        _ => Err(HistoryError::Absent(history.into())),
    }
}
