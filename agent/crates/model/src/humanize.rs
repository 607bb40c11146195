//! Numbers as people read them.

use std::{
    sync::OnceLock,
    time::{Duration, UNIX_EPOCH},
};

use jiff::{Timestamp, tz::TimeZone};

static ZONE: OnceLock<TimeZone> = OnceLock::new();

/// Until this is called, times are shown in UTC.
pub fn use_local_zone() {
    ZONE.get_or_init(TimeZone::system);
}

/// The zone in which times are shown and typed.
pub fn zone() -> TimeZone {
    ZONE.get().cloned().unwrap_or(TimeZone::UTC)
}

fn timestamp(unix_nanos: u64) -> Timestamp {
    Timestamp::from_nanosecond(unix_nanos.into()).unwrap_or_default()
}

/// How many seconds that zone is ahead of UTC at this time.
pub fn zone_offset(unix_nanos: u64) -> i32 {
    zone().to_offset(timestamp(unix_nanos)).seconds()
}

/// Shows a time in that zone, by a pattern of strftime's.
pub fn local_time(unix_nanos: u64, pattern: &str) -> String {
    timestamp(unix_nanos).to_zoned_datetime(zone()).strftime(pattern).to_string()
}

/// Such as `2026-12-31 03:00:00 CET`.
pub fn date_time(unix_nanos: u64) -> String {
    local_time(unix_nanos, "%F %T %Z")
}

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

/// A length that can be hours or days, in its two largest units.
pub fn period(nanoseconds: u64) -> String {
    let (large, small, [large_unit, small_unit]) = match nanoseconds / 1_000_000_000 {
        0 => return duration(nanoseconds),
        1..120 => return format!("{} s", (nanoseconds as f64 / 1e8).round() / 10.0),
        seconds @ ..7200 => (seconds / 60, seconds % 60, ["min", "s"]),
        seconds @ ..172_800 => (seconds / 3600, seconds / 60 % 60, ["h", "min"]),
        seconds => (seconds / 86_400, seconds / 3600 % 24, ["days", "h"]),
    };
    match small {
        0 => format!("{large} {large_unit}"),
        _ => format!("{large} {large_unit} {small} {small_unit}"),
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

/// Such as `03:00:00.250`.
pub fn time_of_day(unix_nanos: u64) -> String {
    local_time(unix_nanos, "%T%.3f")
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
