//! `cargo xtask bench`.

use anyhow::{Result, ensure};
use borehole_tests::{
    accuracy::{self, Transport},
    cycles,
    minio::{Minio, Options},
    recording::Recording,
    scale, tools,
};

use crate::{root, test};

fn prepare() -> Result<()> {
    test::install_packages()?;
    for fetch in [tools::minio, tools::mc, tools::python] {
        fetch()?;
    }
    root::continue_with_release()
}

pub fn accuracy(requests: usize) -> Result<()> {
    prepare()?;
    let mut shortfalls = Vec::new();
    let witnesses = [
        (false, "at full speed, judged by the keys in paths"),
        (true, "under strace, judged by its log"),
    ];
    let transports = [Transport::Plain, Transport::Tls, Transport::Http2].into_iter();
    for (transport, (with_strace, witness)) in
        transports.flat_map(|it| witnesses.map(|witness| (it, witness)))
    {
        println!("== {transport:?}, {} clients, {witness}", accuracy::CLIENTS);
        let score = accuracy::measure(requests, with_strace, transport)?;
        println!("{score}");
        shortfalls.extend(score.shortfalls());
    }
    ensure!(shortfalls.is_empty(), "missed: {}", shortfalls.join("; "));
    Ok(())
}

pub fn analyze(spans: usize) -> Result<()> {
    const GOAL: (f64, u64) = (15.0, 1 << 30);
    /// "About ten times", for ten times the spans.
    const MOST_GROWTH: f64 = 12.0;
    prepare()?;
    let mut misses = Vec::new();
    for types in ["all", "s3"] {
        let minio = Minio::start()?;
        minio.boto3("mixed_load.py", "prepare 2000 8")?;
        let load = || minio.boto3("mixed_load.py", "run 2000 8").map(drop);
        let seed = Recording::of(minio.pid(), &format!("--type {types}"), load)?;
        drop(minio);
        let mut medians = Vec::new();
        for size in [spans / 10, spans] {
            let recording = scale::repeat(&seed, size)?;
            let mut costs =
                (0..3).map(|_| scale::measure(&recording)).collect::<Result<Vec<_>>>()?;
            costs.sort_by_key(|cost| cost.time);
            let (cost, bytes) = (costs.swap_remove(1), recording.path.metadata()?.len());
            let (seconds, memory) = (cost.time.as_secs_f64(), cost.peak_bytes >> 20);
            println!(
                "--type {types}: {} spans, {} MiB on disk: {seconds:.2} s, {memory} MiB",
                cost.spans,
                bytes >> 20
            );
            ensure!(cost.spans >= size as u64, "analyze did not read every span");
            medians.push((seconds, cost.peak_bytes));
        }
        let growth = medians[1].0 / medians[0].0;
        println!("--type {types}: ten times the spans take {growth:.1} times as long");
        misses.extend(
            (medians[1].0 >= GOAL.0 || medians[1].1 >= GOAL.1 || growth > MOST_GROWTH)
                .then_some(types),
        );
    }
    ensure!(misses.is_empty(), "missed the goal for --type {}", misses.join(" and "));
    Ok(())
}

pub fn cycles(count: usize) -> Result<()> {
    let releases = [tools::minio()?, tools::newest_minio()?];
    prepare()?;
    for program in releases {
        println!("== {}", program.display());
        let requests =
            cycles::run(Options { program: Some(program), ..Options::default() }, count)?;
        println!(
            "{count} agents came and went, every fourth by kill -9; all {requests} requests over TLS were right"
        );
    }
    Ok(())
}
