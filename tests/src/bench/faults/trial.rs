//! A MinIO, its agent and three collectors, and the reckoning at the end.

use std::{
    collections::BTreeSet,
    fs,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::load::Load;
use crate::{
    backends::collector::Collector,
    bench::overhead::gauges,
    process::{Running, Signal, bystander, free_port, wait_for},
    servers::minio::{Minio, Options},
    service::Service,
    spans::{Span, Spans},
};

/// Half of what the chart and the systemd unit allow.
const MAX_MEMORY: u64 = 512 << 20;
/// The first gets one span for each request. A collector's fault spares the last.
const TARGETS: [(&str, &str); 3] = [("requests", "s3"), ("all", "all"), ("spared", "all")];

pub struct Account {
    pub answered: usize,
    /// Of the target that gets one span for each request.
    pub delivered: usize,
    pub lost: u64,
    /// Of the target that gets all types.
    pub all_delivered: usize,
    pub all_lost: u64,
    /// The counters that are not of spans.
    pub other_losses: String,
    pub most_memory: u64,
    pub spans: Spans,
}

/// The requests that may lack a span with no span counted as lost.
pub enum Gap {
    None,
    /// The kernel counts events, of which each has lost at least one.
    RingFull(Range<u64>),
    /// There was no agent to count them.
    NoAgent(Range<u64>),
}

pub struct Trial {
    pub load: Arc<Load>,
    pub service: Service,
    pub minio: Minio,
    pub collectors: Vec<Collector>,
    ports: [u16; 3],
    most_memory: Arc<AtomicU64>,
    _other: Running,
}

pub fn number_of(span: &Span) -> Option<u64> {
    span.get("user_agent.original").parse().ok()
}

impl Trial {
    pub fn start() -> Result<Self> {
        Self::start_with(&Options { in_memory: true, ..Options::default() }, &[], 1.0)?.listening()
    }

    /// With a `wrapper`, which must be a PID namespace, the agent looks for servers itself.
    /// `rate` is for the targets of all types. Only the spared collector listens yet.
    pub fn start_with(options: &Options, wrapper: &[String], rate: f64) -> Result<Self> {
        let (minio, dir) = (Minio::start_with(options)?, tempfile::tempdir()?);
        let ports = [free_port()?, free_port()?, free_port()?];
        let table = |((name, types), port)| {
            let rate = if types == "s3" { 1.0 } else { rate };
            format!(
                "[target.{name}]\nendpoint = 'http://127.0.0.1:{port}'\ntype = '{types}'\nsample_rate = {rate}\n"
            )
        };
        fs::write(
            dir.path().join("settings"),
            TARGETS.into_iter().zip(ports).map(table).collect::<String>(),
        )?;
        // An agent ends with the last process that it was given.
        let other = bystander()?;
        let pids = format!("--pid {},{}", minio.pid(), other.pid());
        let selector = if wrapper.is_empty() { &pids } else { "" };
        let collectors = vec![Collector::start_on(ports[2])?];
        let mut service =
            Service::start_in(wrapper, dir, &format!("--config settings {selector}"), &[])?;
        service.agent.await_tracing(if wrapper.is_empty() { 2 } else { 1 })?;
        let load = Load::against(&minio.address).into();
        let trial = Self {
            load,
            service,
            minio,
            collectors,
            ports,
            most_memory: Arc::default(),
            _other: other,
        };
        trial.watch_memory();
        Ok(trial)
    }

    pub fn listen(&mut self) -> Result<()> {
        for index in 0..2 {
            self.collectors.insert(index, Collector::start_on(self.ports[index])?);
        }
        Ok(())
    }

    pub fn listening(mut self) -> Result<Self> {
        self.listen().map(|()| self)
    }

    pub fn watch_memory(&self) {
        let (pid, most) = (self.service.agent.0.pid(), self.most_memory.clone());
        thread::spawn(move || {
            while let Ok(bytes) = gauges::memory(pid) {
                most.fetch_max(bytes, Relaxed);
                thread::sleep(Duration::from_millis(250));
            }
        });
    }

    /// Ends the server, so that no more spans come, and waits for those that are queued.
    fn last_status(&mut self) -> Result<Value> {
        self.minio.await_ready()?;
        self.minio.process.signal(Signal::KILL)?;
        let mut calm = 0;
        wait_for("the queues to empty", || {
            let status = self.service.status()?;
            let mut targets = status["targets"].as_array().into_iter().flatten();
            let is_calm = !status["servers"].to_string().contains("minio")
                && targets.all(|it| it["spans_queued"] == 0);
            calm = if is_calm { calm + 1 } else { 0 };
            Ok((calm > 40).then_some(status))
        })
    }

    pub fn reckon(mut self, gap: Gap) -> Result<Account> {
        let status = self.last_status()?;
        let counts: Vec<_> = self.collectors.iter().map(Collector::count).collect();
        let mut lost = Vec::new();
        for ((name, _), count) in TARGETS.iter().zip(&counts) {
            let mut targets = status["targets"].as_array().into_iter().flatten();
            let target = targets.find(|it| it["name"] == *name).context("a target is missing")?;
            let agrees = target["spans_delivered"] == *count || matches!(gap, Gap::NoAgent(_));
            ensure!(agrees, "the collector has {count} spans of {target}");
            lost.push(counters(&target["losses"]).map(|(_, count)| count).sum::<u64>());
        }
        let adds_up = counts[1] as u64 + lost[1] == counts[2] as u64 + lost[2];
        ensure!(
            adds_up || matches!(gap, Gap::NoAgent(_)),
            "delivered {counts:?} and lost {lost:?}"
        );

        let (spans, answered) = (self.collectors[0].spans(), self.load.answered());
        let mut seen = BTreeSet::new();
        for number in spans.all.iter().filter_map(number_of) {
            ensure!(seen.insert(number), "request {number} has two spans");
        }
        let rejected: usize = self.collectors[0].log().posts.iter().map(|post| post.rejected).sum();
        let missing: Vec<_> = answered.difference(&seen).copied().collect();
        let ring_full = status["losses"]["ring_full"].as_u64().unwrap_or(0);
        let is_explained = match &gap {
            Gap::None => (missing.len() + rejected) as u64 == lost[0] && ring_full == 0,
            Gap::RingFull(numbers) => {
                (1..=ring_full).contains(&(missing.len() as u64))
                    && missing.iter().all(|it| numbers.contains(it))
            }
            Gap::NoAgent(numbers) => missing.iter().all(|it| numbers.contains(it)),
        };
        let ends = (missing.first(), missing.last());
        ensure!(
            is_explained,
            "{} requests have no span, in {ends:?}; lost: {}",
            missing.len(),
            status["losses"]
        );
        let most_memory = self.most_memory.load(Relaxed);
        ensure!(most_memory < MAX_MEMORY, "the agent took {} MiB", most_memory >> 20);
        let others = counters(&status["losses"]).filter(|(name, count)| {
            *count > 0 && !name.starts_with("export_") && *name != "queue_full"
        });
        Ok(Account {
            answered: answered.len(),
            delivered: answered.len() - missing.len() - rejected,
            lost: lost[0],
            all_delivered: counts[1],
            all_lost: lost[1],
            other_losses: others.map(|(name, count)| format!("{name}={count} ")).collect(),
            most_memory,
            spans,
        })
    }
}

fn counters(losses: &Value) -> impl Iterator<Item = (&str, u64)> {
    losses.as_object().into_iter().flatten().filter_map(|(name, it)| Some((&**name, it.as_u64()?)))
}
