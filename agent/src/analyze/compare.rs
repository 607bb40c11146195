//! What changed between two recordings.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{findings::Finding, groups::Group, overview::Overview};
use crate::figures::{counted, duration, times};

/// A length has changed when it differs by this factor, and by this many nanoseconds.
const CHANGE: (f64, u64) = (2.0, 1_000_000);
/// The fewest values on each side for a median, and for a 99th percentile, to be compared.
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
    pub per_second: f64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
}

type Rows = Vec<(String, [u64; 4])>;

fn of_groups(groups: &[Group]) -> Rows {
    let row = |Group { name, figures: it }: &Group| {
        (name.clone(), [it.count, it.errors, it.p50_ns, it.p99_ns])
    };
    groups.iter().map(row).collect()
}

pub fn changes(before: &Overview, after: &Overview) -> Changes {
    let paired = |rows: &dyn Fn(&Overview) -> Rows| {
        let mut sides = BTreeMap::<String, [Option<Side>; 2]>::new();
        for (index, overview) in [before, after].into_iter().enumerate() {
            let seconds = (overview.end_unix_ns - overview.start_unix_ns).max(1) as f64 / 1e9;
            for (name, [count, errors, p50_ns, p99_ns]) in rows(overview) {
                let per_second = count as f64 / seconds;
                sides.entry(name).or_default()[index] =
                    Some(Side { count, per_second, errors, p50_ns, p99_ns });
            }
        }
        sides
            .into_iter()
            .map(|(name, [before, after])| Change { name, before, after })
            .collect::<Vec<_>>()
    };
    let operations = paired(&|overview| of_groups(&overview.operations));
    let background = paired(&|overview| of_groups(&overview.background));
    let drives = paired(&|overview| {
        overview
            .drives
            .iter()
            .map(|it| (it.name.clone(), [it.calls, it.errors, it.p50_ns, it.p99_ns]))
            .collect()
    });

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
    sentences.extend(operations.iter().flat_map(|change| change.in_words(&change.name)).flatten());
    sentences.extend(
        drives
            .iter()
            .flat_map(|change| {
                // A drive's rate only follows that of the requests.
                let [latency, errors, _] = change.in_words(&format!("A call on {}", change.name));
                [latency, errors]
            })
            .flatten(),
    );
    if sentences.is_empty() {
        sentences.push("No latency, rate or share of errors changed by a factor of two.".into());
    }
    let against = before.files.iter().map(|file| file.path.clone()).collect();
    Changes { against, sentences, operations, drives, background }
}

impl Change {
    /// On its latency, its errors and its rate.
    fn in_words(&self, subject: &str) -> [Option<String>; 3] {
        let (before, after) = match (self.before, self.after) {
            (Some(before), Some(after)) => (before, after),
            (None, Some(only)) => {
                return [
                    Some(format!("{subject} is new: {}.", counted(only.count, "time"))),
                    None,
                    None,
                ];
            }
            _ => return [Some(format!("{subject} is no longer seen.")), None, None],
        };
        let (fewest, is_far) =
            (before.count.min(after.count), |a: f64, b: f64| a.max(b) >= CHANGE.0 * a.min(b));
        let lengths = [
            ("median", before.p50_ns, after.p50_ns, ENOUGH.0),
            ("p99", before.p99_ns, after.p99_ns, ENOUGH.1),
        ];
        let moved = lengths.into_iter().find(|(_, old, new, enough)| {
            fewest >= *enough && old.abs_diff(*new) >= CHANGE.1 && is_far(*old as f64, *new as f64)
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
        let errors = (old != new && is_far(old, new)).then(|| {
            format!(
                "{subject} failed {} of {} times; before, {} of {}.",
                after.errors, after.count, before.errors, before.count
            )
        });
        let rate = (fewest >= ENOUGH.0 && is_far(before.per_second, after.per_second)).then(|| {
            format!(
                "{subject} comes {:.1} times a second; before, {:.1}.",
                after.per_second, before.per_second
            )
        });
        [latency, errors, rate]
    }
}
