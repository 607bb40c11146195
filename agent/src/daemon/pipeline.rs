//! Joins capture to assembly: servers go in, and finished traces come out.

use std::{
    cell::RefCell,
    hash::BuildHasher,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_common::policy::Policy;
use borehole_engine::{
    assemble::{Assembler, PreFilter},
    join::Reach,
    sample::depth_for,
    tier::{Announcement, Peers},
};
use borehole_model::{
    event::{Pid, Tick},
    hop::Hop,
    loss::{Loss, Losses},
    server::Server,
    span::{Incomplete, Trace},
    stats::CpuSamples,
    time::{KernelTime, Moment},
    trace_type::{Depth, TraceType, TypeSet},
};
use borehole_probe::{
    binary::{BinaryError, Purpose},
    capture::{Coverage, DriveChoice, DriveTime, Probes},
    discover::{Blocked, BlockedThreadScanner, DeviceTopology, Found, UnreadScanner},
    error::CaptureError,
};
use borehole_protocol::products::STORAGE_PATH;

use super::{
    deep_tier::{self, DeepTier},
    hung_calls::HungCalls,
    intake::Intake,
};
use crate::top::InFlight;

pub const TICK: Duration = Duration::from_millis(100);
/// Events wait in the ring for this long while nothing is open. Their traces would linger for most of it.
pub const IDLE_TICK: Duration = Duration::from_millis(800);
/// Steps are short for this long after a program has started, since it may be a server. They also
/// are after the kernel was told how to copy a connection, since that may have to be undone.
const ALERT: Duration = Duration::from_millis(500);
const ATTACH_RETRY_PERIOD: Duration = Duration::from_secs(1);
/// How often the servers' threads are looked at, for an agent and for a `top` with its own probes.
const THREAD_SCAN_PERIODS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(400)];

/// What the targets need to be captured.
pub struct CaptureSpec {
    pub types: TypeSet,
    pub policy: Policy,
    pub pre_filter: PreFilter,
    /// In rising order.
    pub stuck_after: Vec<Duration>,
    pub has_flight_recorder: bool,
    /// Some target writes a recording, which has statistics.
    pub has_stats: bool,
    /// Some target is a `top`'s.
    pub shows_in_flight: bool,
}

impl CaptureSpec {
    fn depth(&self) -> Depth {
        depth_for(self.types)
    }

    fn coverage(&self, drives: &DriveChoice) -> Coverage {
        // Timing the drives needs file calls, but not their requests.
        let of_metrics = if self.policy.times_drives == 0 { Depth::Sockets } else { Depth::Files };
        let (depth, waits) = (self.depth().max(of_metrics), self.types.contains(TraceType::Wait));
        Coverage {
            depth,
            waits,
            network: self.types.contains(TraceType::Network),
            drive_users: waits && depth == Depth::Drives && !drives.is_off(),
            cpu_samples: waits && self.has_stats,
        }
    }

    /// `joins` says that the server is a node of a cluster whose traces are joined.
    fn wants(&self, purpose: Purpose, joins: bool) -> bool {
        use TraceType::{Disk, Object, Os, S3, Storage};
        match purpose {
            Purpose::Tls | Purpose::TlsCalls | Purpose::Rustls | Purpose::Closes => true,
            Purpose::Goroutines | Purpose::Streams | Purpose::Tokio(_) => {
                self.depth() >= Depth::Files
            }
            Purpose::Grid | Purpose::Grpc | Purpose::Requests if joins => {
                self.depth() >= Depth::Files
            }
            Purpose::Grid | Purpose::Grpc => self.types.contains(TraceType::Internal),
            // An outgoing request has the type of the work that sent it.
            Purpose::Requests => {
                self.depth() >= Depth::Files
                    && self.types.iter().any(|it| !matches!(it, S3 | Object | Storage | Os | Disk))
            }
            Purpose::Scheduler | Purpose::Pauses => self.types.contains(TraceType::Wait),
            Purpose::RocksDb => self.types.contains(TraceType::Rpc) && self.depth() >= Depth::Files,
            Purpose::Layer(layer) => layer.types().any(|it| self.types.contains(it)),
        }
    }
}

