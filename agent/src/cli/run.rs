//! `run`: puts the long-lived agent together.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use borehole_engine::tier::SlotPeriod;
use borehole_history::History;
use borehole_model::loss::Losses;

use super::{
    alert_flags::AlertFlags,
    arguments::{Capture, Export},
    flight,
    history_flags::HistoryFlags,
};
use crate::{
    alerts::{Monitor, Notifier},
    config::{ConfigError, Sources},
    control::{self, Answer, Listener, Request},
    daemon::{
        agent::Options,
        manager::Manager,
        trace::{self, Plan, Services},
    },
    history::HistorySink,
    peer::Answers,
    query::{Query, Reply},
    signals,
};

const DEFAULT_STATE: &str = "/var/lib/borehole/live.json";

#[derive(clap::Args)]
#[group(id = "run")]
pub struct Arguments {
    /// Listen for the other commands on this Unix socket [default: /run/borehole/control.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Keep live changes in this file [default: /var/lib/borehole/live.json, or beside --control]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    #[command(flatten)]
    pub capture: Capture,
    #[command(flatten)]
    export: Export,
    #[command(flatten)]
    history: HistoryFlags,
    #[command(flatten)]
    alerts: AlertFlags,
    #[command(flatten)]
    flights: flight::Options,
}

/// Where an agent with this `--control` keeps its live changes, unless it is told otherwise.
pub fn usual_state(control: Option<&Path>) -> PathBuf {
    control.map_or(DEFAULT_STATE.into(), |path| path.with_added_extension("state"))
}

struct ForPeers<Control> {
    control: Control,
    history: Arc<HistorySink>,
    monitor: Arc<Monitor>,
}

impl<Control: Fn(Request) -> Answer + Send + Sync> Answers for ForPeers<Control> {
    fn control(&self, request: Request) -> Answer {
        (self.control)(request)
    }

    fn query(&self, query: Query, send: &mut dyn FnMut(Reply) -> bool) -> Result<(), String> {
        if !self.history.is_on() {
            return Err("its history is off".into());
        }
        let mut replies = match query.reads_disk() {
            true => {
                let history = History::open(&self.history.disk.dir).map_err(|it| it.to_string())?;
                query.answer(&history).map_err(|error| error.to_string())?
            }
            false => Box::new(self.monitor.answer(&query).into_iter()),
        };
        replies.all(send);
        Ok(())
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { control, state, capture, export, history, alerts, flights } = arguments;
    let flags =
        capture.entries().into_iter().chain(flights.entry()).chain(history.entry()).collect();
    let sources = Sources { has_history: true, ..super::sources(flags, &export)? };
    borehole_probe::host::check_privileges()?;
    // Caught, so that a limit on file size is a failed write like any other.
    signals::flag(&[signals::SIGXFSZ])?;
    let listener = match &control {
        Some(path) => Some(Listener::bind(path)?),
        // An agent that was given no socket is still of use without one.
        None => Listener::bind(control::DEFAULT_PATH.as_ref())
            .inspect_err(|error| {
                log::warn!("`config` and `status` cannot reach this agent: {error}")
            })
            .ok(),
    };
    let (losses, usual_state) = (Arc::<Losses>::default(), usual_state(control.as_deref()));
    let beside = state.clone().unwrap_or_else(|| usual_state.clone());
    let state = state.or(listener.as_ref().map(|_| usual_state));
    let flights = flights.recorder(&beside, losses.clone())?;
    let mut manager = Manager::new(sources, state, flights.clone())?;

    let is_on = manager.settings.targets.iter().any(|target| target.history.is_some());
    let receivers = alerts.receivers();
    if !(is_on || receivers.alertmanagers.is_empty() && receivers.webhooks.is_empty()) {
        const OFF: &str = "--alertmanager and --webhook have no effect, because findings come from the history, which is off; turn it on";
        return Err(ConfigError(OFF.into()).into());
    }
    let slot_period = capture.slot_period.unwrap_or(SlotPeriod::ALWAYS_ON);
    let options = Options { slot_period, ..capture.options() };
    let (history, own_key) = history.open(&beside, is_on, losses.clone())?;
    let of_cluster =
        (!options.peers.is_empty()).then(|| options.peers.read_secret()).transpose()?;
    let key = of_cluster.map(|secret| const_hex::encode(secret.history_key())).or(own_key);
    key.map(|key| manager.set_history_key(key)).transpose()?;

    let (targets, monitor) = (manager.settings.targets.clone(), Monitor::new(history.clone()));
    let (commands, control) = manager.start(listener.as_ref())?;
    let answerer =
        Arc::new(ForPeers { control, history: history.clone(), monitor: monitor.clone() });
    let notifier = Notifier::start(receivers, losses.clone())?;
    let services = Some(Services { commands, answerer, flights, history, monitor, notifier });
    trace::run_and_report(options, targets, Plan { services, losses, ..Plan::default() })
}
