//! Reads what strace and `mc admin trace` printed.

use std::time::UNIX_EPOCH;

/// Every call that takes a path or a descriptor, with descriptors shown as paths and no data.
pub const STRACE_FLAGS: [&str; 7] =
    ["-f", "-y", "-ttt", "-s0", "--signal=none", "-e", "trace=%file,%desc"];

/// Calls that only change the state of a descriptor, which Borehole does not report.
const NOT_FILE_CALLS: [&str; 3] = ["fcntl", "epoll_ctl", "lseek"];

pub struct FileCall {
    /// As a span would be named.
    pub name: String,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    pub paths: Vec<String>,
}

pub fn strace_calls(printed: &str) -> Vec<FileCall> {
    let parse = |line: &str| {
        let (before, arguments) = line.split_once('(')?;
        let [_thread, time, name] = before.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let arguments = arguments.split(") = ").next()?;
        // Paths are in quotes, and those of descriptors in angle brackets.
        let pieces: Vec<_> = arguments.split(['"', '<', '>']).collect();
        let named = pieces
            .windows(2)
            .step_by(2)
            .filter(|pair| !pair[0].ends_with("AT_FDCWD") && pair[1].starts_with('/'));
        let paths: Vec<_> = named.map(|pair| pair[1].to_owned()).collect();
        let start = time.replace('.', "").parse::<u64>().ok()? * 1000;
        (!paths.is_empty() && !NOT_FILE_CALLS.contains(&name)).then(|| FileCall {
            name: format!("os.{name}"),
            start,
            paths,
        })
    };
    printed.lines().filter_map(parse).collect()
}

/// A record of MinIO's own trace.
pub struct Record {
    pub name: String,
    pub path: String,
    pub start: u64,
    pub end: u64,
}

pub fn own_records(printed: &str) -> Vec<Record> {
    let parse = |line| {
        let record: serde_json::Value = serde_json::from_str(line).ok()?;
        let start = humantime::parse_rfc3339(record["time"].as_str()?)
            .ok()?
            .duration_since(UNIX_EPOCH)
            .ok()?
            .as_nanos() as u64;
        let (name, path) = (record["api"].as_str()?.into(), record["path"].as_str()?.into());
        Some(Record { name, path, start, end: start + record["duration"].as_u64()? })
    };
    printed.lines().filter_map(parse).collect()
}
