//! Reads the kernel's histograms of file calls.

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use borehole_common::latency::{DriveCall, Latencies};
use borehole_model::syscalls;

use super::{Plain, take_map};

/// The calls of one kind on one file system, since the last reading.
pub struct DriveTime {
    pub device: Device,
    /// `read`, `write`, `sync` or `metadata`.
    pub operation: &'static str,
    pub latencies: Latencies,
}

/// A file system's number in the kernel.
#[derive(Clone, Copy)]
pub struct Device(pub u32);

impl Device {
    /// As `MAJOR:MINOR`.
    pub fn numbers(self) -> String {
        format!("{}:{}", self.0 >> 20, self.0 & 0xf_ffff)
    }

    /// Such as `nvme0n1p1`, or the numbers of a file system that has no block device.
    pub fn name(self) -> String {
        let link = std::fs::read_link(format!("/sys/dev/block/{}", self.numbers())).ok();
        let name = link.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        name.unwrap_or_else(|| self.numbers())
    }
}

pub struct DriveTimes {
    table: HashMap<MapData, Plain<DriveCall>, Plain<Latencies>>,
    last_read: foldhash::HashMap<DriveCall, Latencies>,
}

impl DriveTimes {
    pub(super) fn new(program: &mut Ebpf) -> Self {
        Self { table: take_map(program, "LATENCIES"), last_read: Default::default() }
    }

    pub fn take(&mut self) -> Vec<DriveTime> {
        let read = |(Plain(key), Plain(all)): (Plain<DriveCall>, Plain<Latencies>)| {
            let before = self.last_read.insert(key, all).unwrap_or_default();
            let latencies = Latencies {
                counts: std::array::from_fn(|at| all.counts[at].wrapping_sub(before.counts[at])),
                nanoseconds: all.nanoseconds.wrapping_sub(before.nanoseconds),
            };
            let operation = syscalls::by_number(key.number)?.operation();
            (latencies.nanoseconds > 0 || latencies.counts.iter().any(|count| *count > 0))
                .then_some(DriveTime { device: Device(key.device), operation, latencies })
        };
        self.table.iter().flatten().filter_map(read).collect()
    }
}
