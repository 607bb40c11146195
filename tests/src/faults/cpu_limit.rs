//! A cgroup that limits one process's CPU time.

use std::time::Duration;

use anyhow::Result;

use super::cgroup::Cgroup;

const PERIOD_IN_MICROSECONDS: u64 = 100_000;

pub struct CpuLimit(Cgroup);

impl CpuLimit {
    pub fn set(pid: u32, percent_of_a_core: u64) -> Result<Self> {
        let cgroup = Cgroup::enter(pid, "cpu")?;
        let quota = PERIOD_IN_MICROSECONDS * percent_of_a_core / 100;
        cgroup.set(
            ["cpu.cfs_quota_us", &quota.to_string()],
            ["cpu.max", &format!("{quota} {PERIOD_IN_MICROSECONDS}")],
        )?;
        Ok(Self(cgroup))
    }

    /// As the kernel has counted it, for all CPUs together.
    pub fn throttled(&self) -> Result<Duration> {
        let (unit, count) = self.0.counter("cpu.stat", ["throttled_time", "throttled_usec"])?;
        Ok([Duration::from_nanos, Duration::from_micros][unit](count))
    }
}
