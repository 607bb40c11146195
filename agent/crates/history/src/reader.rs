//! Answers questions from a history, also while an agent writes it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    rc::Rc,
};

use borehole_model::{
    live_finding::LiveFinding,
    request_row::RequestRow,
    time::{MINUTE, SECOND, Window},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    HistoryError, blocks,
    columns::ParquetFile,
    journal,
    layout::{self, Class, Kind, OPEN_DIR, Segment},
};

/// A trace or a row is written at most this long after its request has ended.
const WRITE_DELAY: u64 = 20 * SECOND;
/// A longer window is read from the per-minute totals.
const MAX_PER_SECOND_WINDOW: u64 = 65 * MINUTE;

pub type Rows = Box<dyn Iterator<Item = Result<RequestRow<'static>, HistoryError>>>;
type Predicate = Rc<dyn Fn(&RequestRow) -> bool>;

/// How much of a long window is read. A short one is always read whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    AllTraces,
    /// Only the slow and failed traces of its last hours, which is quick.
    Overview,
}

pub struct History {
    dir: PathBuf,
}

/// A segment that is still open has its file at hand, since the agent may close and move it.
struct Listed(Segment, Option<File>);

impl Listed {
    /// Nothing if the agent has removed it since.
    fn open(self) -> Result<Option<File>, HistoryError> {
        match self.1.map_or_else(|| File::open(&self.0.path), Ok) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(HistoryError::at(&self.0.path)),
        }
    }

    /// With an `id`, it skips the row groups that cannot have it.
    fn rows(self, wants: Predicate, id: Option<String>) -> Rows {
        let (path, is_parquet) = (self.0.path.clone(), self.0.is_parquet());
        let file = match self.open() {
            Ok(Some(file)) => file,
            other => return Box::new(other.err().into_iter().map(Err)),
        };
        if !is_parquet {
            return Box::new(journal::frames(file).flat_map(move |frame| {
                let rows = journal::rows_in(&frame).filter(|row| wants(row));
                rows.map(|row| Ok(row.into_owned())).collect::<Vec<_>>()
            }));
        }
        let damaged = move |error: parquet::errors::ParquetError| {
            HistoryError::Damaged(path.clone(), error.to_string())
        };
        let file = match ParquetFile::open(file) {
            Ok(file) => file,
            Err(error) => return Box::new([Err(damaged(error))].into_iter()),
        };
        let groups = file.groups();
        let of_group =
            move |group| match id.as_ref().map_or(Ok(true), |id| file.may_have_id(group, id))? {
                true => file.rows(group, &*wants),
                false => Ok(Vec::new()),
            };
        Box::new((0..groups).map(of_group).map(move |it| it.map_err(&damaged)).flatten_ok())
    }
}

/// The time in which the requests that ended in this window were written.
fn when_written(ended: Window) -> Window {
    Window { since: ended.since, ..ended.widened(WRITE_DELAY) }
}

