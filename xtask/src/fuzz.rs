//! `cargo xtask fuzz`: runs libFuzzer on the parsers in agent/src/fuzz, with stable Rust.

use std::{env::consts::ARCH, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use borehole_tests::process::output;

use crate::cargo::{cargo, target_dir};

pub const PARSERS: [&str; 8] =
    ["http", "http2", "hadoop-rpc", "grpc", "grid", "binaries", "recordings", "peer"];
const COVERAGE: &str = "--cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
const LIMITS: [&str; 4] =
    ["-max_len=32768", "-timeout=5", "-rss_limit_mb=1024", "-print_final_stats=1"];

pub fn run(parsers: &[String], seconds: u32) -> Result<()> {
    let (fuzzer, mut failed) = (build()?, Vec::new());
    println!("| parser | inputs | edges reached | most memory | outcome |\n|---|---|---|---|---|");
    for parser in parsers {
        let dir = target_dir()?.join("fuzzing").join(parser);
        fs::create_dir_all(dir.join("corpus"))?;
        let log = dir.join("log");
        let status = Command::new(&fuzzer)
            .args(LIMITS)
            .args([&format!("-max_total_time={seconds}"), "corpus"])
            .env("BOREHOLE_FUZZ", parser)
            .current_dir(&dir)
            .stderr(fs::File::create(&log)?)
            .status()?;
        let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let last = |label| text.rsplit_once(label).and_then(|it| it.1.split_whitespace().next());
        let [inputs, edges, memory] =
            ["executed_units:", " cov:", "peak_rss_mb:"].map(|label| last(label).unwrap_or("?"));
        let outcome = if status.success() { "no fault".into() } else { format!("see {log:?}") };
        println!("| {parser} | {inputs} | {edges} | {memory} MiB | {outcome} |");
        failed.extend((!status.success()).then_some(parser));
    }
    ensure!(failed.is_empty(), "faults were found in {failed:?}");
    Ok(())
}

/// Naming the target keeps the flags from build scripts.
fn build() -> Result<PathBuf> {
    let mut command = cargo(&format!(
        "test --locked --package borehole --lib --no-run --profile fuzz --message-format json-render-diagnostics --target {ARCH}-unknown-linux-gnu"
    ));
    let messages = output(command.env("RUSTFLAGS", COVERAGE).stderr(std::io::stderr()))?;
    let program = |line| {
        Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into())
    };
    messages.lines().rev().find_map(program).context("cargo built no fuzzer")
}
