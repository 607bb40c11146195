//! The statistics of one target that writes a recording, from requests and readings to notes.

use borehole_engine::sample::RequestTotals;
use borehole_model::{
    span::{Resource, Trace, Value},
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
    pub fn request_notes(&mut self) -> Vec<StatsNote> {
        let mut notes = Vec::new();
        for server in self.totals.take(&self.target.redaction, &self.target.tenants).into_values() {
            for groups in server.groups.chunks(GROUPS_PER_NOTE) {
                notes.push(
                    self.note(
                        &server.resource,
                        Stats { requests: groups.into(), ..Stats::default() },
                    ),
                );
            }
        }
        notes
    }

    /// The note of a server's resources.
    pub fn server_note(&self, resource: &Resource, mut stats: Stats) -> Option<StatsNote> {
        for file_system in stats.resources.iter_mut().flat_map(|it| &mut it.file_systems) {
            let hidden = self.target.redaction.mount_point(&file_system.mount_point);
            file_system.mount_point = hidden.unwrap_or_default();
        }
        self.target.enabled.then(|| self.note(resource, stats))
    }

    fn note(&self, resource: &Resource, stats: Stats) -> StatsNote {
        let attributes = resource.overridden_by(&self.target.resource).into_iter();
        StatsNote { server: attributes.map(|(name, value)| (name.into(), value)).collect(), stats }
    }
}

pub type ServerAttributes = Vec<(String, Value)>;

pub struct StatsNote {
    pub server: ServerAttributes,
    pub stats: Stats,
}

impl StatsNote {
    pub fn line(&self) -> Vec<u8> {
        let stats = serde_json::to_string(&self.stats).expect("its maps have keys of text");
        let attributes = self.server.iter().cloned().chain([(notes::STATS.into(), stats.into())]);
        stamped_line(attributes).expect("a vector takes every write")
    }
}
