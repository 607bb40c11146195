//! The statistics in a recording: as they are read, and then by server and by file system.

use std::collections::BTreeMap;

use borehole_model::{
    stats::{DeviceIo, FileSystem, RequestGroup, Resources, Stats, Usage},
    time::MINUTE,
    usage::Tenants,
};

use super::{
    drives::{DriveId, Drives},
    labels::{Label, Labels},
    request_log::Row,
    time_set::TimeSet,
};

/// Of rows, and of readings and their file systems.
const MAX_ENTRIES: usize = 1 << 21;

/// Each is with the index of its resource.
#[derive(Default)]
pub struct LoadedStats {
    pub labels: Labels,
    pub rows: Vec<(u32, Row)>,
    pub readings: Vec<(u32, Resources)>,
    pub tenants: Tenants,
    /// These two are from a history's per-minute totals.
    minute_rows: Vec<(u32, Row)>,
    minute_readings: Vec<(u32, Resources)>,
    entries: usize,
    /// There were too many, so none is used.
    pub is_dropped: bool,
}

impl LoadedStats {
    pub fn add(&mut self, resource: u32, Stats { requests, resources, is_per_minute }: Stats) {
        let size = |it: &Resources| 4 * (1 + it.file_systems.len()) + it.cpu_samples.len();
        self.entries += requests.len() + resources.as_ref().map_or(0, size);
        if self.entries > MAX_ENTRIES {
            (self.rows, self.readings, self.is_dropped) = (Vec::new(), Vec::new(), true);
            (self.minute_rows, self.minute_readings) = Default::default();
            return;
        }
        let (rows, readings) = match is_per_minute {
            true => (&mut self.minute_rows, &mut self.minute_readings),
            false => (&mut self.rows, &mut self.readings),
        };
        let row =
            |it: &RequestGroup| (resource, Row::of_totals(it, is_per_minute, &mut self.labels));
        rows.extend(requests.iter().map(row));
        let tenants = requests.into_iter().map(|group| (group.user, group.tenant));
        self.tenants.0.extend(tenants.filter(|(_, tenant)| !tenant.is_empty()));
        let is_sane =
            |it: &Resources| it.start_unix_ns <= it.end_unix_ns && it.end_unix_ns < 1 << 63;
        readings.extend(resources.filter(is_sane).map(|reading| (resource, reading)));
    }

    /// Where a server has totals of both kinds, takes the minutes up to the first whole one that also
    /// has seconds. So no request counts twice.
    pub fn choose_periods(&mut self) {
        let ends = |rows: &[(u32, Row)], readings: &[(u32, Resources)]| {
            let mut ends = BTreeMap::<u32, [u64; 2]>::new();
            let of_readings = readings.iter().map(|(resource, it)| (*resource, it.end_unix_ns));
            for (resource, end) in rows.iter().map(|(it, row)| (*it, row.end)).chain(of_readings) {
                let [first, last] = ends.entry(resource).or_insert([end; 2]);
                (*first, *last) = (end.min(*first), end.max(*last));
            }
            ends
        };
        let minutes = ends(&self.minute_rows, &self.minute_readings);
        if minutes.is_empty() {
            return;
        }
        let seconds = ends(&self.rows, &self.readings);
        let is_by_minute = |resource: &u32, end: u64| {
            let first_second = seconds.get(resource).map_or(u64::MAX, |[first, _]| *first);
            minutes
                .get(resource)
                .is_some_and(|[_, last]| end / MINUTE <= first_second.min(*last) / MINUTE)
        };
        self.rows.retain(|(resource, row)| !is_by_minute(resource, row.end));
        self.readings.retain(|(resource, it)| !is_by_minute(resource, it.end_unix_ns));
        self.rows.extend(self.minute_rows.drain(..).filter(|(it, row)| is_by_minute(it, row.end)));
        let readings = self.minute_readings.drain(..);
        self.readings
            .extend(readings.filter(|(resource, it)| is_by_minute(resource, it.end_unix_ns)));
    }
}

pub fn times_of(reading: &Resources) -> [u64; 2] {
    [reading.start_unix_ns, reading.end_unix_ns]
}

/// One file system of one server, over time.
pub struct Volume {
    pub host: Label,
    /// It has at least one.
    pub drives: Vec<DriveId>,
    pub readings: Vec<([u64; 2], FileSystem)>,
}

/// What a device did during some time.
#[derive(Clone, Copy, Default)]
pub struct DeviceWork {
    pub io: DeviceIo,
    pub nanoseconds: f64,
}

impl DeviceWork {
    pub fn operations(&self) -> f64 {
        self.io.reads as f64 + self.io.writes as f64 + self.io.flushes as f64
    }

    pub fn bytes(&self) -> f64 {
        self.io.read_bytes as f64 + self.io.written_bytes as f64
    }

    pub fn utilization(&self) -> f64 {
        (self.io.busy_ns as f64 / self.nanoseconds.max(1.0)).min(1.0)
    }

    /// The time for which each operation kept it busy. Waiting in its queue is not part of that.
    pub fn service_time(&self) -> f64 {
        self.io.busy_ns as f64 / self.operations().max(1.0)
    }
}

impl Volume {
    /// Its device's work in the readings that touch these times. Nothing if it has no device.
    pub fn work_during(&self, times: &TimeSet) -> Option<DeviceWork> {
        let mut work = DeviceWork::default();
        for reading in self.each_work_during(times) {
            work.io += reading?.io;
            work.nanoseconds += reading?.nanoseconds;
        }
        (work.nanoseconds > 0.0).then_some(work)
    }

