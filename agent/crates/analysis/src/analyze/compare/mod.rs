//! What changed between two recordings. A difference that noise can explain is not a change.

mod operation;
mod summary;

use std::collections::BTreeMap;

use borehole_model::humanize::{counted, duration};
use operation::{Comparison, Ratio};
use serde::Serialize;
use summary::Summary;

use super::{
    Analysis,
    contrast::values,
    estimate::Interval,
    findings::{Cause, Evidence, Finding, Severity},
    groups::{DriveFigures, Group, Intervals, slowest},
    overview::Overview,
};

/// A drive's median is known only within a quarter. It has changed by this factor and this many
/// nanoseconds, in this many calls.
const DRIVE_CHANGE: (f64, u64, u64) = (1.5, 1_000_000, 5);

/// All that a comparison needs of the earlier recording, so that the rest can be dropped.
pub struct Before(Overview, Summary);

impl Before {
    pub fn of(analysis: &Analysis) -> Self {
        Self(analysis.overview(), Summary::of(analysis))
    }
}

#[derive(Serialize)]
pub struct Changes {
    /// The files of the other recording, which count as "before".
    pub against: Vec<String>,
    pub sentences: Vec<String>,
    /// The servers' versions, as far as they are known.
    pub versions_before: Vec<String>,
    pub versions_after: Vec<String>,
    pub operations: Vec<Change>,
    /// Of each drive's calls.
    pub drives: Vec<Change>,
    pub background: Vec<Change>,
}

#[derive(Serialize)]
pub struct Change {
    pub name: String,
    pub before: Option<Side>,
    pub after: Option<Side>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Side {
    pub count: u64,
    pub kept: u64,
    pub per_second: f64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    #[serde(skip)]
    intervals: Intervals,
    /// The length of its recording.
    #[serde(skip)]
    seconds: f64,
}

impl Side {
    fn rates(self) -> Interval {
        self.intervals.count.divided_by(Interval::exact(self.seconds))
    }

    /// What goes before a count in a sentence.
    fn mark(self) -> &'static str {
        if self.count == self.kept { "" } else { "~" }
    }
}

fn seconds(overview: &Overview) -> f64 {
    (overview.end_unix_ns - overview.start_unix_ns).max(1) as f64 / 1e9
}

fn of_groups(groups: &[Group], seconds: f64) -> Vec<(String, Side)> {
    let row = |Group { name, figures: it }: &Group| {
        let side = Side {
            count: it.count,
            kept: it.kept,
            per_second: it.count as f64 / seconds,
            errors: it.errors,
            p50_ns: it.p50_ns,
            p99_ns: it.p99_ns,
            intervals: it.intervals,
            seconds,
        };
        (name.clone(), side)
    };
    groups.iter().map(row).collect()
}

fn of_drives(drives: &[DriveFigures], seconds: f64) -> Vec<(String, Side)> {
    let row = |it: &DriveFigures| {
        let side = Side {
            count: it.calls,
            kept: it.kept,
            per_second: it.calls as f64 / seconds,
            errors: it.errors,
            p50_ns: it.p50_ns,
            p99_ns: it.p99_ns,
            intervals: it.intervals,
            seconds,
        };
        (it.name.clone(), side)
    };
    drives.iter().map(row).collect()
}

/// Sets the overview's changes. A change of the workload that has made requests slower is a finding too.
pub fn compare(Before(before, earlier): &Before, analysis: &Analysis, after: &mut Overview) {
    let later = Summary::of(analysis);
    let paired = |rows: &dyn Fn(&Overview) -> Vec<(String, Side)>| {
        let mut sides = BTreeMap::<String, [Option<Side>; 2]>::new();
        for (index, overview) in [before, &*after].into_iter().enumerate() {
            for (name, side) in rows(overview) {
                sides.entry(name).or_default()[index] = Some(side);
            }
        }
        sides
            .into_iter()
            .map(|(name, [before, after])| Change { name, before, after })
            .collect::<Vec<_>>()
    };
    let operations = paired(&|it| of_groups(&it.operations, seconds(it)));
    let background = paired(&|it| of_groups(&it.background, seconds(it)));
    let drives = paired(&|it| of_drives(&it.drives, seconds(it)));
    let missed_rates = [before, &*after].map(|it| it.max_missed / seconds(it));
    let in_both =
        later.operations.iter().filter(|_| earlier.is_representative && later.is_representative);
    let in_both = in_both.filter_map(|(name, after)| {
        Some(Comparison { name, before: earlier.operations.get(name)?, after })
    });
    let comparisons: Vec<_> = in_both.collect();

    let mut sentences = [
        only_in(&after.findings, &before.findings, "New"),
        only_in(&before.findings, &after.findings, "Gone"),
    ]
    .concat();
    sentences.extend(
        comparisons
            .iter()
            .flat_map(|it| it.latency_in_words().into_iter().chain(it.others_in_words())),
    );
    sentences.extend(operations.iter().filter_map(|it| it.appearance(missed_rates)));
    sentences.extend(Ratio::of_means(&earlier.cpu_per_request, &later.cpu_per_request).map(
        |ratio| {
            let [old, new] =
                [earlier, &later].map(|it| duration(it.cpu_per_request.value() as u64));
            format!(
                "A request takes {} CPU: {new}, against {old}.",
                ratio.in_words(["more", "less"])
            )
        },
    ));
    let workloads: Vec<_> =
        comparisons.iter().filter_map(|it| workload_change(it, analysis)).collect();
    // Other requests make other calls, which says nothing of the drives.
    sentences.extend(drives.iter().filter(|_| workloads.is_empty()).filter_map(Change::of_drive));
    if sentences.is_empty() {
        sentences.push(
            "No latency, rate, cost or share of errors changed by more than noise can explain."
                .into(),
        );
    }
    let [versions_before, versions_after] =
        [earlier, &later].map(|it| Vec::from_iter(it.versions.iter().cloned()));
    sentences.extend((!versions_before.is_empty() && !versions_after.is_empty()).then(|| {
        match versions_before == versions_after {
            true => format!("Both recordings are of the version {}.", versions_after.join(", ")),
            false => format!(
                "The version went from {} to {}.",
                versions_before.join(", "),
                versions_after.join(", ")
            ),
        }
    }));
    if !workloads.is_empty() {
        let place = after.findings.partition_point(|it| it.severity > Severity::Info);
        after.findings.splice(place..place, workloads);
        after.verdict = super::findings::heading(after.findings.len());
        after.time_spent.clear();
    }
    let against = before.files.iter().map(|file| file.path.clone()).collect();
    after.changes = Some(Changes {
        against,
        sentences,
        versions_before,
        versions_after,
        operations,
        drives,
        background,
    });
}

