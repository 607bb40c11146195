//! Keeps a meter for the metrics port, one for each `top`, and one for each target that takes metrics.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_model::{event::Pid, loss::Losses, span::Trace};
use borehole_otlp::export::{OtlpEndpoint, Pusher};
use borehole_probe::{capture::DriveTime, clock::wall_clock, discover::mounts_of};

use crate::{
    config::Target,
    control::Status,
    metrics::{
        Drive, Family, MetricsServer, OldestCall, PeerCalls, Registry, Request, UsageTable, health,
        otlp,
    },
};

/// The calls that have not ended.
#[derive(Default)]
pub struct OpenCalls {
    pub on_drives: Vec<OldestCall>,
    pub to_peers: Vec<(String, Duration)>,
}

/// All that is counted for one reader.
pub struct Meter {
    /// Its proxies, tenants and redaction apply.
    pub target: Target,
    pub registry: Registry,
    pub usage: UsageTable,
    peers: PeerCalls,
    /// The target whose traces the exemplars point to, and the one whose traces give the drives' usage.
    keeper: Option<String>,
    sampler: Option<String>,
}

struct Pushed {
    meter: Meter,
    pusher: Pusher,
    /// Since the Unix epoch.
    began: u64,
    last: Instant,
}

pub struct Meters {
    port: Option<MetricsServer>,
    scraped: Option<Meter>,
    /// Both are by target.
    watched: BTreeMap<String, Meter>,
    pushed: BTreeMap<String, Pushed>,
    losses: Arc<Losses>,
}

fn schedule(target: &Target) -> Option<(&OtlpEndpoint, Duration)> {
    target.metrics.as_ref().map(|(link, period)| (link, *period))
}

impl Meter {
    fn new(target: &Target, losses: &Arc<Losses>) -> Self {
        Self {
            target: target.clone(),
            registry: Registry::new(losses.clone()),
            usage: UsageTable::default(),
            peers: PeerCalls::default(),
            keeper: Some(target.name.clone()),
            sampler: Some(target.name.clone()),
        }
    }

    fn count(&mut self, trace: &Trace, request: &Request) {
        self.registry.count(request);
        // A gateway's request would otherwise count again for each of its calls.
        if !request.is_call {
            self.usage.count(trace, request, &self.target.sampler.trusted_proxies);
        }
    }

    fn families(&self, status: &Status, open: &OpenCalls) -> Vec<Family> {
        let Target { redaction, tenants, .. } = &self.target;
        let mut families = self.registry.families(redaction);
        families.push(self.registry.oldest_calls(&open.on_drives, redaction));
        families.extend(self.peers.families(&open.to_peers, redaction));
        families.extend(self.usage.families(redaction, tenants));
        families.extend(health::families(status));
        families
    }
}

impl Meters {
    pub fn new(port: Option<MetricsServer>, losses: Arc<Losses>) -> Self {
        Self { port, scraped: None, watched: BTreeMap::new(), pushed: BTreeMap::new(), losses }
    }

    /// Gives what has been counted for a `top`'s target, and begins again.
    pub fn take_watched(&mut self, target: &str) -> Option<Meter> {
        let meter = self.watched.get_mut(target)?;
        Some(std::mem::replace(meter, Meter::new(&meter.target, &self.losses)))
    }

    pub fn are_on_with(&self, targets: &[Target]) -> bool {
        self.port.is_some() || targets.iter().any(|it| it.is_top || schedule(it).is_some())
    }

    pub fn beat(&self, is_ready: bool) {
        self.port.iter().for_each(|port| port.beat(is_ready));
    }

