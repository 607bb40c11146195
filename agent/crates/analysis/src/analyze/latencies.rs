//! A weighted histogram of the lengths of calls.

use super::estimate::{Estimate, Quantile, quantile};

const STEPS_PER_DOUBLING: u32 = 4;

/// Some calls, and their total time in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub count: Estimate,
    pub time: f64,
    /// The time of those that are in the recording, with no weights.
    pub kept_time: f64,
}

impl Calls {
    pub fn mean(self) -> f64 {
        self.time / self.count.sum.max(1.0)
    }

    fn merge(mut self, other: &Self) -> Self {
        self.count += other.count;
        Self { time: self.time + other.time, kept_time: self.kept_time + other.kept_time, ..self }
    }
}

/// Calls in steps of length that grow by at most a quarter.
#[derive(Clone, Default)]
pub struct Latencies(Vec<Calls>);

impl Latencies {
    pub(super) fn add(&mut self, count: u64, each: u64, weight: f32) {
        if count == 0 || weight == 0.0 {
            return;
        }
        let doublings = (each | 1024).ilog2();
        let step = (each >> (doublings - 2)) as u32 % STEPS_PER_DOUBLING;
        let index =
            ((doublings - 10) * STEPS_PER_DOUBLING + if each < 1024 { 0 } else { step }) as usize;
        let kept_time = count as f64 * each as f64;
        let time = kept_time * f64::from(weight);
        self.add_at(index, &Calls { count: Estimate::of(count, weight), time, kept_time });
    }

    fn add_at(&mut self, index: usize, calls: &Calls) {
        self.0.resize(self.0.len().max(index + 1), Calls::default());
        self.0[index] = self.0[index].merge(calls);
    }

    pub fn merge(mut self, other: &Self) -> Self {
        other.0.iter().enumerate().for_each(|(index, step)| self.add_at(index, step));
        self
    }

    /// The calls that took at least this long.
    pub fn from(&self, nanoseconds: f64) -> Calls {
        self.0.iter().filter(|step| step.mean() >= nanoseconds).fold(Calls::default(), Calls::merge)
    }

    pub fn count(&self) -> Estimate {
        self.from(0.0).count
    }

    pub fn mean(&self) -> f64 {
        self.from(0.0).mean()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5, 1.0).value
    }

    pub fn quantile(&self, share: f64, max_weight: f64) -> Quantile {
        quantile(self.0.iter().rev().map(|step| (step.mean(), step.count)), share, max_weight)
    }
}
