//! The loop behind `run`, `proxy` and `watch`.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::ensure;

use super::{
    arguments::Capture,
    pipeline::Pipeline,
    scanner::{News, Scanner},
    signals,
};
use crate::{
    capture::{Depth, host},
    discover::{Discovery, Selectors, cgroup_folder},
    export::Outlet,
    loss::{Loss, Losses},
    profile::PROFILES,
    sample,
    span::Trace,
    trace_type::{TraceType, TypeSet},
};

const LONGEST_FLUSH: Duration = Duration::from_secs(10);
const LOSS_REPORT_PERIOD: Duration = Duration::from_secs(10);

pub fn run(
    capture: Capture,
    duration: Option<Duration>,
    outlet: Outlet,
    losses: &Arc<Losses>,
) -> anyhow::Result<()> {
    let stop = signals::stop_flag()?;
    host::check_privileges()?;
    host::pid_namespace()?;
    let types = capture.types();
    warn_of_silent_types(types);
    let nothing_found = nothing_found(&capture.selectors);
    let scanner = Scanner::start(Discovery::new(capture.selectors, capture.domains)?);
    let mut pipeline = Pipeline::start(depth_for(types), losses.clone())?;
    let send = |traces: Vec<Trace>| {
        outlet
            .send(traces.into_iter().filter_map(|trace| sample::keep_types(trace, types)).collect())
    };

    let (mut started, mut found_any, mut exhausted) = (None, false, false);
    let mut reporter =
        LossReporter { at: Instant::now(), reported: String::new(), told_of_tls: false };
    let expired = |started: Option<Instant>| {
        started.zip(duration).is_some_and(|(started, limit)| started.elapsed() >= limit)
    };
    while !(stop.load(Relaxed)
        || expired(started)
        || outlet.is_broken()
        || exhausted && pipeline.is_idle())
    {
        for news in scanner.news.try_iter() {
            match news {
                News::Found(found) if pipeline.add(&found) => found_any |= !pipeline.is_idle(),
                News::Found(found) => scanner.forget(found.server.pid),
                News::Scanned => {
                    started = Some(Instant::now());
                    if !found_any {
                        log::warn!("{nothing_found}; waiting for one to start");
                    }
                }
                News::Exhausted => exhausted = true,
            }
        }
        let step = pipeline.step();
        step.departed.into_iter().for_each(|pid| scanner.forget(pid));
        send(step.traces);
        reporter.report(&mut pipeline, losses);
    }
    send(pipeline.stop());
    let delivered = outlet.finish(Instant::now() + LONGEST_FLUSH);
    ensure!(found_any || stop.load(Relaxed), "stopped without finding a server");
    let lost = Some(losses.summary()).filter(|summary| !summary.is_empty());
    log::info!(
        "stopped; {delivered} spans delivered; lost: {}",
        lost.as_deref().unwrap_or("nothing")
    );
    Ok(())
}

struct LossReporter {
    at: Instant,
    reported: String,
    told_of_tls: bool,
}

impl LossReporter {
    fn report(&mut self, pipeline: &mut Pipeline, losses: &Losses) {
        if !self.told_of_tls && losses.get(Loss::TlsConnection) > 0 {
            self.told_of_tls = true;
            log::warn!(
                "requests over TLS cannot be read; their Object, Storage, OS and Disk spans come without an S3 span"
            );
        }
        if self.at.elapsed() >= LOSS_REPORT_PERIOD {
            self.at = Instant::now();
            pipeline.count_skipped_runs();
            if std::mem::replace(&mut self.reported, losses.summary()) != self.reported {
                log::warn!("lost so far: {}", self.reported);
            }
        }
    }
}

pub fn nothing_found(selectors: &Selectors) -> String {
    match selectors.cgroups.iter().find(|cgroup| cgroup_folder(cgroup).is_none()) {
        Some(cgroup) => format!("no server found: there is no cgroup {cgroup:?} (give its folder, or its path in /proc/PID/cgroup)"),
        None if selectors.is_empty() => "no server found (start MinIO, or select another with --pid, --exe, --port or --cgroup)".into(),
        None => "no server found that matches the selectors (check them, and that borehole shares the host's PID namespace)".into(),
    }
}

fn depth_for(types: TypeSet) -> Depth {
    let layers: TypeSet = PROFILES.iter().flat_map(|profile| profile.layer_types()).collect();
    let depth_of = |wanted| match wanted {
        TraceType::Disk => Depth::Drives,
        _ if wanted == TraceType::Os || layers.contains(wanted) => Depth::Files,
        _ => Depth::Sockets,
    };
    types.iter().map(depth_of).max().unwrap_or(Depth::Sockets)
}

fn warn_of_silent_types(types: TypeSet) {
    let routes = PROFILES.iter().flat_map(|profile| &profile.routes).map(|route| route.trace_type);
    let layers = PROFILES.iter().flat_map(|profile| profile.layer_types());
    let produced: TypeSet =
        routes.chain(layers).chain([TraceType::S3, TraceType::Os, TraceType::Disk]).collect();
    let silent: TypeSet = types.iter().filter(|wanted| !produced.contains(*wanted)).collect();
    if types != TypeSet::ALL && silent != TypeSet::NONE {
        log::warn!("this version makes no spans of type {silent}; it has {produced}");
    }
}
