//! The loop behind `run`, `proxy`, `record` and `watch`.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    arguments::Capture,
    joining::Joining,
    notices::{self, LossReporter},
    pipeline::{Pipeline, Yield},
    scanner::{News, Scanner},
    signals,
    taps::{self, Tapped},
    targets::Targets,
    throttle::Throttle,
};
use crate::{
    capture::{Clock, event::Pid, host},
    config::Target,
    control::{Answer, ServerStatus, Status},
    discover::{Discovery, Found},
    export::{Recorder, Tapper},
    loss::Losses,
    peer::{Answerer, Mesh},
    span::Trace,
};

/// How long the probes stay after the last target is turned off, for the requests in flight.
const GRACE: Duration = Duration::from_millis(600);
const IDLE_STEP: Duration = Duration::from_millis(100);

/// What the settings' manager asks of the loop.
pub enum Order {
    Apply(Vec<Target>, Sender<Result<(), String>>),
    Report(Sender<Status>),
    ListPeers(Sender<Answer>),
}

struct Agent {
    scanner: Scanner,
    searches: bool,
    servers: BTreeMap<Pid, Found>,
    /// Absent while no target is enabled.
    pipeline: Option<Pipeline>,
    targets: Targets,
    /// The operator's targets, and those of `--cluster` commands.
    configured: Vec<Target>,
    tapped: Vec<Tapped>,
    joining: Joining,
    throttle: Option<Throttle>,
    changed: Instant,
    events: u64,
    clock: Clock,
    losses: Arc<Losses>,
}

/// Called often once a server is traced, with the time left. Returns whether to go on.
type Observer<'a> = &'a mut dyn FnMut(Option<Duration>) -> Result<bool>;

/// What differs between the commands.
#[derive(Default)]
pub struct Plan<'a> {
    pub duration: Option<Duration>,
    pub orders: Option<Receiver<Order>>,
    pub answerer: Option<Answerer>,
    pub recorder: Option<Recorder>,
    pub observe: Option<Observer<'a>>,
    pub losses: Arc<Losses>,
}

/// Runs, and closes with a line on what was delivered and lost.
pub fn run_and_report(capture: Capture, targets: Vec<Target>, plan: Plan) -> Result<()> {
    let losses = plan.losses.clone();
    notices::stopped(run(capture, targets, plan)?, &losses);
    Ok(())
}

/// Returns how many spans were delivered.
pub fn run(capture: Capture, targets: Vec<Target>, plan: Plan) -> Result<u64> {
    let Plan { duration, orders, answerer, recorder, mut observe, losses } = plan;
    let stop = signals::flag(&[signals::SIGINT, signals::SIGTERM])?;
    let mesh = Mesh::start(&capture.peers, answerer, losses.clone())?;
    host::check_privileges()?;
    host::pid_namespace()?;
    let nothing_found = notices::nothing_found(&capture.selectors);
    let mut agent = Agent {
        searches: capture.selectors.searches(),
        scanner: Scanner::start(Discovery::new(capture.selectors, capture.domains)?),
        servers: BTreeMap::new(),
        pipeline: None,
        targets: Targets::new(losses.clone(), recorder),
        configured: Vec::new(),
        tapped: Vec::new(),
        throttle: capture.max_cpu.map(Throttle::new),
        joining: Joining::new(mesh, losses.clone(), Clock::new().now().kernel),
        changed: Instant::now(),
        events: 0,
        clock: Clock::new(),
        losses: losses.clone(),
    };
    agent.apply(targets)?;
    if agent.pipeline.is_none() {
        log::info!(
            "no target is enabled, so no probe is attached; try `borehole config set target endpoint=URL`"
        );
    }

    let (mut started, mut found_any, mut exhausted) = (None, false, false);
    let mut reporter = LossReporter::new();
    let left = |started: Option<Instant>| {
        Some(duration?.saturating_sub(started.map(|started| started.elapsed()).unwrap_or_default()))
    };
    while !(stop.load(Relaxed)
        || left(started) == Some(Duration::ZERO)
        || agent.targets.is_broken()
        || exhausted && agent.servers.is_empty())
    {
        while let Ok(news) = agent.scanner.news.try_recv() {
            match news {
                News::Found(found) => found_any |= agent.add(found),
                News::Scanned => {
                    started = Some(Instant::now());
                    if !found_any {
                        log::warn!("{nothing_found}; waiting for one to start");
                    }
                }
                News::Exhausted => exhausted = true,
            }
        }
        orders.iter().flat_map(Receiver::try_iter).for_each(|order| agent.follow(order));
        if let Some(observe) = observe.as_mut().filter(|_| found_any)
            && !observe(left(started))?
        {
            break;
        }
        agent.follow_taps(started.is_some());
        agent.step()?;
        reporter.report(agent.pipeline.as_mut(), &losses);
    }
    drop(orders);
    agent.detach("agent_stopped");
    agent.joining.finish(&mut agent.targets, agent.clock.now().kernel);
    let delivered = agent.targets.finish();
    ensure!(found_any || stop.load(Relaxed), "stopped without finding a server");
    Ok(delivered)
}

