//! The file systems that a server stores data on: their space, and the work of their devices.
//! No other mount is touched.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use borehole_model::stats::{DeviceIo, FileSystem};

use super::{
    cgroup::Cgroup,
    statfs::{Question, StatfsHelper},
};
use crate::discover::{
    mounts::{Mount, all_mounts, mount_of},
    procfs::Process,
};

/// Of file systems, and of the drives on each.
const MAX_KNOWN: usize = 256;
const SECTOR_BYTES: u64 = 512;
const MILLISECOND: u64 = 1_000_000;

pub enum StoragePath {
    /// The directory of a drive.
    Drive(String),
    /// A file that the server has written.
    File(String),
}

#[derive(Default)]
struct Known {
    drives: BTreeSet<String>,
    /// The counters of its device at the last reading.
    io: Option<DeviceIo>,
    question: Question,
}

pub struct FileSystems {
    process: Process,
    mounts: Vec<Mount>,
    /// By mount point.
    known: BTreeMap<String, Known>,
}

impl FileSystems {
    /// Begins with those that the command line names, since a full drive may get no file call.
    pub fn of(process: Process) -> Self {
        let mounts = all_mounts(process.0);
        let named = named_by(&process.arguments(), &crate::host::name(), &mounts)
            .into_iter()
            .take(MAX_KNOWN);
        let known = named.map(|mount| (mount.point.clone(), Known::default())).collect();
        Self { process, mounts, known }
    }

    pub fn note(&mut self, path: StoragePath) {
        let (StoragePath::Drive(text) | StoragePath::File(text)) = &path;
        let mount = mount_of(&self.mounts, text).filter(|mount| !mount.is_virtual);
        let Some(mount) = mount.filter(|_| self.known.len() < MAX_KNOWN) else { return };
        // A drive whose file system was unmounted stays that one's.
        if self.known.values().all(|known| !known.drives.contains(text)) {
            let drives = &mut self.known.entry(mount.point.clone()).or_default().drives;
            if let (StoragePath::Drive(drive), ..MAX_KNOWN) = (path, drives.len()) {
                drives.insert(drive);
            }
        }
    }

    pub fn read(&mut self, cgroup: &Cgroup, helper: &mut StatfsHelper) -> Vec<FileSystem> {
        self.mounts = all_mounts(self.process.0);
        let limits_of = cgroup.io_limits();
        let read = |(point, known): (&String, &mut Known)| {
            let drives = known.drives.iter().cloned().collect();
            let named = FileSystem { mount_point: point.clone(), drives, ..FileSystem::default() };
            let Some(mount) = self.mounts.iter().rfind(|mount| mount.point == *point) else {
                return FileSystem { is_unmounted: true, ..named };
            };
            let device = Path::new("/sys/dev/block").join(&mount.device);
            let now = fs::read_to_string(device.join("stat")).ok().and_then(|it| device_io(&it));
            let before = std::mem::replace(&mut known.io, now);
            let name = fs::read_link(device).unwrap_or_default();
            helper.ask(&mut known.question, &self.process.path(&format!("root{point}")));
            FileSystem {
                device: name.file_name().unwrap_or_default().to_string_lossy().into(),
                is_read_only: mount.is_read_only,
                space: known.question.answer(),
                unanswered_ns: known.question.unanswered_for().as_nanos() as u64,
                io: now.zip(before).map(|(now, before)| now.since(before)),
                io_limits: limits_of(&mount.device),
                ..named
            }
        };
        // A process that has exited has no mounts, which is not to be taken for an unmount.
        self.known.iter_mut().filter(|_| !self.mounts.is_empty()).map(read).collect()
    }
}

/// The mounts of the paths and URLs among the arguments that are not a flag's value. A range such
/// as `/mnt/d{1...4}` names every mount that starts like it. If some URLs name this
/// host, the others are other nodes' drives.
fn named_by<'a>(arguments: &[String], host: &str, mounts: &'a [Mount]) -> Vec<&'a Mount> {
    let is_flag = |argument: &str| argument.starts_with('-') && !argument.contains('=');
    let is_own = |argument: &str| {
        let name = argument.split_once("://").and_then(|(_, it)| it.split(['.', ':', '/']).next());
        name.is_some() && name == host.split('.').next()
    };
    let (mut named, knows_own) = (Vec::new(), arguments.iter().any(|it| is_own(it)));
    let is_wanted = |[before, it]: &&[String; 2]| !is_flag(before) && (!knows_own || is_own(it));
    for [_, argument] in arguments.array_windows().filter(is_wanted) {
        let after_host = argument.split_once("://").and_then(|(_, it)| it.get(it.find('/')?..));
        let Some(path) = Some(after_host.unwrap_or(argument)).filter(|it| it.starts_with('/'))
        else {
            continue;
        };
        let start = path.split_once('{').map(|(start, _)| start);
        let in_range = |mount: &&Mount| start.is_some_and(|start| mount.point.starts_with(start));
        match mounts.iter().filter(in_range).collect::<Vec<_>>() {
            none if none.is_empty() => named.extend(mount_of(mounts, path)),
            some => named.extend(some),
        }
    }
    named.retain(|mount| !mount.is_virtual && mount.file_system != "autofs");
    named
}

/// Reads a block device's `stat` file, whose fields Documentation/block/stat.rst lists.
fn device_io(stat: &str) -> Option<DeviceIo> {
    let fields: Vec<u64> = stat.split_whitespace().map_while(|it| it.parse().ok()).collect();
    let [reads, _, read, read_ms, writes, _, written, write_ms, _, busy_ms] =
        *fields.first_chunk()?;
    Some(DeviceIo {
        reads,
        writes,
        flushes: fields.get(15).copied().unwrap_or(0),
        read_bytes: read.wrapping_mul(SECTOR_BYTES),
        written_bytes: written.wrapping_mul(SECTOR_BYTES),
        busy_ns: busy_ms.wrapping_mul(MILLISECOND),
        request_ns: read_ms.wrapping_add(write_ms).wrapping_mul(MILLISECOND),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discover::mounts::read;

    #[test]
    fn a_command_line_names_the_mounts_of_its_drives() {
        let points = ["/", "/certs", "/mnt/d1", "/mnt/d2", "/srv"];
        let mounts = points.map(|it| read(&format!("1 0 8:1 / {it} rw - xfs a rw")).unwrap());
        let named = |line: &str| {
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            named_by(&arguments, "n2.test", &mounts).iter().map(|it| &*it.point).collect::<Vec<_>>()
        };
        assert_eq!(named("/bin/s server --certs /certs /mnt/d{1...2}"), ["/mnt/d1", "/mnt/d2"]);
        assert_eq!(named("s server http://n{1...4}:9000/srv/d{1...4}"), ["/srv"]);
        assert_eq!(named("s server http://n1:9000/mnt/d1 http://n2:9000/mnt/d2"), ["/mnt/d2"]);
        assert_eq!(named("s --port=1 /data relative"), ["/"]);
    }
}
