//! A running agent's servers, probes and targets, and the step that moves traces between them.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use borehole_engine::{sample::CpuBudget, tier::SlotPeriod};
use borehole_model::{
    event::Pid,
    loss::Losses,
    span::{Incomplete, Trace},
};
use borehole_probe::{
    capture::{DriveChoice, waker},
    clock::Clock,
    discover::Found,
    host,
};

use super::{
    deep_tier, in_flight,
    joining::Joining,
    meters::Meters,
    pipeline::{IDLE_TICK, Pipeline, PollResult, TICK},
    scanner::Scanner,
    servers::ServerChoice,
    stats::{self, StatsCollector},
    taps::RemoteTarget,
    targets::Targets,
    throttle::Throttle,
};
use crate::{
    alerts::Monitor,
    config::Target,
    control::{Answer, ServerStatus, Status},
    metrics::MetricsServer,
    peer::{self, Mesh},
    sinks::Recorder,
    tap::RemoteCapture,
};

/// How long the probes stay after the last target is turned off, for the requests in flight.
const GRACE: Duration = Duration::from_millis(600);
const TRIM_PERIOD: Duration = Duration::from_secs(10);

/// What the settings' manager asks of the loop.
pub enum DaemonCommand {
    Apply(Vec<Target>, Sender<Result<(), String>>),
    Report(Sender<Status>),
    ListPeers(Sender<Answer>),
    Capture(RemoteCapture),
}

/// What is fixed for as long as an agent runs.
pub struct Options {
    pub servers: ServerChoice,
    pub domains: Vec<String>,
    pub peers: peer::Options,
    pub drive_users: DriveChoice,
    pub deep_tier: deep_tier::Mode,
    pub slot_period: SlotPeriod,
    pub max_cpu: Option<CpuBudget>,
    pub metrics_listen: Option<SocketAddr>,
}

pub struct Agent {
    pub scanner: Scanner,
    searches: bool,
    drives: DriveChoice,
    deep_tier: deep_tier::Options,
    pub servers: BTreeMap<Pid, Found>,
    /// Absent while no target is enabled and no metrics are served.
    pub pipeline: Option<Pipeline>,
    pub targets: Targets,
    /// The operator's targets, and those of the commands that have asked this agent.
    pub configured: Vec<Target>,
    pub remote_targets: Vec<RemoteTarget>,
    /// Those from the control socket that have yet to get their targets.
    pub new_taps: Vec<RemoteCapture>,
    pub monitor: Option<Arc<Monitor>>,
    pub joining: Joining,
    throttle: Option<Throttle>,
    /// Present while a target writes a recording.
    stats: Option<StatsCollector>,
    changed: Instant,
    last_trim: Instant,
    events: u64,
    clock: Clock,
    pub losses: Arc<Losses>,
}

impl Agent {
    pub fn new(
        options: Options,
        mesh: Option<Mesh>,
        recorder: Option<Recorder>,
        losses: Arc<Losses>,
    ) -> Result<Self> {
        let clock = Clock::default();
        let open = |address| {
            MetricsServer::open(address).with_context(|| {
                format!("cannot serve metrics on {address}; give --metrics-listen a free port of this machine")
            })
        };
        let meters = Meters::new(options.metrics_listen.map(open).transpose()?, losses.clone());
        let random_key = || std::array::from_fn(|_| fastrand::u8(..));
        let key = mesh.as_ref().map_or_else(random_key, |mesh| mesh.secret.slot_key());
        Ok(Self {
            deep_tier: deep_tier::Options {
                mode: options.deep_tier,
                period: options.slot_period,
                key,
            },
            searches: options.servers.selectors.searches(),
            drives: options.drive_users,
            scanner: Scanner::start(options.servers.discovery(options.domains)?),
            servers: BTreeMap::new(),
            pipeline: None,
            targets: Targets::new(losses.clone(), recorder, meters),
            configured: Vec::new(),
            remote_targets: Vec::new(),
            new_taps: Vec::new(),
            monitor: None,
            joining: Joining::new(mesh, losses.clone(), clock.now().kernel),
            throttle: options.max_cpu.map(Throttle::new),
            stats: None,
            changed: Instant::now(),
            last_trim: Instant::now(),
            events: 0,
            clock,
            losses,
        })
    }

    /// Flushes everything, and returns how many spans were delivered.
    pub fn finish(mut self) -> u64 {
        self.targets.meters.beat(false);
        self.count_file_calls();
        self.detach(Incomplete::AgentStopped);
        self.joining.finish(&mut self.targets, self.clock.now().kernel);
        let status = self.status();
        self.targets.finish(&status)
    }