pub struct Pipeline {
    needs: CaptureSpec,
    has_peers: bool,
    drives: DriveChoice,
    topology: Rc<RefCell<DeviceTopology>>,
    /// Runs only while its findings are wanted.
    unread_scanner: Option<UnreadScanner>,
    hung_calls: HungCalls,
    blocked_threads: Option<BlockedThreadScanner>,
    reach: Reach,
    probes: Probes,
    intake: Intake,
    pub deep_tier: DeepTier,
    losses: Arc<Losses>,
    last_tick: Instant,
    last_change: Instant,
    /// When to try again, while some uprobes have been held back.
    next_attach: Option<Instant>,
    skipped_runs: u64,
}

/// What one step brought.
#[derive(Default)]
pub struct PollResult {
    pub traces: Option<Box<dyn Iterator<Item = Trace>>>,
    pub departed: Vec<Pid>,
    /// Processes that have started a program.
    pub started: Vec<Pid>,
    pub events: u64,
}

impl Pipeline {
    pub fn start(
        needs: CaptureSpec,
        searches: bool,
        has_peers: bool,
        drives: DriveChoice,
        deep_tier: deep_tier::Options,
        losses: Arc<Losses>,
    ) -> Result<Self, CaptureError> {
        let (mut probes, reader) = Probes::load(needs.coverage(&drives), searches)?;
        probes.set_policy(needs.policy)?;
        // The standard library seeds its hashers from the operating system.
        let assembler = Assembler::new(std::hash::RandomState::new().hash_one(0), losses.clone());
        let deep_tier = DeepTier::new(deep_tier, reader.now().kernel, losses.clone());
        Ok(Self {
            needs,
            has_peers,
            drives,
            topology: Rc::default(),
            unread_scanner: None,
            hung_calls: HungCalls::default(),
            blocked_threads: None,
            reach: Reach::Nobody,
            probes,
            intake: Intake {
                reader,
                assembler,
                counted_disks: None,
                events: 0,
                losses: losses.clone(),
            },
            deep_tier,
            losses,
            last_tick: Instant::now(),
            last_change: Instant::now(),
            next_attach: None,
            skipped_runs: 0,
        })
    }

