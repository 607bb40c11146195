//! Keeps a running agent's settings current: takes live changes, watches the files, and undoes
//! what has expired. It has its own thread, because its files may be on the disk that is sick.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borehole_probe::capture::waker;

use super::agent::DaemonCommand;
use crate::{
    config::{ConfigError, Entry, Files, Live, Settings, Sources},
    control::{Answer, Listener, Request, Status},
    signals,
    sinks::FlightRecorder,
};

/// Between looks at the files, and after one that found them changed. Together they are under a second.
const POLL_PERIOD: Duration = Duration::from_millis(600);
const SETTLING: Duration = Duration::from_millis(200);
/// The directory may be on the drive that is sick, and `config` waits behind a dump.
const DUMP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Manager {
    sources: Sources,
    /// Where live changes are kept.
    state: Option<PathBuf>,
    files: Files,
    live: Live,
    pub settings: Settings,
    /// The files as they were at the last look, and as they were last tried.
    last_seen: Result<Files, String>,
    last_tried: Result<Files, String>,
    problem: Option<String>,
    hangup: Arc<AtomicBool>,
    flights: Arc<FlightRecorder>,
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64)
}

impl Manager {
    pub fn new(
        mut sources: Sources,
        state: Option<PathBuf>,
        flights: Arc<FlightRecorder>,
    ) -> anyhow::Result<Self> {
        let hangup = signals::flag(&[signals::SIGHUP])?;
        let files = sources.read_files()?;
        let live = state.as_deref().map(Live::load).transpose()?.unwrap_or_default().at(now());
        let resolve = |sources: &mut Sources, live: &Live| {
            sources.place_flags(&files, live)?;
            sources.resolve(&files, live)
        };
        let mut untouched = sources.clone();
        let settings = resolve(&mut sources, &live).map_err(|error| match &state {
            Some(state) if resolve(&mut untouched, &Live::default()).is_ok() => ConfigError(
                format!("{error}; move {} away to start without the live changes", state.display()),
            ),
            _ => error,
        })?;
        if live != Live::default() {
            log::info!(
                "live changes from an earlier run are in force; `borehole config get` shows them"
            );
        }
        let (last_seen, last_tried) = (Ok(files.clone()), Ok(files.clone()));
        Ok(Self {
            sources,
            state,
            files,
            live,
            settings,
            last_seen,
            last_tried,
            problem: None,
            hangup,
            flights,
        })
    }

    pub fn set_history_key(&mut self, key: String) -> Result<(), ConfigError> {
        self.sources.history_key = Some(key);
        self.sources.resolve(&self.files, &self.live).map(|settings| self.settings = settings)
    }

