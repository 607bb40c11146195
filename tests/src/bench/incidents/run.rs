//! The course of one incident: the load starts, the recorders start, and the fault comes before
//! them or some seconds after. It lasts until they have stopped.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{
    agent::{self, Agent},
    clients::workload::{Clients, Logged, Workload},
    process::{Running, Signal},
};

/// The start of the names of the recordings that `--against` gets.
pub const BEFORE: &str = "before-";
/// The clients run for this long before any fault, to show what is normal.
const WARM_UP: Duration = Duration::from_secs(2);
/// A fault has had an effect if it makes the mean time this many times as long, or fails this share.
const EFFECT: (f64, f64) = (1.5, 0.01);

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// The flags of docs/incident.md.
    Manual,
    Production,
}

impl Shape {
    pub const ALL: [Self; 2] = [Self::Manual, Self::Production];

    pub fn name(self) -> &'static str {
        ["manual", "production"][self as usize]
    }

    fn flags(self) -> String {
        format!("--sample-rate {} --keep-slow 500ms --keep-errors", [0.1, 0.01][self as usize])
    }
}

/// The servers that are recorded.
pub trait Deployment {
    /// Where clients connect.
    fn addresses(&self) -> Vec<String>;

    /// For each server: a command to run its recorder through, and the flags that select it.
    fn recorders(&self, shape: Shape) -> Vec<(Vec<String>, String)>;
}

/// The time for which a fault is to last.
pub struct Window {
    is_over: AtomicBool,
    addresses: Vec<String>,
    seed: u64,
}

impl Window {
    pub fn is_open(&self) -> bool {
        !self.is_over.load(Relaxed)
    }

    /// Returns early if the window closes.
    pub fn sleep(&self, milliseconds: u64) {
        let start = Instant::now();
        while self.is_open() && start.elapsed() < Duration::from_millis(milliseconds) {
            sleep(Duration::from_millis(10));
        }
    }

    pub fn wait(&self) -> Result<()> {
        self.sleep(u64::MAX);
        Ok(())
    }

    pub fn repeat(&self, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        while self.is_open() {
            step()?;
        }
        Ok(())
    }

    /// Runs more clients, whose requests are not taken for the fault's effect.
    pub fn run_for(&self, milliseconds: u64, workload: &Workload) -> Result<()> {
        let clients = workload.start(&self.addresses, &mut fastrand::Rng::with_seed(self.seed));
        self.sleep(milliseconds);
        clients.stop().map(drop)
    }

    pub fn run(&self, workload: &Workload) -> Result<()> {
        self.run_for(u64::MAX, workload)
    }
}

pub struct Run {
    dir: PathBuf,
    random: fastrand::Rng,
    length: Duration,
    is_healthy: bool,
    /// The fault comes after the recorders have started.
    pub starts_late: bool,
    /// More clients, which run for as long as the fault. Their requests show its effect too.
    pub newcomers: Vec<Workload>,
    /// What the clients got from a healthy twin, for a fault that the server starts with.
    normal: Vec<Vec<Logged>>,
    pub parameters: Vec<String>,
    pub effect: String,
}

