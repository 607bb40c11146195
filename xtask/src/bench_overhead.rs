//! `cargo xtask bench overhead`: Borehole in the production shape, and at rate 1 beside other tracers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use borehole_tests::{
    bench::overhead::{
        Cluster, Estimate, OneOzone, OtherServer, ProbeCosts, Single, SlowDrives, Subject, Tracer,
        Trial, TwoOzones, Workload, bpftrace,
    },
    servers::{other_servers::Product, ozone},
    tools,
};

use crate::{bench, bench_agent, bench_production, test};

const OZONE: &str = "ozone";
const SECURE_OZONE: &str = "ozone-tls";
const RECORDED: &str = "get-4k-recorded";
const HISTORY: &str = "get-4k-history";
const OTHER_PARTS: [&str; 5] = [RECORDED, HISTORY, "cluster", "cluster-tls", "slow-drives"];
const OTHER_SERVERS: [(&str, Product); 3] = [
    ("garage", Product::Garage),
    ("seaweedfs", Product::SeaweedFsApart),
    ("versity", Product::Versity),
];
/// After a workload's name, for the part that compares tracers in turn.
const COMPARED: &str = "-compared";
const ALL_AT_1: Tracer = Tracer::Borehole { types: "all", rate: 1.0 };

/// The most CPU that a tracer may add.
#[derive(Clone, Copy)]
enum Goal {
    None,
    Share(f64),
    BelowBuiltIn,
}

type Contender = (Tracer, Goal);

fn contenders(workload: Workload) -> Vec<Contender> {
    let goal = match (workload.is_large(), workload.tls, workload.method) {
        (false, false, "GET") => Goal::Share(0.55),
        (false, false, _) => Goal::Share(0.70),
        (true, true, _) => Goal::BelowBuiltIn,
        _ => Goal::None,
    };
    let others = [Tracer::ProductionAlwaysDeep, Tracer::BuiltIn, Tracer::Bpftrace];
    [(Tracer::None, Goal::None), (ALL_AT_1, goal)]
        .into_iter()
        .chain(others.map(|it| (it, Goal::None)))
        .collect()
}

fn ozone_contenders() -> Vec<Contender> {
    [Tracer::None, ALL_AT_1, Tracer::BuiltIn].map(|tracer| (tracer, Goal::None)).into()
}

fn ratio(trials: &[[Trial; 3]], figure: fn(&Trial) -> f64) -> Estimate {
    Estimate::of(
        trials
            .iter()
            .map(|[before, own, after]| 2.0 * figure(own) / (figure(before) + figure(after))),
    )
}

