//! Reads files into a store. Threads take turns at decompressing, and parse side by side.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use borehole_model::{
    sampling::Rate,
    span::Attr,
    stats::Stats,
    time::Window,
    trace_type::{TraceType, TypeSet},
};
use borehole_otlp::recording::{Line, Lines, ReadError, json, notes};
use indexmap::IndexSet;
use serde::Serialize;

use super::{
    readings::{LoadedStats, times_of},
    stalls::Stalls,
    store::{Name, Packer, Span, Store, Value},
};

const MAX_THREADS: usize = 4;
const MAX_SPANS: u64 = 100_000_000;
const MAX_STORE_BYTES: usize = 8 << 30;
const MAX_RESOURCES: usize = 100_000;
/// Longer spans are taken to be this long, which keeps every sum in range. It is about 19 hours.
pub const MAX_SPAN_DURATION: u64 = 1 << 46;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "the files hold more than can be analysed at once (100 million spans, 100,000 resources, 8 GiB packed); give fewer"
    )]
    TooLarge,
}

/// What is known of one file.
#[derive(Clone, Default, Serialize)]
pub struct FileFacts {
    pub path: String,
    pub spans: u64,
    /// These five are absent from other producers' files.
    pub format: Option<u64>,
    pub host: Option<String>,
    pub settings: BTreeMap<String, String>,
    pub losses: BTreeMap<String, u64>,
    pub end: Option<String>,
    pub damage: Option<String>,
    #[serde(skip)]
    pub unreadable_stats: u64,
}

/// What has to be known of all the spans before any trace is looked at.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    pub types: TypeSet,
    pub has_served: bool,
}

impl Extent {
    const EMPTY: Self = Self { start: u64::MAX, end: 0, types: TypeSet::NONE, has_served: false };

    fn join(&mut self, other: Self) {
        (self.start, self.end) = (self.start.min(other.start), self.end.max(other.end));
        self.types = self.types.union(other.types);
        self.has_served |= other.has_served;
    }
}

pub struct Loaded {
    pub store: Store,
    pub files: Vec<FileFacts>,
    pub extent: Extent,
    pub stalls: Stalls,
    pub stats: LoadedStats,
    /// Only what touches this is to be analysed.
    pub window: Window,
    /// For each resource, when its first span or reading began and when its last one ended.
    pub lifetimes: Vec<[u64; 2]>,
}

impl Loaded {
    fn note_life(&mut self, resource: u32, [start, end]: [u64; 2]) {
        let [first, last] = &mut self.lifetimes[resource as usize];
        (*first, *last) = (start.min(*first), end.max(*last));
    }
}

struct Shared {
    loaded: Loaded,
    resources: IndexSet<Vec<(String, String)>>,
    spans: u64,
    next_check: u64,
    error: Option<LoadError>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn load(files: Vec<Lines>) -> Result<Loaded, LoadError> {
    load_within(files, Window::ALL)
}

/// It takes each file only once it has read the one before.
pub fn load_within(
    files: impl IntoIterator<Item = Lines>,
    window: Window,
) -> Result<Loaded, LoadError> {
    let loaded = Loaded {
        store: Store::default(),
        files: Vec::new(),
        extent: Extent::EMPTY,
        stalls: Stalls::default(),
        stats: LoadedStats::default(),
        window,
        lifetimes: Vec::new(),
    };
    let shared = Mutex::new(Shared {
        loaded,
        resources: IndexSet::new(),
        spans: 0,
        next_check: 0,
        error: None,
    });
    let threads =
        std::thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS));
    for lines in files {
        let path = lines.path.to_string_lossy().into_owned();
        lock(&shared).loaded.files.push(FileFacts { path, ..FileFacts::default() });
        let lines = Mutex::new(lines);
        let work = || {
            if let Err(error) = read(&lines, &shared) {
                lock(&shared).error.get_or_insert(error);
            }
        };
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
        let mut shared = lock(&shared);
        shared.error.take().map_or(Ok(()), Err)?;
        shared.file().damage = lock(&lines).verdict()?;
    }
    let Shared { mut loaded, resources, .. } =
        shared.into_inner().unwrap_or_else(PoisonError::into_inner);
    loaded.store.resources = resources.into_iter().collect();
    loaded.stats.choose_periods();
    // A sample can begin late and end early, or hold nothing.
    let times = loaded.stats.rows.iter().map(|(_, row)| row.times());
    for [start, end] in times.filter(|[start, _]| *start > 0) {
        loaded.extent.join(Extent { start, end, ..Extent::EMPTY });
    }
    // A server that answers nobody has only its readings.
    let readings = loaded.stats.readings.iter().filter(|_| window != Window::ALL);
    for [start, end] in readings.map(|(_, reading)| times_of(reading)) {
        loaded.extent.join(Extent { start, end, ..Extent::EMPTY });
    }
    loaded.extent.end = loaded.extent.end.min(window.until);
    loaded.extent.start = loaded.extent.start.max(window.since).min(loaded.extent.end);
    Ok(loaded)
}

