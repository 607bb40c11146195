//! Appends to a history, and keeps it within its limits.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use borehole_model::time::{MINUTE, SECOND};

use crate::{
    HistoryError, blocks, columns, journal,
    layout::{self, FORMAT, FORMAT_FILE, Kind, OPEN_DIR, Segment, space_for},
    retention,
};

const KEY_FILE: &str = "redact.key";
/// A file is written here, and gets its name only once it is whole.
const DRAFT: &str = "open/draft";
/// A segment is closed at this share of the size limit, so that old data can go in small steps.
const SEGMENTS: u64 = 32;
const MAX_SEGMENT_BYTES: u64 = 32 << 20;
/// The history stops growing when less than this share of its file system is free, within these bounds.
const RESERVE: (u64, [u64; 2]) = (10, [4 << 20, 10 << 30]);

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_bytes: u64,
    pub max_age: Duration,
}

/// Times are in nanoseconds since the Unix epoch.
pub struct Writer {
    dir: PathBuf,
    limits: Limits,
    /// The directory itself, which is locked.
    handle: File,
    closed: Vec<Segment>,
    /// The space of those.
    closed_bytes: u64,
    open: BTreeMap<Kind, (Segment, File)>,
    /// Those that a killed agent left open.
    abandoned: Vec<Segment>,
    /// The first lines of each recording, compressed.
    header: Vec<u8>,
    /// The most space that it has had.
    peak_bytes: u64,
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn make_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Writer {
    /// Makes the directory if there is none.
    pub fn open(dir: &Path, limits: Limits) -> Result<Self, HistoryError> {
        let failed = HistoryError::at(dir);
        dir.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| make_dir(dir))
            .map_err(&failed)?;
        let handle = File::open(dir).map_err(&failed)?;
        handle.try_lock().map_err(|_| HistoryError::InUse(dir.into()))?;
        let is_new = match layout::check_format(dir) {
            Err(HistoryError::Absent(_)) => true,
            checked => checked.map(|()| false)?,
        };
        let is_foreign = |entry: fs::DirEntry| {
            !["lost+found", OPEN_DIR].map(Some).contains(&entry.file_name().to_str())
        };
        if is_new && fs::read_dir(dir).map_err(&failed)?.flatten().any(is_foreign) {
            return Err(HistoryError::Occupied(dir.into()));
        }
        handle.set_permissions(fs::Permissions::from_mode(0o700)).map_err(&failed)?;
        make_dir(&dir.join(OPEN_DIR)).map_err(&failed)?;
        let mut writer = Self {
            dir: dir.into(),
            limits,
            handle,
            closed: Vec::new(),
            closed_bytes: 0,
            open: BTreeMap::new(),
            abandoned: layout::list(dir, OPEN_DIR)?,
            header: Vec::new(),
            peak_bytes: 0,
        };
        if is_new {
            let fill = |mut file: &File| writeln!(file, "{FORMAT}");
            writer.create_whole(&dir.join(FORMAT_FILE), fill).map_err(&failed)?;
        }
        for inner in Kind::ALL.map(Kind::dir).into_iter().collect::<BTreeSet<_>>() {
            make_dir(&dir.join(inner)).map_err(&failed)?;
            layout::list(dir, inner)?.into_iter().for_each(|segment| writer.note_closed(segment));
        }
        writer.peak_bytes = writer.used_bytes();
        Ok(writer)
    }