pub fn run(names: &[String], rounds: u8, seconds: u64) -> Result<()> {
    let shapes = [4 << 10, 10 << 20]
        .into_iter()
        .flat_map(|bytes| ["GET", "PUT"].map(|method| (method, bytes)));
    let all: Vec<_> = shapes
        .flat_map(|(method, bytes)| [false, true].map(|tls| Workload { method, bytes, tls }))
        .collect();
    let others = OTHER_PARTS
        .into_iter()
        .chain(OTHER_SERVERS.map(|(name, _)| name))
        .chain(bench_agent::PARTS)
        .map(str::to_owned);
    let workloads =
        all.iter().map(Workload::to_string).chain([OZONE, SECURE_OZONE].map(String::from));
    let of_workloads = workloads.flat_map(|it| [it.clone(), it + COMPARED]);
    let known: Vec<_> = of_workloads.chain(others).collect();
    ensure!(names.iter().all(|name| known.contains(name)), "the parts are {}", known.join(", "));
    let parts = if names.is_empty() { &known } else { names };
    test::install_missing(&["wrk", "bpftool", "debootstrap"].map(|name| (name, name)))?;
    // Each part ends up in a network of its own, where nothing can be fetched.
    for (_, product) in OTHER_SERVERS.iter().filter(|(name, _)| parts.iter().any(|it| it == name)) {
        product.program()?;
    }
    if parts.iter().any(|part| part.starts_with(OZONE)) {
        test::install_java()?;
        test::install_kerberos()?;
        ozone::fetch()?;
        tools::jaeger()?;
    }
    bench::prepare()?;
    if parts.iter().any(|part| part.ends_with(COMPARED)) {
        bpftrace::program()?;
    }
    let (rounds, length, mut misses) = (rounds.into(), Duration::from_secs(seconds), Vec::new());
    for part in parts {
        let compare = |it: &dyn Subject, contenders| measure(part, it, contenders, rounds, length);
        let workload = all.iter().find(|it| it.to_string() == part.trim_end_matches(COMPARED));
        let run = || match (&**part, workload.copied()) {
            (_, Some(it)) if part.ends_with(COMPARED) => {
                compare(&Single::start(it)?, contenders(it))
            }
            (_, Some(it)) => {
                let goal = if it.is_large() { 0.02 } else { 0.03 };
                production(part, || Single::start(it), goal, rounds)
            }
            ("cluster" | "cluster-tls", _) => {
                production(part, || Cluster::start(part.ends_with("tls")), 0.05, rounds)
            }
            ("slow-drives", _) => production(part, SlowDrives::start, 0.03, rounds),
            (RECORDED, _) => bench_production::measure(
                part,
                Tracer::Recorded,
                || Single::start(all[0]),
                0.03,
                rounds,
            ),
            (HISTORY, _) => bench_production::history(part, || Single::start(all[0]), rounds),
            _ if part.starts_with(OZONE) && part.ends_with(COMPARED) => {
                compare(&TwoOzones::start(part.starts_with(SECURE_OZONE))?, ozone_contenders())
            }
            (OZONE, _) => production(part, || OneOzone::start(false), 0.03, rounds),
            (SECURE_OZONE, _) => production(part, || OneOzone::start(true), 0.05, rounds),
            _ if let Some((_, product)) = OTHER_SERVERS.iter().find(|(name, _)| name == part) => {
                production(part, || OtherServer::start(*product), 0.05, rounds)
            }
            _ => bench_agent::run(part, rounds),
        };
        // Some give their thread a network of its own.
        let ended = std::thread::scope(|scope| scope.spawn(run).join());
        misses.extend(ended.ok().context("the benchmark failed")??);
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
}

fn production<S: Subject>(
    part: &str,
    start: impl Fn() -> Result<S>,
    goal: f64,
    rounds: usize,
) -> Result<Vec<String>> {
    bench_production::measure(part, Tracer::Production, start, goal, rounds)
}

/// Returns the goals that were missed.
fn measure(
    workload: &str,
    bench: &dyn Subject,
    contenders: Vec<Contender>,
    rounds: usize,
    length: Duration,
) -> Result<Vec<String>> {
    let (tracers, goals): (Vec<_>, Vec<_>) = contenders.into_iter().unzip();
    let (trials, mut misses) = (bench.interleave(&tracers, rounds, length)?, Vec::new());
    let cpu_of = |trials: &[[Trial; 3]]| ratio(trials, |it| it.server + it.tracer);
    let built_in =
        tracers.iter().position(|it| *it == Tracer::BuiltIn).map(|at| cpu_of(&trials[at]).mean);
    let mean = |trials: &[[Trial; 3]], figure: fn(&Trial) -> f64| {
        trials.iter().map(|it| figure(&it[1])).sum::<f64>() / rounds as f64
    };
    println!(
        "== {workload}: {:.0} µs and {:.0} requests a second with no tracer",
        mean(&trials[0], |it| it.server),
        mean(&trials[0], |it| it.throughput)
    );
    println!(
        "{:<24}{:<18}{:<9}{:<18}{:<18}{:<6}losses",
        "", "CPU a request", "own µs", "throughput", "p99", "MiB"
    );
    for ((tracer, goal), trials) in tracers.iter().zip(goals).zip(&trials) {
        let cpu = cpu_of(trials);
        println!(
            "{tracer:<24}{cpu:<18}{:<9.1}{:<18}{:<18}{:<6}{}",
            mean(trials, |it| it.tracer),
            ratio(trials, |it| it.throughput),
            ratio(trials, |it| it.p99),
            trials.iter().map(|it| it[1].memory >> 20).max().unwrap_or(0),
            trials
                .iter()
                .map(|it| &it[1].losses)
                .max_by_key(|losses| losses.len())
                .map_or("", |it| it),
        );
        let most = match goal {
            Goal::None => None,
            Goal::Share(share) => Some(1.0 + share),
            Goal::BelowBuiltIn => built_in,
        };
        misses.extend(
            most.filter(|most| cpu.mean > *most).map(|_| format!("{workload} with {tracer}")),
        );
    }
    println!("probes a request, {ALL_AT_1}: {}", ProbeCosts::measure(bench, ALL_AT_1, length)?);
    Ok(misses)
}