fn read(lines: &Mutex<Lines>, shared: &Mutex<Shared>) -> Result<(), LoadError> {
    let (mut packer, mut line, mut extent) = (Packer::new()?, Line::default(), Extent::EMPTY);
    let (mut stalls, file) = (Stalls::default(), lock(shared).loaded.files.len() as u32 - 1);
    let window = lock(shared).loaded.window;
    while lock(shared).error.is_none() && lock(lines).read(&mut line)? {
        let document = match json::parse(&line.bytes) {
            Ok(document) => document,
            Err(cause) => {
                lock(lines).reject(line.number, &cause);
                continue;
            }
        };
        for group in &document.resource_spans {
            let stats = stats_in(group);
            let resource = lock(shared).resource_of(group, stats)?;
            let (mut stored, mut own) = (Span { resource, file, ..Span::default() }, Extent::EMPTY);
            for span in group.scope_spans.iter().flat_map(|scope| &scope.spans) {
                convert(span, &mut stored);
                packer.push(span.trace_id.0, &stored);
                if window.overlaps([stored.start, stored.end()]) {
                    stalls.note(&stored);
                    own.join(Extent {
                        // A span without times must not stretch the timeline back to 1970.
                        start: if stored.start == 0 { u64::MAX } else { stored.start },
                        end: stored.end(),
                        types: stored.trace_type().into_iter().collect(),
                        has_served: stored.is(TraceType::S3) || stored.is(TraceType::Rpc),
                    });
                }
                if packer.is_full() {
                    let block = packer.seal()?;
                    lock(shared).loaded.store.add(block);
                }
            }
            if own.end > 0 {
                lock(shared).loaded.note_life(resource, [own.start, own.end]);
            }
            extent.join(own);
        }
    }
    let loaded = &mut lock(shared).loaded;
    loaded.store.add(packer.seal()?);
    loaded.extent.join(extent);
    loaded.stalls.join(stalls);
    Ok(())
}

/// The statistics, if the group is a note of those.
fn stats_in(group: &json::ResourceSpans) -> Option<serde_json::Result<Stats>> {
    let is_note = group.scope_spans.iter().all(|scope| scope.spans.is_empty());
    let attributes = &group.resource.as_ref().filter(|_| is_note)?.attributes;
    let pair = attributes.iter().find(|pair| pair.key == notes::STATS)?;
    Some(serde_json::from_str(&pair.value.text()))
}

fn convert<'a>(span: &'a json::Span, into: &mut Span<'a>) {
    let [start, end] = [span.start_time_unix_nano, span.end_time_unix_nano]
        .map(|time| time.unsigned().min(i64::MAX as u64));
    (into.id, into.parent) = (span.span_id.0, span.parent_span_id.map_or([0; 8], |id| id.0));
    (into.start, into.took) =
        (start, if start == 0 { 0 } else { end.saturating_sub(start).min(MAX_SPAN_DURATION) });
    into.served = span.kind.unsigned() == json::SERVER_KIND;
    into.outgoing = span.kind.unsigned() == json::CLIENT_KIND;
    into.failed =
        span.status.as_ref().is_some_and(|status| status.code.unsigned() == json::ERROR_STATUS);
    (into.name, into.type_index) = (&span.name, None);
    into.attributes.clear();
    let mut threshold = span.trace_state.as_deref().and_then(Rate::threshold_in);
    for pair in &span.attributes {
        let value =
            pair.value.number().map_or_else(|| Value::Text(pair.value.text()), Value::Number);
        let key = Name::of(&pair.key);
        if key.is(Attr::Type)
            && let Value::Text(name) = &value
            && let Some(index) = TraceType::ALL.iter().position(|known| known.name() == name)
        {
            into.type_index = Some(index as u8);
        } else {
            if key.is(Attr::Threshold) {
                threshold = Rate::parse_threshold(&value.text());
            }
            into.attributes.push((key, value));
        }
    }
    into.rate_weight = threshold.map(Rate::weight);
}

