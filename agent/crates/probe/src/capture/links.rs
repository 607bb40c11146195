//! The loaded programs, and the tracepoints and uprobes that they are attached to.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    thread::JoinHandle,
};

use aya::{
    Ebpf,
    programs::{BtfTracePoint, tp_btf::BtfTracePointLinkId},
};
use borehole_model::event::Pid;

use super::{
    coverage::{Coverage, Need, PROGRAMS, SocketSources, Tier},
    perf_events::PerfEvents,
    program_named,
    uprobes::Uprobes,
};
use crate::{binary::Sites, error::CaptureError};

pub(super) struct Links {
    pub program: Ebpf,
    uprobes: Uprobes,
    tracepoints: BTreeMap<&'static str, BtfTracePointLinkId>,
    /// The subjects whose programs the kernel has refused.
    refused: BTreeSet<&'static str>,
    coverage: Coverage,
    sockets: SocketSources,
    /// The deep tier's sets of uprobes, whether or not they are attached now.
    deep_sets: BTreeMap<(Pid, usize), (File, Sites)>,
    has_deep_tier: bool,
    cpu_timers: Option<PerfEvents>,
    major_faults: Option<PerfEvents>,
}

impl Links {
    pub fn new(program: Ebpf, uprobes: Uprobes, refused: BTreeSet<&'static str>) -> Self {
        let (tracepoints, coverage, sockets, deep_sets) = Default::default();
        Self {
            program,
            uprobes,
            tracepoints,
            refused,
            coverage,
            sockets,
            deep_sets,
            has_deep_tier: true,
            cpu_timers: None,
            major_faults: None,
        }
    }

    pub fn cover(
        &mut self,
        coverage: Coverage,
        sockets: SocketSources,
    ) -> Result<(), CaptureError> {
        (self.coverage, self.sockets) = (coverage, sockets);
        let running = self.cpu_timers.take();
        self.cpu_timers = coverage
            .cpu_samples
            .then(|| running.unwrap_or_else(|| PerfEvents::cpu_timers(&mut self.program)));
        let running = self.major_faults.take();
        self.major_faults = self
            .is_needed(Need::PageFaults)
            .then(|| running.unwrap_or_else(|| PerfEvents::major_faults(&mut self.program)));
        self.update_tracepoints()
    }

    fn is_needed(&self, need: Need) -> bool {
        need.is_part_of(self.coverage, self.sockets)
            && !need.subject().is_some_and(|it| self.refused.contains(it))
    }

    fn update_tracepoints(&mut self) -> Result<(), CaptureError> {
        for (name, need, tier) in PROGRAMS {
            let is_needed = self.is_needed(need)
                && (tier == Tier::Base || self.has_deep_tier || need.reads(self.sockets));
            let program = program_named::<BtfTracePoint>(&mut self.program, name);
            let link = match (self.tracepoints.remove(name), is_needed) {
                (Some(link), true) => Ok(Some(link)),
                (Some(link), false) => program.detach(link).map(|()| None),
                (None, true) => program.attach().map(Some),
                (None, false) => Ok(None),
            };
            let link =
                link.map_err(|error| CaptureError::from_kernel(&format!("attach {name}"), &error))?;
            self.tracepoints.extend(link.map(|link| (name, link)));
        }
        Ok(())
    }

    /// A set of the deep tier waits until that is attached.
    pub fn attach(
        &mut self,
        key: (Pid, usize),
        file: &File,
        set: &Sites,
    ) -> Result<(), CaptureError> {
        if self.has_deep_tier || !set.purpose.is_deep() {
            self.uprobes.check_forks(key)?;
            self.uprobes.attach(&mut self.program, key, file, set)?;
        }
        if set.purpose.is_deep() && !self.deep_sets.contains_key(&key) {
            let file = file.try_clone();
            let file = file.map_err(|error| CaptureError::from_kernel("keep a file", &error))?;
            self.deep_sets.insert(key, (file, set.clone()));
        }
        Ok(())
    }

    pub fn detach(&mut self, picks: impl Fn(Pid, usize) -> bool) {
        self.deep_sets.retain(|(pid, number), _| !picks(*pid, *number));
        self.uprobes.detach(picks);
    }

    /// Attaches or detaches the whole deep tier. Its uprobes are gone once the removals have ended.
    pub fn set_deep_tier(&mut self, is_attached: bool) -> Result<(), CaptureError> {
        self.has_deep_tier = is_attached;
        if !is_attached {
            let deep_sets = &self.deep_sets;
            self.uprobes.detach(|pid, number| deep_sets.contains_key(&(pid, number)));
            return self.update_tracepoints();
        }
        for (key, (file, set)) in &self.deep_sets {
            self.uprobes.attach(&mut self.program, *key, file, set)?;
        }
        // These go last, since every process on the host pays for them.
        self.update_tracepoints()
    }

    pub fn take_removals(&mut self) -> Vec<JoinHandle<()>> {
        self.uprobes.take_removals()
    }
}
