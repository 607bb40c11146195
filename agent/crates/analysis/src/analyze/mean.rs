//! A weighted mean, and how far noise can have moved it.

use super::estimate::{DEVIATIONS, Interval};

#[derive(Clone, Copy, Default)]
pub struct Mean {
    pub weight: f64,
    sum: f64,
    /// With each value's weight squared: the sums of 1, of the value, and of its square.
    moments: [f64; 3],
    /// A lower bound for its variance.
    pub min_variance: f64,
}

impl Mean {
    /// Adds `count` equal values, of which `seen` were observed apart from each other.
    pub fn add(&mut self, value: f64, count: f64, seen: f64) {
        let squared = count * count / seen.max(1.0);
        (self.weight, self.sum) = (self.weight + count, self.sum + count * value);
        let [ones, values, squares] = self.moments;
        self.moments =
            [ones + squared, values + squared * value, squares + squared * value * value];
    }

    pub fn value(&self) -> f64 {
        self.sum / self.weight.max(f64::MIN_POSITIVE)
    }

    /// The number of values of equal weight that would say as much.
    pub fn effective_count(&self) -> f64 {
        self.weight * self.weight / self.moments[0].max(f64::MIN_POSITIVE)
    }

    pub fn variance(&self) -> f64 {
        let ([ones, values, squares], mean) = (self.moments, self.value());
        let spread = squares - 2.0 * mean * values + mean * mean * ones;
        (spread / (self.weight * self.weight).max(f64::MIN_POSITIVE)).max(self.min_variance)
    }

    /// How much larger it is than an earlier mean, and where the true difference lies.
    pub fn minus(&self, earlier: &Self) -> (f64, Interval) {
        let (difference, margin) = (
            self.value() - earlier.value(),
            DEVIATIONS * (self.variance() + earlier.variance()).sqrt(),
        );
        (difference, Interval { low: difference - margin, high: difference + margin })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_weight_makes_no_value_more_certain() {
        let of = |weight| {
            let mut mean = Mean::default();
            [1.0, 3.0].into_iter().cycle().take(100).for_each(|value| mean.add(value, weight, 1.0));
            (mean.value(), mean.variance(), mean.effective_count())
        };
        assert_eq!([of(1.0), of(64.0)], [(2.0, 0.01, 100.0); 2]);
    }
}
