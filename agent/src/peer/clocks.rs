//! Estimates how far a peer's clock is from ours, as NTP does: it was read at some time between
//! a question and its answer, so the quickest exchange says most.

use std::collections::VecDeque;

use borehole_engine::join::Skew;

const SAMPLES: usize = 8;

/// Gives nanoseconds since the Unix epoch.
pub type WallClock = fn() -> u64;

#[derive(Default)]
pub struct Clocks(VecDeque<Skew>);

impl Clocks {
    pub fn note(&mut self, asked: u64, theirs: u64, answered: u64) {
        let Some(error) = answered.checked_sub(asked).map(|trip| trip.div_ceil(2)) else { return };
        let ahead = theirs.wrapping_sub(asked + error) as i64;
        // Those that contradict it are from before a clock was set.
        self.0.retain(|old| old.ahead.abs_diff(ahead) <= old.error.saturating_add(error));
        self.0.push_front(Skew { ahead, error });
        self.0.truncate(SAMPLES);
    }

    pub fn skew(&self) -> Option<Skew> {
        self.0.iter().min_by_key(|sample| sample.error).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_exchange_counts_until_a_clock_is_set() {
        let mut clocks = Clocks::default();
        clocks.note(1000, 1510, 1020);
        clocks.note(2000, 2510, 2400);
        assert_eq!(clocks.skew(), Some(Skew { ahead: 500, error: 10 }));
        clocks.note(9000, 1050, 9100);
        assert_eq!(clocks.skew(), Some(Skew { ahead: -8000, error: 50 }));
    }
}
