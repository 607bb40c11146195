//! The loop behind `run`, `proxy`, `record` and `watch`.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borehole_model::loss::Losses;
use borehole_probe::host;

use super::{
    agent::{Agent, DaemonCommand, Options},
    notices::{self, LossReporter},
    scanner::DiscoveryEvent,
};
use crate::{
    alerts::{Monitor, Notifier},
    config::Target,
    history::{HistorySink, HistoryTarget},
    peer::{Answerer, Mesh},
    signals,
    sinks::{FlightRecorder, Recorder},
};

/// Called often once a server is traced, with the time left. Returns whether to go on.
type Observer<'a> = &'a mut dyn FnMut(Option<Duration>) -> Result<bool>;

type Looker<'a> = &'a mut dyn FnMut(&mut Agent) -> Result<bool>;

/// What only `run` has.
pub struct Services {
    pub commands: Receiver<DaemonCommand>,
    pub answerer: Answerer,
    pub flights: Arc<FlightRecorder>,
    pub history: Arc<HistorySink>,
    pub monitor: Arc<Monitor>,
    pub notifier: Notifier,
}

/// What differs between the commands.
#[derive(Default)]
pub struct Plan<'a> {
    pub duration: Option<Duration>,
    pub services: Option<Services>,
    pub recorder: Option<Recorder>,
    /// Called before each step. Returns whether to go on.
    pub look: Option<Looker<'a>>,
    pub observe: Option<Observer<'a>>,
    pub losses: Arc<Losses>,
}

/// Runs, and closes with a line on what was delivered and lost.
pub fn run_and_report(options: Options, targets: Vec<Target>, plan: Plan) -> Result<()> {
    let losses = plan.losses.clone();
    notices::stopped(run(options, targets, plan)?, &losses);
    Ok(())
}

/// Returns how many spans were delivered.
pub fn run(options: Options, targets: Vec<Target>, plan: Plan) -> Result<u64> {
    let Plan { duration, services, recorder, mut look, mut observe, losses } = plan;
    let stop = match services {
        // `run` takes a hangup as the order to reload its settings.
        Some(_) => signals::flag(&[signals::SIGINT, signals::SIGTERM])?,
        None => signals::stop_or_hangup()?,
    };
    let answerer = services.as_ref().map(|services| services.answerer.clone());
    let mesh = Mesh::start(&options.peers, answerer, losses.clone())?;
    host::check_privileges()?;
    host::pid_namespace()?;
    let nothing_found = options.servers.nothing_found();
    let mut agent = Agent::new(options, mesh, recorder, losses.clone())?;
    let commands =
        services.map(|Services { commands, flights, history, monitor, notifier, .. }| {
            (agent.targets.flights, agent.targets.history) =
                (Some(flights), Some(HistoryTarget::new(history)));
            agent
                .monitor
                .insert(monitor)
                .clone()
                .start(agent.joining.mesh.as_ref().and_then(Mesh::client), notifier);
            commands
        });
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
        while let Ok(discovery_events) = agent.scanner.discovery_events.try_recv() {
            match discovery_events {
                DiscoveryEvent::Found(found) => found_any |= agent.add(found),
                DiscoveryEvent::Dropped(pid) => agent.let_go(pid),
                DiscoveryEvent::Scanned => {
                    started = Some(Instant::now());
                    if !found_any {
                        log::warn!("{nothing_found}; waiting for one to start");
                    }
                }
                DiscoveryEvent::Exhausted => exhausted = true,
            }
        }
        commands.iter().flat_map(Receiver::try_iter).for_each(|command| agent.follow(command));
        if let Some(observe) = observe.as_mut().filter(|_| found_any)
            && !observe(left(started))?
        {
            break;
        }
        if let Some(look) = look.as_mut().filter(|_| found_any)
            && !look(&mut agent)?
        {
            break;
        }
        agent.follow_taps(started.is_some());
        agent.targets.meters.beat(started.is_some());
        agent.step(left(started).unwrap_or(Duration::MAX))?;
        reporter.report(agent.pipeline.as_mut(), &losses);
    }
    drop(commands);
    let delivered = agent.finish();
    ensure!(found_any || stop.load(Relaxed), "stopped without finding a server");
    Ok(delivered)
}