    /// The one of those readings that has the median service time, weighted by busy time. A mean
    /// would not do: one healthy second can have more operations than a minute of a fault.
    pub fn typical_work_during(&self, times: &TimeSet) -> Option<DeviceWork> {
        let mut readings: Vec<_> = self.each_work_during(times).collect::<Option<_>>()?;
        readings.sort_by(|a, b| a.service_time().total_cmp(&b.service_time()));
        let mut left = readings.iter().map(|it| it.io.busy_ns as f64).sum::<f64>() / 2.0;
        readings.into_iter().find(|it| {
            left -= it.io.busy_ns as f64;
            left <= 0.0
        })
    }

    fn each_work_during(&self, times: &TimeSet) -> impl Iterator<Item = Option<DeviceWork>> {
        let touching = self.readings.iter().filter(|(it, _)| times.overlap(*it) > 0.0);
        touching.map(|([start, end], reading)| {
            Some(DeviceWork { io: reading.io?, nanoseconds: (end - start) as f64 })
        })
    }
}

#[derive(Default)]
pub struct Readings {
    /// Each server's are in order, and without their file systems.
    pub servers: BTreeMap<Label, Vec<Resources>>,
    pub volumes: Vec<Volume>,
    pub are_dropped: bool,
}

impl Readings {
    /// Also adds the drives that the readings name.
    pub fn new(mut loaded: Vec<(u32, Resources)>, hosts: &[Label], drives: &mut Drives) -> Self {
        loaded.sort_by_key(|(resource, it)| (*resource, it.end_unix_ns));
        // Files can overlap.
        loaded.dedup_by(|(a, next), (b, last)| {
            a == b
                && !next.has_exited
                && next.start_unix_ns.midpoint(next.end_unix_ns) < last.end_unix_ns
        });
        // A server that has restarted has several resources.
        loaded.sort_by_key(|(_, it)| it.end_unix_ns);
        let (mut readings, mut by_mount) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for (resource, mut reading) in loaded {
            let host = hosts[resource as usize];
            for file_system in std::mem::take(&mut reading.file_systems) {
                // Redaction can drop the mount point.
                let name = Some(file_system.mount_point.clone()).filter(|point| !point.is_empty());
                let key = (host, name.unwrap_or_else(|| file_system.device.clone()));
                by_mount.entry(key).or_default().push((times_of(&reading), file_system));
            }
            readings.servers.entry(host).or_default().push(reading);
        }
        for ((host, _), series) in by_mount {
            let paths = series.iter().flat_map(|(_, it)| &it.drives);
            let mut own: Vec<_> = paths.filter_map(|path| drives.insert(host, path)).collect();
            own.sort_unstable();
            own.dedup();
            readings.volumes.push(Volume { host, drives: own, readings: series });
        }
        readings.note_devices(drives);
        readings
    }

    /// Once the traces have been read: gives each other volume the drives below it, or makes it one.
    pub fn adopt_drives(&mut self, drives: &mut Drives) {
        let mut deepest_first: Vec<_> = (0..self.volumes.len()).collect();
        deepest_first
            .sort_by_key(|it| std::cmp::Reverse(self.volumes[*it].readings[0].1.mount_point.len()));
        for index in deepest_first {
            let Volume { host, drives: own, readings } = &self.volumes[index];
            let (host, FileSystem { mount_point, device, .. }) = (*host, &readings[0].1);
            if own.is_empty() {
                let below = drives.iter().filter(|(id, drive)| {
                    let is_below = std::path::Path::new(&drive.path).starts_with(mount_point);
                    drive.host == host
                        && (is_below || drive.path == *device)
                        && self.volume_of(*id).is_none()
                });
                let mut found: Vec<_> = below.map(|(id, _)| id).collect();
                // The first one names the volume, and a directory is a better name than a device.
                found.sort_by_key(|id| drives[*id].path == *device);
                if let Some(first) =
                    found.first().filter(|id| drives[**id].path == *device && mount_point.len() > 1)
                {
                    drives[*first].note_device(device);
                    drives[*first].path = mount_point.clone();
                }
                if found.is_empty() {
                    found.extend(
                        drives.insert(
                            host,
                            if mount_point.is_empty() { device } else { mount_point },
                        ),
                    );
                }
                self.volumes[index].drives = found;
            }
        }
        self.volumes.retain(|volume| !volume.drives.is_empty());
        self.note_devices(drives);
    }

    fn note_devices(&self, drives: &mut Drives) {
        for volume in &self.volumes {
            let device = Some(&volume.readings[0].1.device).filter(|device| !device.is_empty());
            for drive in &volume.drives {
                device.inspect(|device| drives[*drive].note_device(device));
            }
        }
    }

    pub fn volume_of(&self, drive: DriveId) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.drives.contains(&drive))
    }

    /// A server's readings that touch these times.
    pub fn during<'a>(
        &'a self,
        host: Label,
        times: &'a TimeSet,
    ) -> impl Iterator<Item = &'a Resources> + Clone {
        let all = self.servers.get(&host).into_iter().flatten();
        all.filter(|reading| times.overlap(times_of(reading)) > 0.0)
    }

    /// What a server used in those readings, and their length.
    pub fn usage(&self, host: Label, times: &TimeSet) -> (Usage, f64) {
        let (mut usage, mut length) = (Usage::default(), 0.0);
        for reading in self.during(host, times) {
            usage += reading.usage;
            length += (reading.end_unix_ns - reading.start_unix_ns) as f64;
        }
        (usage, length)
    }
}
