//! Writes a queue's traces to a recording. The file only ever ends after a whole flush.

use std::{
    fs::File,
    io::{self, Seek, Write},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use borehole_model::{
    loss::{Loss, Losses},
    span::{Trace, Value},
};
use borehole_otlp::{
    queue::{Queue, QueueSender},
    recording::{compress, members, note_line, notes},
};
use borehole_probe::host;

/// Under a second, so that no trace waits longer than that for its flush.
pub const FLUSH_PERIOD: Duration = Duration::from_millis(900);
pub const FLUSH_SPANS: usize = 4096;
/// Kept free below the size limit, for the last note.
const LAST_NOTE_BYTES: u64 = 1024;

/// Why a recording takes no more.
pub enum Full {
    SizeLimit,
    Failed(io::Error),
}

#[derive(Default)]
pub struct Tally {
    pub traces: AtomicU64,
    pub bytes: AtomicU64,
    pub full: OnceLock<Full>,
}

pub struct Recorder {
    pub file: File,
    pub size_limit: u64,
    /// Attributes for every resource.
    pub added: Vec<(String, String)>,
    /// Those of the whole agent.
    pub losses: Arc<Losses>,
    pub tally: Arc<Tally>,
    /// The counters in the last note.
    pub noted: String,
}

/// `KIND-HOST-TIME.jsonl.gz`, with `time` in RFC 3339.
pub fn file_name(kind: &str, time: impl ToString) -> String {
    let host = host::name().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{kind}-{host}-{}.jsonl.gz", time.to_string().replace(['-', ':'], ""))
}

impl Recorder {
    /// Writes the first note.
    pub fn introduce(
        &mut self,
        settings: impl Iterator<Item = (String, String)>,
    ) -> io::Result<()> {
        self.append(&first_note(settings)?)
    }

    pub fn start(mut self, losses: Arc<Losses>) -> QueueSender {
        QueueSender::spawn(losses, move |queue| {
            while let Some(traces) = queue.gather(FLUSH_SPANS, Instant::now() + FLUSH_PERIOD) {
                self.flush(&traces, queue);
                self.add(&waiting_notes(queue), 0, 0);
                self.note_losses();
            }
            self.add(&waiting_notes(queue), 0, 0);
            self.close();
        })
    }

    /// Writes a note if the counters have changed.
    pub fn note_losses(&mut self) {
        if std::mem::replace(&mut self.noted, self.losses.summary()) != self.noted {
            let written = self.loss_note(None).and_then(|note| self.append_within_limit(&note));
            self.judge(written);
        }
    }

    /// Writes the last note.
    pub fn close(&mut self) {
        let end = match self.tally.full.get() {
            None => "stopped",
            Some(Full::SizeLimit) => "max_size",
            Some(Full::Failed(_)) => "write_failed",
        };
        let closed = self.loss_note(Some(end)).and_then(|note| self.append(&note));
        let closed = closed.and_then(|()| match self.file.sync_data() {
            // A pipe has nothing to sync.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            synced => synced,
        });
        self.judge(closed.map(|()| true));
    }

    /// Writes lines that are compressed already, and returns how many spans there was room for.
    pub fn add(&mut self, members: &[u8], traces: u64, spans: u64) -> u64 {
        if self.tally.full.get().is_none() {
            let written = self.append_within_limit(members);
            self.judge(written);
        }
        if self.tally.full.get().is_some() {
            self.losses.add(Loss::FileFull, spans);
            return 0;
        }
        self.tally.traces.fetch_add(traces, Relaxed);
        spans
    }

    /// Writes whole traces, as many as there is room for.
    fn flush(&mut self, mut traces: &[Trace], queue: &Queue) {
        let spans = |traces: &[Trace]| traces.iter().map(|trace| trace.spans.len()).sum();
        let mut at_once = traces.len();
        while !traces.is_empty() && self.tally.full.get().is_none() {
            let (some, rest) = traces.split_at(at_once.min(traces.len()));
            match members(some, &self.added).and_then(|members| self.append_within_limit(&members))
            {
                Ok(true) => {
                    self.tally.traces.fetch_add(some.len() as u64, Relaxed);
                    queue.settle(spans(some), None);
                    traces = rest;
                }
                Ok(false) if some.len() > 1 => at_once = some.len() / 2,
                refused => self.judge(refused),
            }
        }
        queue.settle(spans(traces), Some(Loss::FileFull));
    }

    fn judge(&self, written: io::Result<bool>) {
        let _ = match written {
            Ok(true) => return,
            Ok(false) => self.tally.full.set(Full::SizeLimit),
            Err(error) => self.tally.full.set(Full::Failed(error)),
        };
    }

    /// Returns whether there was room.
    fn append_within_limit(&mut self, members: &[u8]) -> io::Result<bool> {
        let size = self.tally.bytes.load(Relaxed) + members.len() as u64 + LAST_NOTE_BYTES;
        if size > self.size_limit { Ok(false) } else { self.append(members).map(|()| true) }
    }

    fn append(&mut self, members: &[u8]) -> io::Result<()> {
        let before = self.file.stream_position();
        self.file.write_all(members).inspect_err(|_| {
            // Half a member would make other tools call the whole file damaged.
            if let Ok(before) = before {
                let _ = (self.file.set_len(before), self.file.seek(io::SeekFrom::Start(before)));
            }
        })?;
        self.tally.bytes.fetch_add(members.len() as u64, Relaxed);
        Ok(())
    }

    fn loss_note(&self, end: Option<&'static str>) -> io::Result<Vec<u8>> {
        let counts = self
            .losses
            .iter()
            .map(|(name, count)| (format!("{}{name}", notes::LOSS), count.into()));
        note(counts.chain(end.map(|end| (notes::END.into(), end.into()))))
    }
}

/// Says where and how a recording was made.
pub fn first_note(settings: impl Iterator<Item = (String, String)>) -> io::Result<Vec<u8>> {
    let facts = [
        (notes::HOST.into(), host::name()),
        (notes::KERNEL.into(), host::kernel_release()),
        (notes::AGENT_VERSION.into(), env!("CARGO_PKG_VERSION").into()),
    ];
    let settings = settings.map(|(key, value)| (format!("{}{key}", notes::SETTING), value));
    note(facts.into_iter().chain(settings).map(|(name, text)| (name, text.into())))
}

/// A note as it goes into a recording.
pub fn note(attributes: impl Iterator<Item = (String, Value)>) -> io::Result<Vec<u8>> {
    compress(&stamped_line(attributes)?)
}

/// The notes that wait in a queue, as they go into a recording.
pub fn waiting_notes(queue: &Queue) -> Vec<u8> {
    queue.take_notes().iter().filter_map(|line| compress(line).ok()).flatten().collect()
}

/// A note's line, with the format and the time.
pub fn stamped_line(attributes: impl Iterator<Item = (String, Value)>) -> io::Result<Vec<u8>> {
    let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let stamp =
        [(notes::FORMAT.into(), notes::CURRENT_FORMAT.into()), (notes::TIME.into(), now.into())];
    note_line(&stamp.into_iter().chain(attributes).collect::<Vec<_>>())
}
