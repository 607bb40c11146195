//! Keeps a registry for the metrics port, one for `top`, and one for each target that takes metrics.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_engine::sample::Redaction;
use borehole_model::{event::Pid, loss::Losses, span::Trace};
use borehole_otlp::export::{OtlpEndpoint, Pusher};
use borehole_probe::{capture::DriveTime, clock::wall_clock, discover::mounts_of};

use crate::{
    config::Target,
    control::Status,
    metrics::{Drive, MetricsServer, Registry, Request, health, otlp},
};

struct Scraped {
    port: MetricsServer,
    registry: Registry,
    redaction: Redaction,
    /// The target whose traces the exemplars point to.
    keeper: Option<String>,
}

struct Pushed {
    target: Target,
    registry: Registry,
    pusher: Pusher,
    /// Since the Unix epoch.
    began: u64,
    last: Instant,
}

pub struct Meters {
    scraped: Option<Scraped>,
    watched: Option<Registry>,
    pushed: BTreeMap<String, Pushed>,
    losses: Arc<Losses>,
}

fn schedule(target: &Target) -> Option<(&OtlpEndpoint, Duration)> {
    target.metrics.as_ref().map(|(link, period)| (link, *period))
}

impl Meters {
    pub fn new(port: Option<MetricsServer>, losses: Arc<Losses>) -> Self {
        let scraped = port.map(|port| Scraped {
            port,
            registry: Registry::new(losses.clone()),
            redaction: Redaction::default(),
            keeper: None,
        });
        Self { scraped, watched: None, pushed: BTreeMap::new(), losses }
    }

    /// Begins a new registry for `top`, or none, and gives the one before.
    pub fn watch(&mut self, is_on: bool) -> Option<Registry> {
        std::mem::replace(&mut self.watched, is_on.then(|| Registry::new(self.losses.clone())))
    }

    pub fn are_on_with(&self, targets: &[Target]) -> bool {
        self.scraped.is_some()
            || self.watched.is_some()
            || targets.iter().any(|target| schedule(target).is_some())
    }

    pub fn beat(&self, is_ready: bool) {
        self.scraped.iter().for_each(|scraped| scraped.port.beat(is_ready));
    }

    pub fn change(&mut self, targets: &[Target]) -> io::Result<()> {
        if let Some((scraped, first)) = self.scraped.as_mut().zip(targets.first()) {
            scraped.redaction = first.redaction.clone();
            let own = targets.iter().filter(|it| !it.is_remote);
            scraped.keeper = own.filter(|it| it.enabled).map(|it| it.name.clone()).next();
        }
        let wanting = || targets.iter().filter(|target| schedule(target).is_some());
        self.pushed.retain(|name, _| wanting().any(|target| target.name == *name));
        for target in wanting().cloned() {
            if let Some(pushed) = self.pushed.get_mut(&target.name) {
                pushed.target = target;
                continue;
            }
            let pusher = Pusher::start(self.losses.clone())?;
            let (registry, began, last) =
                (Registry::new(self.losses.clone()), wall_clock(), Instant::now());
            self.pushed
                .insert(target.name.clone(), Pushed { target, registry, pusher, began, last });
        }
        Ok(())
    }

    fn request_of<'a>(&self, trace: &'a Trace) -> Option<Request<'a>> {
        (self.scraped.is_some() || self.watched.is_some() || !self.pushed.is_empty())
            .then(|| Request::of(trace))?
    }

    pub fn count(&mut self, trace: &Trace) {
        let Some(request) = self.request_of(trace) else { return };
        self.scraped.iter_mut().for_each(|scraped| scraped.registry.count(&request));
        self.watched.iter_mut().for_each(|registry| registry.count(&request));
        let passed =
            self.pushed.values_mut().filter(|it| it.target.sampler.filter.passes(request.root));
        passed.for_each(|pushed| pushed.registry.count(&request));
    }

    /// Takes a target's copy of the trace that was last counted, before it is redacted.
    pub fn note_kept(&mut self, target: &str, copy: &Trace) {
        let Some(request) = self.request_of(copy) else { return };
        let scraped = self.scraped.iter_mut().filter(|it| it.keeper.as_deref() == Some(target));
        let own = self.pushed.get_mut(target).map(|pushed| &mut pushed.registry);
        scraped
            .map(|it| &mut it.registry)
            .chain(own)
            .for_each(|registry| registry.point_to(&request));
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
            let scraped =
                self.scraped.iter_mut().map(|it| &mut it.registry).chain(&mut self.watched);
            for registry in scraped.chain(self.pushed.values_mut().map(|it| &mut it.registry)) {
                registry.count_calls(&drive, &latencies);
            }
        }
    }

    /// Whether a scrape waits, or it is a target's time.
    pub fn are_due(&mut self) -> bool {
        self.scraped.as_mut().is_some_and(|scraped| scraped.port.is_asked())
            || self.pushed.values().any(Pushed::is_due)
    }

    pub fn publish(&mut self, status: &Status) {
        if let Some(Scraped { port, registry, redaction, .. }) = &mut self.scraped {
            port.answer(|| {
                registry.families(redaction).into_iter().chain(health::families(status)).collect()
            });
        }
        self.pushed.values_mut().filter(|it| it.is_due()).for_each(|pushed| pushed.push(status));
    }

    /// Gives each target its last counts. What it returns is to be waited for.
    pub fn close(&mut self, status: &Status) -> Vec<Pusher> {
        self.pushed.values_mut().for_each(|pushed| pushed.push(status));
        std::mem::take(&mut self.pushed).into_values().map(|pushed| pushed.pusher).collect()
    }
}

impl Pushed {
    fn is_due(&self) -> bool {
        schedule(&self.target).is_some_and(|(_, period)| self.last.elapsed() >= period)
    }

    fn push(&mut self, status: &Status) {
        let Some((link, _)) = schedule(&self.target) else { return };
        let mut families = self.registry.families(&self.target.redaction);
        families.extend(health::families(status));
        let request = otlp::request(&families, &self.target.resource, [self.began, wall_clock()]);
        self.pusher.push(link.clone(), request);
        self.last = Instant::now();
    }
}