impl Agent {
    fn follow(&mut self, order: Order) {
        match order {
            Order::Apply(targets, done) => {
                _ = done.send(self.apply(targets).map_err(|error| error.to_string()))
            }
            Order::Report(reply) => _ = reply.send(self.status()),
            Order::ListPeers(reply) => {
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

    /// A new tap waits for the first scan, so that it can be told of the servers.
    fn follow_taps(&mut self, has_scanned: bool) {
        if self.tapped.extract_if(.., |tapped| tapped.has_ended()).count() > 0 {
            self.reapply().unwrap_or_else(|error| log::warn!("{error}"));
        }
        let mesh = self.joining.mesh.as_ref().filter(|_| has_scanned);
        for tap in mesh.map(Mesh::new_taps).unwrap_or_default() {
            let target = match taps::target_for(&tap.opening, &self.configured[0]) {
                Ok(target) => target,
                Err(error) => {
                    tap.refuse(error.0);
                    continue;
                }
            };
            log::info!("{} has begun to capture from this agent", tap.from.ip());
            let added = target.resource.clone();
            self.tapped.push(Tapped { target, is_over: tap.is_over.clone() });
            if let Err(error) = self.prepare(&self.all_targets(&self.configured)) {
                self.tapped.pop();
                tap.refuse(error.to_string());
                continue;
            }
            let named = |found: &Found| format!("{} (pid {})", found.server.name, found.server.pid);
            self.targets.tapper = Some(Tapper {
                as_recording: tap.opening.as_recording,
                added,
                servers: self.servers.values().map(named).collect(),
                losses: self.losses.clone(),
                send: Box::new(tap.into_sender()),
            });
            self.reapply().unwrap_or_else(|error| log::warn!("{error}"));
            self.targets.tapper = None;
        }
    }

    fn all_targets(&self, configured: &[Target]) -> Vec<Target> {
        let mut all: Vec<_> =
            configured.iter().chain(self.tapped.iter().map(|it| &it.target)).cloned().collect();
        if let Some(throttle) = &self.throttle {
            all.iter_mut().for_each(|target| throttle.hold_down(&mut target.selection));
        }
        all
    }

    fn reapply(&mut self) -> Result<()> {
        self.apply(self.configured.clone())
    }

    /// The kernel is made ready first, so that no trace is promised more than was captured.
    fn apply(&mut self, configured: Vec<Target>) -> Result<()> {
        let targets = self.all_targets(&configured);
        self.prepare(&targets)?;
        self.targets.change(targets, self.clock.now().kernel)?;
        (self.configured, self.changed) = (configured, Instant::now());
        Ok(())
    }

    fn prepare(&mut self, targets: &[Target]) -> Result<()> {
        let (needs, has_peers) = (self.targets.needs(Some(targets)), self.joining.mesh.is_some());
        match &mut self.pipeline {
            Some(pipeline) => pipeline.configure(needs, self.servers.values())?,
            None if targets.iter().any(|target| target.enabled) => {
                self.pipeline =
                    Some(Pipeline::start(needs, self.searches, has_peers, self.losses.clone())?)
            }
            None => {}
        }
        for found in std::mem::take(&mut self.servers).into_values() {
            self.add(found);
        }
        Ok(())
    }

    /// Returns whether the server is still there.
    fn add(&mut self, found: Found) -> bool {
        let pid = found.server.pid;
        let is_there = self
            .pipeline
            .as_mut()
            .is_none_or(|pipeline| pipeline.add(&found, self.servers.values()));
        self.throttle.iter_mut().for_each(Throttle::restart);
        if is_there {
            self.servers.insert(pid, found);
        } else {
            self.scanner.forget(pid);
        }
        is_there
    }

    fn step(&mut self) -> Result<()> {
        let Yield { traces, mut departed, started, events } = match &mut self.pipeline {
            Some(pipeline) => pipeline.step(),
            None => (std::thread::sleep(IDLE_STEP), Yield::default()).1,
        };
        self.events += events;
        self.send(traces);
        let asked = self.configured.iter().chain(self.tapped.iter().map(|it| &it.target));
        if self.throttle.as_mut().is_some_and(|throttle| throttle.adjust(asked)) {
            self.reapply()?;
        }
        // The kernel tells of traced processes only.
        let untraced = self.servers.iter().filter(|(pid, _)| !self.is_traced(**pid));
        departed.extend(untraced.filter(|(_, found)| !found.is_current()).map(|(pid, _)| *pid));
        for pid in departed {
            self.servers.remove(&pid);
            self.scanner.forget(pid);
        }
        self.scanner.look_at(started);
        let oldest_open = self.pipeline.as_ref().and_then(Pipeline::oldest_open);
        let oldest_open = oldest_open.into_iter().chain(self.joining.joiner.oldest_held()).min();
        if self.targets.tidy(oldest_open, self.clock.now().kernel)
            && let Some(pipeline) = &mut self.pipeline
        {
            pipeline.configure(self.targets.needs(None), self.servers.values())?;
        }
        if !self.targets.any_enabled()
            && self.changed.elapsed() >= GRACE
            && self.detach("target_disabled")
        {
            log::info!("no target is enabled, so the probes are detached");
        }
        Ok(())
    }

    fn send(&mut self, traces: Vec<Trace>) {
        let now = self.clock.now().kernel;
        self.joining.step(traces, self.pipeline.as_ref(), &mut self.targets, now);
    }

    fn is_traced(&self, pid: Pid) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.traces(pid))
    }

    /// Returns whether there was anything to detach.
    fn detach(&mut self, reason: &'static str) -> bool {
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
            pid: std::process::id(),
            probes_attached: self.pipeline.is_some(),
            settings_problem: None,
            servers: self.servers.iter().map(server).collect(),
            targets: self.targets.status(),
            peers: self.joining.mesh.iter().flat_map(Mesh::status).collect(),
            rate_ceiling: self.throttle.as_ref().and_then(Throttle::ceiling),
            held_bytes: self.joining.joiner.held_bytes() as u64,
            events: self.events,
            losses: self.losses.iter().map(|(name, count)| (name.into(), count)).collect(),
        }
    }
}
