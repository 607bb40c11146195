//! The flight recorder: keeps a target's latest traces in memory, compressed, and saves them as a
//! recording when a request has been slow, or when it is asked to.

use std::{
    collections::VecDeque,
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_engine::sample::Sampler;
use borehole_model::{
    humanize,
    loss::{Loss, Losses},
    span::{SpanKind, Trace},
    trace_type::TraceType::{Rpc, S3, Tables},
};
use borehole_otlp::{
    queue::{Queue, QueueSender},
    recording::members,
};

use super::{
    DumpDirectory, Recorder,
    recorder::{FLUSH_PERIOD, FLUSH_SPANS, Full, waiting_notes},
};

const MAX_HELD_BYTES: usize = 32 << 20;
/// The other requests that a stall held up end soon after the first.
const AFTERMATH: Duration = Duration::from_secs(3);
/// Enough for the first and the last note.
const NOTE_BYTES: u64 = 16 << 10;

/// What its target's settings say.
#[derive(Clone, PartialEq)]
pub struct FlightConfig {
    pub threshold: Duration,
    pub added: Vec<(String, String)>,
    pub settings: Vec<(String, String)>,
}

struct Chunk {
    at: Instant,
    members: Vec<u8>,
    traces: u64,
    spans: u64,
    has_slow_request: bool,
    /// The agent's counters before it was gathered.
    lost_before: Vec<u64>,
}

#[derive(Default)]
struct History {
    /// Absent while it is off.
    config: Option<FlightConfig>,
    chunks: VecDeque<Arc<Chunk>>,
    bytes: usize,
}

pub struct FlightRecorder {
    length: Duration,
    /// Never held during I/O, so capture can take it.
    history: Mutex<History>,
    directory: Mutex<DumpDirectory>,
    losses: Arc<Losses>,
}

impl FlightRecorder {
    pub fn new(length: Duration, directory: DumpDirectory, losses: Arc<Losses>) -> Arc<Self> {
        Self { length, history: Mutex::default(), directory: directory.into(), losses }.into()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A change of redaction forgets the history, which has names that may now be hidden.
    pub fn set(&self, config: Option<FlightConfig>) {
        let redaction = |config: &Option<FlightConfig>| {
            config.as_ref()?.settings.iter().find(|(key, _)| key == "redact").cloned()
        };
        let mut history = self.history();
        if redaction(&history.config) != redaction(&config) {
            *history = History::default();
        }
        history.config = config;
    }

    pub fn start(self: Arc<Self>, losses: Arc<Losses>) -> QueueSender {
        QueueSender::spawn(losses, move |queue| {
            // When the last file was saved, and when the next is to be.
            let (mut saved, mut due) = (None, None);
            loop {
                let lost_before = self.losses.iter().map(|(_, count)| count).collect();
                let traces = queue.gather(FLUSH_SPANS, Instant::now() + FLUSH_PERIOD);
                let (is_last, now) = (traces.is_none(), Instant::now());
                if self.add(&traces.unwrap_or_default(), lost_before, queue) == Some(true) {
                    let rested = saved.map(|last| last + self.length / 2);
                    due.get_or_insert((now + AFTERMATH).max(rested.unwrap_or(now)));
                }
                let is_new = |chunk: &Chunk| saved.is_none_or(|last| chunk.at > last);
                let is_pressed =
                    !self.trim(|chunk| due.is_some() && chunk.has_slow_request && is_new(chunk));
                if due.take_if(|due| *due <= now || is_last || is_pressed).is_some() {
                    let outcome = self.save(is_new);
                    match &outcome {
                        Ok(path) => log::info!("a request was slow; saved {path:?}"),
                        Err(problem) => log::warn!("a request was slow, but {problem}"),
                    }
                    queue.swap_problem(outcome.err());
                    saved = Some(Instant::now());
                }
                if is_last {
                    return;
                }
            }
        })
    }

    /// Returns whether a request among them was slow.
    fn add(&self, traces: &[Trace], lost_before: Vec<u64>, queue: &Queue) -> Option<bool> {
        let spans = traces.iter().map(|trace| trace.spans.len()).sum();
        queue.settle(spans, None);
        let notes = waiting_notes(queue);
        let config = self.history().config.clone().filter(|_| spans > 0 || !notes.is_empty())?;
        let is_slow = |trace: &Trace| {
            let root = &trace.spans[0];
            root.kind == SpanKind::Server
                && matches!(root.trace_type, S3 | Tables | Rpc)
                && Sampler::is_slow(root, config.threshold)
        };
        let has_slow_request = traces.iter().any(is_slow);
        let members = [members(traces, &config.added).ok()?, notes].concat();
        let (at, traces, spans) = (Instant::now(), traces.len() as u64, spans as u64);
        let mut history = self.history();
        history.bytes += members.len();
        history
            .chunks
            .push_back(Chunk { at, members, traces, spans, has_slow_request, lost_before }.into());
        Some(has_slow_request)
    }

    /// Forgets what is too old or too much. Returns false if that stops at a chunk that `must_stay`.
    fn trim(&self, must_stay: impl Fn(&Chunk) -> bool) -> bool {
        let mut history = self.history();
        while let Some(oldest) = history.chunks.front().cloned()
            && (history.bytes > MAX_HELD_BYTES || oldest.at.elapsed() > self.length)
        {
            if must_stay(&oldest) {
                return false;
            }
            history.bytes -= oldest.members.len();
            history.chunks.pop_front();
        }
        true
    }

    /// Saves all that it holds.
    pub fn dump(&self) -> Result<PathBuf, String> {
        self.save(|_| true)
    }

    fn save(&self, wants: impl Fn(&Chunk) -> bool) -> Result<PathBuf, String> {
        let (config, mut chunks) = {
            let history = self.history();
            let chunks: VecDeque<_> =
                history.chunks.iter().filter(|it| wants(it)).cloned().collect();
            (history.config.clone(), chunks)
        };
        let config = config.ok_or("the flight recorder is off; turn it on with `borehole config set target:flight flight=on`")?;
        let directory = self.directory.lock().unwrap_or_else(PoisonError::into_inner);
        let spans = |chunks: &VecDeque<Arc<Chunk>>| chunks.iter().map(|it| it.spans).sum::<u64>();
        let wanted = spans(&chunks);
        let outcome = {
            let mut size =
                NOTE_BYTES + chunks.iter().map(|it| it.members.len() as u64).sum::<u64>();
            while size > directory.max_bytes
                && let Some(oldest) = chunks.pop_front()
            {
                size -= oldest.members.len() as u64;
            }
            let left_out = wanted - spans(&chunks);
            let written = directory.add(|file| self.write(file, &config, &chunks, left_out));
            let dir = &directory.dir;
            written.map_err(|error| {
                format!("{} cannot be written to {dir:?}: {error}; free some space, or give another --flight-dir", humanize::size(size))
            })
        };
        self.losses.add(Loss::FileFull, wanted - outcome.as_ref().map_or(0, |_| spans(&chunks)));
        outcome
    }

    /// Its notes count only what was lost in the time that it covers.
    fn write(
        &self,
        file: std::fs::File,
        config: &FlightConfig,
        chunks: &VecDeque<Arc<Chunk>>,
        left_out: u64,
    ) -> io::Result<()> {
        let (losses, before) =
            (Losses::default(), chunks.front().into_iter().flat_map(|it| &it.lost_before));
        self.losses
            .iter()
            .zip(before)
            .for_each(|((name, now), before)| losses.add_named(name, now - before));
        losses.add(Loss::FileFull, left_out);
        let (added, tally, noted) = Default::default();
        let mut recorder =
            Recorder { file, size_limit: u64::MAX, added, losses: losses.into(), tally, noted };
        recorder.introduce(config.settings.iter().cloned())?;
        chunks.iter().for_each(|chunk| _ = recorder.add(&chunk.members, chunk.traces, chunk.spans));
        recorder.close();
        match recorder.tally.full.get() {
            Some(Full::Failed(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            _ => Ok(()),
        }
    }
}
