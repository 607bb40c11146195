//! Requests by time and by latency, and each device's latency over time.

use borehole_model::{
    stats::{DeviceIo, duration_step},
    time::{MINUTE, SECOND, Window},
};

use super::{Analysis, drives::DriveId, readings::DeviceWork};

const MAX_COLUMNS: u64 = 150;
/// Step `n` holds durations from `1 << (FIRST_STEP_BITS + n)` nanoseconds to twice that. The first
/// step also holds the shorter ones, and the last the longer.
pub const FIRST_STEP_BITS: usize = 18;
pub const STEPS: usize = 22;

#[derive(Clone, Default)]
pub struct Column {
    /// How many requests are in each step.
    pub counts: [f64; STEPS],
    pub errors: f64,
}

pub struct HeatMap {
    /// It begins and ends with a whole column.
    pub window: Window,
    pub column_ns: u64,
    pub columns: Vec<Column>,
}

/// The shortest round length of time that is at least this long.
pub fn round_length(least: u64) -> u64 {
    let seconds = [1, 2, 5, 10, 15, 30].map(|it| it * SECOND);
    let minutes = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map(|it| it * MINUTE);
    let round = seconds.into_iter().chain(minutes).find(|length| *length >= least);
    round.unwrap_or_else(|| least.next_multiple_of(1440 * MINUTE))
}

impl Analysis {
    /// A request is in the column in which it ended.
    pub fn heat_map(&self) -> HeatMap {
        let (start, end) = (self.extent.start, self.extent.end);
        let column_ns = round_length(((end - start) / MAX_COLUMNS).max(self.log.bin));
        let [first, last] = [start, end].map(|time| time / column_ns);
        let mut columns = vec![Column::default(); (last - first) as usize + 1];
        for row in self.log.requests() {
            let column = &mut columns[((row.end / column_ns).clamp(first, last) - first) as usize];
            column.counts[usize::from(duration_step(row.took as u64)).min(STEPS - 1)] += row.count;
            column.errors += if row.attributes.is_error() { row.count } else { 0.0 };
        }
        let window = Window { since: first * column_ns, until: (last + 1) * column_ns };
        HeatMap { window, column_ns, columns }
    }

    /// The mean nanoseconds of an operation of a drive's device, in each column in which it had any.
    pub fn device_latencies(&self, drive: DriveId, column_ns: u64) -> Vec<(u64, f64)> {
        let readings = self.readings.volume_of(drive).map_or(&[][..], |volume| &volume.readings);
        let columns = readings.chunk_by(|([_, a], _), ([_, b], _)| a / column_ns == b / column_ns);
        let means = columns.filter_map(|readings| {
            let mut io = DeviceIo::default();
            readings.iter().filter_map(|(_, reading)| reading.io).for_each(|more| io += more);
            let operations = DeviceWork { io, nanoseconds: 0.0 }.operations();
            (operations > 0.0).then(|| (readings[0].0[1], io.request_ns as f64 / operations))
        });
        means.collect()
    }
}
