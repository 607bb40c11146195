//! Reads the kernel's histograms of file calls.

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use borehole_common::{
    latency::{DriveCall, Latencies},
    tier::UNIT_WEIGHT,
};
use borehole_model::syscalls;

use super::{Plain, take_map};
use crate::discover::device_name;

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
        device_name(&self.numbers()).unwrap_or_else(|| self.numbers())
    }
}

pub struct DriveTimes {
    table: HashMap<MapData, Plain<DriveCall>, Plain<Latencies>>,
    last_read: foldhash::HashMap<DriveCall, Latencies>,
}

/// Returns how many whole units a weighted sum has grown by. The rest waits for the next reading.
fn take_whole(taken: &mut u64, sum: u64) -> u64 {
    let units = sum.wrapping_sub(*taken) / u64::from(UNIT_WEIGHT);
    *taken = taken.wrapping_add(units * u64::from(UNIT_WEIGHT));
    units
}

impl DriveTimes {
    pub(super) fn new(program: &mut Ebpf) -> Self {
        Self { table: take_map(program, "LATENCIES"), last_read: Default::default() }
    }

    pub fn take(&mut self) -> Vec<DriveTime> {
        let read = |(Plain(key), Plain(all)): (Plain<DriveCall>, Plain<Latencies>)| {
            let before = self.last_read.entry(key).or_default();
            let latencies = Latencies {
                counts: std::array::from_fn(|at| {
                    take_whole(&mut before.counts[at], all.counts[at])
                }),
                nanoseconds: take_whole(&mut before.nanoseconds, all.nanoseconds),
            };
            let operation = syscalls::by_number(key.number)?.operation();
            (latencies.nanoseconds > 0 || latencies.counts.iter().any(|count| *count > 0))
                .then_some(DriveTime { device: Device(key.device), operation, latencies })
        };
        self.table.iter().flatten().filter_map(read).collect()
    }
}
