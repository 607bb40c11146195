//! Other processes that keep a server's drive busy.

use std::collections::BTreeMap;

use borehole_model::humanize::{duration, percent, size};
use serde_json::json;

use super::{
    Cause, MILLISECOND, SECOND, Suspicion, counted_requests, drives::described, kept_total, total,
};
use crate::analyze::{
    Analysis, Unit,
    drives::{Drive, DriveId},
    loads::{Load, Usage},
};

/// Others compete from this many bytes, or requests, a second, if that is most of the device's.
const HEAVY: (f64, f64) = (1e6, 50.0);
/// A request was held up if it waited for the drive this long, and this share of its time.
const WAIT: (f64, f64) = (20.0 * MILLISECOND, 1.0 / 3.0);
/// Beside enough requests at other times, those that met the others must wait this much longer.
const SLOWDOWN: (usize, f64) = (10, 1.5);

/// With each, all the requests that met the others, also those that waited too little to be victims.
pub fn on_drives(analysis: &Analysis) -> Vec<(Suspicion<'_>, Vec<&Unit>)> {
    let mut found = Vec::new();
    for ((host, device), loads) in &analysis.loads.0 {
        let is_on_it =
            |(_, drive): &(DriveId, &Drive)| drive.host == *host && drive.devices.contains(device);
        let drives: Vec<_> = analysis.drives.iter().filter(is_on_it).collect();
        found.extend(on_device(analysis, device, &drives, loads));
    }
    // A stacked device and those below it tell the same story.
    found.sort_by(|(a, _), (b, _)| {
        a.subject.cmp(&b.subject).then(b.time_lost.total_cmp(&a.time_lost))
    });
    found.dedup_by(|(a, _), (b, _)| a.subject == b.subject);
    found
}

/// The kernel writes back for the server too, so its threads count only if they write far more.
fn kernel_is_foreign(analysis: &Analysis, drives: &[(DriveId, &Drive)], loads: &[Load]) -> bool {
    let is_whole = analysis
        .files
        .iter()
        .all(|it| it.settings.get("sample_rate").is_none_or(|rate| rate == "1"));
    let kernel = loads.iter().flat_map(|load| &load.others).filter(|(_, is_kernel, _)| *is_kernel);
    let bytes: f64 = kernel.map(|(.., usage)| usage.bytes).sum();
    let own: f64 = drives.iter().map(|(_, drive)| drive.written).sum();
    is_whole && bytes >= 2.0 * own + 5.0 * HEAVY.0 * loads.len() as f64
}

fn on_device<'a>(
    analysis: &'a Analysis,
    device: &str,
    drives: &[(DriveId, &Drive)],
    loads: &'a [Load],
) -> Option<(Suspicion<'a>, Vec<&'a Unit>)> {
    let counts_kernel = kernel_is_foreign(analysis, drives, loads);
    let rivals = |load: &'a Load| {
        load.others.iter().filter(move |(_, is_kernel, _)| counts_kernel || !is_kernel)
    };
    let is_contested = |load: &&'a Load| {
        let (mut others, seconds) = (Usage::default(), (load.end - load.start) as f64 / SECOND);
        rivals(load).for_each(|(.., usage)| others.add(*usage));
        others.bytes >= load.traced.bytes.max(HEAVY.0 * seconds)
            || others.requests >= load.traced.requests.max(HEAVY.1 * seconds)
    };
    let mut contested: Vec<_> = loads.iter().filter(is_contested).collect();
    contested.sort_by_key(|load| load.end);
    let met_them = |unit: &&Unit| {
        let next = contested.get(contested.partition_point(|load| load.end <= unit.start));
        next.is_some_and(|load| load.start < unit.end())
    };
    let on_drives =
        analysis.requests().filter(|unit| drives.iter().any(|(id, _)| unit.drive == Some(*id)));
    let (met, quiet): (Vec<_>, Vec<_>) = on_drives.partition(met_them);
    let mean = |units: &[&Unit]| total(units, |unit| unit.drive_time) / total(units, |_| 1.0);
    let is_no_worse = quiet.len() >= SLOWDOWN.0 && mean(&met) < SLOWDOWN.1 * mean(&quiet);
    let mut victims = met.clone();
    victims.retain(|unit| f64::from(unit.drive_time) >= WAIT.0.max(WAIT.1 * unit.took as f64));
    let waited = total(&victims, |unit| unit.drive_time);
    if is_no_worse || kept_total(&victims, |unit| unit.drive_time) < SECOND {
        return None;
    }

    let (mut by_name, mut all) = (BTreeMap::<_, Usage>::new(), Usage::default());
    for load in &contested {
        rivals(load).for_each(|(name, _, usage)| by_name.entry(*name).or_default().add(*usage));
        load.others
            .iter()
            .map(|(.., usage)| *usage)
            .chain([load.traced])
            .for_each(|it| all.add(it));
    }
    let share =
        |usage: &Usage| usage.bytes / all.bytes.max(1.0) + usage.requests / all.requests.max(1.0);
    let (name, usage) =
        by_name.into_iter().max_by(|(_, a), (_, b)| share(a).total_cmp(&share(b)))?;
    let (id, _) = drives.iter().max_by(|(_, a), (_, b)| a.awaited.total_cmp(&b.awaited))?;
    let (name, seconds) =
        (&analysis.labels[name], contested.iter().map(|it| it.end - it.start).sum::<u64>());
    let suspicion = Suspicion {
        cause: Cause::DriveContention,
        subject: analysis.drive_name(*id),
        sentence: format!(
            "Drive {} is busy with another process: in {}, {name} queued {} on {device}, {} of its bytes and {} of its requests. {} waited {} for the drive, {} of their time. That shows no fault of the drive's.",
            described(analysis, *id),
            duration(seconds),
            size(usage.bytes as u64),
            percent(usage.bytes, all.bytes),
            percent(usage.requests, all.requests),
            counted_requests(&victims),
            duration(waited as u64),
            percent(waited, total(&victims, |unit| unit.took as f32))
        ),
        figures: json!({ "process": name, "device": device, "bytes": usage.bytes as u64, "block_requests": usage.requests as u64 }),
        victims,
        time_lost: waited,
        example: None,
    };
    Some((suspicion, met))
}
