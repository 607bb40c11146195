//! Whose work filled the drives that requests waited for.

use std::collections::BTreeMap;

use borehole_model::humanize::{duration, percent, size};
use serde_json::json;

use super::{cpu::top_samples, drives::Group, work};
use crate::analyze::{
    findings::{
        Candidate, Cause, Context,
        holders::Holders,
        peers,
        suspects::{Source, Victim},
    },
    hardware,
    index::Role,
    loads::{Load, Usage},
    readings::DeviceWork,
    request_log::Row,
    time_set::{SECOND, TimeSet},
};

/// A holder must have been at work during this share of the lost time.
pub const COINCIDES: f64 = 0.75;
/// Other processes compete from this many bytes, or requests, a second, if that is most of the device's.
const HEAVY_RIVAL: (f64, f64) = (1e6, 50.0);
/// Background work competes from this many calls a second, and this share of the requests' own.
const HEAVY_BACKGROUND: (f32, f32) = (50.0, 0.5);
/// Moving this many bytes keeps a drive as busy as one operation does.
const BYTES_PER_OPERATION: f64 = 128.0 * 1024.0;
/// What a file system adds to each operation of a request, for its journal and its inodes.
const METADATA_BYTES: f64 = 4.0 * 1024.0;
const PAGE_BYTES: f64 = 4096.0;

/// The finding for whatever filled the drives, if something did.
pub fn holder<'a>(group: &Group<'a, '_>, is_outlier: bool) -> Option<Candidate<'a>> {
    let of_server = || (!is_outlier).then(|| page_cache(group).or_else(|| tenant(group))).flatten();
    rival(group).or_else(|| background(group, is_outlier)).or_else(of_server)
}

/// The reads are of pages that the server's cgroup has no room to keep.
fn page_cache<'a>(group: &Group<'a, '_>) -> Option<Candidate<'a>> {
    let (analysis, times) = (group.context.analysis, &group.harm.times);
    let host = analysis.drives[group.drives[0]].host;
    let limit =
        analysis.readings.during(host, times).filter_map(|it| it.memory_limit_bytes).min()?;
    let again = analysis.readings.usage(host, times).0.refaults as f64 * PAGE_BYTES;
    let all = group.work?.bytes() * group.drives.len() as f64;
    let name = group.context.name(host);
    let claim = format!(
        "The server on {name} is short of memory, under its cgroup's limit of {}: {} of the work of {} is to read again what the page cache had just dropped.",
        size(limit),
        percent(again.min(all), all),
        group.in_words()
    );
    (again >= all / 2.0 && !group.is_slow_for_any())
        .then(|| Candidate::new(Cause::Memory, name, claim, group.harm.clone()))
}

/// About how many operations of each drive a row's requests need.
fn demand(context: &Context, row: &Row) -> f64 {
    let name = context.name(row.attributes.operation);
    let operations = match () {
        _ if work::is_listing(name) => (row.took - f64::from(row.client_wait)) / hardware::SEEK,
        _ if name.contains(".Get") || name.contains(".Head") => 0.5,
        _ => 4.0,
    };
    row.count * (operations + f64::from(row.bytes) / BYTES_PER_OPERATION)
}

/// A drive that stands out only while something else uses it is not blamed.
pub fn has_no_holder(group: &Group) -> bool {
    let (Context { analysis, outliers, .. }, id) = (group.context, group.drives[0]);
    let drive = &analysis.drives[id];
    let loads =
        drive.devices.iter().filter_map(|it| analysis.loads.0.get(&(drive.host, it.clone())));
    loads.flatten().all(|load| !is_contested(load, false))
        && (drive.background < group.context.length() / 4.0
            || !peers::works_more_than_peers(analysis, outliers, id))
}

