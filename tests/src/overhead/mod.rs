//! What tracing costs a real MinIO under wrk. docs/performance.md has the method.

mod estimate;
mod load;
mod tracer;

use std::time::Duration;

use anyhow::Result;
pub use estimate::Estimate;
pub use load::Workload;
pub use tracer::{ProbeTime, Tracer};

use crate::{
    collector::Sink,
    minio::{Minio, Options},
    process::cpu_time,
};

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

pub struct Bench {
    minio: Minio,
    workload: Workload,
    sink: Sink,
}

impl Bench {
    pub fn start(workload: Workload) -> Result<Self> {
        let minio = Minio::start_with(&Options {
            tls: workload.tls,
            in_memory: true,
            ..Options::default()
        })?;
        workload.prepare(&minio)?;
        Ok(Self { minio, workload, sink: Sink::start()? })
    }

    pub fn trial(&self, tracer: Tracer, length: Duration) -> Result<Trial> {
        let mut running = tracer.start(&self.minio, &self.sink)?;
        let spent = || Ok::<_, anyhow::Error>((cpu_time(self.minio.pid())?, running.cpu_time()?));
        let before = spent()?;
        let outcome = self.workload.run(&self.minio, length)?;
        let server = spent()?.0 - before.0;
        // An agent exports a trace once it has been quiet for half a second.
        std::thread::sleep(Duration::from_millis(if tracer == Tracer::None { 0 } else { 900 }));
        let own = spent()?.1 - before.1;
        let each = |time: Duration| time.as_secs_f64() * 1e6 / outcome.requests as f64;
        Ok(Trial {
            server: each(server),
            tracer: each(own),
            throughput: outcome.requests as f64 / outcome.seconds,
            p99: outcome.p99,
            memory: running.memory()?,
            losses: running.stop()?,
        })
    }

    /// Each round has a trial of each tracer, with a trial of none before the first and after each.
    /// Gives each tracer's trials, with the two beside each.
    pub fn interleave(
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

    /// Apart from the trials, because timing the probes slows them.
    pub fn probe_times(&self, tracer: Tracer, length: Duration) -> Result<(Vec<ProbeTime>, u64)> {
        let running = tracer.start(&self.minio, &self.sink)?;
        let _timing = tracer::time_probes()?;
        let requests = self.workload.run(&self.minio, length)?.requests;
        Ok((running.probe_times()?, requests))
    }
}
