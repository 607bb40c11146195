//! Turns each second's traces and statistics into recordings, for the disk and for the live findings.

use std::{collections::BTreeSet, io, time::Instant};

use borehole_engine::sample::Sampler;
use borehole_history::{Class, Kind, MinuteTotals};
use borehole_model::span::Trace;
use borehole_otlp::{
    queue::Queue,
    recording::{compress, members, notes},
};
use borehole_probe::clock::wall_clock;

use super::{HistoryConfig, HistorySink, disk::Job, sink::Inbox};
use crate::sinks::{FLUSH_PERIOD, FLUSH_SPANS, ServerAttributes, StatsNote, first_note, note};

/// Traces are compressed in pieces of about this many spans, of which the live findings take some.
const PIECE_SPANS: usize = 1000;

pub struct Encoder<'a> {
    sink: &'a HistorySink,
    config: Option<HistoryConfig>,
    minutes: MinuteTotals<ServerAttributes>,
    /// Those that the servers store data on.
    devices: Option<BTreeSet<String>>,
    noted_losses: Vec<u64>,
}

fn notes_as_members(notes: &[StatsNote]) -> io::Result<Vec<u8>> {
    match notes {
        [] => Ok(Vec::new()),
        _ => compress(&notes.iter().flat_map(StatsNote::line).collect::<Vec<_>>()),
    }
}

fn spans_in(traces: &[Trace]) -> usize {
    traces.iter().map(|trace| trace.spans.len()).sum()
}

impl<'a> Encoder<'a> {
    pub fn new(sink: &'a HistorySink) -> Self {
        let noted_losses = sink.losses.iter().map(|(_, count)| count).collect();
        Self { sink, config: None, minutes: MinuteTotals::default(), devices: None, noted_losses }
    }

    pub fn run(mut self, queue: &Queue) {
        loop {
            let traces = queue.gather(FLUSH_SPANS, Instant::now() + FLUSH_PERIOD);
            let (is_last, traces) = (traces.is_none(), traces.unwrap_or_default());
            queue.settle(spans_in(&traces), None);
            self.encode(traces, is_last).expect("a vector takes every write");
            if is_last {
                return self.sink.disk.flush();
            }
        }
    }

    fn write(&self, kind: Kind, data: Vec<u8>, count: usize) {
        if !data.is_empty() {
            self.sink.disk.send(Job::Append {
                kind,
                data,
                count: count as u64,
                time: wall_clock(),
            });
        }
    }

    fn encode(&mut self, traces: Vec<Trace>, is_last: bool) -> io::Result<()> {
        let Inbox { config: Some(config), rows, notes, .. } = self.sink.take() else {
            return Ok(());
        };
        if self.config.as_ref() != Some(&config) {
            let header = first_note(config.settings.iter().cloned())?;
            self.sink.recent().set_header(&header, &config.settings);
            self.sink.disk.send(Job::SetHeader(header));
        }
        self.note_devices(&notes);
        for (class, rows) in Class::ALL.into_iter().zip(rows) {
            self.write(Kind::Requests(class), rows.bytes, rows.count as usize);
        }
        let stands_out = |trace: &Trace| {
            let is_slow = |span| config.slow.is_some_and(|slow| Sampler::is_slow(span, slow));
            trace.origin.stuck_for.is_some()
                || trace.spans.iter().any(|it| it.failed || is_slow(it))
        };
        let (slow_or_failed, ordinary) = traces.into_iter().partition(stands_out);
        for (class, traces) in Class::ALL.into_iter().zip([ordinary, slow_or_failed]) {
            self.add_traces(class, traces, &config)?;
        }
        self.note_losses()?;
        self.config = Some(config);
        self.add_notes(notes, is_last)
    }

    fn add_traces(
        &self,
        class: Class,
        mut traces: Vec<Trace>,
        config: &HistoryConfig,
    ) -> io::Result<()> {
        // So the nodes of a cluster, which each take their first pieces, take parts of the same traces.
        traces.sort_by_key(|trace| trace.id.to_bytes());
        let (mut spans, mut all) = (0, Vec::new());
        let pieces = traces.split_inclusive(|trace| {
            spans += trace.spans.len();
            spans >= PIECE_SPANS && std::mem::take(&mut spans) > 0
        });
        for piece in pieces {
            let piece_members = members(piece, &config.added)?;
            self.sink.recent().add_traces(class, &piece_members, spans_in(piece), Instant::now());
            all.extend(piece_members);
        }
        self.write(Kind::Traces(class), all, spans_in(&traces));
        Ok(())
    }

    fn add_notes(&mut self, notes: Vec<StatsNote>, is_last: bool) -> io::Result<()> {
        let second = notes_as_members(&notes)?;
        self.sink.recent().add_stats(&second, Instant::now());
        self.write(Kind::Stats, second, notes.len());
        notes.into_iter().for_each(|note| self.minutes.add(&note.server, note.stats));
        let over = self.minutes.take(if is_last { u64::MAX } else { wall_clock() });
        let over: Vec<_> =
            over.into_iter().map(|(server, stats)| StatsNote { server, stats }).collect();
        self.write(Kind::Totals, notes_as_members(&over)?, over.len());
        Ok(())
    }

    fn note_devices(&mut self, notes: &[StatsNote]) {
        let mut readings = notes.iter().filter_map(|note| note.stats.resources.as_ref()).peekable();
        if readings.peek().is_some() {
            let mut devices = self.devices.clone().unwrap_or_default();
            devices.extend(readings.flat_map(|it| &it.file_systems).map(|it| it.device.clone()));
            if self.devices.as_ref() != Some(&devices) {
                self.sink.disk.set_server_devices(self.devices.insert(devices).clone());
            }
        }
    }

    /// They go with the slow and failed traces, which last long and are always read.
    fn note_losses(&mut self) -> io::Result<()> {
        let new = self.sink.losses.iter().zip(&mut self.noted_losses).filter_map(
            |((name, now), noted)| {
                let new = now - std::mem::replace(noted, now);
                (new > 0).then(|| (format!("{}{name}", notes::NEW_LOSS), new.into()))
            },
        );
        let new: Vec<_> = new.collect();
        if !new.is_empty() {
            self.write(Kind::Traces(Class::SlowOrFailed), note(new.into_iter())?, 0);
        }
        Ok(())
    }
}