    pub fn configure<'a>(
        &mut self,
        needs: CaptureSpec,
        servers: impl Iterator<Item = &'a Found>,
    ) -> Result<(), CaptureError> {
        let before = std::mem::replace(&mut self.needs, needs);
        let probed = |needs: &CaptureSpec| (needs.types, needs.coverage(&self.drives));
        self.update(probed(&before) != probed(&self.needs), servers)?;
        self.deep_tier.follow_change(&mut self.probes, &mut self.intake);
        Ok(())
    }

    /// Attaches the uprobes that were held back, once they can no longer block the host.
    pub fn retry_attach<'a>(
        &mut self,
        servers: impl Iterator<Item = &'a Found>,
    ) -> Result<(), CaptureError> {
        if self.next_attach.take_if(|due| Instant::now() >= *due).is_none() {
            return Ok(());
        }
        if self.probes.would_block_forks() {
            self.next_attach = Some(Instant::now() + ATTACH_RETRY_PERIOD);
            return Ok(());
        }
        log::info!("the uprobes that were held back are attached now");
        self.update(true, servers)
    }

    pub fn reach(&self) -> Reach {
        self.reach
    }

    /// Follows a change of the needs, or of the servers.
    fn update<'a>(
        &mut self,
        probes_differ: bool,
        servers: impl Iterator<Item = &'a Found>,
    ) -> Result<(), CaptureError> {
        let has_hops = |server: &&Arc<Server>| match server.speaks_rpc {
            true => self.needs.types.contains(TraceType::Rpc),
            false => server.has_probed_calls() && self.needs.depth() >= Depth::Files,
        };
        // A server with gRPC can call itself.
        let ends = |server: &Arc<Server>| 1 + usize::from(server.has_grpc);
        let reach = match self.intake.assembler.servers().filter(has_hops).map(ends).sum::<usize>()
        {
            1.. if self.has_peers => Reach::Peers,
            2.. => Reach::ThisNode,
            // The last subtraces of a server that has gone are still to be joined.
            _ if !probes_differ => self.reach,
            _ => Reach::Nobody,
        };
        let hop_path = if reach == Reach::Nobody { 0 } else { u64::from_le_bytes(STORAGE_PATH) };
        self.probes.set_policy(Policy { hop_path, ..self.needs.policy })?;
        self.intake
            .assembler
            .set_pre_filter(PreFilter { hops: hop_path != 0, ..self.needs.pre_filter });
        let coverage = self.needs.coverage(&self.drives);
        self.intake.counted_disks = coverage.drive_users.then(|| self.drives.clone());
        self.deep_tier.set_needs(self.needs.policy, coverage.is_deep());
        self.deep_tier.has_flight_recorder = self.needs.has_flight_recorder;
        if std::mem::replace(&mut self.reach, reach) != reach || probes_differ {
            self.probes.cover(coverage)?;
            // One that has just left must not be put back.
            let departed = self.probes.departed();
            for found in servers.filter(|found| !departed.contains(&found.server.pid)) {
                if self.traces(found.server.pid) {
                    self.attach(found);
                }
            }
        }
        Ok(())
    }

    pub fn traces(&self, pid: Pid) -> bool {
        self.intake.assembler.servers().any(|server| server.pid == pid)
    }

    pub fn oldest_open(&self) -> Option<KernelTime> {
        self.intake.assembler.oldest_open()
    }

    pub fn open_hops(&self, before: KernelTime) -> impl Iterator<Item = Hop> {
        self.intake.assembler.open_hops(before)
    }

    /// Starts tracing a server, and returns false if it has gone since it was found.
    pub fn add<'a>(&mut self, found: &Found, others: impl Iterator<Item = &'a Found>) -> bool {
        let server = &found.server;
        if self.traces(server.pid) {
            // It may have loaded a library since.
            if !self.probes.departed().contains(&server.pid) {
                self.attach(found);
            }
            return true;
        }
        self.intake.assembler.add_server(server.clone());
        if let Err(error) = self.update(false, others) {
            log::warn!("traces may not be joined across processes: {error}");
        }
        if self.attach(found) {
            self.topology.borrow_mut().add(server.pid, |pid| self.traces(pid));
            log::info!("tracing {} (pid {})", server.name, server.pid);
            return true;
        }
        self.remove(server.pid, Incomplete::ServerExited, Default::default());
        found.is_current()
    }

    /// Stops tracing a server, and closes its traces. Unanswered requests are marked with `reason`.
    pub fn remove(&mut self, pid: Pid, reason: Incomplete, now: Moment) -> Vec<Trace> {
        self.probes.forget(pid);
        self.intake.reader.drive_users.forget(pid);
        self.intake.assembler.remove_server(pid, reason, now)
    }

    /// Returns whether the kernel now reports the server.
    fn attach(&mut self, found: &Found) -> bool {
        let server = &found.server;
        let (name, pid) = (&server.name, server.pid);
        if let Err(BinaryError::Foreign) = &*found.program.analysis {
            log::warn!("cannot trace {name} (pid {pid}): {}", BinaryError::Foreign);
            return false;
        }
        // Watched first, so that none of a starting server's work is missed while probes go in.
        let reads_rpc = server.speaks_rpc && self.needs.types.contains(TraceType::Rpc);
        if reads_rpc {
            self.intake.reader.hurry();
        }
        let watched = self.probes.watch(found, reads_rpc);
        self.deep_tier.follow_change(&mut self.probes, &mut self.intake);
        let (mut refusal, mut reads_tls) = (None, false);
        let mut sets: Vec<_> = found.probes().filter(|_| watched.is_ok()).collect();
        sets.sort_by_key(|(.., set)| set.purpose != Purpose::Goroutines);
        for (number, file, set) in sets {
            let joins = self.reach != Reach::Nobody && server.has_probed_calls();
            let can_be_read = !set.purpose.needs_goroutines() || server.has_goroutines;
            if !(self.needs.wants(set.purpose, joins)
                && can_be_read
                && self.probes.suits(found, set.purpose))
            {
                self.probes.detach(pid, number);
                continue;
            }
            match self.probes.attach(pid, number, file, set) {
                Ok(()) => reads_tls |= set.purpose.reads_tls(),
                Err(CaptureError::CodeChanged) => {
                    log::debug!("the code of {name} (pid {pid}) has changed; it is analysed again");
                    found.mark_stale();
                    break;
                }
                Err(error) => {
                    if matches!(error, CaptureError::WouldBlockForks) {
                        self.next_attach = Some(Instant::now());
                    }
                    refusal = refusal.or(Some(error));
                }
            }
        }
        self.intake.assembler.set_reads(pid, reads_tls, reads_rpc);
        self.intake.assembler.set_waits(pid, self.needs.types.contains(TraceType::Wait));
        // Checked last: had it gone before it was watched, the kernel would never drop its pid.
        if !found.is_current() {
            self.probes.unwatch(pid);
            return false;
        }
        match (&watched, found.program.go_problem(), refusal) {
            (Err(error), ..) => log::warn!("cannot trace {name} (pid {pid}): {error}"),
            (_, Some(cause), _) => log::warn!(
                "the goroutines of {name} cannot be followed, so its file calls will not be under their requests: {cause}"
            ),
            (.., Some(error)) => log::warn!(
                "some spans of {name} will be missing, or without their request: {error}"
            ),
            _ => {}
        }
        watched.is_ok()
    }

    fn pause(&self) -> Duration {
        let reads_rpc = self.needs.types.contains(TraceType::Rpc)
            && self.intake.assembler.servers().any(|server| server.speaks_rpc);
        let is_busy = self.intake.assembler.has_open_traces() || self.deep_tier.uses_slots();
        match self.last_change.elapsed() < ALERT {
            true => TICK / 10,
            false if is_busy || reads_rpc || self.reach != Reach::Nobody => {
                TICK.saturating_sub(self.last_tick.elapsed())
            }
            false => IDLE_TICK,
        }
    }

    pub fn uses_slots(&self) -> bool {
        self.deep_tier.uses_slots()
    }

    /// Switches the deep tier if that is due. Takes the peers' announcements, and returns its own.
    pub fn schedule(&mut self, peers: Peers) -> Option<Announcement> {
        let is_joined = self.reach == Reach::Peers;
        self.deep_tier.peers = if is_joined { peers } else { Peers::default() };
        self.deep_tier.step(&mut self.probes, &mut self.intake);
        is_joined.then_some(self.deep_tier.announcement)
    }

    /// Waits for no more than `longest`, and takes in what has happened. `count` gets the requests
    /// that only the metrics want.
    pub fn step(&mut self, longest: Duration, count: &mut dyn FnMut(&Trace)) -> PollResult {
        let until_switch = self.deep_tier.pause(self.intake.reader.now().kernel);
        self.intake.reader.wait(self.pause().min(longest).min(until_switch));
        let started = self.intake.reader.started();
        if !started.is_empty() {
            self.last_change = Instant::now();
        }
        let ticks = self.last_tick.elapsed() >= TICK || started.iter().any(|pid| self.traces(*pid));
        // Asked before the ring is drained, so that a server's last events are not missed.
        let departed = if ticks { self.probes.departed() } else { Vec::new() };
        let sweep =
            ticks && self.intake.assembler.has_open_traces() && self.needs.depth() >= Depth::Files;
        let tick = self.intake.drain_counting(sweep, Some(count));
        let events = std::mem::take(&mut self.intake.events);
        for (connection, is_whole) in self.intake.assembler.changed_copies() {
            self.probes.set_copied_whole(connection, is_whole);
            if !is_whole {
                self.last_change = Instant::now();
            }
        }
        if !ticks {
            return PollResult { events, started, ..PollResult::default() };
        }
        self.last_tick = Instant::now();
        if let Some(slow) = self.needs.pre_filter.slow {
            self.intake.assembler.fetch_totals(slow, tick.now.kernel, |sampling| {
                self.intake.reader.totals(sampling)
            });
        }
        for load in self.intake.reader.drive_users.take(tick.now.kernel) {
            self.intake.assembler.drive_load(load);
        }
        self.scan_unread_sockets();
        self.scan_hung_calls(&tick);
        let stuck = self.intake.assembler.stuck(&tick, &self.needs.stuck_after);
        let (due, mut last) = (self.intake.assembler.tick(&tick), Vec::new());
        for pid in &departed {
            last.extend(self.remove(*pid, Incomplete::ServerExited, tick.now));
            log::info!("process {pid} has exited or restarted");
        }
        let topology = self.topology.clone();
        let traces = stuck.into_iter().chain(due).chain(last);
        let traces = traces.map(move |trace| topology.borrow_mut().describe(trace));
        PollResult { traces: Some(Box::new(traces)), departed, started, events }
    }

    fn scan_unread_sockets(&mut self) {
        // The scan is a large part of what the agent costs a busy server.
        let scans = if self.uses_slots() { 1 } else { 4 };
        let for_stuck = self.needs.stuck_after.first().map(|limit| *limit / scans);
        let Some(period) = self.needs.shows_in_flight.then_some(Duration::ZERO).or(for_stuck)
        else {
            if self.unread_scanner.take().is_some() {
                self.intake.assembler.set_unread_sockets(&[]);
            }
            return;
        };
        let pids = self.intake.assembler.servers().map(|server| server.pid).collect();
        let scanner = self.unread_scanner.get_or_insert_with(UnreadScanner::start);
        if let Some(sockets) = scanner.exchange(pids, period) {
            self.intake.assembler.set_unread_sockets(&sockets);
        }
    }

    fn scan_hung_calls(&mut self, tick: &Tick) {
        let slow = self.needs.pre_filter.slow.filter(|_| self.needs.types.contains(TraceType::Os));
        // The metrics and `top` show the blocked calls too.
        let scans = slow.is_some() || self.needs.policy.times_drives != 0;
        let period = THREAD_SCAN_PERIODS[usize::from(self.needs.shows_in_flight)];
        let scanner =
            || self.blocked_threads.take().unwrap_or_else(|| BlockedThreadScanner::start(period));
        self.blocked_threads = scans.then(scanner);
        let (blocked, uses_slots) = (self.blocked_calls(), self.uses_slots());
        let Some(slow) = slow else { return self.hung_calls = HungCalls::default() };
        for call in self.hung_calls.take(blocked, slow, uses_slots, tick) {
            self.intake.assembler.blocked_call(call);
        }
    }

    /// The file calls that have stood still between the last two looks at the servers' threads.
    pub fn blocked_calls(&self) -> Vec<Blocked> {
        let pids = self.intake.assembler.servers().map(|server| server.pid).collect();
        self.blocked_threads.as_ref().map(|scanner| scanner.exchange(pids)).unwrap_or_default()
    }

    pub fn has_calls_between_nodes(&self) -> bool {
        self.intake.assembler.servers().any(|it| it.has_probed_calls() || it.speaks_rpc)
    }

    /// Takes in what has happened, and says what has not ended.
    pub fn in_flight(&mut self) -> InFlight {
        let blocks = self.intake.reader.queued_blocks();
        let tick = self.intake.drain(true);
        let (requests, request_count) = self.intake.assembler.unanswered(&tick);
        InFlight { tick, requests, request_count, blocks, blocked: self.blocked_calls() }
    }

    pub fn take_cpu_samples(&mut self, pid: Pid) -> Vec<CpuSamples> {
        self.intake.assembler.take_cpu_samples(pid)
    }

    pub fn drive_times(&mut self) -> Vec<DriveTime> {
        self.intake.reader.drive_times.take()
    }

    /// Brings the loss counters up to date with one that is costly to read.
    pub fn count_skipped_runs(&mut self) {
        let total = self.probes.skipped_runs().max(self.skipped_runs);
        self.losses
            .add(Loss::ProbeSkipped, total - std::mem::replace(&mut self.skipped_runs, total));
    }

    /// Detaches every probe, and closes every trace.
    pub fn stop(mut self, reason: Incomplete) -> Vec<Trace> {
        self.count_skipped_runs();
        let Self { probes, mut intake, needs, topology, .. } = self;
        drop(probes);
        let tick = intake.drain(false);
        let Intake { reader, mut assembler, .. } = intake;
        if let Some(slow) = needs.pre_filter.slow {
            assembler.fetch_totals(slow, tick.now.kernel, |sampling| reader.totals(sampling));
        }
        let mut traces: Vec<_> = assembler.tick(&tick).collect();
        for pid in assembler.servers().map(|server| server.pid).collect::<Vec<_>>() {
            traces.extend(assembler.remove_server(pid, reason, tick.now));
        }
        traces.into_iter().map(|trace| topology.borrow_mut().describe(trace)).collect()
    }
}
