//! Requests that were reported stuck and never answered, and devices that have stopped answering.

use std::collections::BTreeMap;

use borehole_model::{
    humanize::duration,
    profile,
    span::{Attr, Incomplete},
    trace_type::TraceType::Os,
};
use serde_json::json;

use crate::analyze::{
    Unit,
    drives::DriveId,
    findings::{
        Candidate, Cause, Context, Severity, conditions::times_when, harm::Harm, suspects::Victim,
    },
    groups::slowest,
    index::Role,
    request_log::Row,
    time_set::{SECOND, TimeSet},
    tree::Node,
};

/// Reading the traces of more reports than this would add nothing.
const MAX_READ: usize = 2000;
/// A device hangs if it has been busy for this long at the end, and has completed nothing.
const SILENCE: f64 = 6.0 * SECOND;

#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    drive: Option<DriveId>,
    mount: Option<(String, String)>,
    call: Option<String>,
}

fn harm_of<'a>(context: &Context<'a>, reports: &[&'a Unit]) -> Harm<'a> {
    let victim = |unit: &&'a Unit| Victim {
        row: context.analysis.row_of(unit),
        excess: unit.took as f64,
        unit: Some(*unit),
    };
    Harm::of(context, reports.iter().map(victim))
}

/// From the first of them until the recording ends.
fn to_the_end(context: &Context, times: &TimeSet) -> TimeSet {
    TimeSet::new(
        times.bounds().map(|[start, end]| [start, end.max(context.analysis.extent.end)]),
        0.0,
    )
}

/// The answer to a stuck request can be missing from the files. Another that was held as long, and
/// then ended well, shows that the stall is over.
fn is_over(context: &Context, report: &Unit, drive: Option<DriveId>) -> bool {
    let analysis = context.analysis;
    let later =
        &analysis.log.rows[analysis.log.rows.partition_point(|row| row.end <= report.end())..];
    let came_through = later.iter().any(|row| {
        row.times()[0] < report.start + report.took / 2
            && row.attributes.host == report.attributes.host
            && (200..300).contains(&row.attributes.status)
            && f64::from(row.client_wait) < row.took / 2.0
    });
    // A server can give up on a drive that still hangs, and answer without it.
    match drive.map(|drive| (&analysis.drives[drive], silence_of(context, drive))) {
        Some((drive, silence)) => {
            silence.is_none() && (drive.last_long_call > report.end() || came_through)
        }
        None => came_through,
    }
}

/// The time for which a drive's device, or its mount, had not answered when the recording ended.
fn silence_of(context: &Context, drive: DriveId) -> Option<[u64; 2]> {
    let volume = context.analysis.readings.volume_of(drive)?;
    let silent = times_when(volume, |it, work| {
        it.unanswered_ns > 0 || work.utilization() >= 0.9 && work.operations() == 0.0
    });
    let [_, end] = volume.readings.last()?.0;
    let last = [end.saturating_sub(SILENCE as u64), end];
    let from = volume
        .readings
        .iter()
        .rev()
        .take_while(|(times, _)| silent.share_of(*times) > 0.5)
        .last()?
        .0[0];
    (silent.share_of(last) > 0.99).then_some([from, end])
}

/// The times of each drive's oldest file call that no request is known to wait for. Its request
/// began before the recording, or has been answered without it.
fn oldest_hung_calls(context: &Context) -> BTreeMap<DriveId, [u64; 2]> {
    let (analysis, mut oldest) = (context.analysis, BTreeMap::<_, [u64; 2]>::new());
    for (resource, path, times) in analysis.stalls.hanging_at(analysis.extent.end) {
        if let Some(drive) = analysis.drives.of_path(analysis.hosts[resource as usize], path) {
            let known = oldest.entry(drive).or_insert(times);
            *known = [known[0].min(times[0]), known[1].max(times[1])];
        }
    }
    oldest
}

