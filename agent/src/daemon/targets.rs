//! Hands each trace to the targets that want it. A trace is sampled by the settings that held when
//! it began, so a change loses nothing in flight. It is delivered and redacted by the newest.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_engine::{
    join::{LinkTarget, Ready, RemoteDecision, TargetId},
    sample::{ProxyDetector, Sampled, Sampler, kernel_policy, pre_filter},
};
use borehole_model::{
    hop::Hop,
    loss::{Loss, Losses},
    request_row::RequestRow,
    span::{Resource, Span, SpanKind, Trace},
    stats::Stats,
    time::KernelTime,
    trace_type::TypeSet,
};
use borehole_otlp::export;

use super::{
    meters::Meters,
    pipeline::CaptureSpec,
    sink::{Sink, SinkKind},
};
use crate::{
    config::{Target, recorded_settings},
    control::{Status, TargetStatus},
    history::HistoryTarget,
    sinks::{
        FlightConfig, FlightRecorder, Recorder, RemoteSink, SinkBuffer, StatsWriter, terminal,
    },
};

pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// Earlier settings are forgotten after this long or this many changes, even if a trace is open.
const RETENTION: Duration = Duration::from_secs(300);
const MAX_EPOCHS: usize = 1024;
/// Events are at most this old when the agent gets them, unless it is overrun.
const EVENT_DELAY: Duration = Duration::from_secs(1);
/// How long a command that has ended still gets the traces that were in flight.
const LAST_CALL: Duration = Duration::from_secs(4);

/// The time from one change to the next.
struct ConfigEpoch {
    since: KernelTime,
    samplers: Vec<(String, Sampler)>,
    /// The same targets, in the same order.
    ids: Arc<[TargetId]>,
}

pub struct Targets {
    current: Vec<Target>,
    epochs: VecDeque<ConfigEpoch>,
    sinks: BTreeMap<String, Sink>,
    losses: Arc<Losses>,
    /// By sinks that are gone.
    delivered: u64,
    salt: u64,
    /// Takes the spans of the target that has no link, in place of the terminal.
    recorder: Option<Recorder>,
    /// Only `run` has these two.
    pub flights: Option<Arc<FlightRecorder>>,
    pub history: Option<HistoryTarget>,
    pub meters: Meters,
    pub proxy_detector: ProxyDetector,
}

impl Targets {
    pub fn new(losses: Arc<Losses>, recorder: Option<Recorder>, meters: Meters) -> Self {
        Self {
            meters,
            recorder,
            flights: None,
            history: None,
            proxy_detector: ProxyDetector::default(),
            current: Vec::new(),
            epochs: VecDeque::new(),
            sinks: BTreeMap::new(),
            losses,
            delivered: 0,
            salt: fastrand::u64(..),
        }
    }

    /// Whether `next`, or without it what is in force, needs any probe.
    pub fn want_probes(&self, next: Option<&[Target]>) -> bool {
        let targets = next.unwrap_or(&self.current);
        targets.iter().any(|target| target.enabled) || self.meters.are_on_with(targets)
    }

    /// Whether standard output, as the only destination, has been closed.
    pub fn is_broken(&self) -> bool {
        self.sinks.values().any(|sink| sink.buffer.is_broken())
    }

    /// What `next`, and the traces in flight, need of the kernel. Without `next`, what is in force.
    pub fn needs(&self, next: Option<&[Target]>) -> CaptureSpec {
        let current = next.unwrap_or(&self.current).iter().filter(|target| target.enabled);
        let has_flight_recorder = current.clone().any(|target| target.flight.is_some());
        let has_history = current.clone().any(|target| target.history.is_some());
        let shows_in_flight = current.clone().any(|target| target.is_top);
        let current: Vec<_> = current.map(|target| &target.sampler).collect();
        let earlier: Vec<_> = self
            .epochs
            .iter()
            .flat_map(|epoch| &epoch.samplers)
            .map(|(_, sampler)| sampler)
            .collect();
        let all = || current.iter().chain(&earlier);
        let mut stuck_after: Vec<_> = all().filter_map(|sampler| sampler.stuck_after).collect();
        stuck_after.sort();
        stuck_after.dedup();
        let has_stats =
            has_flight_recorder || has_history || self.recorder.is_some() || self.have_stats();
        let mut needs = CaptureSpec {
            types: all().fold(TypeSet::NONE, |types, sampler| types.union(sampler.types)),
            policy: kernel_policy(&current, &earlier, self.salt),
            pre_filter: pre_filter(&all().copied().collect::<Vec<_>>()),
            stuck_after,
            has_flight_recorder,
            has_stats,
            shows_in_flight,
        };
        needs.pre_filter.counts = has_stats;
        if self.meters.are_on_with(next.unwrap_or(&self.current)) {
            (needs.pre_filter.counts, needs.policy.times_drives) = (true, 1);
        }
        needs
    }