    pub fn follow(&mut self, command: DaemonCommand) {
        match command {
            DaemonCommand::Apply(targets, done) => {
                _ = done.send(self.apply(targets).map_err(|error| error.to_string()))
            }
            DaemonCommand::Report(reply) => _ = reply.send(self.status()),
            DaemonCommand::Capture(tap) => self.new_taps.push(tap),
            DaemonCommand::ListPeers(reply) => {
                let list = |mesh: &Mesh| Answer::Peers {
                    own: mesh.own_address,
                    others: mesh.addresses(),
                    secret: mesh.secret.clone(),
                };
                let none = || Answer::Refused("it has no peers".into());
                _ = reply.send(self.joining.mesh.as_ref().map_or_else(none, list));
            }
        }
    }

    pub fn all_targets(&self, configured: &[Target]) -> Vec<Target> {
        let mut all: Vec<_> = configured
            .iter()
            .chain(self.remote_targets.iter().map(|it| &it.target))
            .cloned()
            .collect();
        if let Some(throttle) = &self.throttle {
            all.iter_mut().for_each(|target| throttle.hold_down(&mut target.sampler));
        }
        all
    }

    pub fn reapply(&mut self) -> Result<()> {
        self.apply(self.configured.clone())
    }

    /// The kernel is made ready first, so that no trace is promised more than was captured.
    pub fn apply(&mut self, configured: Vec<Target>) -> Result<()> {
        let targets = self.all_targets(&configured);
        self.prepare(&targets)?;
        self.count_file_calls();
        self.targets.change(targets, self.clock.now().kernel)?;
        (self.configured, self.changed) = (configured, Instant::now());
        Ok(())
    }

    pub fn prepare(&mut self, targets: &[Target]) -> Result<()> {
        let (needs, has_peers) = (self.targets.needs(Some(targets)), self.joining.mesh.is_some());
        match &mut self.pipeline {
            Some(pipeline) => pipeline.configure(needs, self.servers.values())?,
            None if self.targets.want_probes(Some(targets)) => {
                let (drives, losses) = (self.drives.clone(), self.losses.clone());
                self.pipeline = Some(Pipeline::start(
                    needs,
                    self.searches,
                    has_peers,
                    drives,
                    self.deep_tier,
                    losses,
                )?)
            }
            None => {}
        }
        for found in std::mem::take(&mut self.servers).into_values() {
            self.add(found);
        }
        Ok(())
    }

    /// Returns whether the server is still there.
    pub fn add(&mut self, found: Found) -> bool {
        let pid = found.server.pid;
        let is_there = self
            .pipeline
            .as_mut()
            .is_none_or(|pipeline| pipeline.add(&found, self.servers.values()));
        self.trim_memory();
        self.throttle.iter_mut().for_each(Throttle::restart);
        if is_there {
            self.servers.insert(pid, found);
        } else {
            self.scanner.forget(pid);
        }
        is_there
    }

    pub fn let_go(&mut self, pid: Pid) {
        let Some(found) = self.servers.remove(&pid) else { return };
        let now = self.clock.now();
        let last = self
            .pipeline
            .as_mut()
            .map(|pipeline| pipeline.remove(pid, Incomplete::TargetDisabled, now));
        self.send(last.into_iter().flatten());
        self.scanner.forget(pid);
        log::info!("let go of {} (pid {pid}), whose pod is no longer chosen", found.server.name);
    }

