//! The parts of `cargo xtask bench overhead` that measure the agent by itself.

use std::time::Duration;

use anyhow::Result;
use borehole_tests::bench::overhead::{
    Estimate, Single, Tracer, Workload, figures,
    latency::{self, percentile},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const PARTS: [&str; 4] = ["latency", "agent", "scale", "memory"];
const MIB: f64 = (1 << 20) as f64;

/// Prints each figure, and keeps the names of those that miss their goals.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn add(&mut self, name: &str, figure: String, is_met: bool) {
        println!("{name}: {figure}");
        self.0.extend((!is_met).then(|| name.to_owned()));
    }
}

/// Returns the goals that were missed.
pub fn run(part: &str, rounds: usize) -> Result<Vec<String>> {
    println!("== {part}");
    let mut report = Report::default();
    match part {
        "latency" => at_half_load(rounds, &mut report)?,
        "agent" => at_small_scale(rounds, &mut report)?,
        "scale" => at_ten_times(rounds, &mut report)?,
        _ => over_time(&mut report)?,
    }
    Ok(report.0)
}

fn at_half_load(rounds: usize, report: &mut Report) -> Result<()> {
    /// Two periods of the deep tier's slots.
    const LENGTH: Duration = Duration::from_secs(20);
    let server = Single::start(Workload::SMALL_GET)?;
    let most = server.load.run(Duration::from_secs(3))?;
    let per_second = most.requests as f64 / most.seconds / 2.0;
    let (mut ratios, mut all) = (Vec::new(), [(); 2].map(|()| (Vec::new(), Vec::new())));
    for round in 0..rounds {
        let mut p99 = [0.0; 2];
        for index in [round % 2, 1 - round % 2] {
            let tracer = [Tracer::None, Tracer::Production][index];
            let trial = latency::trial(&server, tracer, per_second, LENGTH)?;
            p99[index] = percentile(&trial.requests, 0.99);
            all[index].0.extend(trial.requests);
            all[index].1.extend(trial.forks);
        }
        ratios.push(p99[1] / p99[0]);
    }
    for (name, (mut requests, mut forks)) in ["no tracer", "production shape"].into_iter().zip(all)
    {
        for (what, times) in [("requests", &mut requests), ("forks", &mut forks)] {
            times.sort();
            let [p50, p99, p999, most] = [0.5, 0.99, 0.999, 1.0].map(|it| percentile(times, it));
            println!(
                "{name}, {what}: p50 {p50:.2}, p99 {p99:.2}, p99.9 {p999:.2}, at most {most:.2} ms"
            );
        }
    }
    let ratio = Estimate::of(ratios.into_iter());
    report.add(
        &format!("p99 at {per_second:.0} requests a second"),
        ratio.to_string(),
        ratio.mean <= 1.05,
    );
    Ok(())
}

fn at_small_scale(rounds: usize, report: &mut Report) -> Result<()> {
    let server = Single::start(Workload::SMALL_GET)?;
    let share = figures::share_on_system_calls(&server)?;
    let calls = ["an untraced getppid", "an untraced read"].into_iter();
    for (name, [without, with]) in calls.zip(figures::untraced_calls(&server, rounds)?) {
        let more = with - without;
        let (mean, percent) = (more * share, share * 100.0);
        let figure = format!(
            "{more:.0} ns more than {without:.0} for {percent:.1}% of the time: {mean:.1} ns"
        );
        report.add(name, figure, mean <= 10.0);
    }
    let events = figures::events_a_second(&server, rounds)? / 1e6;
    report.add("events", format!("{events:.2} million a second of CPU"), events >= 1.0);
    let seconds = figures::seconds_to_first_span(&server, rounds)?;
    report.add("the first span", format!("after {seconds:.2} s"), seconds < 1.0);
    let idle = figures::idle_share(&server)? * 100.0;
    report.add("idle", format!("{idle:.3}% of a core"), idle < 0.1);
    Ok(())
}

fn at_ten_times(rounds: usize, report: &mut Report) -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let start = |_| Single::start(Workload::SMALL_GET);
    let mut servers = (0..10).map(start).collect::<Result<Vec<_>>>()?;
    // Servers, and the connections of each.
    let steps = [("servers", [(1, 20), (10, 2)], 2), ("connections", [(1, 1000), (1, 10_000)], 12)];
    for (name, sizes, seconds) in steps {
        let (mut ratios, mut costs, mut losses) =
            (Vec::new(), [Vec::new(), Vec::new()], String::new());
        servers.truncate(sizes[1].0);
        for round in 0..rounds {
            for ((count, connections), costs) in sizes.into_iter().zip(&mut costs) {
                servers.iter_mut().for_each(|server| server.load.connections = connections);
                let (tracer, length) = (Tracer::five_types(0.1), Duration::from_secs(seconds));
                let (cost, lost) = figures::own_cost(&servers[..count], tracer, length)?;
                costs.push(cost);
                losses = std::cmp::max_by_key(losses, lost, String::len);
            }
            ratios.push(costs[1][round] / costs[0][round]);
        }
        let (ratio, [few, many]) = (Estimate::of(ratios.into_iter()), costs.map(figures::median));
        let figure = format!("{ratio}, from {few:.1} to {many:.1} µs a request {losses}");
        report.add(&format!("ten times the {name}"), figure, ratio.mean <= 1.2);
    }
    Ok(())
}

fn over_time(report: &mut Report) -> Result<()> {
    const MINUTES: usize = 30;
    let mut peaks = Vec::new();
    let losses =
        figures::soak(&Single::start(Workload::SMALL_GET)?, MINUTES, |requests, bytes| {
            let peak = *peaks.push_mut(bytes as f64 / MIB);
            println!("minute {}: {requests} requests, {peak:.1} MiB", peaks.len());
        })?;
    let most = peaks.iter().copied().fold(0.0, f64::max);
    let [early, late] = [&peaks[..10], &peaks[MINUTES - 10..]].map(|it| figures::median(it.into()));
    report.add("memory", format!("at most {most:.1} MiB {losses}"), most <= 64.0);
    report.add("its growth", format!("from {early:.1} to {late:.1} MiB"), late <= 1.05 * early);
    Ok(())
}