    /// Returns the orders that the capture loop is to follow, and the way for peers to ask.
    pub fn start(
        mut self,
        listener: Option<&Listener>,
    ) -> std::io::Result<(Receiver<DaemonCommand>, impl Fn(Request) -> Answer + use<>)> {
        let (commands, followed) = mpsc::channel();
        let (forward, requests) = mpsc::channel::<(Request, Sender<Answer>)>();
        let own = forward.clone();
        let answer = move |request| {
            round_trip(&forward, |reply| (request, reply))
                .unwrap_or_else(|| Answer::Refused(STOPPING.into()))
        };
        let taps = commands.clone();
        let open = move |tap| {
            let _ = taps.send(DaemonCommand::Capture(tap));
            waker::wake();
        };
        listener.map(|listener| listener.serve(answer.clone(), open)).transpose()?;
        std::thread::spawn(move || {
            let _keeps_the_channel_open = own;
            loop {
                let is_changing = self.last_seen != self.last_tried;
                match requests.recv_timeout(if is_changing { SETTLING } else { POLL_PERIOD }) {
                    Ok((request, reply)) => {
                        _ = reply.send(
                            self.answer(request, &commands)
                                .unwrap_or_else(|error| Answer::Refused(error.0)),
                        )
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                self.expire(&commands);
                self.watch_files(&commands);
            }
        });
        Ok((followed, answer))
    }

    fn answer(
        &mut self,
        request: Request,
        commands: &Sender<DaemonCommand>,
    ) -> Result<Answer, ConfigError> {
        let mut live = self.live.at(now());
        let summary = match request {
            Request::Get => return Ok(Answer::Settings(self.settings.shown.clone())),
            Request::Status => {
                let status = round_trip(commands, DaemonCommand::Report)
                    .ok_or_else(|| ConfigError(STOPPING.into()))?;
                let status = Status { settings_problem: self.problem.clone(), ..status };
                return Ok(Answer::Status(status.into()));
            }
            Request::Capture(_) => {
                return Err(ConfigError("a capture needs a connection of its own".into()));
            }
            Request::Dump => return Ok(dump(&self.flights)),
            Request::Peers => {
                return round_trip(commands, DaemonCommand::ListPeers)
                    .ok_or_else(|| ConfigError(STOPPING.into()));
            }
            Request::Set { scope, pairs, lasting } => {
                let entries: Vec<_> = pairs
                    .iter()
                    .map(|pair| Entry::typed(&scope, pair, "config set"))
                    .collect::<Result<_, _>>()?;
                let keys: Vec<_> = entries.iter().map(|entry| entry.key.name()).collect();
                let until = lasting.map(|lasting| now().saturating_add(lasting.as_millis() as u64));
                entries.into_iter().for_each(|entry| live.set(entry, until));
                format!("changed {} of {scope}", keys.join(", "))
            }
            Request::Reset { scope, keys } => {
                live.reset(scope.as_ref(), &keys);
                "reset live changes".into()
            }
        };
        self.adopt(self.files.clone(), live, commands)?;
        log::info!("{summary}");
        Ok(Answer::Changed { warning: self.save() })
    }

    /// Puts these in force, unless they are invalid now or will be once a change has expired.
    fn adopt(
        &mut self,
        files: Files,
        live: Live,
        commands: &Sender<DaemonCommand>,
    ) -> Result<(), ConfigError> {
        let settings = self.sources.resolve(&files, &live)?;
        for deadline in live.deadlines().collect::<std::collections::BTreeSet<_>>() {
            self.sources
                .resolve(&files, &live.at(deadline))
                .map_err(|error| ConfigError(format!("once a temporary change ends: {error}")))?;
        }
        let applied =
            round_trip(commands, |done| DaemonCommand::Apply(settings.targets.clone(), done));
        applied.unwrap_or(Err(STOPPING.into())).map_err(ConfigError)?;
        (self.files, self.live, self.settings) = (files, live, settings);
        Ok(())
    }

    /// A full disk must not stop an operator from turning tracing up, so this only warns.
    fn save(&self) -> Option<String> {
        let state = self.state.as_ref()?;
        let error = self.live.save(state).err()?;
        let warning = format!(
            "the change is in force, but will not survive a restart: cannot write {} ({error})",
            state.display()
        );
        log::warn!("{warning}");
        Some(warning)
    }

    fn expire(&mut self, commands: &Sender<DaemonCommand>) {
        let live = self.live.at(now());
        if live == self.live {
            return;
        }
        match self.adopt(self.files.clone(), live.clone(), commands) {
            Ok(()) => log::info!("a temporary change has ended"),
            Err(error) => self.note_problem(error.0),
        }
        self.live = live;
        self.save();
    }

    fn watch_files(&mut self, commands: &Sender<DaemonCommand>) {
        let asked = self.hangup.swap(false, Relaxed);
        let seen = self.sources.read_files().map_err(|error| error.0);
        // A file that differs from one look to the next may be half written.
        let settled = std::mem::replace(&mut self.last_seen, seen.clone()) == seen;
        if !asked && (!settled || seen == self.last_tried) {
            return;
        }
        self.last_tried = seen.clone();
        match seen.and_then(|files| {
            self.adopt(files, self.live.clone(), commands).map_err(|error| error.0)
        }) {
            Ok(()) => {
                self.problem = None;
                log::info!("reloaded the settings");
            }
            Err(problem) => self.note_problem(problem),
        }
    }

    fn note_problem(&mut self, problem: String) {
        log::warn!("keeping the old settings: {problem}");
        self.problem = Some(problem);
    }
}

const STOPPING: &str = "the agent is stopping";

/// Sends a message that carries a way to reply, and waits for the reply.
fn round_trip<M, R>(to: &Sender<M>, message: impl FnOnce(Sender<R>) -> M) -> Option<R> {
    let (reply, replied) = mpsc::channel();
    to.send(message(reply)).ok()?;
    waker::wake();
    replied.recv().ok()
}

fn dump(flights: &Arc<FlightRecorder>) -> Answer {
    // So that dumps which hang cannot pile up.
    static HUNG: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let ((done, outcome), flights) = (mpsc::channel(), flights.clone());
    std::thread::spawn(move || {
        let turn = HUNG
            .try_lock()
            .map_err(|_| "an earlier dump still hangs; check the drive of --flight-dir".into());
        done.send(turn.and_then(|_turn| flights.dump()))
    });
    let late = |_| Err("the file is still being written; check the drive of --flight-dir".into());
    outcome
        .recv_timeout(DUMP_TIMEOUT)
        .unwrap_or_else(late)
        .map_or_else(Answer::Refused, Answer::Dumped)
}
