//! `cargo xtask bench overhead`: Borehole at several rates, beside no tracer and the others.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use borehole_tests::{
    bench::overhead::{
        Cluster, Estimate, Single, Subject, Tracer, Trial, TwoOzones, Workload, bpftrace,
    },
    servers::ozone,
    tools,
};

use crate::{bench, bench_agent, test};

const CLUSTER: &str = "cluster";
const OZONE: &str = "ozone";

/// A tracer, with the most CPU that it may add.
type Contender = (Tracer, Option<f64>);

fn contenders(workload: Workload) -> Vec<Contender> {
    let goal = |share| Some(share).filter(|_| !workload.tls);
    let own = match workload.is_large() {
        true => vec![
            (Tracer::five_types(0.01), None),
            (Tracer::five_types(1.0), Some(if workload.tls { 0.12 } else { 0.05 })),
        ],
        false => vec![
            (Tracer::Borehole { types: "s3", rate: 0.01 }, goal(0.02)),
            (Tracer::five_types(0.01), goal(0.06)),
            (Tracer::WithMetrics, None),
            (Tracer::five_types(0.1), goal(0.09)),
            (Tracer::five_types(0.5), None),
            (Tracer::five_types(1.0), goal(0.25)),
        ],
    };
    [
        vec![(Tracer::None, None), (Tracer::Elsewhere, None)],
        own,
        [0.01, 1.0].map(|rate| (Tracer::Borehole { types: "all", rate }, None)).into(),
        vec![(Tracer::BuiltIn, None), (Tracer::Bpftrace, None)],
    ]
    .concat()
}

fn without_goals(types: &'static str) -> Vec<Contender> {
    let [low, high] = [0.01, 1.0].map(|rate| Tracer::Borehole { types, rate });
    [Tracer::None, low, high, Tracer::BuiltIn].map(|tracer| (tracer, None)).into()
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
    let others = [CLUSTER, OZONE].into_iter().chain(bench_agent::PARTS).map(str::to_owned);
    let known: Vec<_> = all.iter().map(Workload::to_string).chain(others).collect();
    ensure!(names.iter().all(|name| known.contains(name)), "the parts are {}", known.join(", "));
    let parts = if names.is_empty() { &known } else { names };
    test::install_missing(&["wrk", "bpftool", "debootstrap"].map(|name| (name, name)))?;
    if parts.iter().any(|part| part == OZONE) {
        test::install_java()?;
        ozone::fetch()?;
        tools::jaeger()?;
    }
    bench::prepare()?;
    bpftrace::program()?;
    let (rounds, length, mut misses) = (rounds.into(), Duration::from_secs(seconds), Vec::new());
    for part in parts {
        let compare = |it: &dyn Subject, contenders| measure(part, it, contenders, rounds, length);
        let run = || match (&**part, all.iter().find(|it| it.to_string() == *part)) {
            (_, Some(workload)) => compare(&Single::start(*workload)?, contenders(*workload)),
            (CLUSTER, _) => compare(&Cluster::start()?, without_goals(Tracer::FIVE_TYPES)),
            (OZONE, _) => compare(&TwoOzones::start()?, without_goals("s3,rpc,os,disk")),
            _ => bench_agent::run(part, rounds),
        };
        // Some give their thread a network of its own.
        let ended = std::thread::scope(|scope| scope.spawn(run).join());
        misses.extend(ended.ok().context("the benchmark failed")??);
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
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
    let (trials, mut misses, mut added) =
        (bench.interleave(&tracers, rounds, length)?, Vec::new(), Vec::new());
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
        let cpu = ratio(trials, |it| it.server + it.tracer);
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
        misses.extend(
            goal.filter(|goal| cpu.mean > 1.0 + goal).map(|_| format!("{workload} with {tracer}")),
        );
        added.push(cpu.mean - 1.0);
    }
    if let [.., ours, _, _, built_in, _] = added[..]
        && workload.ends_with("-4k")
        && ours > built_in / 4.0
    {
        misses.push(format!("{workload} at a quarter of mc admin trace"));
    }
    let is_timed = |it: &&Tracer| matches!(it, Tracer::Borehole { rate: 0.01 | 1.0, .. });
    for tracer in tracers.iter().filter(is_timed).copied() {
        let (times, requests) = bench.probe_times(tracer, length)?;
        let each = times.iter().filter(|it| it.runs * 10 >= requests).map(|it| {
            format!(
                "{} {:.1} × {} ns",
                it.name,
                it.runs as f64 / requests as f64,
                it.nanoseconds / it.runs
            )
        });
        println!("probes a request, {tracer}: {}", each.collect::<Vec<_>>().join(", "));
    }
    Ok(misses)
}