impl Run {
    pub(super) fn new(dir: &Path, seed: u64, seconds: u64, is_healthy: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            dir: dir.into(),
            starts_late: random.bool(),
            random,
            length: Duration::from_secs(seconds),
            is_healthy,
            newcomers: Vec::new(),
            normal: Vec::new(),
            parameters: Vec::new(),
            effect: String::new(),
        }
    }

    pub fn draw(&mut self, name: &str, range: RangeInclusive<u64>) -> u64 {
        let value = self.random.u64(range);
        self.parameters.push(format!("{name}={value}"));
        value
    }

    /// Small uploads and downloads, each at a rate from this range.
    pub fn everyday_load(&mut self, rates: RangeInclusive<u64>) -> Vec<Workload> {
        let uploads = Workload::new("PUT", "orders/", 4096).at(4, self.draw("puts", rates.clone()));
        vec![uploads, Workload::new("GET", "images/", 20_000).at(4, self.draw("gets", rates))]
    }

    fn start_recorders(&self, site: &impl Deployment, start: &str) -> Result<Vec<Agent>> {
        let mut agents = Vec::new();
        for shape in Shape::ALL {
            for (index, (wrapper, flags)) in site.recorders(shape).into_iter().enumerate() {
                let mut command =
                    agent::command(&wrapper, &format!("record {flags} {}", shape.flags()))?;
                let file = self.dir.join(format!("{start}{}-{index}.jsonl.gz", shape.name()));
                let agent = Running::start(command.arg("-o").arg(file))?;
                agents.push_mut(Agent(agent)).await_tracing(1)?;
            }
        }
        Ok(agents)
    }

    /// Makes the recordings that `--against` gets.
    pub fn record_before(&mut self, site: &impl Deployment, loads: &[Workload]) -> Result<()> {
        let _clients = self.start_clients(site, loads)?;
        let agents = self.start_recorders(site, BEFORE)?;
        sleep(self.length);
        stop(agents)
    }

    /// Runs the clients against a healthy twin of the server, to learn what is normal.
    pub fn try_on(&mut self, twin: &impl Deployment, loads: &[Workload]) -> Result<()> {
        let clients = self.start_clients(twin, loads)?;
        sleep(WARM_UP);
        self.normal = clients.into_iter().map(|it| it.stop()).collect::<Result<_>>()?;
        Ok(())
    }

    fn start_clients(
        &mut self,
        site: &impl Deployment,
        loads: &[Workload],
    ) -> Result<Vec<Clients>> {
        let addresses = site.addresses();
        let reads_objects = |load: &&Workload| load.method == "GET" && load.bytes > 0;
        for load in loads.iter().chain(&self.newcomers).filter(reads_objects) {
            load.store(&addresses[0])?;
        }
        Ok(loads.iter().map(|load| load.start(&addresses, &mut self.random)).collect())
    }

    /// `fault` has to return once its window has closed, and to leave the server able to answer.
    pub fn record(
        &mut self,
        site: &impl Deployment,
        loads: &[Workload],
        fault: impl FnOnce(&Window) -> Result<()> + Send,
    ) -> Result<()> {
        let mut clients = self.start_clients(site, loads)?;
        let delay = self.starts_late.then(|| self.draw("starts_at_percent", 20..=45));
        let (addresses, seed) = (site.addresses(), self.random.u64(..));
        let window = Window { is_over: false.into(), addresses, seed };
        sleep(WARM_UP);
        let early = delay.map(|_| self.start_recorders(site, "")).transpose()?;
        let calm = self.length * delay.unwrap_or(0) as u32 / 100;
        sleep(calm);
        let began = Instant::now();
        let newcomers = self.newcomers.iter();
        clients.extend(newcomers.map(|load| load.start(&window.addresses, &mut self.random)));
        scope(|scope| {
            let fault = scope.spawn(|| fault(&window));
            let agents = early.map_or_else(|| self.start_recorders(site, ""), Ok);
            let recorded = agents.inspect(|_| sleep(self.length - calm)).and_then(stop);
            window.is_over.store(true, Relaxed);
            fault.join().ok().context("the fault has panicked")?.and(recorded)
        })?;
        let logs = clients.into_iter().map(|it| it.stop()).collect::<Result<Vec<_>>>()?;
        self.judge_effect(&logs, began)
    }

    /// Each workload is compared with itself before the fault, and a newcomer with the first.
    fn judge_effect(&mut self, logs: &[Vec<Logged>], began: Instant) -> Result<()> {
        let figures = |log: &[Logged], is_during: bool| {
            let some = log.iter().filter(|it| (it.start + it.took >= began) == is_during);
            let count = some.clone().count() as f64;
            let failed = some.clone().filter(|it| !(200..300).contains(&it.status)).count();
            let time: f64 = some.map(|it| it.took.as_secs_f64() * 1e3).sum();
            (count > 0.0).then(|| (time / count, failed as f64 / count))
        };
        let change = |(index, log): (usize, &Vec<Logged>)| {
            let before = figures(self.normal.get(index).unwrap_or(log), false);
            Some((before.or(figures(&logs[0], false))?, figures(log, true)?))
        };
        let size = |(before, during): &((f64, f64), (f64, f64))| {
            (during.0 / before.0 / EFFECT.0).max((during.1 - before.1) / EFFECT.1)
        };
        let largest =
            logs.iter().enumerate().filter_map(change).max_by(|a, b| size(a).total_cmp(&size(b)));
        let Some(largest @ (before, during)) = largest else {
            ensure!(self.is_healthy, "the clients have logged nothing");
            return Ok(());
        };
        self.effect = format!(
            "mean {:.1} ms to {:.1} ms, failed {:.0}% to {:.0}%",
            before.0,
            during.0,
            before.1 * 100.0,
            during.1 * 100.0
        );
        ensure!(self.is_healthy || size(&largest) >= 1.0, "it had no effect: {}", self.effect);
        Ok(())
    }
}

/// A recorder whose server has exited has stopped by itself.
fn stop(mut agents: Vec<Agent>) -> Result<()> {
    agents.iter().try_for_each(|agent| agent.0.signal(Signal::INT))?;
    agents.iter_mut().try_for_each(|Agent(agent)| {
        ensure!(agent.wait()?.success(), "a recorder has failed:\n{}", agent.stderr());
        Ok(())
    })
}
