//! The kernel's event clock, its distance from wall time, and windows of wall time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// In nanoseconds.
pub const SECOND: u64 = 1_000_000_000;
pub const MINUTE: u64 = 60 * SECOND;

/// Nanoseconds since boot, suspend included. It never steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KernelTime(pub u64);

impl KernelTime {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn after(self, length: Duration) -> Self {
        Self(self.0.saturating_add(length.as_nanos() as u64))
    }
}

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub kernel: KernelTime,
    pub unix_nanos: u64,
}

impl Moment {
    pub fn to_unix(self, time: KernelTime) -> u64 {
        self.unix_nanos.saturating_add(time.0).saturating_sub(self.kernel.0)
    }
}

/// A stretch of wall time, in nanoseconds since the Unix epoch. Both ends are part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub since: u64,
    pub until: u64,
}

impl Window {
    pub const ALL: Self = Self { since: 0, until: i64::MAX as u64 };

    pub fn contains(self, time: u64) -> bool {
        self.overlaps([time; 2])
    }

    pub fn overlaps(self, [start, end]: [u64; 2]) -> bool {
        start <= self.until && end >= self.since
    }

    pub fn length(self) -> u64 {
        self.until.saturating_sub(self.since)
    }

    /// Longer by this many nanoseconds at each end.
    pub fn widened(self, margin: u64) -> Self {
        let until = self.until.saturating_add(margin).min(Self::ALL.until);
        Self { since: self.since.saturating_sub(margin), until }
    }
}
