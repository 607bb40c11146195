//! What each probe costs a request. It is measured apart from the trials, because timing the probes
//! slows them, and because a second server's calls would run the tracepoints too.

use std::{fmt, time::Duration};

use anyhow::Result;

use super::{
    SETTLING, Subject, Tracer, Traps,
    gauges::{self, ProbeTime},
};
use crate::process::cpu_time;

/// The programs whose uprobes are on calls, as the kernel shortens their names. Every other uprobe
/// is charged as one on a return.
const ON_CALLS: [&str; 3] = ["go_socket_used", "goroutine_start", "runtime_changed"];

pub struct ProbeCosts {
    probes: Vec<ProbeTime>,
    requests: f64,
    /// The servers' CPU time, with the probes.
    nanoseconds: f64,
}

impl ProbeCosts {
    pub fn measure(subject: &dyn Subject, tracer: Tracer, length: Duration) -> Result<Self> {
        let running = subject.attach(tracer)?;
        subject.run(tracer, SETTLING)?;
        let used = || subject.pids(tracer).into_iter().map(cpu_time).sum::<Result<Duration>>();
        let (timing, before) = (gauges::time_probes()?, used()?);
        let requests = subject.run(tracer, length)?.requests as f64;
        let nanoseconds = (used()? - before).as_nanos() as f64;
        drop(timing);
        let probes = running.pids().into_iter().map(gauges::probe_times);
        let probes = probes.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        running.stop().map(|_| Self { probes, requests, nanoseconds })
    }

    /// The time of the probes and that of their traps, as shares of the servers' time without both.
    pub fn shares(&self, traps: Traps) -> [f64; 2] {
        let in_traps = |probe: &ProbeTime| match ON_CALLS.contains(&&*probe.name) {
            true => probe.runs as f64 * traps.on_call,
            false => probe.runs as f64 * traps.on_return,
        };
        let probes: f64 = self.probes.iter().map(|it| it.nanoseconds as f64).sum();
        let traps: f64 = self.probes.iter().filter(|it| it.is_uprobe).map(in_traps).sum();
        [probes, traps].map(|part| part / (self.nanoseconds - probes - traps))
    }
}

/// How often each probe ran for a request, and how long it took.
impl fmt::Display for ProbeCosts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let common = self.probes.iter().filter(|it| it.runs as f64 * 10.0 >= self.requests);
        let each = common.map(|ProbeTime { name, runs, nanoseconds, .. }| {
            format!("{name} {:.1} × {} ns", *runs as f64 / self.requests, nanoseconds / runs)
        });
        out.write_str(&each.collect::<Vec<_>>().join(", "))
    }
}
