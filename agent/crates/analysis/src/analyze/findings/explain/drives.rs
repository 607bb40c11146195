//! Waits for drives: whether one is at fault, or all are saturated or throttled.

use std::collections::BTreeMap;

use borehole_model::humanize::{count, duration, percent, size};
use serde_json::{Value, json};

use super::{
    drive_users::{self, COINCIDES},
    work,
};
use crate::analyze::{
    drives::DriveId,
    findings::{
        Candidate, Cause, Context,
        conditions::nearest_io_limit,
        harm::Harm,
        peers::{self, SlowCalls},
        suspects::{Source, Suspects, Victim, time_lost},
    },
    hardware, hosts,
    readings::DeviceWork,
    time_set::{SECOND, TimeSet},
};

/// Drives that are judged together, because they are alike or because there is only one.
pub struct Group<'a, 'c> {
    pub context: &'c Context<'a>,
    /// The one that was waited for longest comes first.
    pub drives: Vec<DriveId>,
    pub victims: Vec<Victim<'a>>,
    pub harm: Harm<'a>,
    /// Of the first drive's device.
    pub work: Option<DeviceWork>,
    /// One reading of that work, by which its service time is judged.
    typical_work: Option<DeviceWork>,
}

pub fn explain<'a>(context: &Context<'a>, suspects: &Suspects<'a>) -> Vec<Candidate<'a>> {
    let all = context.analysis.drives.iter().map(|(id, _)| id);
    let mut by_drive: BTreeMap<_, Vec<Victim>> =
        all.filter(|id| stands_out(context, *id)).map(|id| (id, Vec::new())).collect();
    for (source, victims) in suspects {
        if let Source::Drive(drive) | Source::IoLimit(drive) = source {
            by_drive.entry(*drive).or_default().extend(victims);
        }
    }
    merge_logs(context, &mut by_drive);
    let mut worst_first: Vec<_> = by_drive.keys().copied().collect();
    worst_first.sort_by_cached_key(|drive| -time_lost(&by_drive[drive]) as i64);
    let mut found = Vec::new();
    for first in worst_first {
        let Some(own) = by_drive.get(&first) else { continue };
        let mut drives = vec![first];
        if !context.outliers.drives.contains_key(&first) {
            drives.extend(alike(
                context,
                first,
                &TimeSet::new(own.iter().map(|it| it.row.times()), 0.0),
            ));
        }
        let victims: Vec<_> =
            drives.iter().filter_map(|it| by_drive.remove(it)).flatten().collect();
        let harm = Harm::of(context, victims.iter().copied());
        let volume = context.analysis.readings.volume_of(first);
        let work = volume.and_then(|it| it.work_during(&harm.times));
        let typical_work = volume.and_then(|it| it.typical_work_during(&harm.times));
        found.extend(Group { context, drives, victims, harm, work, typical_work }.explain());
    }
    found
}

/// A log and a data directory on one device are compared with their own peers, but get one
/// finding. It goes by the one that has the better evidence.
fn merge_logs(context: &Context, by_drive: &mut BTreeMap<DriveId, Vec<Victim>>) {
    let all = &context.analysis.drives;
    let (dirs, logs): (Vec<_>, Vec<_>) = by_drive.keys().partition(|id| all[**id].is_directory());
    for log in logs {
        let is_beside = |dir: &DriveId| {
            by_drive.contains_key(dir)
                && all[*dir].host == all[log].host
                && all[*dir].devices.first() == Some(&all[log].path)
        };
        let Some(dir) = dirs.iter().copied().find(is_beside) else { continue };
        let mut pair = [log, dir];
        pair.sort_by_key(|id| {
            let evidence = context.outliers.drives.get(id).map(|it| it.calls.is_some());
            (evidence, time_lost(&by_drive[id]) as i64)
        });
        let [weaker, stronger] = pair;
        let victims = by_drive.remove(&weaker).unwrap_or_default();
        by_drive.entry(stronger).or_default().extend(victims);
    }
}

/// Beside its peers, or by a call that blocked for too long when no limit of the server's can have held it.
fn stands_out(context: &Context, id: DriveId) -> bool {
    let drive = &context.analysis.drives[id];
    let has_stalled = drive.last_long_call > 0
        && drive.slowest.is_some_and(|(took, _)| took as f64 >= hardware::FILE_CALL)
        && context
            .conditions
            .iter()
            .all(|it| matches!(it.source, Source::Drive(_) | Source::Cpu(_)));
    has_stalled || context.outliers.drives.contains_key(&id)
}