fn rival<'a>(group: &Group<'a, '_>) -> Option<Candidate<'a>> {
    let (analysis, first) = (group.context.analysis, group.drives[0]);
    let drive = &analysis.drives[first];
    let (device, loads) = drive
        .devices
        .iter()
        .find_map(|it| Some((it, analysis.loads.0.get(&(drive.host, it.clone()))?)))?;
    // The kernel writes back for the server too, so its threads count only if they write far more.
    let of_kernel =
        loads.iter().flat_map(|load| &load.others).filter(|(_, is_kernel, _)| *is_kernel);
    let written: f64 = analysis.log.rows.iter().map(|row| f64::from(row.bytes) * row.count).sum();
    let counts_kernel = of_kernel.map(|(.., usage)| usage.bytes).sum::<f64>()
        >= 2.0 * written.max(drive.written) + 5.0 * HEAVY_RIVAL.0 * loads.len() as f64;
    let contested: Vec<_> = loads.iter().filter(|load| is_contested(load, counts_kernel)).collect();
    let times = TimeSet::new(contested.iter().map(|load| [load.start, load.end]), SECOND);
    // The users of a drive are counted only once a sampled request has been seen on it.
    let unknown_until = times
        .bounds()
        .filter(|_| group.work.is_some_and(|it| unexplained_share(group, it) >= 0.5))
        .map(|[start, _]| start);
    let met_them =
        |it: &Victim| times.overlap(it.row.times()) > 0.0 || Some(it.row.end) < unknown_until;
    (group.harm.share_where(met_them) >= COINCIDES).then_some(())?;
    let (mut by_name, mut all) = (BTreeMap::<_, Usage>::new(), Usage::default());
    for load in &contested {
        all.add(load.traced);
        for (name, is_kernel, usage) in &load.others {
            all.add(*usage);
            if counts_kernel || !is_kernel {
                by_name.entry(*name).or_default().add(*usage);
            }
        }
    }
    let share = |it: &Usage| it.bytes / all.bytes.max(1.0) + it.requests / all.requests.max(1.0);
    let (name, usage) =
        by_name.into_iter().max_by(|(_, a), (_, b)| share(a).total_cmp(&share(b)))?;
    let name = group.context.name(name);
    let claim = format!(
        "Drive {} is busy with another process: in {}, {name} queued {} on {device}, {} of its bytes and {} of its requests. That shows no fault of the drive's.",
        analysis.drive_and_device(first),
        duration(times.total() as u64),
        size(usage.bytes as u64),
        percent(usage.bytes, all.bytes),
        percent(usage.requests, all.requests),
    );
    let figures = json!({ "process": name, "device": device, "bytes": usage.bytes as u64, "block_requests": usage.requests as u64 });
    Some(
        Candidate::new(
            Cause::DriveContention,
            analysis.drive_name(first),
            claim,
            group.harm.clone(),
        )
        .with(figures),
    )
}

/// The share of a device's work that the requests of that time cannot account for.
fn unexplained_share(group: &Group, work: DeviceWork) -> f64 {
    let rows = || group.context.rows_during(&group.harm.times);
    let operations: f64 = rows().map(|row| demand(group.context, row)).sum();
    // An object is spread over the drives, with at most as much again for its parity.
    let spread = (2.0 / group.drives.len() as f64).min(1.0);
    let moved: f64 = rows().map(|row| f64::from(row.bytes) * row.count).sum();
    let bytes = spread * moved + METADATA_BYTES * operations;
    let done = work.io.reads as f64 + work.io.writes as f64 + work.bytes() / BYTES_PER_OPERATION;
    1.0 - (operations / done.max(1.0)).min(bytes / work.bytes().max(1.0))
}

