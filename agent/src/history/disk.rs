//! The thread that writes the history. What it cannot take in time, or cannot write, is counted.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use borehole_history::{HistoryError, Kind, Limits, Writer};
use borehole_model::loss::{Loss, Losses};
use borehole_probe::clock::wall_clock;

use super::placement;
use crate::control::HistoryStatus;

const MAX_QUEUED_BYTES: usize = 8 << 20;
const MAINTENANCE_PERIOD: Duration = Duration::from_secs(2);
/// The first write waits this long at most for the servers' drives to be known.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(3);
/// A job that takes this long shows that the disk is stuck.
const STUCK: Duration = Duration::from_secs(10);

pub enum Job {
    /// `count` is how many rows, spans or notes are lost with it.
    Append {
        kind: Kind,
        data: Vec<u8>,
        count: u64,
        time: u64,
    },
    SetHeader(Vec<u8>),
    Flush(Sender<()>),
}

#[derive(Default)]
struct Shared {
    status: HistoryStatus,
    queued_bytes: usize,
    server_devices: Option<BTreeSet<String>>,
    busy_since: Option<Instant>,
}

pub struct Disk {
    pub dir: PathBuf,
    jobs: Sender<Job>,
    shared: Arc<Mutex<Shared>>,
    losses: Arc<Losses>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn count_lost(losses: &Losses, kind: Kind, count: u64) {
    match kind {
        Kind::Requests(_) => losses.add(Loss::HistoryRows, count),
        Kind::Traces(_) => losses.add(Loss::FileFull, count),
        Kind::Stats | Kind::Totals | Kind::Findings => losses.add(Loss::StatsDropped, count),
    }
}

impl Disk {
    /// Without a `writer`, it opens the directory when there is something to write.
    pub fn start(
        dir: PathBuf,
        limits: Limits,
        writer: Option<Writer>,
        losses: Arc<Losses>,
    ) -> Self {
        let status =
            HistoryStatus { dir: dir.clone(), max_bytes: limits.max_bytes, ..Default::default() };
        let shared = Arc::new(Mutex::new(Shared { status, ..Shared::default() }));
        let (jobs, waiting) = mpsc::channel();
        let worker = Worker {
            dir: dir.clone(),
            limits,
            writer,
            header: Vec::new(),
            checked_devices: None,
            objection: None,
            shared: shared.clone(),
            losses: losses.clone(),
        };
        std::thread::spawn(move || worker.run(waiting));
        Self { dir, jobs, shared, losses }
    }

    /// It never waits.
    pub fn send(&self, job: Job) {
        if let Job::Append { kind, data, count, .. } = &job {
            let queued = &mut lock(&self.shared).queued_bytes;
            if *queued + data.len() > MAX_QUEUED_BYTES {
                return count_lost(&self.losses, *kind, *count);
            }
            *queued += data.len();
        }
        let _ = self.jobs.send(job);
    }

    pub fn add_line_of_findings(&self, line: String) {
        self.send(Job::Append {
            kind: Kind::Findings,
            data: (line + "\n").into(),
            count: 1,
            time: wall_clock(),
        });
    }

    pub fn set_server_devices(&self, devices: BTreeSet<String>) {
        lock(&self.shared).server_devices = Some(devices);
    }

    /// Waits until all that was sent is in closed files.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        lock(&self.shared).server_devices.get_or_insert_default();
        self.send(Job::Flush(done));
        let _ = flushed.recv();
    }

    pub fn status(&self) -> HistoryStatus {
        let shared = lock(&self.shared);
        let stuck = shared.busy_since.filter(|since| since.elapsed() > STUCK);
        let stuck = stuck.map(|_| format!("a write to {:?} hangs; check its drive", self.dir));
        HistoryStatus { problem: stuck.or(shared.status.problem.clone()), ..shared.status.clone() }
    }
}

struct Worker {
    dir: PathBuf,
    limits: Limits,
    writer: Option<Writer>,
    header: Vec<u8>,
    checked_devices: Option<BTreeSet<String>>,
    objection: Option<String>,
    shared: Arc<Mutex<Shared>>,
    losses: Arc<Losses>,
}

impl Worker {
    fn run(mut self, jobs: Receiver<Job>) {
        let mut maintained = None::<Instant>;
        loop {
            if maintained.is_none_or(|last| last.elapsed() >= MAINTENANCE_PERIOD) {
                maintained = Some(Instant::now());
                self.maintain();
            }
            lock(&self.shared).busy_since = None;
            let job = jobs.recv_timeout(MAINTENANCE_PERIOD);
            lock(&self.shared).busy_since = Some(Instant::now());
            match job {
                Ok(job) => self.work(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn work(&mut self, job: Job) {
        match job {
            Job::Append { kind, data, count, time } => {
                let outcome = self.append(kind, &data, time);
                if outcome.is_err() {
                    count_lost(&self.losses, kind, count);
                }
                lock(&self.shared).queued_bytes -= data.len();
                self.note_problem(outcome.err());
            }
            Job::SetHeader(header) => {
                self.with_writer(|writer| writer.set_header(&header));
                self.header = header;
            }
            Job::Flush(_done) => self.with_writer(Writer::close_segments),
        }
    }

    fn append(&mut self, kind: Kind, data: &[u8], time: u64) -> Result<(), String> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let mut writer =
                    Writer::open(&self.dir, self.limits).map_err(|it| it.to_string())?;
                writer.set_header(&self.header).map_err(|error| error.to_string())?;
                self.writer.insert(writer)
            }
        };
        let began = Instant::now();
        while self.checked_devices.is_none()
            && lock(&self.shared).server_devices.is_none()
            && began.elapsed() < DEVICE_TIMEOUT
        {
            std::thread::sleep(DEVICE_TIMEOUT / 30);
        }
        let devices = lock(&self.shared).server_devices.clone().unwrap_or_default();
        if self.checked_devices.as_ref() != Some(&devices) {
            self.objection = placement::objection(&self.dir, self.checked_devices.insert(devices));
        }
        match &self.objection {
            Some(objection) => Err(objection.clone()),
            None => writer.append(kind, data, time).map_err(|error| error.to_string()),
        }
    }

    fn with_writer(&mut self, work: impl FnOnce(&mut Writer) -> Result<(), HistoryError>) {
        if let Some(Err(error)) = self.writer.as_mut().map(work) {
            self.note_problem(Some(error.to_string()));
        }
    }

    fn maintain(&mut self) {
        self.with_writer(|writer| writer.maintain(wall_clock()));
        let Some(writer) = &self.writer else { return };
        let oldest =
            Kind::ALL.into_iter().filter_map(|it| Some((it.name().into(), writer.oldest(it)?)));
        let (oldest, status) = (oldest.collect(), &mut lock(&self.shared).status);
        (status.bytes, status.oldest_unix_ns) = (writer.used_bytes(), oldest);
    }

    fn note_problem(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut lock(&self.shared).status.problem, problem.clone());
        match (before, problem) {
            (None, Some(problem)) => log::warn!("the history is not being written: {problem}"),
            (Some(_), None) => log::info!("the history is being written again"),
            _ => {}
        }
    }
}