/// The peers that were about as slow, or as busy, as this drive.
fn alike(context: &Context, first: DriveId, times: &TimeSet) -> Vec<DriveId> {
    let analysis = context.analysis;
    let in_slow_calls = |id| {
        analysis.drives[id].calls.values().map(|it| it.from(hardware::SEEK / 2.0).time).sum::<f64>()
    };
    let utilization = |id| Some(analysis.readings.volume_of(id)?.work_during(times)?.utilization());
    let is_limited = |id| context.condition(Source::IoLimit(id)).is_some();
    let (own_time, own_use) = (in_slow_calls(first), utilization(first).filter(|it| *it >= 0.1));
    let is_alike = |peer: &DriveId| {
        let is_as_busy = own_use.zip(utilization(*peer)).map(|(own, its)| its >= own / 2.0);
        is_limited(first) && is_limited(*peer)
            || !context.outliers.drives.contains_key(peer)
                && is_as_busy.unwrap_or(own_time > 0.0 && in_slow_calls(*peer) >= own_time / 3.0)
    };
    peers::peers_of(analysis, first).filter(is_alike).collect()
}

impl<'a> Group<'a, '_> {
    fn explain(self) -> Vec<Candidate<'a>> {
        let (context, first) = (self.context, self.drives[0]);
        let is_outlier = context.outliers.drives.contains_key(&first);
        if !self.harm.is_incident() {
            return self
                .slow_drive()
                .filter(|_| stands_out(context, first) && drive_users::has_no_holder(&self))
                .into_iter()
                .collect();
        }
        let is_listing = |it: &Victim| work::is_listing(context.name(it.row.attributes.operation));
        if self.harm.share_where(is_listing) >= COINCIDES && !self.is_slow_for_any() {
            return work::listings(context, &self.victims, Some(first));
        }
        let holder = drive_users::holder(&self, is_outlier).or_else(|| self.io_limit());
        if holder.is_some() {
            return holder.into_iter().collect();
        }
        let is_one_device = self
            .drives
            .iter()
            .all(|it| self.device(*it).is_some() && self.device(*it) == self.device(first));
        let is_alone = self.drives.len() == 1 || is_one_device;
        // A device that is quick and has little to do leaves the file system above it.
        let is_at_fault =
            self.is_slow_for_any() || self.work.is_none_or(|it| it.utilization() < 0.1);
        let found = match is_outlier || is_alone && is_at_fault {
            true => self.slow_drive(),
            false => self.saturation().filter(|_| self.is_saturated()),
        };
        found.into_iter().collect()
    }

    /// Servers on one machine can share a device.
    fn device(&self, id: DriveId) -> Option<(&'a str, &'a String)> {
        let analysis = self.context.analysis;
        let drive = &analysis.drives[id];
        Some((hosts::machine_of(&analysis.labels[drive.host]), drive.devices.first()?))
    }

    /// Whether an operation takes longer than on any healthy drive.
    pub fn is_slow_for_any(&self) -> bool {
        match self.typical_work {
            Some(work) => {
                work.service_time()
                    >= hardware::SEEK
                        + hardware::drive_transfer(work.bytes() / work.operations().max(1.0))
            }
            None => peers::slowest_calls(self.context.analysis, self.drives[0])
                .is_some_and(|it| it.slow.mean() >= 2.0 * hardware::SEEK),
        }
    }

    fn is_saturated(&self) -> bool {
        self.harm.is_sustained(self.context)
            && (self.is_slow_for_any()
                || self.harm.lost >= 0.7 * self.harm.took
                || self.work.is_none_or(|it| !(0.1..0.7).contains(&it.utilization())))
    }

    /// Such as `drive /d1 (sda)`, or `4 drives`.
    pub fn in_words(&self) -> String {
        match &self.drives[..] {
            [only] => format!("drive {}", self.context.analysis.drive_and_device(*only)),
            several => format!("{} drives", several.len()),
        }
    }

    fn subject(&self) -> String {
        let analysis = self.context.analysis;
        let mut names: Vec<_> = self.drives.iter().map(|it| analysis.drive_name(*it)).collect();
        names.sort();
        let more = Some(names.split_off(names.len().min(4)).len()).filter(|more| *more > 0);
        names.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
    }

    fn io_limit(&self) -> Option<Candidate<'a>> {
        let volume = self.context.analysis.readings.volume_of(self.drives[0])?;
        let limited = &self.context.condition(Source::IoLimit(volume.drives[0]))?.times;
        (self.harm.share_where(|it| limited.overlap(it.row.times()) > 0.0) >= 0.5).then_some(())?;
        let (_, reading) = volume.readings.iter().rfind(|(it, _)| limited.overlap(*it) > 0.0)?;
        let (kind, limit, _) = nearest_io_limit(reading, volume.work_during(limited)?)?;
        let claim = format!(
            "The server's I/O on {} is saturated at its cgroup's limit of {} {kind} a second. That shows no fault of any drive's.",
            self.in_words(),
            count(limit)
        );
        Some(
            Candidate::new(Cause::IoLimit, self.subject(), claim, self.harm.clone())
                .with(json!({ "limit": limit })),
        )
    }

    fn saturation(&self) -> Option<Candidate<'a>> {
        let analysis = self.context.analysis;
        let evidence = match (
            self.work.filter(|it| it.utilization() >= 0.1),
            peers::slowest_calls(analysis, self.drives[0]),
        ) {
            (Some(work), _) => format!(
                "each is busy {} of the time, with {} operations and {} a second",
                percent(work.utilization(), 1.0),
                count((work.operations() / work.nanoseconds * SECOND) as u64),
                size((work.bytes() / work.nanoseconds * SECOND) as u64)
            ),
            (_, calls) => calls.map(|it| {
                format!("a slow {} takes {}", it.call, duration(it.slow.mean() as u64))
            })?,
        };
        let claim = match self.drives.len() {
            1 => format!(
                "The {} is saturated: {}. Its operations are not slow themselves.",
                self.in_words(),
                evidence.replacen("each", "it", 1)
            ),
            _ => format!(
                "{} are saturated together: {evidence}. None of them stands out as faulty.",
                self.in_words()
            ),
        };
        let figures = json!({ "drives": self.drives.len(), "utilization": self.work.map(|it| it.utilization()) });
        Some(
            Candidate::new(Cause::DriveSaturation, self.subject(), claim, self.harm.clone())
                .with(figures),
        )
    }

    fn slow_drive(&self) -> Option<Candidate<'a>> {
        let (analysis, first) = (self.context.analysis, self.drives[0]);
        let (outlier, slowest) =
            (self.context.outliers.drives.get(&first), peers::slowest_calls(analysis, first));
        let calls = outlier.and_then(|it| it.calls.as_ref()).or(slowest.as_ref());
        let device = outlier.and_then(|it| it.device.as_ref());
        let of_device = match (device, self.work) {
            (Some(it), _) => Some(format!(
                "an operation of its device takes {}, against {} on its peers",
                duration(it.service_time as u64),
                duration(it.peers_service_time as u64)
            )),
            (_, Some(work)) if work.utilization() < 0.1 => Some(
                "its device was nearly idle, so the time went to the file system or to a throttle"
                    .into(),
            ),
            _ => self.typical_work.map(|it| {
                format!("an operation of its device takes {}", duration(it.service_time() as u64))
            }),
        };
        let evidence: Vec<_> = calls.map(calls_in_words).into_iter().chain(of_device).collect();
        let evidence = if evidence.is_empty() {
            "its file calls block".into()
        } else {
            evidence.join(", and ")
        };
        let mut claim = format!("Drive {} is slow: {evidence}.", analysis.drive_and_device(first));
        let mut found = Candidate::new(
            Cause::SlowDrive,
            analysis.drive_name(first),
            String::new(),
            self.harm.clone(),
        );
        if self.harm.victims.is_empty() {
            claim += " No request was seen to wait for it.";
            found.example = analysis.drives[first].slowest.map(|(_, example)| example);
            found.times = device.map(|it| it.times.clone()).unwrap_or_default();
        }
        Some(Candidate { claim, ..found.with(figures_of(calls)) })
    }
}

fn calls_in_words(SlowCalls { call, all, slow, peers_mean }: &SlowCalls) -> String {
    let mut words = format!("its {call} takes {} on average", duration(all.mean() as u64));
    if all.count().sum > 2.0 * slow.count.sum {
        words += &format!(
            " ({} of {} took about {})",
            slow.count,
            all.count().counted("call"),
            duration(slow.mean() as u64)
        );
    }
    let beside =
        peers_mean.map(|peers| format!(", against {} on its peers", duration(peers as u64)));
    words + &beside.unwrap_or_default()
}

fn figures_of(calls: Option<&SlowCalls>) -> Value {
    json!({
        "call": calls.map(|it| it.call),
        "calls": calls.map_or(0, |it| it.all.count().rounded()),
        "slow_calls": calls.map_or(0, |it| it.slow.count.rounded()),
        "mean_ns": calls.map_or(0, |it| it.all.mean() as u64),
        "peers_mean_ns": calls.and_then(|it| it.peers_mean).map(|mean| mean as u64),
    })
}
