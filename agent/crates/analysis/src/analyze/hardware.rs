//! The longest that healthy hardware takes, in nanoseconds. These bounds judge a request when the
//! recording has no better time, and no peer, to compare it with. They suit hard disks and a LAN.

use borehole_model::span::Attr;

use super::{
    store::Span,
    time_set::{MILLISECOND, SECOND},
};

/// One operation of a drive, without its bytes.
pub const SEEK: f64 = 20.0 * MILLISECOND;
/// Any one file call, however much it has to write.
pub const FILE_CALL: f64 = 3.0 * SECOND;
pub const ROUND_TRIP: f64 = 5.0 * MILLISECOND;
/// An answer from another service.
pub const SERVICE: f64 = 20.0 * MILLISECOND;
pub const LOOKUP: f64 = 20.0 * MILLISECOND;
pub const PAUSE: f64 = 5.0 * MILLISECOND;
/// A wait in a socket or in a server's queue, or a sleep.
pub const QUEUE: f64 = 20.0 * MILLISECOND;
/// Each of these is in bytes a second.
const DRIVE_SPEED: f64 = 30e6;
const NETWORK_SPEED: f64 = 50e6;
const REQUEST_SPEED: f64 = 10e6;

pub fn drive_transfer(bytes: f64) -> f64 {
    bytes / DRIVE_SPEED * SECOND
}

pub fn network_transfer(bytes: f64) -> f64 {
    bytes / NETWORK_SPEED * SECOND
}

pub fn client(bytes: f64) -> f64 {
    100.0 * MILLISECOND + network_transfer(bytes)
}

/// A large request shares the CPUs with those that its client sends beside it.
pub fn cpu_wait(on_cpu: f64, bytes: f64) -> f64 {
    on_cpu.max(MILLISECOND) + bytes / REQUEST_SPEED * SECOND
}

/// A whole request.
pub fn request(bytes: f64) -> f64 {
    150.0 * MILLISECOND + bytes / REQUEST_SPEED * SECOND
}

/// How much of a file call's time, or of a fold's, a healthy drive accounts for.
pub fn file_call(call: &Span) -> f64 {
    let (count, busy) = (call.count() as f64, call.busy() as f64);
    // A sync writes the data and the journal, and flushes the drive's cache.
    let seeks = if call.name.contains("sync") || call.name.contains("write") { 2.0 } else { 1.0 };
    let each = seeks * SEEK + drive_transfer(call.number(Attr::Bytes).unwrap_or(0) as f64 / count);
    let slowest = call.number(Attr::Slowest).map_or(busy / count, |it| (it as f64).min(busy));
    slowest.min(each) + (busy - slowest).min(each * (count - 1.0))
}
