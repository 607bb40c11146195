//! `cargo xtask bench incidents`.

use std::{num::NonZeroUsize, path::Path, sync::Mutex};

use anyhow::{Result, ensure};
use borehole_tests::{
    bench::incidents::{self, Incident, Kind, Shape, Verdict},
    tools,
};

use crate::bench;

/// The least share of first findings that must be right, for each shape.
const GOALS: [f64; 2] = [0.9, 0.8];
const MAX_WRONG: usize = 1;

#[derive(clap::Args)]
pub struct Arguments {
    /// The incidents to run [default: all]
    names: Vec<String>,
    /// Draws the parameters. A seed that was used before is scored again from its recordings [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
    /// Record them again, even if they are in the cache
    #[arg(long)]
    again: bool,
    /// The length of each recording
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(10..))]
    seconds: u64,
    /// How many of those that use little CPU run side by side
    #[arg(long, default_value = "2")]
    jobs: NonZeroUsize,
    /// Also print the findings that are right
    #[arg(long)]
    verbose: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut chosen = incidents::all();
    for name in &arguments.names {
        let names: Vec<_> = chosen.iter().map(|it| it.name).collect();
        ensure!(
            names.contains(&&**name),
            "no incident is named {name:?}; choose from {}",
            names.join(", ")
        );
    }
    chosen.retain(|it| {
        arguments.names.is_empty() || arguments.names.iter().any(|name| name == it.name)
    });
    tools::s5cmd().and(tools::newest_minio())?;
    bench::prepare()?;
    let seed = arguments
        .seed
        .unwrap_or_else(|| std::time::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs()));
    let cache = tools::cache()?.join("incidents").join(seed.to_string());
    println!("seed {seed}; the recordings are in {}", cache.display());
    for (fills_machine, jobs) in [(false, arguments.jobs.get()), (true, 1)] {
        let is_due = |it: &&Incident| {
            it.fills_machine == fills_machine && (arguments.again || !it.is_recorded_in(&cache))
        };
        let waiting = Mutex::new(chosen.iter().filter(is_due));
        let next = || waiting.lock().ok()?.next();
        let work = || {
            for incident in std::iter::from_fn(next) {
                match incident.record(&cache, seed, arguments.seconds) {
                    Ok(it) => {
                        println!("{}: {}; {}", incident.name, it.parameters.join(" "), it.effect)
                    }
                    Err(error) => println!("{} was not recorded: {error:#}", incident.name),
                }
            }
        };
        std::thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(work)));
    }
    let (recorded, absent): (Vec<_>, Vec<_>) =
        chosen.into_iter().partition(|it| it.is_recorded_in(&cache));
    let mut misses: Vec<_> =
        absent.iter().map(|it| format!("{} has no recording", it.name)).collect();
    for shape in Shape::ALL {
        misses.extend(score(&recorded, &cache, shape, arguments.verbose)?);
    }
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
}

/// Returns the goals that were missed.
fn score(incidents: &[Incident], cache: &Path, shape: Shape, verbose: bool) -> Result<Vec<String>> {
    println!("== {}", shape.name());
    let mut verdicts = Vec::new();
    for incident in incidents {
        let outcome = incident.score(cache, shape)?;
        if verbose || outcome.verdict != Verdict::Right {
            println!("{:?}: {} {}", outcome.verdict, incident.name, incident.report);
            outcome.said.lines().for_each(|line| println!("    {line}"));
        }
        verdicts.push((incident.kind, outcome.verdict));
    }
    let mut misses = Vec::new();
    for (kind, title, goal, max_wrong) in [
        (Kind::Fault, "one fault", GOALS[shape as usize], MAX_WRONG),
        (Kind::TwoFaults, "two faults", 1.0, 0),
        (Kind::Healthy, "healthy", 1.0, 0),
    ] {
        let [right, wrong, missing] = [Verdict::Right, Verdict::Wrong, Verdict::Missing]
            .map(|verdict| verdicts.iter().filter(|it| **it == (kind, verdict)).count());
        let line = format!("{title}: {right} right, {wrong} wrong, {missing} missing");
        println!("{line}");
        if (right as f64) < goal * (right + wrong + missing) as f64 || wrong > max_wrong {
            misses.push(format!("{}, {line}", shape.name()));
        }
    }
    Ok(misses)
}