fn only_in(these: &[Finding], those: &[Finding], word: &str) -> Vec<String> {
    let is_alone = |it: &&Finding| {
        // A sample can miss errors by chance, so their rates are compared instead.
        it.cause != Cause::RequestErrors
            && !those.iter().any(|other| (other.cause, &other.subject) == (it.cause, &it.subject))
    };
    these.iter().filter(is_alone).map(|it| format!("{word}: {}", it.sentence)).collect()
}

/// The slower requests are of a kind that was rare before, and is not now.
fn workload_change(comparison: &Comparison, analysis: &Analysis) -> Option<Finding> {
    let shared = comparison.slower_ones()?;
    let [before, after] = [comparison.before, comparison.after]
        .map(|it| it.population(|_| 1.0).weight(&shared) / it.log_time.weight);
    (after >= 3.0 * before).then_some(())?;
    let is_one = |unit: &&super::Unit| {
        &analysis.labels[unit.attributes.operation] == comparison.name
            && shared.covers(&values(&unit.attributes, &analysis.labels))
    };
    let units: Vec<_> = analysis.requests().filter(is_one).collect();
    let (example, threshold) = (
        slowest(units.iter().copied(), 1).first().map(|it| (it.trace, it.node)),
        comparison.threshold(),
    );
    let [count, lost] = [
        comparison.after.population(|_| 1.0),
        comparison.after.population(|it| (it.took - threshold).max(0.0)),
    ]
    .map(|it| it.weight(&shared));
    Some(Finding {
        cause: Cause::WorkloadChange,
        severity: Severity::Warning,
        subject: shared.subject().unwrap_or(comparison.name).into(),
        sentence: format!(
            "The workload has changed. {} Those are {:.0}% of that operation's requests, and were {:.0}%.",
            comparison.latency_in_words()?,
            100.0 * after,
            100.0 * before
        ),
        hurt: String::new(),
        next_step: Cause::WorkloadChange.next_step(),
        start_unix_ns: analysis.extent.start,
        end_unix_ns: analysis.extent.end,
        ongoing: true,
        evidence: Evidence {
            requests: count.round() as u64,
            kept: units.len(),
            time_lost_ns: lost as u64,
            example_trace_id: example.map(|(trace, _)| analysis.store.id(trace).to_string()),
            time_spent: analysis.time_spent(&units),
            time_budget: analysis.time_budget(&units),
            ..Evidence::default()
        },
        example,
    })
}

impl Change {
    /// For an operation that only one recording has. `missed_rates` are the highest rates that the
    /// sample before, and the sample after, can have missed altogether.
    fn appearance(&self, missed_rates: [f64; 2]) -> Option<String> {
        match (self.before, self.after) {
            (None, Some(only)) if only.rates().low > missed_rates[0] => Some(format!(
                "{} is new: {}{}.",
                self.name,
                only.mark(),
                counted(only.count, "time")
            )),
            (Some(only), None) if only.rates().low > missed_rates[1] => {
                Some(format!("{} is no longer seen.", self.name))
            }
            _ => None,
        }
    }

    fn of_drive(&self) -> Option<String> {
        let (before, after) =
            self.before.zip(self.after).filter(|(a, b)| a.kept.min(b.kept) >= DRIVE_CHANGE.2)?;
        let (old, new) = (before.p50_ns, after.p50_ns);
        let ratio = Ratio(
            new as f64 / old.max(1) as f64,
            after.intervals.p50.divided_by(before.intervals.p50),
        );
        let is_far =
            ratio.0.max(1.0 / ratio.0) >= DRIVE_CHANGE.0 && old.abs_diff(new) >= DRIVE_CHANGE.1;
        let change = ratio.beyond_noise().filter(|_| is_far)?.in_words(["slower", "faster"]);
        Some(format!(
            "A call on {} is {change}: its median went from {} to {}.",
            self.name,
            duration(old),
            duration(new)
        ))
    }
}
