//! `cargo xtask bench overhead`: Borehole at several rates, beside no tracer and MinIO's own.

use std::time::Duration;

use anyhow::{Result, ensure};
use borehole_tests::overhead::{Bench, Estimate, Tracer, Trial, Workload};

use crate::{bench, test};

fn five_types(rate: f64) -> Tracer {
    Tracer::Borehole { types: Tracer::FIVE_TYPES, rate }
}

/// Each with the most CPU that it may add.
fn tracers(workload: Workload) -> Vec<(Tracer, Option<f64>)> {
    let goal = |share| Some(share).filter(|_| !workload.tls);
    let own = match workload.is_large() {
        true => vec![(five_types(1.0), Some(if workload.tls { 0.12 } else { 0.05 }))],
        false => vec![
            (Tracer::Borehole { types: "s3", rate: 0.01 }, goal(0.02)),
            (five_types(0.01), goal(0.06)),
            (five_types(0.1), goal(0.09)),
            (five_types(0.5), None),
            (five_types(1.0), goal(0.25)),
        ],
    };
    [vec![(Tracer::None, None)], own, vec![(Tracer::Mc, None)]].concat()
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
    let known: Vec<_> = all.iter().map(Workload::to_string).collect();
    ensure!(
        names.iter().all(|name| known.contains(name)),
        "the workloads are {}",
        known.join(", ")
    );
    test::install_missing(&[("wrk", "wrk"), ("bpftool", "bpftool")])?;
    bench::prepare()?;
    let mut misses = Vec::new();
    for workload in all.into_iter().filter(|it| names.is_empty() || names.contains(&it.to_string()))
    {
        misses.extend(measure(workload, rounds.into(), Duration::from_secs(seconds))?);
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
}

/// Returns the goals that were missed.
fn measure(workload: Workload, rounds: usize, length: Duration) -> Result<Vec<String>> {
    let (bench, (tracers, goals)): (_, (Vec<_>, Vec<_>)) =
        (Bench::start(workload)?, tracers(workload).into_iter().unzip());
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
        "{:<20}{:<18}{:<9}{:<18}{:<18}{:<6}losses",
        "", "CPU a request", "own µs", "throughput", "p99", "MiB"
    );
    for ((tracer, goal), trials) in tracers.iter().zip(goals).zip(&trials) {
        let cpu = ratio(trials, |it| it.server + it.tracer);
        println!(
            "{tracer:<20}{cpu:<18}{:<9.1}{:<18}{:<18}{:<6}{}",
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
    if let [.., ours, theirs] = added[..]
        && ours > theirs / 4.0
        && !workload.is_large()
        && !workload.tls
    {
        misses.push(format!("{workload} at a quarter of mc admin trace"));
    }
    for tracer in [five_types(0.01), five_types(1.0)].into_iter().filter(|it| tracers.contains(it))
    {
        let (times, requests) = bench.probe_times(tracer, length)?;
        let each = times.iter().map(|it| {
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
