//! Joins capture to assembly: servers go in, and finished traces come out.

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    assemble::Assembler,
    binary::BinaryError,
    capture::{CaptureError, Depth, Probes, Reader, event::Pid},
    discover::Found,
    loss::{Loss, Losses},
    span::Trace,
};

const TICK: Duration = Duration::from_millis(100);

pub struct Pipeline {
    probes: Probes,
    reader: Reader,
    assembler: Assembler,
    losses: Arc<Losses>,
    last_tick: Instant,
    skipped_runs: u64,
}

/// What one step brought.
#[derive(Default)]
pub struct Yield {
    pub traces: Vec<Trace>,
    pub departed: Vec<Pid>,
}

impl Pipeline {
    pub fn start(depth: Depth, losses: Arc<Losses>) -> Result<Self, CaptureError> {
        let (probes, reader) = Probes::load(depth)?;
        // The standard library seeds its hashers from the operating system.
        let assembler = Assembler::new(std::hash::RandomState::new().hash_one(0), losses.clone());
        Ok(Self { probes, reader, assembler, losses, last_tick: Instant::now(), skipped_runs: 0 })
    }

    pub fn is_idle(&self) -> bool {
        self.assembler.servers().next().is_none()
    }

    /// Starts tracing a server, and returns false if it has gone since it was found.
    pub fn add(&mut self, found: &Found) -> bool {
        let server = &found.server;
        let (name, pid) = (&server.name, server.pid);
        if let Err(BinaryError::Foreign) = &*server.program {
            log::warn!("cannot trace {name} (pid {pid}): {}", BinaryError::Foreign);
            return true;
        }
        let mut followed = Ok(());
        if let Some(runtime) = server.runtime() {
            followed = self.probes.follow_goroutines(pid, &found.executable, runtime.spawn_site);
        }
        let watched = self.probes.watch(pid, server.runtime(), server.has_named_code());
        if !found.is_current() {
            self.probes.forget(pid);
            return false;
        }
        if let Err(error) = watched {
            self.probes.forget(pid);
            log::warn!("cannot trace {name} (pid {pid}): {error}");
            return true;
        }
        let unreadable =
            server.go().and_then(|go| go.runtime.as_ref().err()).map(ToString::to_string);
        if let Some(cause) = unreadable.or(followed.err().map(|error| error.to_string())) {
            log::warn!(
                "the goroutines of {name} cannot be followed, so its file calls will not be under their requests: {cause}"
            );
        }
        self.assembler.add_server(server.clone());
        log::info!("tracing {name} (pid {pid})");
        true
    }

    /// Waits a little, and takes in what has happened.
    pub fn step(&mut self) -> Yield {
        self.reader.wait(TICK);
        let ticks = self.last_tick.elapsed() >= TICK;
        // Asked before the ring is drained, so that a server's last events are not missed.
        let departed = if ticks { self.probes.departed() } else { Vec::new() };
        let sweep = ticks && self.assembler.has_open_traces();
        let tick = self.reader.drain(sweep, &self.losses, |event| self.assembler.feed(event));
        if !ticks {
            return Yield::default();
        }
        self.last_tick = Instant::now();
        let mut traces = self.assembler.tick(&tick);
        for pid in &departed {
            self.probes.forget(*pid);
            traces.extend(self.assembler.remove_server(*pid, "server_exited", tick.now));
            log::info!("process {pid} has exited or restarted");
        }
        Yield { traces, departed }
    }

    /// Brings the loss counters up to date with one that is costly to read.
    pub fn count_skipped_runs(&mut self) {
        let total = self.probes.skipped_runs().max(self.skipped_runs);
        self.losses
            .add(Loss::ProbeSkipped, total - std::mem::replace(&mut self.skipped_runs, total));
    }

    /// Detaches every probe, and closes every trace.
    pub fn stop(mut self) -> Vec<Trace> {
        self.count_skipped_runs();
        let Self { probes, mut reader, mut assembler, losses, .. } = self;
        drop(probes);
        let tick = reader.drain(false, &losses, |event| assembler.feed(event));
        let mut traces = assembler.tick(&tick);
        for pid in assembler.servers().map(|server| server.pid).collect::<Vec<_>>() {
            traces.extend(assembler.remove_server(pid, "agent_stopped", tick.now));
        }
        traces
    }
}