fn background<'a>(group: &Group<'a, '_>, is_outlier: bool) -> Option<Candidate<'a>> {
    let (context, analysis) = (group.context, group.context.analysis);
    let (host, window) = (analysis.drives[group.drives[0]].host, &group.harm.times);
    let is_heavy = |[start, end]: [u64; 2]| {
        let work = analysis.activity.during(host, start, end);
        work.background >= HEAVY_BACKGROUND.0.max(HEAVY_BACKGROUND.1 * work.requests)
    };
    let in_calls =
        group.drives.iter().map(|it| analysis.drives[*it].background).fold(0.0, f64::max);
    // A drive that stands out under work that its peers have too, all the time, is slow.
    let has_calm = window.total() <= 0.8 * context.length();
    let by_traces = group.harm.share_where(|it| is_heavy(it.row.times())) >= COINCIDES
        && in_calls >= window.total() / 4.0
        && (has_calm || !is_outlier);
    let by_device =
        group.work.is_some_and(|it| it.utilization() >= 0.4 && unexplained_share(group, it) >= 0.4);
    let efforts = analysis.activity.background.iter().filter(|((on, _), _)| *on == host);
    let effort = efforts
        .max_by(|(_, a), (_, b)| a.work.total_cmp(&b.work))
        .filter(|(_, it)| by_traces || it.bytes >= 1e6);
    let running =
        top_samples(context, host, window, |it| &it.work).map(|(_, samples)| &*samples.work);
    let name = effort
        .map(|((_, name), _)| context.name(*name))
        .or(running)
        .filter(|_| by_traces || by_device)?;
    let evidence = match group.work.filter(|_| by_device) {
        Some(work) => format!(
            "requests account for only {} of the device's work, while {name} runs",
            percent(1.0 - unexplained_share(group, work), 1.0)
        ),
        None => format!(
            "it is {} of their work, most of it {name}",
            percent(analysis.activity.background_share(host), 1.0)
        ),
    };
    let own = analysis
        .units
        .iter()
        .filter(|it| it.role == Role::Background && context.name(it.attributes.operation) == name);
    let figures = json!({
        "node": context.name(host),
        "calls": effort.map(|(_, it)| it.calls.rounded()),
        "bytes": effort.map(|(_, it)| it.bytes as u64),
        "background_trace_id": own.max_by_key(|unit| unit.took).map(|it| analysis.store.id(it.trace).to_string()),
    });
    let claim = format!(
        "Background work competes for {} of {}: {evidence}.",
        group.in_words(),
        context.name(host)
    );
    Some(Candidate::new(Cause::BackgroundWork, name, claim, group.harm.clone()).with(figures))
}

fn tenant<'a>(group: &Group<'a, '_>) -> Option<Candidate<'a>> {
    // Small operations that are slow are not a queue's doing.
    let has_small_operations = group
        .work
        .is_some_and(|it| it.bytes() / it.operations().max(1.0) < BYTES_PER_OPERATION / 2.0);
    let is_limited = group.context.condition(Source::IoLimit(group.drives[0])).is_some();
    if has_small_operations && group.is_slow_for_any()
        || group.work.is_some_and(|it| it.utilization() < 0.6) && !is_limited
    {
        return None;
    }
    let (holders, harm) =
        Holders::of_bystanders(group.context, &group.victims, &group.harm.times, |row| {
            demand(group.context, row)
        })?;
    let claim = format!(
        "Some requests fill the queues of {}: {} the work. That shows no fault of any drive's.",
        group.in_words(),
        holders.in_words()
    );
    harm.is_sustained(group.context).then(|| {
        Candidate::new(Cause::NoisyNeighbor, holders.subject(), claim, harm)
            .with(json!({ "resource": "drives" }))
    })
}

fn is_contested(load: &Load, counts_kernel: bool) -> bool {
    let (mut others, seconds) = (Usage::default(), (load.end - load.start) as f64 / SECOND);
    load.others
        .iter()
        .filter(|(_, is_kernel, _)| counts_kernel || !is_kernel)
        .for_each(|(.., usage)| others.add(*usage));
    others.bytes >= load.traced.bytes.max(HEAVY_RIVAL.0 * seconds)
        || others.requests >= load.traced.requests.max(HEAVY_RIVAL.1 * seconds)
}
