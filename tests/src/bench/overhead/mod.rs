//! What tracing costs real servers under wrk. docs/performance.md has the method.

pub mod bpftrace;
mod estimate;
pub mod figures;
pub mod gauges;
mod isolated;
pub mod latency;
mod load;
mod minio;
mod other_server;
mod ozone;
mod probe_costs;
pub mod side_by_side;
mod slow_drives;
mod tracer;
mod traps;

use std::time::Duration;

use anyhow::Result;
pub use estimate::Estimate;
pub use isolated::Isolated;
use load::Load;
pub use load::{Outcome, Workload};
pub use minio::{Cluster, Single};
pub use other_server::OtherServer;
pub use ozone::{OneOzone, TwoOzones};
pub use probe_costs::ProbeCosts;
pub use slow_drives::SlowDrives;
pub use tracer::{Attached, Tracer};
pub use traps::Traps;

use crate::process::cpu_time;

/// An agent exports a trace once it has been quiet for half a second, and its batch is due.
const LAST_EXPORT: Duration = Duration::from_millis(900);

/// Under load, an agent takes less than this to begin to sample in slots.
const SETTLING: Duration = Duration::from_secs(1);

/// One stretch of load under one tracer.
#[derive(Clone)]
pub struct Trial {
    /// Microseconds a request: the server's, with the probes, and the tracer's own.
    pub server: f64,
    pub tracer: f64,
    pub throughput: f64,
    pub p99: f64,
    pub memory: u64,
    pub losses: String,
}

/// Servers that can be put under load and under a tracer.
pub trait Subject: Sync {
    fn attach(&self, tracer: Tracer) -> Result<Attached>;
    fn pids(&self, tracer: Tracer) -> Vec<u32>;
    fn run(&self, tracer: Tracer, length: Duration) -> Result<Outcome>;

    fn trial(&self, tracer: Tracer, length: Duration) -> Result<Trial> {
        let running = self.attach(tracer)?;
        if tracer == Tracer::Production {
            self.run(tracer, 2 * SETTLING)?;
        }
        let servers = || self.pids(tracer).into_iter().map(cpu_time).sum::<Result<Duration>>();
        let before = (servers()?, running.cpu_time()?);
        let outcome = self.run(tracer, length)?;
        let (server, memory) = (servers()? - before.0, running.memory()?);
        if !running.pids().is_empty() {
            std::thread::sleep(LAST_EXPORT);
        }
        let each = |time: Duration| time.as_secs_f64() * 1e6 / outcome.requests as f64;
        Ok(Trial {
            server: each(server),
            tracer: each(running.cpu_time()? - before.1),
            throughput: outcome.requests as f64 / outcome.seconds,
            p99: outcome.p99,
            memory,
            losses: running.stop()?,
        })
    }

    /// Each round has a trial of each tracer, with a trial of none before the first and after each.
    /// Gives each tracer's trials, with the two beside each.
    fn interleave(
        &self,
        tracers: &[Tracer],
        rounds: usize,
        length: Duration,
    ) -> Result<Vec<Vec<[Trial; 3]>>> {
        let mut trials: Vec<_> = tracers.iter().map(|_| Vec::new()).collect();
        let mut before = self.trial(Tracer::None, length)?;
        for round in 0..rounds {
            for index in (0..tracers.len()).map(|index| (index + round) % tracers.len()) {
                let (own, after) =
                    (self.trial(tracers[index], length)?, self.trial(Tracer::None, length)?);
                trials[index].push([std::mem::replace(&mut before, after.clone()), own, after]);
            }
        }
        Ok(trials)
    }
}