impl History {
    pub fn open(dir: &Path) -> Result<Self, HistoryError> {
        layout::check_format(dir).map(|()| Self { dir: dir.into() })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The segments that were written to in this window, the oldest first.
    fn segments(&self, kind: Kind, window: Window) -> Result<Vec<Listed>, HistoryError> {
        // The open ones are listed first, so one that is closed meanwhile is found once.
        let open = layout::list(&self.dir, OPEN_DIR)?.into_iter().filter(|it| it.kind == kind);
        let with_file = |segment: Segment| {
            let file = File::open(&segment.path).ok()?;
            Some(Listed(Segment { end: u64::MAX, ..segment }, Some(file)))
        };
        let open: Vec<_> = open.filter_map(with_file).collect();
        let mut closed = layout::list(&self.dir, kind.dir())?;
        closed.retain(|it| it.kind == kind && open.iter().all(|open| open.0.start != it.start));
        let all = closed.into_iter().map(|segment| Listed(segment, None)).chain(open);
        Ok(all
            .filter(|Listed(it, _)| window.overlaps([it.start, it.end.saturating_add(SECOND)]))
            .collect())
    }

    /// When the oldest data of any kind was written.
    pub fn oldest(&self) -> Result<Option<u64>, HistoryError> {
        Kind::ALL
            .into_iter()
            .map(|kind| self.oldest_of(kind))
            .process_results(|it| it.flatten().min())
    }

    fn oldest_of(&self, kind: Kind) -> Result<Option<u64>, HistoryError> {
        Ok(self.segments(kind, Window::ALL)?.first().map(|listed| listed.0.start))
    }

    fn request_segments(&self, window: Window) -> Result<Vec<Vec<Listed>>, HistoryError> {
        let written = when_written(window);
        Class::ALL.into_iter().map(|class| self.segments(Kind::Requests(class), written)).collect()
    }

    /// The wanted requests that ended in this window, about in the order of their ends. With a
    /// `limit`, only that many of the latest. A damaged file gives an error, and the rest goes on.
    pub fn rows(
        &self,
        window: Window,
        limit: Option<usize>,
        wants: impl Fn(&RequestRow) -> bool + 'static,
    ) -> Result<Rows, HistoryError> {
        let wants: Predicate = Rc::new(move |row| window.contains(row.end()) && wants(row));
        let classes = self.request_segments(window)?;
        let Some(limit) = limit else {
            let rows = |segments: Vec<Listed>| {
                let wants = wants.clone();
                segments.into_iter().flat_map(move |listed| listed.rows(wants.clone(), None))
            };
            let end = |row: &Result<RequestRow, _>| row.as_ref().map_or(0, RequestRow::end);
            let classes: Vec<_> = classes.into_iter().map(rows).collect();
            return Ok(Box::new(classes.into_iter().kmerge_by(move |a, b| end(a) < end(b))));
        };
        let (mut latest, mut errors) = (Vec::<RequestRow>::new(), Vec::new());
        for listed in classes.into_iter().flatten().sorted_by_key(|it| it.0.end).rev() {
            if latest.get(limit - 1).is_some_and(|last| last.end() > listed.0.end) {
                break;
            }
            let rows = listed.rows(wants.clone(), None);
            let rows = rows.filter_map(|row| row.map_err(|error| errors.push(error)).ok());
            latest =
                latest.into_iter().chain(rows).k_largest_by_key(limit, RequestRow::end).collect();
        }
        Ok(Box::new(errors.into_iter().map(Err).chain(latest.into_iter().rev().map(Ok))))
    }

    /// The requests that have this request id or trace id, the latest files first.
    pub fn rows_with_id(&self, id: &str) -> Result<Rows, HistoryError> {
        let (wanted, id) = (id.to_owned(), id.to_owned());
        let wants: Predicate =
            Rc::new(move |row| row.request_id == wanted || row.trace_id == wanted);
        let segments = self.request_segments(Window::ALL)?.into_iter().flatten();
        let segments = segments.sorted_by_key(|it| it.0.end).rev();
        Ok(Box::new(segments.flat_map(move |it| it.rows(wants.clone(), Some(id.clone())))))
    }

    /// When a trace was written, give or take a segment. It finds those that have no row.
    pub fn window_of_trace(&self, id: &str) -> Result<Option<Window>, HistoryError> {
        let needle = format!(r#""traceId":"{id}","spanId""#);
        for class in Class::ALL {
            for listed in self.segments(Kind::Traces(class), Window::ALL)?.into_iter().rev() {
                let window = Window { since: listed.0.start, until: listed.0.end };
                let Some(file) = listed.open()? else { continue };
                let lines = BufReader::new(flate2::read::MultiGzDecoder::new(file)).split(b'\n');
                let has_it =
                    |line: Vec<u8>| memchr::memmem::find(&line, needle.as_bytes()).is_some();
                if lines.map_while(Result::ok).any(has_it) {
                    return Ok(Some(window.widened(WRITE_DELAY)));
                }
            }
        }
        Ok(None)
    }

    /// Recordings that cover this window, and perhaps a little more. Each is read when it is taken.
    pub fn recordings(
        &self,
        window: Window,
        detail: Detail,
        now: u64,
    ) -> Result<impl Iterator<Item = Result<Vec<u8>, HistoryError>> + use<>, HistoryError> {
        let first = self.oldest()?.unwrap_or(0).max(window.since);
        let last = |length: u64| Window {
            since: first.max(window.until.min(now).saturating_sub(length)),
            ..window
        };
        let is_long = window.until.min(now).saturating_sub(first) > MAX_PER_SECOND_WINDOW;
        let lacks_seconds = self.oldest_of(Kind::Stats)?.is_none_or(|it| it > first + WRITE_DELAY);
        let is_brief = is_long && detail == Detail::Overview;
        let wanted = [
            (Kind::Traces(Class::Ordinary), (!is_brief).then_some(window)),
            (
                Kind::Traces(Class::SlowOrFailed),
                Some(if is_brief { last(6 * 60 * MINUTE) } else { window }),
            ),
            // The last minute has no totals yet.
            (Kind::Stats, Some(if is_long { last(3 * MINUTE) } else { window })),
            (Kind::Totals, (is_long || lacks_seconds).then(|| window.widened(MINUTE))),
        ];
        let mut segments = Vec::new();
        for (kind, window) in wanted.into_iter().filter_map(|(kind, it)| Some((kind, it?))) {
            let written = when_written(window);
            segments.extend(self.segments(kind, written)?.into_iter().map(|it| (it, written)));
        }
        let excerpt = |(listed, written): (Listed, Window)| {
            let path = listed.0.path.clone();
            let Some(file) = listed.open()? else { return Ok(None) };
            blocks::excerpt(&file, written).map_err(HistoryError::at(&path))
        };
        Ok(segments.into_iter().map(excerpt).filter_map(Result::transpose))
    }

    /// The live findings that were open at some time in this window, each in its last state.
    pub fn findings(&self, window: Window) -> Result<Vec<LiveFinding>, HistoryError> {
        let mut latest = BTreeMap::new();
        for listed in
            self.segments(Kind::Findings, Window { since: window.since, ..Window::ALL })?
        {
            let lines = listed.open()?.into_iter().flat_map(|file| BufReader::new(file).lines());
            for line in lines.map_while(Result::ok) {
                if let Ok(finding) = serde_json::from_str::<LiveFinding>(&line) {
                    latest.insert((finding.start_unix_ns, finding.key()), finding);
                }
            }
        }
        // An open finding is written only now and then, so it may have lasted longer.
        let was_open = |it: &LiveFinding| {
            let unwritten = if it.resolved { 0 } else { MINUTE };
            window.overlaps([it.start_unix_ns, it.end_unix_ns.saturating_add(unwritten)])
        };
        Ok(latest.into_values().filter(was_open).collect())
    }
}
