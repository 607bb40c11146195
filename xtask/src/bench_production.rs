//! The parts of `cargo xtask bench overhead` that measure the production shape.

use std::time::Duration;

use anyhow::Result;
use borehole_tests::bench::overhead::{
    Estimate, ProbeCosts, Subject, Tracer, Traps,
    side_by_side::{Trial, round},
};

/// One period of the deep tier's slots.
const LENGTH: Duration = Duration::from_secs(10);
const MAX_MEMORY: u64 = 48 << 20;

/// Starts two like subjects, and returns the goals that were missed. `goal` is the most CPU that may be added.
pub fn measure<S: Subject>(
    part: &str,
    tracer: Tracer,
    start: impl Fn() -> Result<S>,
    goal: f64,
    rounds: usize,
) -> Result<Vec<String>> {
    let (first, second) = (start()?, start()?);
    let figures = figures(part, tracer, [&first, &second], rounds, LENGTH)?;
    let added = sum_of_parts(&first, tracer, &figures)?;
    Ok(misses(part, added <= goal, figures.memory <= MAX_MEMORY))
}

/// The shares are of the CPU time of a request with no tracer.
struct Figures {
    ratio: f64,
    agent_share: f64,
    kernel_threads_share: f64,
    memory: u64,
}

/// Prints the share of CPU time that each part adds, and returns their sum. It is far less noisy
/// than the ratio, but leaves out what the probes do to the server's caches.
fn sum_of_parts(subject: &dyn Subject, tracer: Tracer, figures: &Figures) -> Result<f64> {
    let (traps, costs) = (Traps::measure()?, ProbeCosts::measure(subject, tracer, 2 * LENGTH)?);
    let [in_probes, in_traps] = costs.shares(traps);
    let parts = [
        ("the probes", in_probes),
        ("their traps", in_traps),
        ("the agent with its attaching", figures.agent_share),
        ("the kernel's threads", figures.kernel_threads_share),
    ];
    let sum = parts.iter().map(|(_, share)| share).sum::<f64>();
    let each = parts.map(|(name, share)| format!("{name} {:.1}%", share * 100.0));
    println!("the parts add {:.1}%: {}", sum * 100.0, each.join(", "));
    println!(
        "a trap takes {:.0} ns on a call, and {:.0} ns on a return",
        traps.on_call, traps.on_return
    );
    println!("probes a request: {costs}");
    Ok(sum)
}

/// What the history and the live findings add to the production shape.
pub fn history<S: Subject>(
    part: &str,
    start: impl Fn() -> Result<S>,
    rounds: usize,
) -> Result<Vec<String>> {
    /// Long enough for a diagnosis to have its whole window.
    const LENGTH: Duration = Duration::from_secs(32);
    const GOALS: (f64, u64) = (0.015, 32 << 20);
    let (first, second) = (start()?, start()?);
    let of =
        |is_on| figures(part, Tracer::ProductionHistory(is_on), [&first, &second], rounds, LENGTH);
    let (without, with) = (of(false)?, of(true)?);
    let (cpu, memory) = (with.ratio - without.ratio, with.memory.saturating_sub(without.memory));
    println!("the history adds {:.1} points of CPU, and {} MiB", cpu * 100.0, memory >> 20);
    Ok(misses(part, cpu <= GOALS.0, memory <= GOALS.1))
}

fn misses(part: &str, has_met_cpu: bool, has_met_memory: bool) -> Vec<String> {
    let missed = [("CPU", has_met_cpu), ("memory", has_met_memory)]
        .into_iter()
        .filter(|(_, is_met)| !is_met);
    missed.map(|(what, _)| format!("{part}'s {what}")).collect()
}

/// Measures a tracer end to end, and prints what it costs.
fn figures(
    part: &str,
    tracer: Tracer,
    pair: [&dyn Subject; 2],
    rounds: usize,
    length: Duration,
) -> Result<Figures> {
    let control = round(pair, Tracer::None, LENGTH / 4)?;
    let usual = (control[0].kernel_threads + control[1].kernel_threads) / 2.0;
    let of_round = |[a, b]: &[Trial; 2]| (a.ratio(usual) * b.ratio(usual)).sqrt();
    let all = (0..rounds).map(|_| round(pair, tracer, length)).collect::<Result<Vec<_>>>()?;
    let (ratio, trials) = (Estimate::of(all.iter().map(of_round)), all.as_flattened());
    let mean =
        |figure: fn(&Trial) -> f64| trials.iter().map(figure).sum::<f64>() / trials.len() as f64;
    let memory = trials.iter().map(|it| it.memory).max().unwrap_or(0);
    println!("== {part}: {:.0} µs a request with no tracer", mean(|it| it.untraced));
    println!("{tracer}: {ratio:.3}; with no tracer on either server: {:.3}", of_round(&control));
    println!(
        "µs a request: {:.1} more in the server, {:.1} in the agent, {:.1} more in the kernel's threads",
        mean(|it| it.traced - it.untraced),
        mean(|it| it.agent),
        mean(|it| it.kernel_threads) - usual,
    );
    let losses = trials.iter().map(|it| &*it.losses).max_by_key(|it| it.len()).unwrap_or_default();
    println!("{} MiB", memory >> 20);
    // Only `run` has a status to ask.
    if tracer != Tracer::Recorded {
        println!("deep tier on for {:.1}% of the time; {losses}", mean(|it| it.deep_share) * 100.0);
    }
    let untraced = mean(|it| it.untraced);
    Ok(Figures {
        ratio: ratio.mean,
        agent_share: mean(|it| it.agent) / untraced,
        kernel_threads_share: (mean(|it| it.kernel_threads) - usual).max(0.0) / untraced,
        memory,
    })
}
