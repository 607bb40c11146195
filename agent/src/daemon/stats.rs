//! Gathers the statistics that recordings have, and hands them to the targets every second.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use borehole_model::{
    event::Pid,
    loss::{Loss, Losses},
    span::{Attr, Trace},
    stats::{Resources, Stats},
    trace_type::TraceType,
};
use borehole_probe::{
    clock::wall_clock,
    discover::Found,
    resources::{ResourceMonitor, StoragePath},
};

use super::{pipeline::Pipeline, targets::Targets};

const PERIOD: Duration = Duration::from_secs(1);
/// How many spans are looked through in each period for the places where servers store data.
const SPANS_PER_PERIOD: usize = 2000;

pub struct StatsCollector {
    monitor: ResourceMonitor,
    last_flush: Instant,
    spans_left: usize,
}

impl StatsCollector {
    pub fn start(servers: &BTreeMap<Pid, Found>) -> Self {
        let monitor = ResourceMonitor::start(servers.keys().copied().collect());
        Self { monitor, last_flush: Instant::now(), spans_left: SPANS_PER_PERIOD }
    }

    /// Learns from a trace where its server stores data.
    pub fn note_paths(&mut self, trace: &Trace) {
        if self.spans_left == 0 || trace.spans.len() == 1 {
            return;
        }
        self.spans_left = self.spans_left.saturating_sub(trace.spans.len());
        let mut drives: Vec<_> =
            trace.spans.iter().filter_map(|span| span.attributes.text(Attr::Drive)).collect();
        drives.sort_unstable();
        drives.dedup();
        let synced = trace.spans.iter().filter(|span| {
            drives.is_empty() && span.trace_type == TraceType::Os && span.name.contains("sync")
        });
        let file = synced.filter_map(|span| span.attributes.text(Attr::FilePath)).take(1);
        let drives = drives.iter().map(|drive| StoragePath::Drive((*drive).into()));
        for path in drives.chain(file.map(|file| StoragePath::File(file.into()))) {
            self.monitor.note_path(trace.origin.pid, path);
        }
    }

    pub fn step(
        &mut self,
        servers: &BTreeMap<Pid, Found>,
        pipeline: &mut Pipeline,
        targets: &mut Targets,
        losses: &Losses,
    ) {
        losses.add(Loss::StatsDropped, self.monitor.take_dropped());
        for (pid, mut resources) in self.monitor.exchange(servers.keys().copied().collect()) {
            let Some(found) = servers.get(&pid) else { continue };
            let version = found.program.go().and_then(|go| go.version.clone());
            resources.version = version.unwrap_or_default();
            resources.slot_period_ns =
                pipeline.deep_tier.slot_period().unwrap_or_default().as_nanos() as u64;
            resources.cpu_samples = pipeline.take_cpu_samples(pid);
            let stats = Stats { resources: Some(resources), ..Stats::default() };
            targets.add_stats(&found.server.resource.get(), &stats);
        }
        if self.last_flush.elapsed() >= PERIOD {
            (self.last_flush, self.spans_left) = (Instant::now(), SPANS_PER_PERIOD);
            targets.flush_totals();
        }
    }
}

pub fn note_exit(found: &Found, targets: &Targets) {
    if found.server.role.is_some_and(|role| role.is_client) {
        return;
    }
    let now = wall_clock();
    let last = Resources {
        start_unix_ns: now,
        end_unix_ns: now,
        has_exited: true,
        ..Resources::default()
    };
    let stats = Stats { resources: Some(last), ..Stats::default() };
    targets.add_stats(&found.server.resource.get(), &stats);
}
