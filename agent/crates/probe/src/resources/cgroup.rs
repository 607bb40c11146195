//! The limits of a process's cgroup, in version 1 or 2. A limit can be on any cgroup above it, as a
//! pod's is.

use std::{
    fs,
    path::{Path, PathBuf},
};

use borehole_model::stats::{IoLimits, Resources};

use crate::discover::procfs::Process;

const ROOT: &str = "/sys/fs/cgroup";
/// Version 1 writes "no limit" as a number above this.
const UNLIMITED_BYTES: u64 = 1 << 60;

/// The process's directory for each controller.
#[derive(PartialEq)]
pub struct Cgroup {
    cpu: PathBuf,
    memory: PathBuf,
    io: PathBuf,
    freezer: PathBuf,
}

fn text(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap_or_default()
}

/// The number after `key` in text such as `nr_periods 12` or `8:0 rbps=100`.
fn value_after(text: &str, key: &str) -> Option<u64> {
    let mut words = text.split(['\n', ' ', '=']).skip_while(|word| *word != key);
    words.nth(1)?.parse().ok()
}

fn upwards(dir: &Path) -> impl Iterator<Item = &Path> {
    dir.ancestors().take_while(|above| above.join("cgroup.procs").exists())
}

fn cpu_limit(dir: &Path) -> Option<u64> {
    let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|name| text(dir, name));
    let mut numbers = files.iter().flat_map(|file| file.split_whitespace()).map(str::parse::<u64>);
    numbers.next()?.ok()?.saturating_mul(1000).checked_div(numbers.next()?.ok()?)
}

fn memory_limit(dir: &Path) -> Option<u64> {
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter();
    let limits = limits.filter_map(|name| text(dir, name).trim().parse().ok());
    limits.filter(|bytes| *bytes < UNLIMITED_BYTES).min()
}

impl Cgroup {
    pub fn of(process: Process) -> Self {
        Self::listed_in(&process.text("cgroup"), Path::new(ROOT))
    }

    fn listed_in(list: &str, root: &Path) -> Self {
        let path_of = |wanted: &str| {
            list.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|controller| controller == wanted).then_some(path)
            })
        };
        let dir = |controller| match path_of(controller) {
            Some(path) => root.join(controller).join(path),
            None => root.join(path_of("").unwrap_or_default()),
        };
        Self { cpu: dir("cpu"), memory: dir("memory"), io: dir("blkio"), freezer: dir("freezer") }
    }

    pub fn is_frozen(&self) -> bool {
        text(&self.freezer, "freezer.state").starts_with("FR")
            || value_after(&text(&self.freezer, "cgroup.events"), "frozen") == Some(1)
    }

    /// Adds the limits of CPU and memory, and the counters of what they have held back.
    pub fn add_to(&self, resources: &mut Resources) {
        let limits = upwards(&self.cpu).filter_map(|dir| Some((cpu_limit(dir)?, dir)));
        if let Some((limit, dir)) = limits.min() {
            let counts = text(dir, "cpu.stat");
            resources.cpu_limit_millicores = Some(limit);
            resources.usage.cpu_periods = value_after(&counts, "nr_periods").unwrap_or(0);
            resources.usage.throttled_periods = value_after(&counts, "nr_throttled").unwrap_or(0);
        }
        resources.memory_limit_bytes = upwards(&self.memory).filter_map(memory_limit).min();
        let counts = text(&self.memory, "memory.stat");
        resources.usage.refaults = value_after(&counts, "workingset_refault_file").unwrap_or(0);
        let mut pressure = [self.memory.join("memory.pressure"), "/proc/pressure/memory".into()]
            .into_iter()
            .filter_map(|file| value_after(&fs::read_to_string(file).ok()?, "total"));
        resources.usage.memory_stall_ns = pressure.next().unwrap_or(0).saturating_mul(1000);
    }

    /// Returns a function from `MAJOR:MINOR` to that device's limits.
    pub fn io_limits(&self) -> impl Fn(&str) -> IoLimits {
        const OLD: [&str; 4] = ["read_iops", "write_iops", "read_bps", "write_bps"];
        const NEW: [&str; 4] = ["riops", "wiops", "rbps", "wbps"];
        let read = |dir| {
            (OLD.map(|it| text(dir, &format!("blkio.throttle.{it}_device"))), text(dir, "io.max"))
        };
        let files: Vec<_> = upwards(&self.io).map(read).collect();
        move |device| {
            let [reads, writes, read_bytes, written_bytes] = std::array::from_fn(|kind| {
                let limits = files.iter().filter_map(|(old, new)| {
                    let line = new.lines().find(|line| line.split(' ').next() == Some(device));
                    value_after(&old[kind], device).or(value_after(line.unwrap_or(""), NEW[kind]))
                });
                limits.min()
            });
            IoLimits { reads, writes, read_bytes, written_bytes }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(list: &str, files: &[(&str, &str)]) -> (Option<u64>, u64, Option<u64>, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.with_file_name("server")).unwrap();
            fs::write(path.with_file_name("server").join("cgroup.procs"), "").unwrap();
            fs::write(path.with_file_name("cgroup.procs"), "").unwrap();
            fs::write(path, text).unwrap();
        }
        let (cgroup, mut it) = (Cgroup::listed_in(list, root.path()), Resources::default());
        cgroup.add_to(&mut it);
        let writes = cgroup.io_limits()("8:16").writes;
        (it.cpu_limit_millicores, it.usage.throttled_periods, it.memory_limit_bytes, writes)
    }

    #[test]
    fn the_limits_of_a_cgroup_above_are_found_in_both_versions() {
        let counts = "nr_periods 10\nnr_throttled 7\n";
        let new = [
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/cpu.stat", counts),
            ("pod/memory.max", "4096\n"),
            ("pod/memory.high", "max\n"),
            ("pod/io.max", "8:0 wiops=1\n8:16 rbps=max wbps=max riops=max wiops=120\n"),
        ];
        let old = [
            ("cpu/pod/cpu.cfs_quota_us", "50000\n"),
            ("cpu/pod/cpu.cfs_period_us", "100000\n"),
            ("cpu/pod/cpu.stat", counts),
            ("memory/pod/memory.limit_in_bytes", "4096\n"),
            ("blkio/pod/blkio.throttle.write_iops_device", "8:0 1\n8:16 120\n"),
        ];
        let list = "3:cpu,cpuacct:/pod/server\n2:memory:/pod/server\n1:blkio:/pod/server\n0::/\n";
        let expected = (Some(500), 7, Some(4096), Some(120));
        assert_eq!([limits("0::/pod/server\n", &new), limits(list, &old)], [expected; 2]);
        assert_eq!(limits("0::/pod/server\n", &[("pod/cpu.max", "max 100000\n")]).0, None);
    }
}