    /// Traces that begin from `since` go by these targets.
    pub fn change(&mut self, targets: Vec<Target>, since: KernelTime) -> std::io::Result<()> {
        self.meters.change(&targets)?;
        self.flights.iter().for_each(|flights| flights.set(targets.iter().find_map(flight_config)));
        self.history.iter_mut().for_each(|history| history.change(&targets));
        for stats in self.sinks.values_mut().filter_map(|sink| sink.stats.as_mut()) {
            stats.target.enabled = false;
        }
        for target in &targets {
            if target.enabled
                && let Entry::Occupied(sink) = self.sinks.entry(target.name.clone())
                && !sink.get().suits(target)
            {
                let Sink { buffer, .. } = sink.remove();
                self.delivered += buffer.progress().delivered;
                std::thread::spawn(|| buffer.finish(Instant::now() + FLUSH_TIMEOUT));
            }
            if target.enabled && !self.sinks.contains_key(&target.name) {
                let sink = self.start_sink(target)?;
                self.sinks.insert(target.name.clone(), sink);
            }
            if let Some(sink) = self.sinks.get_mut(&target.name) {
                sink.redaction = target.redaction.clone();
                sink.stats.iter_mut().for_each(|stats| stats.target = target.clone());
                if let (SinkKind::Collector(updater), Some(link)) = (&sink.kind, &target.link) {
                    updater.to(link);
                }
            }
        }
        let enabled = targets.iter().filter(|target| target.enabled);
        self.epochs.push_back(ConfigEpoch {
            since,
            ids: enabled.clone().map(|target| TargetId::named(&target.name)).collect(),
            samplers: enabled.map(|target| (target.name.clone(), target.sampler.clone())).collect(),
        });
        self.current = targets;
        Ok(())
    }

    fn start_sink(&mut self, target: &Target) -> std::io::Result<Sink> {
        let losses = Arc::new(Losses::part_of(self.losses.clone()));
        let is_recorded = target.link.is_none()
            && (target.flight.is_some() || target.history.is_some() || self.recorder.is_some());
        let (buffer, kind) = if let Some(link) = &target.link {
            let (sender, updater) = export::start(link.clone(), losses.clone())?;
            (SinkBuffer::Packed(sender, Default::default()), SinkKind::Collector(updater))
        } else if let Some(flights) = self.flights.clone().filter(|_| target.flight.is_some()) {
            (flights.start(losses.clone()).into(), SinkKind::Flight)
        } else if let Some(history) = self.history.as_ref().filter(|_| target.history.is_some()) {
            (
                history.sink.clone().start(losses.clone()).into(),
                SinkKind::History(history.sink.clone()),
            )
        } else if target.is_top {
            (SinkBuffer::Discarded, SinkKind::Local)
        } else if let Some(recorder) = self.recorder.take() {
            (recorder.start(losses.clone()).into(), SinkKind::Local)
        } else {
            (terminal::start(losses.clone()).into(), SinkKind::Local)
        };
        let stats = is_recorded.then(|| StatsWriter::new(target.clone()));
        Ok(Sink { stats, ..Sink::new(buffer, kind, losses) })
    }

