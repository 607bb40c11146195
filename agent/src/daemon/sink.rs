//! One target's way out, with what has to be done to a trace on the way there.

use std::{sync::Arc, time::Instant};

use borehole_engine::sample::{Redaction, TokenBucket};
use borehole_model::loss::Losses;
use borehole_otlp::export::EndpointUpdater;

use crate::{
    config::Target,
    history::HistorySink,
    sinks::{SinkBuffer, StatsNote, StatsWriter},
};

pub enum SinkKind {
    Collector(EndpointUpdater),
    Flight,
    History(Arc<HistorySink>),
    /// A command that has asked this agent.
    Remote,
    /// The command's own file or terminal.
    Local,
}

pub struct Sink {
    pub buffer: SinkBuffer,
    pub kind: SinkKind,
    pub redaction: Redaction,
    pub token_bucket: TokenBucket,
    pub losses: Arc<Losses>,
    pub last_wanted: Instant,
    /// Only a sink that writes a recording has this.
    pub stats: Option<StatsWriter>,
}

impl Sink {
    pub fn new(buffer: SinkBuffer, kind: SinkKind, losses: Arc<Losses>) -> Self {
        let (redaction, token_bucket) = Default::default();
        let last_wanted = Instant::now();
        Self { buffer, kind, redaction, token_bucket, losses, last_wanted, stats: None }
    }

    pub fn is_history(&self) -> bool {
        matches!(self.kind, SinkKind::History(_))
    }

    /// A live change can give a target another kind of destination.
    pub fn suits(&self, target: &Target) -> bool {
        matches!(self.kind, SinkKind::Flight) == target.flight.is_some()
            && self.is_history() == target.history.is_some()
    }

    pub fn add_note(&self, note: StatsNote) {
        match &self.kind {
            SinkKind::History(history) => history.add_note(note),
            _ => self.buffer.add_note(note.line()),
        }
    }

    pub fn flush_totals(&mut self) {
        let notes = self.stats.as_mut().map(StatsWriter::request_notes).unwrap_or_default();
        notes.into_iter().for_each(|note| self.add_note(note));
    }

    /// Returns how many spans it has delivered in all. The history keeps its own, and delivers none.
    pub fn finish(self, deadline: Instant) -> u64 {
        let is_history = self.is_history();
        Some(self.buffer.finish(deadline)).filter(|_| !is_history).unwrap_or(0)
    }
}
