//! `cargo xtask bench`.

use anyhow::{Result, ensure};
use borehole_tests::{
    bench::{
        accuracy::{self, Transport},
        cycles, scale,
        slots::{Outcome, Run},
    },
    recording::Recording,
    servers::{
        minio::{Minio, Options},
        other_servers::Product,
        ozone::{self, Layout, Ozone},
    },
    tools,
};

use crate::{root, test};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Servers {
    All,
    Minio,
    Ozone,
    /// SeaweedFS, Garage and Ceph's gateway
    Others,
}

pub fn prepare() -> Result<()> {
    test::install_packages()?;
    for fetch in [tools::minio, tools::mc, tools::python] {
        fetch()?;
    }
    root::continue_with_release()
}

pub fn accuracy(servers: Servers, requests: usize) -> Result<()> {
    let wanted = |some| servers == Servers::All || servers == some;
    if servers != Servers::Minio {
        test::fetch_other_servers()?;
    }
    prepare()?;
    let mut shortfalls = Vec::new();
    if wanted(Servers::Minio) {
        shortfalls.extend(of_minio(requests)?);
    }
    // These take a network of their own, and an object is two or more requests.
    if wanted(Servers::Ozone) {
        shortfalls.extend(of_ozone(requests / 10)?);
    }
    for product in
        Product::PACKAGED.into_iter().chain(Product::BUILT).filter(|_| wanted(Servers::Others))
    {
        println!("== {product:?}, {} clients, under strace", accuracy::CLIENTS);
        let (score, _) = accuracy::other_servers::measure(&product.start()?, requests / 5)?;
        println!("{score}");
        shortfalls.extend(score.shortfalls());
    }
    ensure!(shortfalls.is_empty(), "missed: {}", shortfalls.join("; "));
    Ok(())
}

fn of_ozone(objects: usize) -> Result<Vec<String>> {
    ozone::prepare()?;
    let (dir, mut shortfalls) = (tempfile::tempdir()?, Vec::new());
    let ozone = Ozone::start(dir.path(), Layout::plain(3, ""))?;
    ozone.await_bucket()?;
    for (with_strace, how) in [(false, "at full speed"), (true, "under strace")] {
        println!("== Ozone, 3 datanodes, {} writers, {how}", accuracy::ozone::WRITERS);
        let (score, _) = accuracy::ozone::measure(&ozone, objects, with_strace)?;
        println!("{score}");
        shortfalls.extend(score.shortfalls());
    }
    Ok(shortfalls)
}

fn of_minio(requests: usize) -> Result<Vec<String>> {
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
    Ok(shortfalls)
}

pub fn analyze(spans: usize) -> Result<()> {
    const GOAL: (f64, u64) = (15.0, 1 << 30);
    /// "About ten times", for ten times the spans.
    const MAX_GROWTH: f64 = 12.0;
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
            let mut costs = (0..3)
                .map(|_| scale::measure(&format!("analyze --json {recording}")))
                .collect::<Result<Vec<_>>>()?;
            costs.sort_by_key(|cost| cost.time);
            let (cost, bytes) = (costs.swap_remove(1), recording.path.metadata()?.len());
            let (seconds, memory) = (cost.time.as_secs_f64(), cost.peak_bytes >> 20);
            let read = cost.result["spans"].as_u64().unwrap_or(0);
            println!(
                "--type {types}: {read} spans, {} MiB on disk: {seconds:.2} s, {memory} MiB",
                bytes >> 20
            );
            ensure!(read >= size as u64, "analyze did not read every span");
            medians.push((seconds, cost.peak_bytes));
        }
        let growth = medians[1].0 / medians[0].0;
        println!("--type {types}: ten times the spans take {growth:.1} times as long");
        misses.extend(
            (medians[1].0 >= GOAL.0 || medians[1].1 >= GOAL.1 || growth > MAX_GROWTH)
                .then_some(types),
        );
    }
    ensure!(misses.is_empty(), "missed the goal for --type {}", misses.join(" and "));
    Ok(())
}

pub fn cycles(count: usize) -> Result<()> {
    let releases = tools::both_minio_releases()?;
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

/// Most of a slot's period is waiting, so single servers share the slots out and run side by side.
pub fn slots(count: u64, on_cluster: bool) -> Result<()> {
    // With many more, the agents wait for each other's locks in the kernel, and miss slots.
    const SERVERS: u64 = 4;
    prepare()?;
    let runs = if on_cluster { 1 } else { SERVERS };
    let run = Run { slots: count.div_ceil(runs), rate: 0.01, period: "500ms" };
    let one = || if on_cluster { run.on_four_nodes() } else { run.on_one_node() };
    let outcome = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..runs).map(|_| scope.spawn(one)).collect();
        let mut outcomes = threads.into_iter().map(|it| it.join().expect("a run has panicked"));
        outcomes.try_fold(Outcome::default(), |sum, outcome| outcome.map(|it| sum.and(it)))
    })?;
    println!(
        "{:.3}% of requests were kept at a rate of 1%: {outcome:#?}",
        outcome.kept_share() * 100.0
    );
    outcome.check(run.rate, 0.1)
}
