//! Says what a slow call's file is stored on: its mount, and each device down to the drives.
//! It reads the kernel's tables, and never touches the mount.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use borehole_model::{
    event::Pid,
    span::{Attr, Span, Trace},
    trace_type::TraceType,
};

use super::mounts::{Mount, all_mounts, mount_of};

const SLOW_CALL: u64 = 10_000_000;
const LIFE: Duration = Duration::from_secs(10);
const MAX_STACK_DEPTH: usize = 8;
const MAX_MEMBERS: usize = 32;

/// A process's storage, as last read.
struct Storage {
    read: Instant,
    mounts: Vec<Mount>,
    by_device: HashMap<String, Option<String>>,
}

impl Storage {
    fn of(pid: Pid) -> Self {
        Self { read: Instant::now(), mounts: all_mounts(pid), by_device: HashMap::new() }
    }

    fn refresh(&mut self, pid: Pid) {
        let before = std::mem::replace(self, Self::of(pid));
        if self.mounts.is_empty() {
            self.mounts = before.mounts;
        }
    }
}

#[derive(Default)]
pub struct DeviceTopology(HashMap<Pid, Storage>);

impl DeviceTopology {
    /// Reads a process's mounts now, since it may be gone by the time that a trace needs them.
    pub fn add(&mut self, pid: Pid, is_traced: impl Fn(Pid) -> bool) {
        self.0.retain(|pid, _| is_traced(*pid));
        self.0.insert(pid, Storage::of(pid));
    }

    pub fn describe(&mut self, mut trace: Trace) -> Trace {
        let is_slow = |span: &&mut Span| {
            let took = span.end.saturating_sub(span.start);
            span.trace_type == TraceType::Os
                && took >= SLOW_CALL
                && span.attributes.number(Attr::Slowest).is_none_or(|it| it >= SLOW_CALL)
        };
        for span in trace.spans.iter_mut().filter(is_slow) {
            self.describe_call(trace.origin.pid, span);
        }
        trace
    }

    fn describe_call(&mut self, pid: Pid, span: &mut Span) -> Option<()> {
        let storage = self.0.get_mut(&pid)?;
        if storage.read.elapsed() > LIFE {
            storage.refresh(pid);
        }
        let mount = mount_of(&storage.mounts, span.attributes.text(Attr::FilePath)?)?;
        let devices = storage.by_device.entry(mount.device.clone()).or_insert_with(|| {
            stack(Path::new("/sys/dev/block").join(&mount.device), MAX_STACK_DEPTH)
        });
        span.attributes.set(Attr::MountPoint, mount.point.clone());
        span.attributes.set(Attr::FileSystem, mount.file_system.clone());
        span.attributes.set_some(Attr::DeviceStack, devices.clone());
        Some(())
    }
}

/// Such as `dm-0 (vg-data) on md0 (raid1) on [sda, sdb]`, from a device's directory in sysfs.
fn stack(dir: PathBuf, depth: usize) -> Option<String> {
    let dir = dir.canonicalize().ok().filter(|_| depth > 0)?;
    let mut text = dir.file_name()?.to_string_lossy().into_owned();
    let label = ["dm/name", "md/level"].iter().find_map(|it| fs::read_to_string(dir.join(it)).ok());
    text.extend(label.map(|label| format!(" ({})", label.trim())));
    let members = fs::read_dir(dir.join("slaves")).into_iter().flatten().flatten();
    let disk = dir.parent().filter(|_| dir.join("partition").exists()).map(PathBuf::from);
    let below = members.map(|member| member.path()).take(MAX_MEMBERS).chain(disk);
    let mut below: Vec<_> = below.filter_map(|member| stack(member, depth - 1)).collect();
    below.sort();
    Some(match &below[..] {
        [] => text,
        [only] => format!("{text} on {only}"),
        _ => format!("{text} on [{}]", below.join(", ")),
    })
}

#[cfg(test)]
mod tests {
    use super::{super::mounts::read, *};

    #[test]
    fn a_path_is_on_the_last_and_deepest_mount_above_it() {
        let lines = ["/ rw - ext4 a", "/mnt/d rw - xfs a", "/mnt/d rw - nfs4 a"];
        let mounts = lines.map(|line| read(&format!("1 0 8:1 / {line} rw")).unwrap());
        let found = ["/mnt/d/k", "/mnt/d1", "cut/k"]
            .map(|path| mount_of(&mounts, path).map(|mount| &*mount.file_system));
        assert_eq!(found, [Some("nfs4"), Some("ext4"), None]);
    }
}