    /// Returns the file's length.
    fn create_whole(
        &self,
        path: &Path,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<u64> {
        let draft = self.dir.join(DRAFT);
        let _ = fs::remove_file(&draft);
        let written = create(&draft).and_then(|file| {
            fill(&file)?;
            file.sync_all()?;
            fs::rename(&draft, path)?;
            Ok(file.metadata()?.len())
        });
        written.inspect_err(|_| _ = fs::remove_file(&draft))
    }

    /// The secret that keeps redaction's hashes the same from run to run. `new` becomes it if there is none.
    pub fn redact_key(&self, new: &str) -> Result<String, HistoryError> {
        let path = self.dir.join(KEY_FILE);
        if !path.exists() {
            self.create_whole(&path, |mut file| writeln!(file, "{new}"))
                .map_err(HistoryError::at(&path))?;
        }
        Ok(fs::read_to_string(&path).map_err(HistoryError::at(&path))?.trim().into())
    }

    pub fn used_bytes(&self) -> u64 {
        let open = self.open.values().map(|(segment, _)| segment).chain(&self.abandoned);
        self.closed_bytes + open.map(|segment| space_for(segment.length)).sum::<u64>()
    }

    /// When the oldest data of this kind was written.
    pub fn oldest(&self, kind: Kind) -> Option<u64> {
        let all = self.closed.iter().chain(self.open.values().map(|(segment, _)| segment));
        all.filter(|segment| segment.kind == kind).map(|segment| segment.start).min()
    }

    /// Recordings that are begun from now on start with these gzip members.
    pub fn set_header(&mut self, members: &[u8]) -> Result<(), HistoryError> {
        self.header = blocks::block(members, None);
        self.close_where(|segment| segment.kind.is_recording())
    }

    /// Takes rows from `append_row`, gzip members for a recording, or lines of findings.
    /// It writes all of them or none.
    pub fn append(&mut self, kind: Kind, data: &[u8], now: u64) -> Result<(), HistoryError> {
        let mut bytes = match kind {
            Kind::Requests(_) => journal::frame(data).map_err(HistoryError::at(&self.dir))?,
            Kind::Findings => data.into(),
            _ => blocks::block(data, Some(now)),
        };
        self.make_room(space_for((self.header.len() + bytes.len()) as u64))?;
        if !self.open.contains_key(&kind) {
            let segment = Segment::begin(&self.dir, kind, now);
            let file = create(&segment.path).map_err(HistoryError::at(&segment.path))?;
            self.open.insert(kind, (segment, file));
        }
        let (segment, file) = self.open.get_mut(&kind).expect("it has just been opened");
        if segment.length == 0 && kind.is_recording() {
            bytes.splice(..0, self.header.iter().copied());
        }
        if let Err(error) = file.write_all_at(&bytes, segment.length) {
            let _ = file.set_len(segment.length);
            return Err(HistoryError::Io(segment.path.clone(), error));
        }
        (segment.length, segment.end) = (segment.length + bytes.len() as u64, segment.end.max(now));
        Ok(())
    }

    fn segment_bytes(&self) -> u64 {
        (self.limits.max_bytes / SEGMENTS).min(MAX_SEGMENT_BYTES)
    }

    /// When its file system runs short, a history keeps the size that it has. Removing more would
    /// lose the evidence of whatever fills the disk.
    fn make_room(&mut self, bytes: u64) -> Result<(), HistoryError> {
        let space = rustix::fs::fstatvfs(&self.handle).map_err(io::Error::from);
        let space = space.map_err(HistoryError::at(&self.dir))?;
        let [free, total] =
            [space.f_bavail, space.f_blocks].map(|it| it.saturating_mul(space.f_frsize));
        let (share, [least, most]) = RESERVE;
        let (reserve, used) = ((total / share).clamp(least, most), self.used_bytes());
        self.peak_bytes = self.peak_bytes.max(used);
        let allowed = (used + free).saturating_sub(reserve).max(self.peak_bytes);
        // A journal and its Parquet exist side by side for a moment.
        let own_limit = self.limits.max_bytes - self.segment_bytes();
        let limit = own_limit.min(allowed);
        if free < reserve / 2 + bytes {
            return Err(HistoryError::DiskFull(self.dir.clone()));
        }
        if used - self.closed_bytes + bytes > limit {
            // What is open can make way once it is closed.
            self.close_segments()?;
        }
        if bytes > limit {
            return Err(match limit == own_limit {
                true => HistoryError::TooSmall,
                false => HistoryError::DiskFull(self.dir.clone()),
            });
        }
        while self.used_bytes() + bytes > limit
            && let Some(index) = retention::victim(&self.closed)
        {
            self.remove(index)?;
        }
        Ok(())
    }

    fn remove(&mut self, index: usize) -> Result<(), HistoryError> {
        let path = &self.closed[index].path;
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(HistoryError::Io(path.clone(), error));
            }
            _ => self.closed_bytes -= space_for(self.closed.swap_remove(index).length),
        }
        Ok(())
    }

    /// Closes the segments that are due, and removes those that are too old. Call it every second or so.
    pub fn maintain(&mut self, now: u64) -> Result<(), HistoryError> {
        let (max_age, max_bytes) = (self.limits.max_age.as_nanos() as u64, self.segment_bytes());
        let outcome = self.close_where(|segment| {
            let is_small = matches!(segment.kind, Kind::Totals | Kind::Findings);
            let length = (if is_small { 60 } else { 5 } * MINUTE).min(max_age / 8);
            let has_stepped_back = now + SECOND < segment.end;
            now >= segment.start + length || segment.length >= max_bytes || has_stepped_back
        });
        while let Some(index) = self.closed.iter().position(|it| it.end + max_age < now) {
            self.remove(index)?;
        }
        outcome
    }

    /// Closes every segment, which turns the last rows into Parquet.
    pub fn close_segments(&mut self) -> Result<(), HistoryError> {
        self.close_where(|_| true)
    }

    fn close_where(&mut self, is_due: impl Fn(&Segment) -> bool) -> Result<(), HistoryError> {
        let due = self.open.extract_if(.., |_, (segment, _)| is_due(segment));
        let (mut outcome, mut waiting) = (Ok(()), std::mem::take(&mut self.abandoned));
        waiting.extend(due.map(|(_, (segment, _))| segment));
        for segment in waiting {
            match self.seal(&segment) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    outcome = Err(HistoryError::Io(segment.path.clone(), error));
                    self.abandoned.push(segment);
                }
                _ => {}
            }
        }
        outcome
    }

    fn seal(&mut self, segment: &Segment) -> io::Result<()> {
        let is_same = |it: &Segment| (it.kind, it.start) == (segment.kind, segment.start);
        // An agent can be killed after a conversion, and before it has removed the journal.
        if segment.length == 0 || self.closed.iter().any(is_same) {
            return fs::remove_file(&segment.path);
        }
        let file = File::options().read(true).write(true).open(&segment.path)?;
        if let Kind::Requests(_) = segment.kind {
            let (path, journal) = (segment.closed_path(&self.dir, true), file.try_clone()?);
            // Without room for Parquet, the rows stay readable as a journal.
            if let Ok(length) =
                self.create_whole(&path, |into| Ok(columns::convert(journal, into)?))
            {
                self.note_closed(Segment { path, length, ..segment.clone() });
                return fs::remove_file(&segment.path);
            }
        } else if segment.kind.is_recording() {
            file.set_len(blocks::whole_length(&file)?)?;
        }
        let path = segment.closed_path(&self.dir, false);
        fs::rename(&segment.path, &path)?;
        self.note_closed(Segment { path, ..segment.clone() });
        Ok(())
    }

    fn note_closed(&mut self, segment: Segment) {
        self.closed_bytes += space_for(segment.length);
        self.closed.push(segment);
    }
}