pub fn explain<'a>(context: &Context<'a>, found: &mut Vec<Candidate<'a>>) {
    let analysis = context.analysis;
    let reports = analysis.units.iter().filter(|unit| {
        unit.role == Role::Stuck
            && !profile::is_long_running(context.name(unit.attributes.operation))
    });
    let (mut reader, mut by_place, mut unread) =
        (analysis.store.reader(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for report in slowest(reports, MAX_READ) {
        let (tree, host) = (reader.tree(report.trace), report.attributes.host);
        let span = &tree[report.node as usize];
        // A request that was never read has no trace to follow.
        if span.text(Attr::Method).is_none() && span.unread() >= report.took {
            let was_read_since = |row: &Row| {
                row.attributes.host == host && row.times()[0] + row.unread as u64 >= report.end()
            };
            if !analysis
                .log
                .rows
                .iter()
                .rev()
                .take_while(|row| row.end >= report.end())
                .any(was_read_since)
            {
                unread.entry(host).or_default().push(report);
            }
            continue;
        }
        let is_answered = |node: &Node| {
            node.span.served
                && node.span.resource == span.resource
                && (node.span.text(Attr::Incomplete).is_none()
                    || node.span.is_marked(Incomplete::Summary))
        };
        let below = || tree.from(report.node as usize).skip(1).map(|index| &tree[index]);
        let call =
            below().find(|span| span.is(Os)).or(below().next()).map(|call| call.name.to_owned());
        let mount = below().find_map(|it| {
            Some((it.text(Attr::MountPoint)?.into(), it.text(Attr::FileSystem)?.into()))
        });
        let mut hung = analysis.stalls.hung_during(span).filter(|_| call.is_none());
        let silent = || {
            analysis.drives.iter().map(|(id, _)| id).find(|id| silence_of(context, *id).is_some())
        };
        let drive = report
            .drive
            .or_else(|| hung.find_map(|path| analysis.drives.of_path(host, path)))
            .or_else(silent);
        if !tree.0.iter().any(is_answered) && !is_over(context, report, drive) {
            by_place.entry(Place { drive, mount, call }).or_default().push(report);
        }
    }
    let hung_calls = oldest_hung_calls(context);
    let silent = analysis.readings.volumes.iter().map(|volume| &volume.drives[..]);
    let silent = silent.filter(|drives| silence_of(context, drives[0]).is_some());
    for drives in silent.chain(hung_calls.keys().map(std::slice::from_ref)) {
        if by_place.keys().all(|place| place.drive.is_none_or(|drive| !drives.contains(&drive))) {
            by_place.insert(Place { drive: Some(drives[0]), ..Place::default() }, Vec::new());
        }
    }
    let mut worst_first: Vec<_> = by_place.into_iter().collect();
    worst_first
        .sort_by_key(|(place, reports)| (place.call.is_none(), std::cmp::Reverse(reports.len())));
    for (place, reports) in worst_first {
        let hung_call = place.drive.and_then(|drive| hung_calls.get(&drive).copied());
        add_hang(context, place, &reports, hung_call.filter(|_| reports.is_empty()), found);
    }
    for (host, reports) in unread {
        let (host, harm) = (context.name(host), harm_of(context, &reports));
        found.retain(|it| !(it.cause == Cause::ServerStall && it.subject == host));
        let claim = format!(
            "The server on {host} has stopped reading requests: {} still lay unread when the recording ended.",
            harm.counted(&Default::default())
        );
        let times = to_the_end(context, &harm.times);
        found.push(Candidate {
            severity: Severity::Critical,
            times,
            ..Candidate::new(Cause::ServerStall, host, claim, harm)
        });
    }
}

fn add_hang<'a>(
    context: &Context<'a>,
    Place { drive: id, mount, call }: Place,
    reports: &[&'a Unit],
    hung_call: Option<[u64; 2]>,
    found: &mut Vec<Candidate<'a>>,
) {
    let (mount_point, file_system) = mount.unzip();
    let drive = id.map(|id| context.analysis.drive_name(id)).or(mount_point);
    let kind = file_system.as_ref().map(|kind| format!(" ({kind})")).unwrap_or_default();
    let place = match (&call, &drive) {
        (Some(call), Some(drive)) => format!("in {call} on {drive}{kind}"),
        (Some(call), None) => format!("in {call}"),
        (None, Some(drive)) => format!("behind a file call on {drive}"),
        (None, None) => "in no file call, so on the client, a lock or another service".into(),
    };
    let (harm, silence) = (harm_of(context, reports), id.and_then(|id| silence_of(context, id)));
    let subject = drive.clone().or(call.clone()).unwrap_or_default();
    let mut sentences = Vec::new();
    sentences.extend(reports.first().map(|longest| {
        format!(
            "{} hung {place}, with no answer when the recording ended. The longest had run for {} when it was reported.",
            harm.counted(&Default::default()),
            duration(longest.took)
        )
    }));
    sentences.extend(silence.map(|[start, end]| {
        format!(
            "Drive {subject} had completed nothing for {} when the recording ended.",
            duration(end - start)
        )
    }));
    sentences.extend(hung_call.filter(|_| silence.is_none()).map(|[start, end]| {
        format!("A file call on {subject} had hung for at least {}, and had not returned when the recording ended.", duration(end - start))
    }));
    let times = harm.times.bounds().into_iter().chain(silence).chain(hung_call);
    let times = to_the_end(context, &TimeSet::new(times, 0.0));
    let figures = json!({ "call": call, "drive": drive, "file_system": file_system });
    let mut hang = Candidate {
        severity: Severity::Critical,
        times,
        ..Candidate::new(Cause::Hang, subject, sentences.join(" "), harm).with(figures)
    };
    // With no place of its own, it is explained by whatever else was wrong at the time.
    let explains_it = |it: &&mut Candidate| match drive {
        Some(_) => it.cause == Cause::Hang && it.subject == hang.subject,
        None => {
            it.severity > Severity::Info
                && it.times.overlap(hang.times.bounds().unwrap_or_default()) > 0.0
        }
    };
    if let Some(other) = found.iter_mut().find(explains_it) {
        return other.precede(&hang);
    }
    let is_the_same =
        |it: &mut Candidate| it.cause == Cause::SlowDrive && it.subject == hang.subject;
    let slow: Vec<_> = found.extract_if(.., is_the_same).collect();
    slow.iter().for_each(|slow| hang.precede(slow));
    found.push(hang);
}
