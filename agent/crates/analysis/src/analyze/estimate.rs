//! Estimates from a sample, and how far the truth can be from them.
//!
//! Something that had one chance in `w` of being kept has the weight `w`, and a sum of weights is
//! an unbiased estimate of a count (the Horvitz-Thompson estimator).

use std::fmt;

use borehole_model::humanize;

/// The width of an [`Interval`] on each side, in standard deviations.
pub const DEVIATIONS: f64 = 3.0;

/// A count. It is exact when every weight was 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub sum: f64,
    /// How many of the counted things are in the recording.
    pub kept: u64,
    variance: f64,
    pub max_weight: f64,
}

/// The values that the truth very likely lies between.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub fn exact(value: f64) -> Self {
        Self { low: value, high: value }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.low <= other.high && other.low <= self.high
    }

    pub fn divided_by(self, divisor: Self) -> Self {
        let low = divisor.low.max(f64::MIN_POSITIVE);
        Self { low: self.low / divisor.high.max(low), high: self.high / low }
    }
}

impl Estimate {
    /// Counts `kept` things that were kept or dropped together.
    pub fn of(kept: u64, weight: f32) -> Self {
        let (count, weight) = (kept as f64, f64::from(weight));
        let variance = count * count * weight * (weight - 1.0);
        Self { sum: count * weight, kept, variance, max_weight: weight }
    }

    pub fn rounded(self) -> u64 {
        self.sum.round() as u64
    }

    /// Such as `12 requests`, or `~120 requests` for an estimate.
    pub fn counted(self, noun: &str) -> String {
        format!("{self} {noun}{}", if self.rounded() == 1 { "" } else { "s" })
    }

    /// `max_weight` is the largest weight that such a thing can have. A sample that holds none
    /// can still have missed a few times that many.
    pub fn interval(self, max_weight: f64) -> Interval {
        let margin = DEVIATIONS * self.variance.sqrt();
        let missed = DEVIATIONS * (max_weight.max(self.max_weight) - 1.0).max(0.0);
        Interval {
            low: (self.sum - margin).max(self.kept as f64),
            high: self.sum + margin + missed,
        }
    }
}

impl std::ops::AddAssign for Estimate {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.kept += other.kept;
        self.variance += other.variance;
        self.max_weight = self.max_weight.max(other.max_weight);
    }
}

impl std::iter::Sum for Estimate {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut whole = Self::default();
        parts.for_each(|part| whole += part);
        whole
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.rounded() == self.kept { "" } else { "~" };
        write!(out, "{mark}{}", humanize::count(self.rounded()))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Quantile {
    pub value: f64,
    pub interval: Interval,
}

/// The weighted nearest rank, among values that come largest first, each with its count.
pub fn quantile(
    largest_first: impl Iterator<Item = (f64, Estimate)> + Clone,
    share: f64,
    max_weight: f64,
) -> Quantile {
    let whole: Estimate = largest_first.clone().map(|(_, count)| count).sum();
    let max_weight = max_weight.max(whole.max_weight);
    let all = whole.interval(max_weight);
    // The quantile is the largest value that, with those above it, makes up more than the rest.
    let first = |is_past: &dyn Fn(Estimate) -> bool| {
        let mut tail = Estimate::default();
        let mut values = [(f64::INFINITY, tail)].into_iter().chain(largest_first.clone());
        let found = values.find(|(_, count)| {
            tail += *count;
            is_past(tail)
        });
        found.map_or(0.0, |(value, _)| value)
    };
    let rest = |count: f64| count - share * count;
    Quantile {
        value: first(&|tail| tail.sum > rest(whole.sum)),
        interval: Interval {
            low: first(&|tail| tail.interval(max_weight).low > rest(all.high)),
            high: first(&|tail| tail.interval(max_weight).high > rest(all.low)),
        },
    }
}
