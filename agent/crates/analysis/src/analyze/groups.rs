//! Sums over a selection of units: by one of their properties, by time, and by rank.

use std::{cmp::Reverse, hash::Hash};

use foldhash::HashMap;
use serde::Serialize;

use super::{
    Analysis, Unit,
    drives::DriveId,
    estimate::{self, Estimate, Interval, Quantile},
    labels::Label,
    latencies::Latencies,
};

/// The groups with the least time are left out past this.
pub const MAX_GROUPS: usize = 1000;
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
        let it = &unit.attributes;
        [it.operation, it.bucket, it.client, it.user, it.host][self as usize]
    }
}

/// Where the true figures of a sampled recording lie. Without sampling, each is a single value.
#[derive(Clone, Copy, Default)]
pub struct Intervals {
    pub count: Interval,
    pub errors: Interval,
    pub p50: Interval,
    pub p99: Interval,
}

/// In a sampled recording, all but `kept` and `max_ns` are estimates.
#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub count: u64,
    /// How many of them are in the recording.
    pub kept: u64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    pub total_ns: u64,
    pub histogram: [u64; HISTOGRAM_STEPS],
    #[serde(skip)]
    pub intervals: Intervals,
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
    pub node: String,
    pub device: Option<String>,
    pub calls: u64,
    /// How many of the calls that figure rests on.
    pub kept: u64,
    pub errors: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    /// Time on the critical paths of requests.
    pub awaited_ns: u64,
    /// Of its file system, at the last reading.
    pub free_bytes: Option<u64>,
    #[serde(skip)]
    pub id: DriveId,
    #[serde(skip)]
    pub intervals: Intervals,
}

/// The lengths of one group's units.
#[derive(Default)]
struct Sample {
    /// Those with the weight 1. An unsampled recording can have millions, and they need no sorting.
    plain: Vec<u64>,
    weighted: Vec<(u64, f32)>,
    errors: Estimate,
}

impl Sample {
    fn lengths(&self) -> impl Iterator<Item = (u64, f32)> {
        self.plain.iter().map(|length| (*length, 1.0)).chain(self.weighted.iter().copied())
    }

    /// The median, the 99th percentile and the maximum, by nearest rank.
    fn quantiles(mut self, max_weight: f64) -> [Quantile; 3] {
        const SHARES: [f64; 3] = [0.5, 0.99, 1.0];
        if self.weighted.is_empty() && max_weight == 1.0 {
            return SHARES.map(|share| {
                let rank = (share * self.plain.len() as f64).ceil() as usize;
                let value = *self.plain.select_nth_unstable(rank - 1).1 as f64;
                Quantile { value, interval: Interval::exact(value) }
            });
        }
        let mut all: Vec<_> = self.lengths().collect();
        all.sort_unstable_by_key(|(length, _)| Reverse(*length));
        let counted = all.iter().map(|(length, weight)| (*length as f64, Estimate::of(1, *weight)));
        SHARES.map(|share| estimate::quantile(counted.clone(), share, max_weight))
    }

    /// The weights are the largest that any unit, and any failed unit, of the group can have.
    fn figures(self, max_weight: f64, max_error_weight: f64) -> Figures {
        let (mut count, errors) = (Estimate::default(), self.errors);
        let (mut histogram, mut total) = ([0.0; HISTOGRAM_STEPS], 0.0);
        for (length, weight) in self.lengths() {
            let step = (length / HISTOGRAM_BASE).checked_ilog2().map_or(0, |log| log as usize + 1);
            histogram[step.min(HISTOGRAM_STEPS - 1)] += f64::from(weight);
            total += length as f64 * f64::from(weight);
            count += Estimate::of(1, weight);
        }
        let [p50, p99, max] = self.quantiles(max_weight);
        Figures {
            count: count.rounded(),
            kept: count.kept,
            errors: errors.rounded(),
            p50_ns: p50.value as u64,
            p99_ns: p99.value as u64,
            max_ns: max.value as u64,
            total_ns: total as u64,
            histogram: histogram.map(|count| count.round() as u64),
            intervals: Intervals {
                count: count.interval(max_weight),
                errors: errors.interval(max_error_weight),
                p50: p50.interval,
                p99: p99.interval,
            },
        }
    }
}

fn samples_by<'a, K: Hash + Eq>(
    units: impl Iterator<Item = &'a Unit>,
    key: impl Fn(&Unit) -> K,
) -> HashMap<K, Sample> {
    let mut groups = HashMap::<K, Sample>::default();
    for unit in units {
        let sample = groups.entry(key(unit)).or_default();
        if unit.weight == 1.0 {
            sample.plain.push(unit.took);
        } else {
            sample.weighted.push((unit.took, unit.weight));
        }
        if unit.attributes.failed {
            sample.errors += Estimate::of(1, unit.weight);
        }
    }
    groups
}

pub fn figures_by<'a, K: Hash + Eq>(
    units: impl Iterator<Item = &'a Unit>,
    key: impl Fn(&Unit) -> K,
) -> HashMap<K, Figures> {
    samples_by(units, key).into_iter().map(|(key, it)| (key, it.figures(1.0, 1.0))).collect()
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
        let sum_up = |(label, sample): (Label, Sample)| {
            // Only an operation can have a rate of its own.
            let name = if dimension == Dimension::Operation { &self.labels[label] } else { "" };
            let sampling = &self.sampling;
            (label, sample.figures(sampling.max_weight(name), sampling.max_error_weight(name)))
        };
        let samples = samples_by(units.iter().copied(), |unit| dimension.of(unit));
        let mut groups: Vec<_> = samples.into_iter().map(sum_up).collect();
        groups.sort_by_key(|(label, figures)| (Reverse(figures.total_ns), &self.labels[*label]));
        let named = |(label, figures)| Group { name: self.labels[label].to_owned(), figures };
        groups.into_iter().take(MAX_GROUPS).map(named).collect()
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
            let (count, max_weight) = (calls.count(), self.sampling.max_weight(""));
            let errors: Estimate = drive.errors.values().map(|(count, _)| *count).sum();
            let [p50, p99] = [0.5, 0.99].map(|share| calls.quantile(share, max_weight));
            DriveFigures {
                id,
                name: self.drive_name(id),
                node: self.labels[drive.host].into(),
                free_bytes: self
                    .readings
                    .volume_of(id)
                    .and_then(|it| Some(it.readings.last()?.1.space?.free_bytes)),
                device: drive.devices.first().cloned(),
                calls: count.rounded(),
                kept: count.kept,
                errors: errors.rounded(),
                p50_ns: p50.value as u64,
                p99_ns: p99.value as u64,
                awaited_ns: drive.awaited as u64,
                intervals: Intervals {
                    count: count.interval(max_weight),
                    errors: errors.interval(self.sampling.max_error_weight("")),
                    p50: p50.interval,
                    p99: p99.interval,
                },
            }
        });
        let mut figures: Vec<_> = figures.collect();
        figures.sort_by_key(|drive| (Reverse(drive.awaited_ns), drive.name.clone()));
        figures
    }
}
