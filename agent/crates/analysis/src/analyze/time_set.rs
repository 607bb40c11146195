//! A set of stretches of time, in nanoseconds since the Unix epoch.

pub const MILLISECOND: f64 = 1e6;
pub const SECOND: f64 = 1e9;

/// Its stretches are in order, and do not touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimeSet(Vec<[u64; 2]>);

impl TimeSet {
    /// Stretches that are no more than `gap` nanoseconds apart become one.
    pub fn new(stretches: impl IntoIterator<Item = [u64; 2]>, gap: f64) -> Self {
        let mut all: Vec<_> = stretches.into_iter().collect();
        all.sort_unstable();
        all.dedup_by(|[start, end], [_, last]| {
            let joins = *start <= last.saturating_add(gap as u64);
            *last = if joins { *end.max(last) } else { *last };
            joins
        });
        Self(all)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// From the first start to the last end.
    pub fn bounds(&self) -> Option<[u64; 2]> {
        Some([self.0.first()?[0], self.0.last()?[1]])
    }

    fn lengths(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|[start, end]| end.saturating_sub(*start) as f64)
    }

    pub fn total(&self) -> f64 {
        self.lengths().sum()
    }

    pub fn longest(&self) -> f64 {
        self.lengths().fold(0.0, f64::max)
    }

    /// How many nanoseconds of this stretch are in the set.
    pub fn overlap(&self, [start, end]: [u64; 2]) -> f64 {
        let later = &self.0[self.0.partition_point(|[_, to]| *to <= start)..];
        let inside = later.iter().take_while(|[from, _]| *from < end);
        inside.map(|[from, to]| end.min(*to).saturating_sub(start.max(*from)) as f64).sum()
    }

    /// The same, as a share of the stretch.
    pub fn share_of(&self, [start, end]: [u64; 2]) -> f64 {
        let end = end.max(start.saturating_add(1));
        self.overlap([start, end]) / (end - start).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_stretches_join_and_overlaps_add_up() {
        let set = TimeSet::new([[50, 60], [0, 10], [2, 4], [12, 20]], 2.0);
        assert_eq!((set.bounds(), set.total(), set.longest()), (Some([0, 60]), 30.0, 20.0));
        assert_eq!(
            (set.overlap([15, 55]), set.share_of([55, 65]), set.share_of([5, 5])),
            (10.0, 0.5, 1.0)
        );
    }
}