    /// Waits for no more than `longest`.
    pub fn step(&mut self, longest: Duration) -> Result<()> {
        let longest = longest.min(if self.joining.mesh.is_some() { TICK } else { IDLE_TICK });
        if self.pipeline.is_none() {
            waker::sleep(longest, None);
        }
        let count = &mut |trace: &Trace| self.targets.count(trace);
        let PollResult { traces, mut departed, started, events } =
            self.pipeline.as_mut().map(|it| it.step(longest, count)).unwrap_or_default();
        self.events += events;
        self.schedule_deep_tier();
        self.send(traces.into_iter().flatten());
        self.collect_stats();
        if self.targets.meters.are_due() {
            self.count_file_calls();
            let status = self.status();
            let open = self.pipeline.as_mut().map(in_flight::open_calls).unwrap_or_default();
            self.targets.meters.publish(&status, &open);
        }
        if self.last_trim.elapsed() >= TRIM_PERIOD {
            self.trim_memory();
        }
        let asked = self.configured.iter().chain(self.remote_targets.iter().map(|it| &it.target));
        if self.throttle.as_mut().is_some_and(|throttle| throttle.adjust(asked)) {
            self.reapply()?;
        }
        // The kernel tells of traced processes only.
        let untraced = self.servers.iter().filter(|(pid, _)| !self.is_traced(**pid));
        departed.extend(untraced.filter(|(_, found)| !found.is_current()).map(|(pid, _)| *pid));
        for pid in departed {
            self.servers.remove(&pid).inspect(|found| stats::note_exit(found, &self.targets));
            self.scanner.forget(pid);
        }
        self.scanner.look_at(started);
        self.pipeline.iter_mut().try_for_each(|it| it.retry_attach(self.servers.values()))?;
        let oldest_open = self.pipeline.as_ref().and_then(Pipeline::oldest_open);
        let oldest_open = oldest_open.into_iter().chain(self.joining.joiner.oldest_held()).min();
        if self.targets.tidy(oldest_open, self.clock.now().kernel)
            && let Some(pipeline) = &mut self.pipeline
        {
            pipeline.configure(self.targets.needs(None), self.servers.values())?;
        }
        if !self.targets.want_probes(None)
            && self.changed.elapsed() >= GRACE
            && self.detach(Incomplete::TargetDisabled)
        {
            log::info!("no target is enabled, so the probes are detached");
        }
        Ok(())
    }

    fn collect_stats(&mut self) {
        match self.pipeline.as_mut().filter(|_| self.targets.have_stats()) {
            Some(pipeline) => {
                let stats = self.stats.get_or_insert_with(|| StatsCollector::start(&self.servers));
                stats.step(&self.servers, pipeline, &mut self.targets, &self.losses);
            }
            None if self.stats.take().is_some() => self.targets.flush_totals(),
            None => {}
        }
    }

    fn schedule_deep_tier(&mut self) {
        let peers = self.joining.mesh.as_ref().map(Mesh::deep_tiers).unwrap_or_default();
        let announcement = self.pipeline.as_mut().and_then(|pipeline| pipeline.schedule(peers));
        self.joining.mesh.iter().for_each(|mesh| mesh.announce_deep_tier(announcement));
    }

    pub fn count_file_calls(&mut self) {
        let times = self.pipeline.as_mut().map(Pipeline::drive_times).unwrap_or_default();
        self.targets.meters.count_calls(times, self.servers.keys().copied());
    }

    /// The allocator would hold on to what a burst, or the reading of a program, has freed.
    fn trim_memory(&mut self) {
        mimalloc::collect(true);
        self.last_trim = Instant::now();
    }

    fn send(&mut self, traces: impl IntoIterator<Item = Trace>) {
        let now = self.clock.now().kernel;
        let note = |trace: &Trace| self.stats.iter_mut().for_each(|it| it.note_paths(trace));
        let traces = traces.into_iter().inspect(note);
        self.joining.step(traces, self.pipeline.as_ref(), &mut self.targets, now);
    }

    fn is_traced(&self, pid: Pid) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.traces(pid))
    }

    /// Returns whether there was anything to detach.
    fn detach(&mut self, reason: Incomplete) -> bool {
        self.pipeline.take().map(|pipeline| self.send(pipeline.stop(reason))).is_some()
    }

    fn status(&mut self) -> Status {
        self.pipeline.iter_mut().for_each(Pipeline::count_skipped_runs);
        let server = |(pid, found): (&Pid, &Found)| ServerStatus {
            name: found.server.name.clone(),
            pid: *pid,
            traced: self.is_traced(*pid),
            tls: found.tls().ok().map(str::to_owned),
            tls_problem: found.tls().err().map(str::to_owned),
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            node: host::name(),
            pid: std::process::id(),
            probes_attached: self.pipeline.is_some(),
            settings_problem: None,
            servers: self.servers.iter().map(server).collect(),
            targets: self.targets.status(),
            peers: self.joining.mesh.iter().flat_map(Mesh::status).collect(),
            history: self.targets.history.as_ref().and_then(|history| history.status()),
            findings: self.monitor.iter().flat_map(|monitor| monitor.findings()).collect(),
            untrusted_proxy: self.targets.proxy_detector.proxy(),
            rate_ceiling: self.throttle.as_ref().and_then(Throttle::ceiling),
            deep_tier: self.pipeline.as_ref().and_then(|pipeline| pipeline.deep_tier.status()),
            held_bytes: self.joining.joiner.held_bytes() as u64,
            events: self.events,
            losses: self.losses.iter().map(|(name, count)| (name.into(), count)).collect(),
        }
    }
}
