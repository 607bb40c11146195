//! Numbers as people read them.

use std::time::{Duration, UNIX_EPOCH};

pub fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) {
        0 => format!("{bytes} B"),
        unit => format!(
            "{:.1} {}iB",
            bytes as f64 / (1u64 << (10 * unit)) as f64,
            ["K", "M", "G", "T"][unit as usize - 1]
        ),
    }
}

pub fn duration(nanoseconds: u64) -> String {
    match nanoseconds as f64 / 1e6 {
        milliseconds if milliseconds < 1.0 => format!("{milliseconds:.3} ms"),
        milliseconds if milliseconds < 10_000.0 => format!("{milliseconds:.1} ms"),
        milliseconds => format!("{:.1} s", milliseconds / 1e3),
    }
}

/// Minutes and seconds.
pub fn clock(time: Duration) -> String {
    let seconds = time.as_secs_f64().round() as u64;
    format!("{}:{:02}", seconds / 60, seconds % 60)
}

/// RFC 3339, to the millisecond.
pub fn moment(unix_nanos: u64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(unix_nanos)).to_string()
}

/// In UTC.
pub fn time_of_day(unix_nanos: u64) -> String {
    moment(unix_nanos)[11..23].to_owned()
}

/// With a comma between thousands.
pub fn count(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", count(thousands), number % 1000),
    }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// How many times `part` goes into `whole`.
pub fn times(whole: f64, part: f64) -> String {
    match whole / part.max(f64::MIN_POSITIVE) {
        ratio if ratio < 10.0 => format!("{ratio:.1}"),
        ratio => count(ratio.round() as u64),
    }
}
