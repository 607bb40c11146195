//! Finds the stretches of time in which a class of requests was slower than it usually is.

use foldhash::HashMap;

use crate::analyze::{
    request_log::{Class, RequestLog, Row},
    time_set::{MILLISECOND, TimeSet},
};

/// The usual time is the mean of the bin at this share, counted from the quickest. So a fault can
/// take up most of a recording.
const QUIET_SHARE: f64 = 0.12;
/// A bin is off from this many times the usual mean, and this much more.
const OFF: (f64, f64) = (2.0, MILLISECOND);
/// The fewest requests, and the fewest bins, that show what is usual.
const ENOUGH: (u32, usize) = (20, 4);

#[derive(Clone, Copy)]
struct Bin {
    count: f64,
    kept: u32,
    time: f64,
    times: [u64; 2],
}

impl Bin {
    const EMPTY: Self = Self { count: 0.0, kept: 0, time: 0.0, times: [u64::MAX, 0] };

    fn add(&mut self, row: &Row) {
        let [start, end] = row.times();
        (self.count, self.time) = (self.count + row.count, self.time + row.took * row.count);
        self.kept = self.kept.saturating_add(row.kept);
        self.times = [self.times[0].min(start), self.times[1].max(end)];
    }

    fn mean(&self) -> f64 {
        self.time / self.count
    }
}

pub struct Episodes {
    bin: u64,
    /// For each class that has any: its usual mean, and the episodes.
    by_class: HashMap<Class, (f64, TimeSet)>,
    all: HashMap<u64, Bin>,
}

impl Episodes {
    pub fn find(log: &RequestLog) -> Self {
        let (mut by_class, mut all) = (HashMap::<_, HashMap<_, _>>::default(), HashMap::default());
        // A refusal is quick, and would pass for a good time.
        for row in log.requests().filter(|row| !row.attributes.is_error()) {
            let bins = by_class.entry(row.attributes.class()).or_default();
            for bins in [bins, &mut all] {
                bins.entry(row.end / log.bin).or_insert(Bin::EMPTY).add(row);
            }
        }
        let episodes = |(class, bins): (Class, HashMap<u64, Bin>)| {
            let mut means: Vec<_> = bins.values().map(Bin::mean).collect();
            let kept = bins.values().fold(0, |sum, bin| bin.kept.saturating_add(sum));
            (kept >= ENOUGH.0 && means.len() >= ENOUGH.1).then_some(())?;
            means.sort_by(f64::total_cmp);
            let usual = means[(QUIET_SHARE * means.len() as f64) as usize];
            let off = bins.iter().filter(|(_, bin)| bin.mean() >= OFF.0 * usual + OFF.1);
            let times = off.map(|(at, bin)| [bin.times[0].min(at * log.bin), (at + 1) * log.bin]);
            Some((class, (usual, TimeSet::new(times, log.bin as f64))))
        };
        Self { bin: log.bin, by_class: by_class.into_iter().filter_map(episodes).collect(), all }
    }

    /// The usual time of a request's class, if it ended in an episode.
    pub fn usual(&self, row: &Row) -> Option<f64> {
        let (usual, times) = self.by_class.get(&row.attributes.class())?;
        (times.share_of([row.end; 2]) > 0.0).then_some(*usual)
    }

    /// The mean time of all the requests that ended at about the same time.
    pub fn mean_beside(&self, row: &Row) -> f64 {
        self.all.get(&(row.end / self.bin)).map_or(row.took, Bin::mean)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analyze::time_set::SECOND;

    /// The seconds that are in an episode, given each second's mean in milliseconds.
    fn off(means: &[u32]) -> Vec<usize> {
        let row = |(second, mean): (usize, &u32)| Row {
            end: ((second as f64 + 100.5) * SECOND) as u64,
            count: 10.0,
            kept: 10,
            took: f64::from(*mean) * MILLISECOND,
            ..Row::default()
        };
        let log = RequestLog::new(means.iter().enumerate().map(row).collect(), [].into_iter(), 0);
        let episodes = Episodes::find(&log);
        (0..means.len()).filter(|at| episodes.usual(&log.rows[*at]).is_some()).collect()
    }

    #[test]
    fn an_episode_can_be_most_of_a_recording_and_noise_is_none() {
        assert_eq!(off(&[3, 4, 3, 30, 4, 40, 3, 4, 3, 5]), [3, 4, 5]);
        assert_eq!(off(&[3, 3, 20, 20, 20, 20, 20, 20, 20, 20]), [2, 3, 4, 5, 6, 7, 8, 9]);
        assert_eq!(off(&[30, 50, 40, 55, 35, 45]), [0; 0]);
    }
}
