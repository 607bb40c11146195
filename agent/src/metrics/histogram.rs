//! Durations, counted in fixed buckets.

use borehole_common::latency::{BOUNDS_IN_MICROSECONDS, BUCKETS, Latencies, bucket_of};
use borehole_model::span::{SpanId, TraceId};

/// A request whose trace was kept.
#[derive(Clone, Copy)]
pub struct Exemplar {
    pub trace: TraceId,
    pub span: SpanId,
    pub nanoseconds: u64,
    /// Since the Unix epoch.
    pub end: u64,
}

#[derive(Clone, Default)]
pub struct Histogram {
    pub counts: [u64; BUCKETS],
    pub seconds: f64,
    /// The latest of each bucket.
    pub exemplars: [Option<Exemplar>; BUCKETS],
}

pub fn bounds() -> impl Iterator<Item = f64> {
    BOUNDS_IN_MICROSECONDS.into_iter().map(|bound| bound as f64 / 1e6)
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Histogram {
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn add_one(&mut self, nanoseconds: u64) {
        self.counts[bucket_of(nanoseconds)] += 1;
        self.seconds += seconds(nanoseconds);
    }

    pub fn add_many(&mut self, latencies: &Latencies) {
        self.add_counts(latencies.counts, seconds(latencies.nanoseconds));
    }

    fn add_counts(&mut self, counts: [u64; BUCKETS], seconds: f64) {
        self.counts.iter_mut().zip(counts).for_each(|(own, more)| *own += more);
        self.seconds += seconds;
    }

    pub fn point_to(&mut self, exemplar: Exemplar) {
        let slot = &mut self.exemplars[bucket_of(exemplar.nanoseconds)];
        *slot = slot.filter(|older| older.end > exemplar.end).or(Some(exemplar));
    }

    pub fn merge(&mut self, other: &Self) {
        self.add_counts(other.counts, other.seconds);
        other.exemplars.into_iter().flatten().for_each(|exemplar| self.point_to(exemplar));
    }
}