    /// Adds the sink of a command that has asked this agent. Its target has to come with the next change.
    pub fn add_remote_sink(&mut self, target: &Target, remote_sink: RemoteSink) {
        let losses = Arc::new(Losses::part_of(self.losses.clone()));
        let stats = remote_sink.as_recording.then(|| StatsWriter::new(target.clone()));
        let sink = Sink::new(remote_sink.start(losses.clone()).into(), SinkKind::Remote, losses);
        self.sinks.insert(target.name.clone(), Sink { stats, ..sink });
    }

    /// Whether any target writes a recording, which has statistics.
    pub fn have_stats(&self) -> bool {
        self.sinks.values().filter_map(|sink| sink.stats.as_ref()).any(|it| it.target.enabled)
    }

    /// Takes a request that no target keeps.
    pub fn count(&mut self, trace: &Trace) {
        self.add_to_totals(trace);
        if let Some(history) = &self.history {
            history.row_of(trace).inspect(|row| history.sink.add_row(row));
        }
    }

    fn add_to_totals(&mut self, trace: &Trace) {
        self.meters.count(trace);
        if let Some(first) = self.current.first().filter(|_| trace.is_request()) {
            self.proxy_detector.count(&first.sampler.trusted_proxies, trace);
        }
        self.sinks.values_mut().flat_map(|sink| &mut sink.stats).for_each(|it| it.count(trace));
    }

    pub fn add_stats(&self, resource: &Resource, stats: &Stats) {
        for sink in self.sinks.values() {
            let note = sink.stats.as_ref().and_then(|it| it.server_note(resource, stats.clone()));
            note.into_iter().for_each(|note| sink.add_note(note));
        }
    }

    /// Sends each recording the totals of the requests since last time.
    pub fn flush_totals(&mut self) {
        self.sinks.values_mut().for_each(Sink::flush_totals);
    }

    /// Whether every target joins a caller whose context is on the wire.
    pub fn trust_callers(&self) -> bool {
        self.current.iter().all(|target| !target.enabled || target.sampler.application_aware)
    }

    /// Gives each target its copy. Returns what the callees have to hear, and what became of the
    /// root if shared work links to it.
    pub fn route(&mut self, ready: Ready) -> (Vec<(Hop, RemoteDecision)>, Option<LinkTarget>) {
        self.add_to_totals(&ready.trace);
        let mut row =
            self.history.as_ref().and_then(|it| Some(it.row_of(&ready.trace)?.into_owned()));
        let outcome = self.sample(ready, &mut row);
        self.history.iter().zip(row).for_each(|(history, row)| history.sink.add_row(&row));
        outcome
    }

    /// `row` gets the trace's id if the history keeps it.
    fn sample(
        &mut self,
        ready: Ready,
        row: &mut Option<RequestRow>,
    ) -> (Vec<(Hop, RemoteDecision)>, Option<LinkTarget>) {
        let (trace, root) = (&ready.trace, &ready.trace.spans[0]);
        let epoch = self.epochs.partition_point(|epoch| epoch.since <= trace.origin.began);
        let Some(epoch) = self.epochs.get(epoch.saturating_sub(1)) else {
            return Default::default();
        };
        let blank = |(hop, call): (Hop, &Span)| {
            let (deciders, times) = (epoch.ids.clone(), [call.start, call.end]);
            (
                hop,
                RemoteDecision { deciders, parent_contexts: Vec::new(), times, shift: ready.shift },
            )
        };
        let mut decisions: Vec<_> = trace.calls().map(blank).collect();
        let is_linked_to = root.kind == SpanKind::Server && !root.links.is_empty();
        let mut link_target =
            is_linked_to.then(|| LinkTarget { span: root.id, traces: Vec::new() });
        let inherited_by_target: Vec<_> =
            epoch.ids.iter().map(|id| (*id, ready.inherited(*id))).collect();
        let (mut trace, last) = (Some(ready.trace), epoch.ids.last().copied());
        for ((name, sampler), (id, inherited)) in epoch.samplers.iter().zip(inherited_by_target) {
            let owned = trace.take_if(|_| Some(id) == last).map(Cow::Owned);
            let lent = owned.or(trace.as_ref().map(Cow::Borrowed));
            let Some((sink, lent)) = self.sinks.get_mut(name).zip(lent) else { continue };
            let choice = sampler.select(lent, inherited, &mut sink.token_bucket, &sink.losses);
            let Some(Sampled { copy, root, callees }) = choice else { continue };
            if let Some((history, copy)) =
                self.history.as_mut().zip(copy.as_ref()).filter(|_| sink.is_history())
            {
                if !history.admits(copy) {
                    continue;
                }
                row.iter_mut().for_each(|row| row.trace_id = copy.id.to_string().into());
            }
            for ((_, decision), parent_context) in decisions.iter_mut().zip(callees) {
                decision.parent_contexts.push((id, parent_context));
            }
            if let Some(link_target) = link_target.as_mut().filter(|_| root.is_sampled) {
                link_target.traces.push((id, root.trace));
            }
            if let Some(mut copy) = copy {
                self.meters.note_kept(name, &copy);
                sink.redaction.apply(&mut copy);
                sink.buffer.add(copy);
            }
        }
        (decisions, link_target)
    }

