//! Reads, every second, what each server uses and what it is allowed. It has its own thread, since
//! even `/proc` can wait for a process that hangs.

mod cgroup;
mod file_systems;
mod process;
pub mod statfs;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_model::{
    event::Pid,
    stats::{Resources, Usage},
};
use cgroup::Cgroup;
use file_systems::FileSystems;
pub use file_systems::StoragePath;
use statfs::StatfsHelper;

use crate::{clock::wall_clock, discover::procfs::Process};

const PERIOD: Duration = Duration::from_secs(1);
/// How often in each period it looks whether a server is stopped.
const LOOKS: u32 = 5;
/// The most readings, and the most paths, that wait to be taken.
const MAX_WAITING: usize = 4096;

#[derive(Default)]
struct Shared {
    pids: Vec<Pid>,
    paths: Vec<(Pid, StoragePath)>,
    readings: Vec<(Pid, Resources)>,
    dropped: u64,
}

/// Its thread ends when this is dropped.
pub struct ResourceMonitor(Arc<Mutex<Shared>>);

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ResourceMonitor {
    pub fn start(pids: Vec<Pid>) -> Self {
        let monitor = Self(Arc::new(Mutex::new(Shared { pids, ..Shared::default() })));
        let shared = Arc::downgrade(&monitor.0);
        std::thread::spawn(move || {
            let (mut servers, mut helper) = (BTreeMap::new(), StatfsHelper::default());
            while let Some(shared) = shared.upgrade() {
                let readings = look(&shared, &mut servers, &mut helper);
                let room = MAX_WAITING.saturating_sub(lock(&shared).readings.len());
                lock(&shared).dropped += readings.len().saturating_sub(room) as u64;
                lock(&shared).readings.extend(readings.into_iter().take(room));
                std::thread::sleep(PERIOD / LOOKS);
            }
        });
        monitor
    }

    /// Says that a server stores data at this path.
    pub fn note_path(&self, pid: Pid, path: StoragePath) {
        let paths = &mut lock(&self.0).paths;
        paths.extend((paths.len() < MAX_WAITING).then_some((pid, path)));
    }

    /// How many readings had no room since last time.
    pub fn take_dropped(&self) -> u64 {
        std::mem::take(&mut lock(&self.0).dropped)
    }

    /// Sets the servers to read, and gives the readings since last time.
    pub fn exchange(&self, pids: Vec<Pid>) -> Vec<(Pid, Resources)> {
        let mut shared = lock(&self.0);
        shared.pids = pids;
        std::mem::take(&mut shared.readings)
    }
}

fn look(
    shared: &Mutex<Shared>,
    servers: &mut BTreeMap<Pid, Server>,
    helper: &mut StatfsHelper,
) -> Vec<(Pid, Resources)> {
    let (pids, paths) = {
        let mut shared = lock(shared);
        (shared.pids.clone(), std::mem::take(&mut shared.paths))
    };
    servers.retain(|pid, _| pids.contains(pid));
    for pid in pids {
        servers.entry(pid).or_insert_with(|| Server::new(Process(pid), helper));
    }
    for (pid, path) in paths {
        servers.entry(pid).and_modify(|server| server.file_systems.note(path));
    }
    servers.iter_mut().filter_map(|(pid, server)| Some((*pid, server.look(helper)?))).collect()
}

struct Server {
    process: Process,
    cgroup: Cgroup,
    file_systems: FileSystems,
    /// The last reading, with its counters as the kernel has them.
    last: Resources,
    last_read: Instant,
    last_look: Instant,
    stopped: Duration,
}

impl Server {
    fn new(process: Process, helper: &mut StatfsHelper) -> Self {
        let mut server = Self {
            process,
            cgroup: Cgroup::of(process),
            file_systems: FileSystems::of(process),
            last: Resources::default(),
            last_read: Instant::now(),
            last_look: Instant::now(),
            stopped: Duration::ZERO,
        };
        server.read(helper);
        server
    }

    /// Gives a reading if one is due.
    fn look(&mut self, helper: &mut StatfsHelper) -> Option<Resources> {
        let since_look = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if process::is_stopped(self.process) || self.cgroup.is_frozen() {
            self.stopped += since_look;
        }
        (self.last_read.elapsed() >= PERIOD).then(|| self.read(helper))?
    }

    fn read(&mut self, helper: &mut StatfsHelper) -> Option<Resources> {
        let (cgroup, mut now) = (Cgroup::of(self.process), process::read(self.process)?);
        cgroup.add_to(&mut now);
        now.end_unix_ns = wall_clock();
        now.usage.stopped_ns = self.stopped.as_nanos() as u64;
        self.last_read = Instant::now();
        let before = std::mem::replace(&mut self.last, now.clone());
        let mut usage = now.usage.since(before.usage);
        // The counters of two cgroups cannot be compared.
        if std::mem::replace(&mut self.cgroup, cgroup) != self.cgroup {
            usage = Usage { cpu_periods: 0, throttled_periods: 0, memory_stall_ns: 0, ..usage };
        }
        let file_systems = self.file_systems.read(&self.cgroup, helper);
        Some(Resources { start_unix_ns: before.end_unix_ns, usage, file_systems, ..now })
    }
}
