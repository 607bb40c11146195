//! Where servers have their file systems mounted. It never touches the mounts themselves.

use std::{collections::HashMap, path::Path};

use borehole_model::event::Pid;
use procfs_core::process::MountInfo;

use super::procfs::Process;

/// File systems that store nothing.
const VIRTUAL: &[&str] =
    &["bpf", "cgroup", "cgroup2", "debugfs", "nsfs", "proc", "securityfs", "sysfs", "tracefs"];
const ESCAPES: [(&str, &str); 4] =
    [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];

pub struct Mount {
    pub point: String,
    /// As `MAJOR:MINOR`.
    pub device: String,
    pub file_system: String,
    pub is_virtual: bool,
    pub is_read_only: bool,
    is_part: bool,
}

/// The name of the block device with these numbers, such as `nvme0n1p1` for `259:1`.
pub fn device_name(numbers: &str) -> Option<String> {
    let link = std::fs::read_link(Path::new("/sys/dev/block").join(numbers)).ok()?;
    Some(link.file_name()?.to_string_lossy().into())
}

/// In the order of mounting.
pub fn all_mounts(pid: Pid) -> Vec<Mount> {
    Process(pid).text("mountinfo").lines().filter_map(read).collect()
}

pub(crate) fn read(line: &str) -> Option<Mount> {
    let MountInfo { majmin, root, mount_point, fs_type, mount_options, super_options, .. } =
        MountInfo::from_line(line).ok()?;
    // The parser leaves the kernel's escapes as they are.
    let point = mount_point.to_string_lossy().into_owned();
    Some(Mount {
        point: ESCAPES.iter().fold(point, |it, (code, c)| it.replace(code, c)),
        device: majmin,
        is_virtual: VIRTUAL.contains(&&*fs_type),
        file_system: fs_type,
        is_read_only: mount_options.contains_key("ro") || super_options.contains_key("ro"),
        is_part: root != "/",
    })
}

/// A later mount hides an earlier one at the same place.
pub fn mount_of<'a>(mounts: &'a [Mount], path: &str) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|mount| Path::new(path).starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.len())
}

/// By `MAJOR:MINOR`. The first process that has a file system names it.
pub fn mounts_of(pids: impl DoubleEndedIterator<Item = Pid>) -> HashMap<String, Mount> {
    pids.rev().flat_map(|pid| parse(&Process(pid).text("mountinfo"))).collect()
}

/// Of several mounts, it takes one of the whole file system, and the one nearest the root: a
/// container has single files, such as `/etc/hosts`, from the same drive as its data.
fn parse(table: &str) -> HashMap<String, Mount> {
    let mut all: Vec<_> = table.lines().filter_map(read).collect();
    all.sort_by_key(|it| (it.is_part, it.point.matches('/').count(), it.point.len()));
    all.into_iter().rev().map(|mount| (mount.device.clone(), mount)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drive_is_named_by_the_mount_that_holds_its_data() {
        let mounts = parse(
            "1 0 8:1 /pods/1/hosts /etc/hosts rw - ext4 /dev/sda1 rw\n\
             2 0 8:1 /volumes/1 /my\\040data rw shared:7 - ext4 /dev/sda1 rw\n\
             3 0 8:2 /part /a rw - xfs /dev/sda2 rw\n\
             4 0 8:2 / /mnt/d2 rw - xfs /dev/sda2 rw\n\
             5 0 0:5 / /proc rw - proc proc rw\n\
             6 0 - cut",
        );
        let read = ["8:1", "8:2", "0:5"].map(|it| (&*mounts[it].point, mounts[it].is_virtual));
        assert_eq!(read, [("/my data", false), ("/mnt/d2", false), ("/proc", true)]);
    }
}