    pub fn flush(&mut self) {
        self.sinks.values_mut().for_each(|sink| sink.buffer.flush());
    }

    /// Forgets the settings that no open trace began under, and the sinks that only those had.
    /// Returns whether any settings went.
    pub fn tidy(&mut self, oldest_open: Option<KernelTime>, now: KernelTime) -> bool {
        let before = self.epochs.len();
        while let Some(next) = self.epochs.get(1)
            && (oldest_open.unwrap_or(now).since(next.since) > EVENT_DELAY
                || now.since(next.since) > RETENTION
                || self.epochs.len() > MAX_EPOCHS)
        {
            self.epochs.pop_front();
        }
        let is_over = |name: &String, sink: &mut Sink| {
            let is_tap = matches!(sink.kind, SinkKind::Remote);
            let is_wanted =
                |epoch: &ConfigEpoch| epoch.samplers.iter().any(|(owner, _)| owner == name);
            if self.epochs.iter().rev().take(if is_tap { 1 } else { usize::MAX }).any(is_wanted) {
                sink.last_wanted = Instant::now();
            }
            sink.last_wanted.elapsed() > if is_tap { LAST_CALL } else { FLUSH_TIMEOUT }
        };
        for (_, sink) in self.sinks.extract_if(.., is_over) {
            if matches!(sink.kind, SinkKind::Remote) {
                std::thread::spawn(|| sink.finish(Instant::now() + FLUSH_TIMEOUT));
            } else {
                self.delivered += sink.finish(Instant::now());
            }
        }
        self.epochs.len() != before
    }

    pub fn status(&self) -> Vec<TargetStatus> {
        let status = |target: &Target| {
            let sink = self.sinks.get(&target.name);
            let progress = sink.map(|sink| sink.buffer.progress()).unwrap_or_default();
            TargetStatus {
                name: target.name.clone(),
                enabled: target.enabled,
                endpoint: target.link.as_ref().map(|link| link.destination.endpoint.to_string()),
                flight: target.flight.is_some(),
                history: target.history.is_some(),
                types: target.sampler.types.names(),
                sample_rate: target.sampler.rate.share,
                spans_delivered: progress.delivered,
                spans_queued: progress.held as u64,
                problem: progress.problem,
                losses: Loss::OF_TARGETS
                    .map(|loss| (loss.name().into(), sink.map_or(0, |sink| sink.losses.get(loss))))
                    .into(),
            }
        };
        self.current.iter().map(status).collect()
    }

    /// Flushes every target, and returns how many spans were delivered in all.
    pub fn finish(mut self, status: &Status) -> u64 {
        self.flush_totals();
        let (deadline, pushers) = (Instant::now() + FLUSH_TIMEOUT, self.meters.close(status));
        let flushed: u64 = self.sinks.into_values().map(|sink| sink.finish(deadline)).sum();
        pushers.into_iter().for_each(|pusher| pusher.finish(deadline));
        self.delivered + flushed
    }
}

fn flight_config(target: &Target) -> Option<FlightConfig> {
    let (threshold, shown) = target.flight.clone()?;
    let settings = recorded_settings(shown, target.redaction.hides_any()).collect();
    Some(FlightConfig { threshold, added: target.resource.clone(), settings })
}
