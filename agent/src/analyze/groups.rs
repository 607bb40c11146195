//! Sums over a selection of units: by one of their properties, by time, and by rank.

use std::{cmp::Reverse, hash::Hash};

use foldhash::HashMap;
use serde::Serialize;

use super::{Analysis, Unit, drives::Latencies, labels::Label};

/// The groups with the least time are left out past this.
pub const MOST_GROUPS: usize = 1000;
/// Step `n` of a histogram holds lengths below `HISTOGRAM_BASE << n`; the last holds the rest.
pub const HISTOGRAM_BASE: u64 = 125_000;
pub const HISTOGRAM_STEPS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Operation,
    Bucket,
    Client,
    User,
    Node,
}

impl Dimension {
    pub const ALL: [Self; 5] =
        [Self::Operation, Self::Bucket, Self::Client, Self::User, Self::Node];

    pub fn name(self) -> &'static str {
        ["operation", "bucket", "client", "user", "node"][self as usize]
    }

    pub fn of(self, unit: &Unit) -> Label {
        [unit.name, unit.bucket, unit.client, unit.user, unit.host][self as usize]
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub count: u64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    pub total_ns: u64,
    pub histogram: [u64; HISTOGRAM_STEPS],
}

#[derive(Clone, Serialize)]
pub struct Group {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Serialize)]
pub struct Period {
    pub start_unix_ns: u64,
    pub length_ns: u64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Serialize)]
pub struct DriveFigures {
    pub name: String,
    pub device: Option<String>,
    pub calls: u64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    /// Time on the critical paths of requests.
    pub awaited_ns: u64,
}

/// The nearest rank. It reorders `values`.
pub fn quantile(values: &mut [u64], share: f64) -> u64 {
    match (share * values.len() as f64).ceil() as usize {
        0 => 0,
        rank => *values.select_nth_unstable(rank - 1).1,
    }
}

pub fn figures_by<'a, K: Hash + Eq>(
    units: impl Iterator<Item = &'a Unit>,
    key: impl Fn(&Unit) -> K,
) -> HashMap<K, Figures> {
    let mut groups = HashMap::<K, (Vec<u64>, u64)>::default();
    for unit in units {
        let (lengths, errors) = groups.entry(key(unit)).or_default();
        lengths.push(unit.took);
        *errors += u64::from(unit.failed);
    }
    let sum_up = |(mut lengths, errors): (Vec<u64>, u64)| {
        let mut histogram = [0; HISTOGRAM_STEPS];
        for length in &lengths {
            let step = (length / HISTOGRAM_BASE).checked_ilog2().map_or(0, |log| log as usize + 1);
            histogram[step.min(HISTOGRAM_STEPS - 1)] += 1;
        }
        let [p50_ns, p99_ns, max_ns] = [0.5, 0.99, 1.0].map(|share| quantile(&mut lengths, share));
        let total_ns = lengths.iter().fold(0_u64, |sum, length| sum.saturating_add(*length));
        Figures { count: lengths.len() as u64, errors, p50_ns, p99_ns, max_ns, total_ns, histogram }
    };
    groups.into_iter().map(|(key, group)| (key, sum_up(group))).collect()
}

/// The slowest first.
pub fn slowest<'a>(units: impl Iterator<Item = &'a Unit>, most: usize) -> Vec<&'a Unit> {
    let (mut kept, rank) = (Vec::new(), |unit: &&Unit| (Reverse(unit.took), unit.start));
    for unit in units {
        kept.push(unit);
        if kept.len() > 2 * most + 1024 {
            kept.select_nth_unstable_by_key(most, rank);
            kept.truncate(most);
        }
    }
    kept.sort_by_key(rank);
    kept.truncate(most);
    kept
}

impl Analysis {
    /// Those with the most time first.
    pub fn groups(&self, units: &[&Unit], dimension: Dimension) -> Vec<Group> {
        let mut groups: Vec<_> =
            figures_by(units.iter().copied(), |unit| dimension.of(unit)).into_iter().collect();
        groups.sort_by_key(|(label, figures)| (Reverse(figures.total_ns), &self.labels[*label]));
        let named = |(label, figures)| Group { name: self.labels[label].to_owned(), figures };
        groups.into_iter().take(MOST_GROUPS).map(named).collect()
    }

    /// At most about `most` periods of a round length, which cover the whole recording.
    pub fn timeline(&self, units: &[&Unit], most: usize) -> Vec<Period> {
        let least = (self.extent.end - self.extent.start) / most as u64;
        let lengths = (7..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
        let length_ns = lengths.into_iter().find(|length| *length > least).unwrap_or(u64::MAX);
        let mut periods = figures_by(units.iter().copied(), |unit| unit.start / length_ns);
        let period = |index| Period {
            start_unix_ns: index * length_ns,
            length_ns,
            figures: periods.remove(&index).unwrap_or_default(),
        };
        (self.extent.start / length_ns..=self.extent.end / length_ns).map(period).collect()
    }

    /// Those that requests waited for longest first.
    pub fn drive_figures(&self) -> Vec<DriveFigures> {
        let figures = self.drives.iter().map(|(id, drive)| {
            let calls = drive.calls.values().fold(Latencies::default(), Latencies::merge);
            DriveFigures {
                name: self.drive_name(id),
                device: drive.devices.first().cloned(),
                calls: calls.count(),
                errors: drive.errors.values().map(|(count, _)| count).sum(),
                p50_ns: calls.quantile(0.5) as u64,
                p99_ns: calls.quantile(0.99) as u64,
                awaited_ns: drive.awaited as u64,
            }
        });
        let mut figures: Vec<_> = figures.collect();
        figures.sort_by_key(|drive| (Reverse(drive.awaited_ns), drive.name.clone()));
        figures
    }
}
