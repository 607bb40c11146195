//! A cgroup that limits one process's CPU time.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

const PERIOD_IN_MICROSECONDS: u64 = 100_000;

pub struct CpuLimit {
    dir: PathBuf,
    /// The cgroup that the process goes back to.
    home: PathBuf,
    pid: u32,
}

impl CpuLimit {
    pub fn set(pid: u32, percent_of_a_core: u64) -> Result<Self> {
        let (groups, root) =
            (fs::read_to_string(format!("/proc/{pid}/cgroup"))?, Path::new("/sys/fs/cgroup"));
        let own = |wanted: &str| {
            groups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|it| it == wanted).then_some(path)
            })
        };
        let (name, quota) =
            (format!("borehole-test-{pid}"), PERIOD_IN_MICROSECONDS * percent_of_a_core / 100);
        let (home, parent, file, limit) = match own("cpu") {
            Some(path) => {
                let home = root.join("cpu").join(path);
                (home.clone(), home, "cpu.cfs_quota_us", quota.to_string())
            }
            // In the second version, only the root can have both processes and limited children.
            None => {
                let home = root.join(own("").context("it is in no cgroup")?);
                (home, root.into(), "cpu.max", format!("{quota} {PERIOD_IN_MICROSECONDS}"))
            }
        };
        let made = Self { dir: parent.join(name), home, pid };
        fs::create_dir(&made.dir)?;
        fs::write(made.dir.join(file), limit)?;
        fs::write(made.dir.join("cgroup.procs"), pid.to_string())?;
        Ok(made)
    }

    /// As the kernel has counted it, for all CPUs together.
    pub fn throttled(&self) -> Result<Duration> {
        let counts = fs::read_to_string(self.dir.join("cpu.stat"))?;
        let count = |name| counts.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
        let old = count("throttled_time ").map(Duration::from_nanos);
        old.or(count("throttled_usec ").map(Duration::from_micros)).context("it has no count")
    }
}

impl Drop for CpuLimit {
    fn drop(&mut self) {
        let _ = fs::write(self.home.join("cgroup.procs"), self.pid.to_string());
        let _ = fs::remove_dir(&self.dir);
    }
}
