//! Has the kernel count who uses the disks that traced servers use, and reads those counts.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
    time::Duration,
};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use borehole_common::maps::{DiskName, DriveUser, Usage, user_kind};
use borehole_model::{
    event::{DriveLoad, Pid, UserKind, text_in},
    text,
    time::KernelTime,
};

use super::{Plain, take_map};

const PERIOD: Duration = Duration::from_secs(1);
const MAX_DISKS: usize = 1024;
const MAX_SERVERS: usize = 16;

/// The disks on which other processes may be counted. With no list, all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriveChoice(Option<Vec<String>>);

impl DriveChoice {
    pub fn is_off(&self) -> bool {
        self.0.as_ref().is_some_and(Vec::is_empty)
    }

    fn allows(&self, disk: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.iter().any(|name| name == disk))
    }
}

impl FromStr for DriveChoice {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let name = |item: &str| item.to_ascii_lowercase().trim_start_matches("/dev/").to_owned();
        let names: Vec<_> = text::items(typed).map(name).collect();
        let is_plain = |name: &String| {
            (1..size_of::<DiskName>()).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        match &*names.join(",") {
            "all" | "on" | "true" => Ok(Self(None)),
            "off" | "none" | "false" => Ok(Self(Some(Vec::new()))),
            _ if !names.is_empty() && names.iter().all(is_plain) => Ok(Self(Some(names))),
            _ => Err("give all, off, or the names of whole disks, such as sda,nvme0n1"),
        }
    }
}

pub struct DriveUsers {
    disks: HashMap<MapData, DiskName, u8>,
    counts: HashMap<MapData, Plain<DriveUser>, Plain<Usage>>,
    servers: BTreeMap<String, BTreeSet<Pid>>,
    last_read: KernelTime,
}

impl DriveUsers {
    pub(super) fn new(program: &mut Ebpf) -> Self {
        let (disks, counts) =
            (take_map(program, "COUNTED_DISKS"), take_map(program, "DRIVE_USERS"));
        Self { disks, counts, servers: BTreeMap::new(), last_read: KernelTime::default() }
    }

    /// A server has used this disk.
    pub fn note(&mut self, disk: &str, pid: Pid, choice: &DriveChoice) {
        if let Some(servers) = self.servers.get_mut(disk) {
            servers.extend((servers.len() < MAX_SERVERS).then_some(pid));
        } else if choice.allows(disk) && self.servers.len() < MAX_DISKS {
            // The table is as large as the bound here.
            let _ = self.disks.insert(padded(disk), 1, 0);
            self.servers.insert(disk.into(), [pid].into());
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        let is_unused = |_: &String, pids: &mut BTreeSet<Pid>| pids.remove(&pid) && pids.is_empty();
        for (disk, _) in self.servers.extract_if(.., is_unused) {
            let _ = self.disks.remove(&padded(&disk));
        }
    }

    /// Nothing until a period has passed.
    pub fn take(&mut self, now: KernelTime) -> Vec<DriveLoad> {
        if now.since(self.last_read) < PERIOD {
            return Vec::new();
        }
        // After a time without counting, the first counts are of the last period.
        let earliest = KernelTime(now.0.saturating_sub(2 * PERIOD.as_nanos() as u64));
        let times = [std::mem::replace(&mut self.last_read, now).max(earliest), now];
        let mut by_disk = BTreeMap::<_, BTreeMap<_, Usage>>::new();
        for key in self.counts.keys().flatten().take(1 << 16).collect::<Vec<_>>() {
            let Ok(Plain(usage)) = self.counts.get(&key, 0) else { continue };
            let _ = self.counts.remove(&key);
            let name = text_in(&key.0.name);
            let user = match key.0.kind {
                user_kind::TRACED => (UserKind::Traced, name),
                // Such as kworker/u8:2, whose numbers mean nothing.
                user_kind::KERNEL if name.starts_with("kworker/") => {
                    (UserKind::Kernel, "kworker".into())
                }
                user_kind::KERNEL => (UserKind::Kernel, name),
                _ => (UserKind::Other, name),
            };
            let sum = by_disk.entry(text_in(&key.0.disk)).or_default().entry(user).or_default();
            (sum.requests, sum.bytes) = (sum.requests + usage.requests, sum.bytes + usage.bytes);
        }
        let load = |(disk, users)| {
            Some(DriveLoad { servers: self.servers.get(&disk)?.clone(), disk, times, users })
        };
        by_disk.into_iter().filter_map(load).collect()
    }
}

fn padded(disk: &str) -> DiskName {
    std::array::from_fn(|at| disk.as_bytes().get(at).copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_are_chosen_as_people_type_them() {
        let allows = |typed: &str| {
            typed
                .parse::<DriveChoice>()
                .map(|it| ["sda", "sdab", "dm-0"].map(|disk| it.allows(disk)))
        };
        assert_eq!(allows("\u{feff}\" /dev/SDA, dm-0\"\r\n"), Ok([true, false, true]));
        assert_eq!([" All", "'OFF'"].map(allows), [Ok([true; 3]), Ok([false; 3])]);
        assert!(["", "/mnt/d1", "sd*"].map(allows).iter().all(Result::is_err));
    }
}
