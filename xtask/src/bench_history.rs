//! `cargo xtask bench history`.

use std::{fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use borehole_tests::{
    bench::{history_rows, scale},
    process::{self, output},
    servers::minio::{Minio, Options},
    service::Service,
    tools, workspace,
};
use serde_json::Value;

use crate::{bench, cargo::cargo};

/// Requests a second, in both histories.
const RATE: u32 = 1000;
const MAX_MEMORY: u64 = 256 << 20;
const MAX_ROW_BYTES: f64 = 60.0;
const FILLER: &str = "target/release/examples/fill";

pub fn run(requests: usize, rows: u64) -> Result<()> {
    tools::duckdb()?;
    if std::env::var_os("BOREHOLE_BIN").is_none() || !workspace().join(FILLER).exists() {
        process::run(&mut cargo(
            "build --release --locked --package borehole-history --example fill",
        ))?;
    }
    bench::prepare()?;
    let minio = Minio::start_with(&Options { in_memory: true, ..Options::default() })?;
    let mut service = Service::start(tempfile::tempdir()?, &format!("--pid {}", minio.pid()), &[])?;
    service.agent.await_tracing(1)?;
    let log = history_rows::mixed_load(&minio, requests, RATE)?;
    service.await_rows("", requests)?;
    println!("{}", service.agent.stop()?.lines().last().unwrap_or_default());
    history_rows::compare(&service.rows("")?, &log)?;
    history_rows::compare(&history_rows::by_duckdb(&service.history_dir())?, &log)?;
    println!("all {requests} requests have their rows, for `requests` and for DuckDB");
    drop(minio);

    let large = tempfile::tempdir()?;
    let mut fill = Command::new(workspace().join(FILLER));
    fill.arg(service.history_dir()).arg(large.path()).args([rows.to_string(), RATE.to_string()]);
    let filled: Value = serde_json::from_str(&output(&mut fill)?)?;
    let text = |name| filled[name].as_str().context("the filler has not said what it wrote");
    let files = fs::read_dir(large.path().join("requests"))?.flatten();
    let bytes = files.map(|file| file.metadata().map_or(0, |it| it.len())).sum::<u64>() as f64
        / rows as f64;
    println!("{rows} rows take {bytes:.1} bytes each");
    let mut misses = Vec::from_iter((bytes > MAX_ROW_BYTES).then_some("the size of a row"));
    let window = format!("analyze --since {} --until {}", text("since")?, text("until")?);
    for (name, arguments, seconds, evidence) in [
        ("show, for the oldest request", format!("show {}", text("oldest_id")?), 1, "/requests/0"),
        (
            "show, for a request with a trace",
            format!("show {}", text("traced_id")?),
            1,
            "/trace/rows/0",
        ),
        ("analyze, for 10 minutes", window, 3, "/operations/0"),
    ] {
        let arguments = format!("{arguments} --json --history-dir {}", large.path().display());
        let mut costs = (0..3).map(|_| scale::measure(&arguments)).collect::<Result<Vec<_>>>()?;
        costs.sort_by_key(|cost| cost.time);
        let scale::Cost { result, time, peak_bytes } = costs.swap_remove(1);
        ensure!(result.pointer(evidence).is_some(), "{name} has found nothing");
        let read = result["spans"]
            .as_u64()
            .map(|spans| format!(", {} requests, {spans} spans", result["requests"]));
        println!("{name}: {time:.2?}, {} MiB{}", peak_bytes >> 20, read.unwrap_or_default());
        misses.extend(
            (time >= Duration::from_secs(seconds) || peak_bytes > MAX_MEMORY).then_some(name),
        );
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
}
