//! The reads and writes that strace saw, with the start of their data, and the span of each.

use std::{collections::HashMap, fs, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    process::{Running, Signal},
    spans::{Span, Spans},
};

pub struct Transfer {
    /// As a span would be named.
    pub name: String,
    pub path: String,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    /// Where its thread last sought to.
    pub offset: Option<u64>,
    /// As strace quotes it, with the rest of the line.
    pub data: String,
}

pub struct Strace(Running, TempDir);

impl Strace {
    /// `calls` is a list for strace.
    pub fn attach(pids: &[u32], calls: &str) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let mut command = Command::new("strace");
        command.args([
            "-ff",
            "-y",
            "-ttt",
            "-s32768",
            "--signal=none",
            "-e",
            &format!("trace={calls}"),
            "-o",
        ]);
        command.arg(dir.path().join("thread")).args(pids.iter().map(|pid| format!("-p{pid}")));
        let mut strace = Running::start(&mut command)?;
        strace.wait_until("strace attached", |it| {
            pids.iter().all(|pid| it.stderr().contains(&format!("Process {pid} attached")))
        })?;
        Ok(Self(strace, dir))
    }

    pub fn finish(mut self) -> Result<Vec<Transfer>> {
        self.0.signal(Signal::INT)?;
        self.0.wait()?;
        let mut transfers = Vec::new();
        for file in fs::read_dir(&self.1)? {
            let mut offset = None;
            for mut call in
                String::from_utf8_lossy(&fs::read(file?.path())?).lines().filter_map(parse)
            {
                if call.name == "os.lseek" {
                    offset = call.data.rsplit("= ").next().and_then(|result| result.parse().ok());
                } else {
                    call.offset = offset.take();
                    transfers.push(call);
                }
            }
        }
        transfers.sort_by_key(|transfer| transfer.start);
        Ok(transfers)
    }
}

fn parse(line: &str) -> Option<Transfer> {
    let (time, rest) = line.split_once(' ')?;
    let (name, rest) = rest.split_once('(')?;
    let (path, data) = rest.split_once('<')?.1.split_once('>')?;
    let start = time.replace('.', "").parse::<u64>().ok()? * 1000;
    path.starts_with('/').then(|| Transfer {
        name: format!("os.{name}"),
        path: path.into(),
        start,
        offset: None,
        data: data.into(),
    })
}

/// Finds the span of a transfer: the first of its name, path and length that began after strace
/// let it go on, unless another came first. Calls that overlap or were folded have none.
pub fn with_spans<'a>(
    transfers: &'a [Transfer],
    spans: &'a Spans,
) -> Vec<(&'a Transfer, Option<&'a Span>)> {
    let mut by_place = HashMap::<_, (Vec<&Transfer>, Vec<&Span>)>::new();
    for transfer in transfers {
        let length = transfer.data.rsplit("= ").next().unwrap_or_default();
        by_place.entry((&*transfer.name, &*transfer.path, length)).or_default().0.push(transfer);
    }
    for span in spans.of_type("OS").filter(|span| span.count() == 1) {
        by_place
            .entry((&span.name, span.get("file.path"), span.get("borehole.bytes")))
            .or_default()
            .1
            .push(span);
    }
    let mut paired = Vec::new();
    for (transfers, spans) in by_place.values() {
        let first_after =
            |transfer: &&Transfer| spans.partition_point(|span| span.start < transfer.start);
        let firsts: Vec<_> = transfers.iter().map(first_after).chain([spans.len()]).collect();
        for (index, transfer) in transfers.iter().enumerate() {
            let own = &spans[firsts[index]..firsts[index + 1]];
            paired.push((*transfer, own.first().copied().filter(|_| own.len() == 1)));
        }
    }
    paired
}

/// The span that a transfer was folded into, if only one of its name and path can hold it.
pub fn folded_into<'a>(transfer: &Transfer, spans: &'a Spans) -> Option<&'a Span> {
    let is_alike = |it: &&Span| it.name == transfer.name && it.get("file.path") == transfer.path;
    let mut later = spans.all.iter().filter(|it| it.end >= transfer.start).filter(is_alike);
    let first = later.next().filter(|it| it.count() > 1)?;
    later.next().is_none_or(|second| second.start > first.end).then_some(first)
}

/// The keys of `marked_load.py` that some bytes hold.
pub fn keys_in(data: &str) -> Vec<&str> {
    let found = data.match_indices("marked-").filter_map(|(at, _)| data.get(at..at + 13));
    found.filter(|key| key[7..].bytes().all(|byte| byte.is_ascii_digit())).collect()
}
