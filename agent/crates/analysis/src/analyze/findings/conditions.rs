//! Checks the limits: the times at which a server's readings show it held back by something.

use borehole_model::stats::{FileSystem, Resources};

use super::suspects::Source;
use crate::analyze::{
    Analysis,
    labels::Label,
    readings::{DeviceWork, Volume, times_of},
    time_set::{MILLISECOND, SECOND, TimeSet},
};

/// A stop can begin this long before the look that finds it, and end this long after.
const LOOK_PERIOD: u64 = 250_000_000;
/// The share of a limit, or of all the CPUs, from which it is reached.
const FULL: f64 = 0.85;
/// The share of its time from which a device makes requests wait.
const BUSY: f64 = 0.5;

pub struct Condition {
    pub source: Source,
    pub host: Label,
    pub times: TimeSet,
}

fn length(reading: &Resources) -> f64 {
    (reading.end_unix_ns - reading.start_unix_ns).max(1) as f64
}

fn is_stopped(it: &Resources) -> bool {
    it.usage.stopped_ns > 0
}

fn lacks_memory(it: &Resources) -> bool {
    let faults = it.usage.major_faults as f64 / length(it) * SECOND;
    // Without a limit of its own, the pressure can be another process's.
    let is_its_own = it.memory_limit_bytes.is_some() || faults >= 20.0;
    it.usage.memory_stall_ns as f64 >= 0.1 * length(it) && is_its_own
}

fn is_throttled(it: &Resources) -> bool {
    it.usage.throttled_periods > 0 && it.usage.throttled_periods >= it.usage.cpu_periods / 5
}

fn lacks_descriptors(it: &Resources) -> bool {
    it.open_files
        .zip(it.max_open_files)
        .is_some_and(|(open, most)| open as f64 >= 0.97 * most as f64)
}

fn lacks_cpu(it: &Resources) -> bool {
    it.cpus > 0
        && it.usage.host_cpu_ns as f64 + it.usage.steal_ns as f64
            >= FULL * it.cpus as f64 * length(it)
}

/// The limit that a device's work comes nearest to: its name, its value, and the share that is used.
pub fn nearest_io_limit(it: &FileSystem, work: DeviceWork) -> Option<(&'static str, u64, f64)> {
    let (limits, io) = (it.io_limits, work.io);
    let all = [
        ("reads", limits.reads, io.reads),
        ("writes", limits.writes, io.writes),
        ("bytes read", limits.read_bytes, io.read_bytes),
        ("bytes written", limits.written_bytes, io.written_bytes),
    ];
    let share = |(name, limit, used): (_, Option<u64>, u64)| {
        Some((
            name,
            limit?,
            used as f64 * SECOND / work.nanoseconds.max(1.0) / limit?.max(1) as f64,
        ))
    };
    all.into_iter().filter_map(share).max_by(|a, b| a.2.total_cmp(&b.2))
}

fn is_at_io_limit(it: &FileSystem, work: DeviceWork) -> bool {
    nearest_io_limit(it, work).is_some_and(|(.., share)| share >= 0.7)
}

fn is_busy(it: &FileSystem, work: DeviceWork) -> bool {
    let mean = work.io.request_ns as f64 / work.operations().max(1.0);
    work.utilization() >= BUSY || mean >= 100.0 * MILLISECOND || it.unanswered_ns > 0
}

fn readings_when(
    volume: &Volume,
    holds: impl Fn(&FileSystem, DeviceWork) -> bool,
) -> impl Iterator<Item = [u64; 2]> {
    let found = volume.readings.iter().filter(move |([start, end], it)| {
        holds(it, DeviceWork { io: it.io.unwrap_or_default(), nanoseconds: (end - start) as f64 })
    });
    found.map(|(times, _)| *times)
}

pub fn times_when(volume: &Volume, holds: impl Fn(&FileSystem, DeviceWork) -> bool) -> TimeSet {
    TimeSet::new(readings_when(volume, holds), 0.0)
}

/// A recording starts a little before its first reading, and ends a little after its last.
fn to_the_edges(analysis: &Analysis, [start, end]: [u64; 2], [first, last]: [u64; 2]) -> [u64; 2] {
    let is_near = |a: u64, b: u64| a.abs_diff(b) <= 3 * SECOND as u64;
    let (before, after) = (analysis.extent.start.min(start), analysis.extent.end.max(end));
    [
        if start == first && is_near(start, before) { before } else { start },
        if end == last && is_near(end, after) { after } else { end },
    ]
}

/// They come in the order in which they claim a wait. A stopped server also seems short of all else.
pub fn find(analysis: &Analysis) -> Vec<Condition> {
    let mut found = Vec::new();
    let of_servers = |source: fn(Label) -> Source, holds: fn(&Resources) -> bool, margin: u64| {
        analysis.readings.servers.iter().map(move |(host, readings)| {
            let times = readings.iter().filter(|it| holds(it)).map(times_of);
            let (first, last) = (times_of(&readings[0]), times_of(&readings[readings.len() - 1]));
            let times = times.map(|it| to_the_edges(analysis, it, [first[0], last[1]]));
            let times = times.map(|[start, end]| [start.saturating_sub(margin), end + margin]);
            Condition { source: source(*host), host: *host, times: TimeSet::new(times, 0.0) }
        })
    };
    let of_volumes = |source: fn(_) -> Source, holds: fn(&FileSystem, DeviceWork) -> bool| {
        analysis.readings.volumes.iter().map(move |volume| Condition {
            source: source(volume.drives[0]),
            host: volume.host,
            times: {
                let all =
                    [volume.readings[0].0[0], volume.readings[volume.readings.len() - 1].0[1]];
                let held = readings_when(volume, holds).map(|it| to_the_edges(analysis, it, all));
                TimeSet::new(held, 0.0)
            },
        })
    };
    found.extend(of_servers(Source::Stall, is_stopped, LOOK_PERIOD));
    found.extend(of_servers(Source::Memory, lacks_memory, 0));
    found.extend(of_servers(Source::CpuLimit, is_throttled, 0));
    found.extend(of_servers(Source::OpenFiles, lacks_descriptors, 0));
    found.extend(of_volumes(Source::IoLimit, is_at_io_limit));
    // Of several busy drives, the one that is busy for longest is asked first.
    let mut busy: Vec<_> = of_volumes(Source::Drive, is_busy).collect();
    busy.sort_by(|a, b| b.times.total().total_cmp(&a.times.total()));
    found.extend(busy);
    found.extend(of_servers(Source::Cpu, lacks_cpu, 0));
    found.retain(|condition| !condition.times.is_empty());
    found
}