    pub fn change(&mut self, targets: &[Target]) -> io::Result<()> {
        if let Some(first) = targets.first().filter(|_| self.port.is_some()) {
            let scraped = self.scraped.get_or_insert_with(|| Meter::new(first, &self.losses));
            let own = || targets.iter().filter(|it| it.enabled && !it.is_remote);
            let name = |target: &Target| target.name.clone();
            scraped.target = first.clone();
            scraped.keeper = own().min_by_key(|it| it.history.is_some()).map(name);
            scraped.sampler = own().min_by_key(|it| it.history.is_none()).map(name);
        }
        self.watched.retain(|name, _| targets.iter().any(|target| target.name == *name));
        for top in targets.iter().filter(|target| target.is_top) {
            self.watched.entry(top.name.clone()).or_insert_with(|| Meter::new(top, &self.losses));
        }
        let wanting = || targets.iter().filter(|target| schedule(target).is_some());
        self.pushed.retain(|name, _| wanting().any(|target| target.name == *name));
        for target in wanting() {
            if let Some(pushed) = self.pushed.get_mut(&target.name) {
                pushed.meter.target = target.clone();
                continue;
            }
            let (meter, pusher) =
                (Meter::new(target, &self.losses), Pusher::start(self.losses.clone())?);
            let pushed = Pushed { meter, pusher, began: wall_clock(), last: Instant::now() };
            self.pushed.insert(target.name.clone(), pushed);
        }
        Ok(())
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Meter> {
        let pushed = self.pushed.values_mut().map(|pushed| &mut pushed.meter);
        self.scraped.iter_mut().chain(self.watched.values_mut()).chain(pushed)
    }

    pub fn count(&mut self, trace: &Trace) {
        if self.all().next().is_none() {
            return;
        }
        if trace.spans.len() > 1 {
            let losses = self.losses.clone();
            self.all().for_each(|meter| meter.peers.count(trace, &losses));
        }
        let Some(request) = Request::of(trace) else { return };
        let pushed = self.pushed.values_mut().map(|pushed| &mut pushed.meter);
        let pushed = pushed.filter(|meter| meter.target.sampler.filter.passes(request.root));
        let all = self.scraped.iter_mut().chain(self.watched.values_mut()).chain(pushed);
        all.for_each(|meter| meter.count(trace, &request));
    }

    /// Takes a target's copy of the trace that was last counted, before it is redacted.
    pub fn note_kept(&mut self, target: &str, copy: &Trace) {
        for meter in self.all() {
            if meter.keeper.as_deref() == Some(target) {
                Request::of(copy).inspect(|request| meter.registry.point_to(request));
            }
            if meter.sampler.as_deref() == Some(target) {
                meter.usage.count_drive_calls(copy);
            }
        }
    }

    pub fn count_calls(
        &mut self,
        times: Vec<DriveTime>,
        servers: impl DoubleEndedIterator<Item = Pid>,
    ) {
        if times.is_empty() {
            return;
        }
        // A server that has gone is likely to have had the agent's own.
        let mounts = mounts_of(servers.chain([std::process::id()]));
        for DriveTime { device, operation, latencies } in times {
            let mount = mounts.get(&device.numbers());
            if mount.is_some_and(|mount| mount.is_virtual) {
                continue;
            }
            let mount_point = mount.map(|mount| mount.point.clone()).unwrap_or_default();
            let drive = Drive { device: device.name(), mount_point, operation };
            self.all().for_each(|meter| meter.registry.count_calls(&drive, &latencies));
        }
    }

    /// Whether a scrape waits, or it is a target's time.
    pub fn are_due(&mut self) -> bool {
        self.port.as_mut().is_some_and(MetricsServer::is_asked)
            || self.pushed.values().any(Pushed::is_due)
    }

    pub fn publish(&mut self, status: &Status, open: &OpenCalls) {
        if let Some((port, scraped)) = self.port.as_mut().zip(self.scraped.as_ref()) {
            port.answer(|| {
                scraped
                    .families(status, open)
                    .into_iter()
                    .chain([health::findings(status, true)])
                    .collect()
            });
        }
        self.pushed.values_mut().filter(|it| it.is_due()).for_each(|it| it.push(status, open));
    }

    /// Gives each target its last counts. What it returns is to be waited for.
    pub fn close(&mut self, status: &Status) -> Vec<Pusher> {
        self.pushed.values_mut().for_each(|pushed| pushed.push(status, &OpenCalls::default()));
        std::mem::take(&mut self.pushed).into_values().map(|pushed| pushed.pusher).collect()
    }
}

impl Pushed {
    fn is_due(&self) -> bool {
        schedule(&self.meter.target).is_some_and(|(_, period)| self.last.elapsed() >= period)
    }

    fn push(&mut self, status: &Status, open: &OpenCalls) {
        let target = &self.meter.target;
        let Some((link, _)) = schedule(target) else { return };
        let mut families = self.meter.families(status, open);
        // A subject is redacted as the history is, and this target may hide more.
        families.push(health::findings(status, !target.redaction.hides_any()));
        let request = otlp::request(&families, &target.resource, [self.began, wall_clock()]);
        self.pusher.push(link.clone(), request);
        self.last = Instant::now();
    }
}
