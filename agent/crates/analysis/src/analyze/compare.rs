//! What changed between two recordings. A difference that sampling can explain is not a change.

use std::collections::BTreeMap;

use borehole_model::humanize::{counted, duration, times};
use serde::Serialize;

use super::{
    estimate::Interval,
    findings::Finding,
    groups::{DriveFigures, Group, Intervals},
    overview::Overview,
};

/// A length has changed when it differs by this factor, and by this many nanoseconds.
const CHANGE: (f64, u64) = (2.0, 1_000_000);
/// The fewest kept values on each side for a median, and for a 99th percentile, to be compared.
const ENOUGH: (u64, u64) = (5, 100);

#[derive(Serialize)]
pub struct Changes {
    /// The files of the other recording, which count as "before".
    pub against: Vec<String>,
    pub sentences: Vec<String>,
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

    fn error_shares(self) -> Interval {
        self.intervals.errors.divided_by(self.intervals.count)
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

pub fn changes(before: &Overview, after: &Overview) -> Changes {
    let paired = |rows: &dyn Fn(&Overview) -> Vec<(String, Side)>| {
        let mut sides = BTreeMap::<String, [Option<Side>; 2]>::new();
        for (index, overview) in [before, after].into_iter().enumerate() {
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
    let missed_rates = [before, after].map(|it| it.max_missed / seconds(it));

    let only_in = |these: &[Finding], those: &[Finding], word: &str| {
        let is_alone = |it: &&Finding| {
            !those.iter().any(|other| (other.cause, &other.subject) == (it.cause, &it.subject))
        };
        these
            .iter()
            .filter(is_alone)
            .map(|it| format!("{word}: {}", it.sentence))
            .collect::<Vec<_>>()
    };
    let mut sentences = [
        only_in(&after.findings, &before.findings, "New"),
        only_in(&before.findings, &after.findings, "Gone"),
    ]
    .concat();
    sentences
        .extend(operations.iter().flat_map(|it| it.in_words(&it.name, missed_rates)).flatten());
    sentences.extend(
        drives
            .iter()
            .flat_map(|change| {
                // A drive's rate only follows that of the requests.
                let subject = format!("A call on {}", change.name);
                let [latency, errors, _] = change.in_words(&subject, missed_rates);
                [latency, errors]
            })
            .flatten(),
    );
    if sentences.is_empty() {
        let is_sampled = missed_rates != [0.0; 2];
        let caveat = if is_sampled { ", as far as the samples can show" } else { "" };
        sentences.push(format!(
            "No latency, rate or share of errors changed by a factor of two{caveat}."
        ));
    }
    let against = before.files.iter().map(|file| file.path.clone()).collect();
    Changes { against, sentences, operations, drives, background }
}

impl Change {
    /// On its latency, its errors and its rate. `missed_rates` are the highest rates that the
    /// sample before, and the sample after, can have missed altogether.
    fn in_words(&self, subject: &str, missed_rates: [f64; 2]) -> [Option<String>; 3] {
        let (before, after) = match (self.before, self.after) {
            (Some(before), Some(after)) => (before, after),
            (None, Some(only)) if only.rates().low > missed_rates[0] => {
                let count = counted(only.count, "time");
                return [Some(format!("{subject} is new: {}{count}.", only.mark())), None, None];
            }
            (Some(only), None) if only.rates().low > missed_rates[1] => {
                return [Some(format!("{subject} is no longer seen.")), None, None];
            }
            _ => return [None, None, None],
        };
        let (fewest, is_far) =
            (before.kept.min(after.kept), |a: f64, b: f64| a.max(b) >= CHANGE.0 * a.min(b));
        let is_certain = |figure: fn(Side) -> Interval| !figure(before).overlaps(figure(after));
        let has_median = fewest >= ENOUGH.0 && is_certain(|side| side.intervals.p50);
        let has_p99 = fewest >= ENOUGH.1 && is_certain(|side| side.intervals.p99);
        let lengths = [
            ("median", before.p50_ns, after.p50_ns, has_median),
            ("p99", before.p99_ns, after.p99_ns, has_p99),
        ];
        let moved = lengths.into_iter().find(|(_, old, new, differs)| {
            *differs && old.abs_diff(*new) >= CHANGE.1 && is_far(*old as f64, *new as f64)
        });
        let latency = moved.map(|(figure, old, new, _)| {
            format!(
                "{subject} is {} times {}: its {figure} went from {} to {}.",
                times(old.max(new) as f64, old.min(new) as f64),
                if new > old { "slower" } else { "faster" },
                duration(old),
                duration(new)
            )
        });
        let [old, new] = [before, after].map(|side| side.errors as f64 / side.count.max(1) as f64);
        let errors = (is_certain(Side::error_shares) && is_far(old, new)).then(|| {
            format!(
                "{subject} failed {} of {}{} times; before, {} of {}{}.",
                after.errors,
                after.mark(),
                after.count,
                before.errors,
                before.mark(),
                before.count
            )
        });
        let has_rate = fewest >= ENOUGH.0 && is_certain(Side::rates);
        let rate = (has_rate && is_far(before.per_second, after.per_second)).then(|| {
            format!(
                "{subject} comes {:.1} times a second; before, {:.1}.",
                after.per_second, before.per_second
            )
        });
        [latency, errors, rate]
    }
}