impl Shared {
    fn file(&mut self) -> &mut FileFacts {
        self.loaded.files.last_mut().expect("a file is listed before it is read")
    }

    /// Counts a group's spans and gives its resource's index, or takes in the note that it is.
    fn resource_of(
        &mut self,
        group: &json::ResourceSpans,
        stats: Option<serde_json::Result<Stats>>,
    ) -> Result<u32, LoadError> {
        let attributes = group.resource.as_ref().map_or(&[][..], |resource| &resource.attributes);
        let spans = group.scope_spans.iter().map(|scope| scope.spans.len() as u64).sum::<u64>();
        if spans == 0 && stats.is_none() {
            if attributes.iter().any(|pair| pair.key == notes::FORMAT) {
                attributes.iter().for_each(|pair| self.file().note(pair));
            }
            return Ok(0);
        }
        self.file().spans += spans;
        self.spans += spans;
        let is_due = self.spans > self.next_check;
        self.next_check += if is_due { 100_000 } else { 0 };
        if self.spans > MAX_SPANS
            || self.resources.len() > MAX_RESOURCES
            || is_due && self.loaded.store.memory() > MAX_STORE_BYTES
        {
            return Err(LoadError::TooLarge);
        }
        let of_note = [notes::FORMAT, notes::TIME, notes::STATS];
        let pairs = attributes.iter().filter(|pair| !of_note.contains(&&*pair.key));
        let pairs = pairs.map(|pair| (pair.key.to_string(), pair.value.text().into_owned()));
        let resource = self.resources.insert_full(pairs.collect()).0 as u32;
        self.loaded.lifetimes.resize(self.resources.len(), [u64::MAX, 0]);
        match stats {
            Some(Ok(mut stats)) => {
                let window = self.loaded.window;
                stats.requests.retain(|group| window.contains(group.end_unix_ns));
                stats.resources.take_if(|reading| !window.overlaps(times_of(reading)));
                stats.resources.iter().for_each(|it| self.loaded.note_life(resource, times_of(it)));
                self.loaded.stats.add(resource, stats);
            }
            Some(Err(_)) => self.file().unreadable_stats += 1,
            None => {}
        }
        Ok(resource)
    }
}

impl FileFacts {
    /// Whether it is one of the many files of a history.
    pub fn is_history(&self) -> bool {
        self.settings.contains_key(notes::setting::HISTORY)
    }

    fn note(&mut self, pair: &json::KeyValue) {
        const MAX_KEYS: usize = 256;
        let text = || pair.value.text().into_owned();
        match (
            &*pair.key,
            pair.key.strip_prefix(notes::SETTING),
            pair.key.strip_prefix(notes::LOSS),
        ) {
            (notes::FORMAT, ..) => self.format = self.format.max(pair.value.number()),
            (notes::HOST, ..) => self.host = Some(text()),
            (notes::END, ..) => self.end = Some(text()),
            _ if self.settings.len() + self.losses.len() >= MAX_KEYS => {}
            (_, Some(setting), _) => _ = self.settings.insert(setting.into(), text()),
            // Counters only rise, so the order in which notes are read does not matter.
            (_, _, Some(loss)) if let Some(count @ 1..) = pair.value.number() => {
                let known = self.losses.entry(loss.into()).or_default();
                *known = count.max(*known);
            }
            (key, ..)
                if let Some((loss, count)) =
                    key.strip_prefix(notes::NEW_LOSS).zip(pair.value.number()) =>
            {
                let known = self.losses.entry(loss.into()).or_default();
                *known = known.saturating_add(count);
            }
            _ => {}
        }
    }
}
