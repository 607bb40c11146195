//! Drives that fail their calls, that are full, or whose file system is read-only or gone.

use borehole_model::{
    humanize::{count, percent, size},
    stats::Space,
};
use serde_json::json;

use crate::analyze::{
    drives::DriveId,
    estimate::Estimate,
    findings::{Candidate, Cause, Context, Severity, conditions::times_when, harm::Harm},
    latencies::Latencies,
    readings::Volume,
    time_set::{SECOND, TimeSet},
};

/// Faults of the process or of its peer, which a file call reports all the same.
const NOT_THE_DRIVES: [&str; 9] = [
    "EBADF",
    "ECONNRESET",
    "EFAULT",
    "EMFILE",
    "ENAMETOOLONG",
    "ENFILE",
    "ENOMEM",
    "EPIPE",
    "ESPIPE",
];
/// Servers keep some room free, so a drive is full for them below this share.
const NEARLY_FULL: f64 = 0.02;
const FEW_INODES: u64 = 2000;
/// A failed call is seen only while the deep tier is on, so the fault lasts this much longer.
const MARGIN: u64 = (10.0 * SECOND) as u64;

pub fn explain<'a>(context: &Context<'a>, found: &mut Vec<Candidate<'a>>) {
    let analysis = context.analysis;
    found.extend(analysis.drives.iter().filter_map(|(id, _)| failing(context, id)));
    for volume in &analysis.readings.volumes {
        let name = analysis.drive_name(volume.drives[0]);
        if !found.iter().any(|it| it.cause == Cause::DriveErrors && it.subject == name) {
            found.extend(unusable(context, volume).or_else(|| full(context, volume)));
        }
    }
}

fn failing<'a>(context: &Context<'a>, id: DriveId) -> Option<Candidate<'a>> {
    let (analysis, drive) = (context.analysis, &context.analysis.drives[id]);
    let faults =
        drive.errors.iter().filter(|((_, error), _)| !NOT_THE_DRIVES.contains(&error.as_str()));
    let failed: Estimate = faults.clone().map(|(_, (count, _))| *count).sum();
    let ((call, error), (most, example)) = faults.max_by_key(|(_, (count, _))| count.rounded())?;
    let calls: Estimate = drive.calls.values().map(Latencies::count).sum();
    let meaning = match error.as_str() {
        "ENOSPC" | "EDQUOT" => {
            let space = analysis.readings.volume_of(id).and_then(least_space);
            format!(
                ": it is full{}",
                space.map(|it| format!(", with {}", space_in_words(it))).unwrap_or_default()
            )
        }
        "EROFS" => ": its file system is read-only".into(),
        "EACCES" | "EPERM" => ": the server is not allowed to use it".into(),
        _ => String::new(),
    };
    let claim = format!(
        "Drive {} failed {failed} of {}, most often {call} with {error} ({}){meaning}.",
        analysis.drive_and_device(id),
        calls.counted("call"),
        most.counted("time"),
    );
    let figures = json!({ "failed_calls": failed.rounded(), "calls": calls.rounded(), "call": call, "error": error });
    let end = analysis.extent.end;
    let times = drive
        .failing
        .map(|[first, last]| [first, if last + MARGIN >= end { end.max(last) } else { last }]);
    Some(Candidate {
        severity: Severity::Critical,
        times: TimeSet::new(times, 0.0),
        example: Some(*example),
        ..Candidate::new(Cause::DriveErrors, analysis.drive_name(id), claim, Harm::default())
            .with(figures)
    })
}

fn unusable<'a>(context: &Context<'a>, volume: &Volume) -> Option<Candidate<'a>> {
    let (analysis, drive) = (context.analysis, volume.drives[0]);
    // The command line can name a mount that holds no data, such as a container's read-only root.
    let holds_data =
        volume.readings.iter().any(|(_, it)| !it.drives.is_empty() || !it.is_read_only);
    let states = [
        ("is no longer mounted", times_when(volume, |it, _| it.is_unmounted)),
        ("is mounted read-only", times_when(volume, |it, _| it.is_read_only && holds_data)),
    ];
    let (state, times) = states.into_iter().find(|(_, times)| times.total() >= 2.0 * SECOND)?;
    let claim = format!("The file system of drive {} {state}.", analysis.drive_and_device(drive));
    Some(Candidate {
        severity: Severity::Critical,
        times,
        ..Candidate::new(Cause::DriveErrors, analysis.drive_name(drive), claim, Harm::default())
    })
}

fn lacks_inodes(space: &Space) -> bool {
    space.total_inodes > 0 && space.free_inodes < FEW_INODES
}

fn free_share(space: &Space) -> f64 {
    match space.total_bytes {
        _ if lacks_inodes(space) => 0.0,
        0 => 1.0,
        total => space.free_bytes as f64 / total as f64,
    }
}

fn least_space(volume: &Volume) -> Option<Space> {
    volume
        .readings
        .iter()
        .filter_map(|(_, it)| it.space)
        .min_by(|a, b| free_share(a).total_cmp(&free_share(b)))
}

fn space_in_words(space: Space) -> String {
    match lacks_inodes(&space) {
        true => {
            format!("{} of {} inodes free", count(space.free_inodes), count(space.total_inodes))
        }
        false => format!(
            "{} of {} free ({})",
            size(space.free_bytes),
            size(space.total_bytes),
            percent(free_share(&space), 1.0)
        ),
    }
}

fn full_drive<'a>(
    context: &Context<'a>,
    volume: &Volume,
    space: Space,
    times: TimeSet,
) -> Candidate<'a> {
    let (analysis, drive) = (context.analysis, volume.drives[0]);
    let claim = format!(
        "Drive {} is nearly full: it has {}.",
        analysis.drive_and_device(drive),
        space_in_words(space)
    );
    let figures = json!({ "free_bytes": space.free_bytes, "free_inodes": space.free_inodes });
    Candidate {
        severity: Severity::Info,
        times,
        ..Candidate::new(Cause::DriveFull, analysis.drive_name(drive), claim, Harm::default())
            .with(figures)
    }
}

/// It is only information until requests fail for it.
fn full<'a>(context: &Context<'a>, volume: &Volume) -> Option<Candidate<'a>> {
    let times =
        times_when(volume, |it, _| it.space.is_some_and(|space| free_share(&space) < NEARLY_FULL));
    Some(full_drive(context, volume, least_space(volume).filter(|_| !times.is_empty())?, times))
}

/// For requests that were refused for lack of space: the drive that had the least.
pub fn fullest<'a>(context: &Context<'a>, times: &TimeSet) -> Option<Candidate<'a>> {
    let spaces =
        context.analysis.readings.volumes.iter().filter_map(|it| Some((it, least_space(it)?)));
    let (volume, space) =
        spaces.min_by_key(|(_, space)| if lacks_inodes(space) { 0 } else { space.free_bytes })?;
    Some(full_drive(context, volume, space, times.clone()))
}
