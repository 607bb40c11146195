//! The statistics of one target that writes a recording, from requests and readings to notes.

use borehole_engine::sample::RequestTotals;
use borehole_model::{
    span::{Resource, Trace},
    stats::Stats,
};
use borehole_otlp::recording::notes;

use super::recorder::stamped_line;
use crate::config::Target;

/// So many groups keep a line below the Collector's limit.
const GROUPS_PER_NOTE: usize = 128;

pub struct StatsWriter {
    /// Its filters, redaction and resource attributes apply.
    pub target: Target,
    totals: RequestTotals,
}

impl StatsWriter {
    pub fn new(target: Target) -> Self {
        Self { target, totals: RequestTotals::default() }
    }

    pub fn count(&mut self, trace: &Trace) {
        if self.target.enabled {
            self.totals.add(trace, &self.target.sampler);
        }
    }

    /// The notes of the requests that were counted since last time.
    pub fn request_notes(&mut self) -> Vec<Vec<u8>> {
        let mut lines = Vec::new();
        for server in self.totals.take(&self.target.redaction).into_values() {
            for groups in server.groups.chunks(GROUPS_PER_NOTE) {
                let stats = Stats { requests: groups.into(), ..Stats::default() };
                lines.extend(self.line(&server.resource, &stats));
            }
        }
        lines
    }

    /// The note of a server's resources.
    pub fn server_note(&self, resource: &Resource, mut stats: Stats) -> Option<Vec<u8>> {
        for file_system in stats.resources.iter_mut().flat_map(|it| &mut it.file_systems) {
            let hidden = self.target.redaction.mount_point(&file_system.mount_point);
            file_system.mount_point = hidden.unwrap_or_default();
        }
        self.line(resource, &stats).filter(|_| self.target.enabled)
    }

    fn line(&self, resource: &Resource, stats: &Stats) -> Option<Vec<u8>> {
        let resource = resource.overridden_by(&self.target.resource).into_iter();
        let stats = (notes::STATS.into(), serde_json::to_string(stats).ok()?.into());
        stamped_line(resource.map(|(name, value)| (name.into(), value)).chain([stats])).ok()
    }
}
