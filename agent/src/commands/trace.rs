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
    notices::{self, LossReporter},
    pipeline::Pipeline,
    scanner::{News, Scanner},
    signals,
    targets::Targets,
};
use crate::{
    capture::{Clock, event::Pid, host},
    config::Target,
    control::{ServerStatus, Status},
    discover::{Discovery, Found},
    export::Recorder,
    loss::Losses,
};

/// How long the probes stay after the last target is turned off, for the requests in flight.
const GRACE: Duration = Duration::from_millis(600);
const IDLE_STEP: Duration = Duration::from_millis(100);

/// What the settings' manager asks of the loop.
pub enum Order {
    Apply(Vec<Target>, Sender<Result<(), String>>),
    Report(Sender<Status>),
}

struct Agent {
    scanner: Scanner,
    searches: bool,
    servers: BTreeMap<Pid, Found>,
    /// Absent while no target is enabled.
    pipeline: Option<Pipeline>,
    targets: Targets,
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
    pub recorder: Option<Recorder>,
    pub observe: Option<Observer<'a>>,
    pub losses: Arc<Losses>,
}

/// Runs, and closes with a line on what was delivered and lost.
pub fn run_and_report(capture: Capture, targets: Vec<Target>, plan: Plan) -> Result<()> {
    let losses = plan.losses.clone();
    let delivered = run(capture, targets, plan)?;
    log::info!("stopped; {delivered} spans delivered; lost: {}", losses.in_words());
    Ok(())
}

/// Returns how many spans were delivered.
pub fn run(capture: Capture, targets: Vec<Target>, plan: Plan) -> Result<u64> {
    let Plan { duration, orders, recorder, mut observe, losses } = plan;
    let stop = signals::flag(&[signals::SIGINT, signals::SIGTERM])?;
    host::check_privileges()?;
    host::pid_namespace()?;
    let nothing_found = notices::nothing_found(&capture.selectors);
    let mut agent = Agent {
        searches: capture.selectors.searches(),
        scanner: Scanner::start(Discovery::new(capture.selectors, capture.domains)?),
        servers: BTreeMap::new(),
        pipeline: None,
        targets: Targets::new(losses.clone(), recorder),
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
        agent.step()?;
        reporter.report(agent.pipeline.as_mut(), &losses);
    }
    drop(orders);
    agent.detach("agent_stopped");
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
        }
    }

    /// The kernel is made ready first, so that no trace is promised more than was captured.
    fn apply(&mut self, targets: Vec<Target>) -> Result<()> {
        let needs = self.targets.needs(Some(&targets));
        match &mut self.pipeline {
            Some(pipeline) => pipeline.configure(needs, self.servers.values())?,
            None if targets.iter().any(|target| target.enabled) => {
                self.pipeline = Some(Pipeline::start(needs, self.searches, self.losses.clone())?)
            }
            None => {}
        }
        targets
            .iter()
            .filter(|target| target.enabled)
            .for_each(|target| notices::warn_of_silent_types(target.selection.types));
        self.targets.change(targets, self.clock.now().kernel)?;
        self.changed = Instant::now();
        for found in std::mem::take(&mut self.servers).into_values() {
            self.add(found);
        }
        Ok(())
    }

    /// Returns whether the server is still there.
    fn add(&mut self, found: Found) -> bool {
        let pid = found.server.pid;
        let is_there = self.pipeline.as_mut().is_none_or(|pipeline| pipeline.add(&found));
        if is_there {
            self.servers.insert(pid, found);
        } else {
            self.scanner.forget(pid);
        }
        is_there
    }

    fn step(&mut self) -> Result<()> {
        let (mut departed, mut started) = (Vec::new(), Vec::new());
        match &mut self.pipeline {
            Some(pipeline) => {
                let step = pipeline.step();
                self.events += step.events;
                self.targets.send(&step.traces);
                (departed, started) = (step.departed, step.started);
            }
            None => std::thread::sleep(IDLE_STEP),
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

    fn is_traced(&self, pid: Pid) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.traces(pid))
    }

    /// Returns whether there was anything to detach.
    fn detach(&mut self, reason: &'static str) -> bool {
        self.pipeline.take().map(|pipeline| self.targets.send(&pipeline.stop(reason))).is_some()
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
            events: self.events,
            losses: self.losses.iter().map(|(name, count)| (name.into(), count)).collect(),
        }
    }
}
