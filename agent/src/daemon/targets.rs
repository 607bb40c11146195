//! Hands each trace to the targets that want it. A trace is judged by the settings that held when
//! it began, so a change loses nothing in flight. It is delivered and redacted by the newest.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_engine::{
    join::{Fate, Ready, TargetId, Verdict},
    sample::{Allowance, Choice, Redaction, Selection, interest, kernel_policy},
};
use borehole_model::{
    hop::Hop,
    loss::{Loss, Losses},
    span::{Span, SpanKind},
    time::KernelTime,
    trace_type::TypeSet,
};
use borehole_otlp::export::{self, Redirect};

use super::{meters::Meters, pipeline::Needs};
use crate::{
    config::{Target, recorded_settings},
    control::{Status, TargetStatus},
    sinks::{Brief, FlightRecorder, Outbox, Recorder, Tapper, terminal},
};

pub const LONGEST_FLUSH: Duration = Duration::from_secs(10);
/// Earlier settings are forgotten after this long or this many changes, even if a trace is open.
const LONGEST_MEMORY: Duration = Duration::from_secs(300);
const MOST_ERAS: usize = 1024;
/// Events are at most this old when the agent gets them, unless it is overrun.
const EVENT_DELAY: Duration = Duration::from_secs(1);
/// How long a `--cluster` command that has ended still gets the traces that were in flight.
const LAST_CALL: Duration = Duration::from_secs(4);

/// The time from one change to the next.
struct Era {
    since: KernelTime,
    selections: Vec<(String, Selection)>,
    /// The same targets, in the same order.
    ids: Arc<[TargetId]>,
}

enum SinkKind {
    Collector(Redirect),
    Flight,
    /// A `--cluster` command on some node.
    Remote,
    /// The command's own file or terminal.
    Local,
}

struct Sink {
    outbox: Outbox,
    kind: SinkKind,
    redaction: Redaction,
    allowance: Allowance,
    losses: Arc<Losses>,
    last_wanted: Instant,
}

impl Sink {
    fn new(outbox: Outbox, kind: SinkKind, losses: Arc<Losses>) -> Self {
        let (redaction, allowance) = Default::default();
        Self { outbox, kind, redaction, allowance, losses, last_wanted: Instant::now() }
    }
}

pub struct Targets {
    current: Vec<Target>,
    eras: VecDeque<Era>,
    sinks: BTreeMap<String, Sink>,
    losses: Arc<Losses>,
    /// By sinks that are gone.
    delivered: u64,
    salt: u64,
    /// Takes the spans of the target that has no link, in place of the terminal.
    recorder: Option<Recorder>,
    /// Only `run` has one.
    pub flights: Option<Arc<FlightRecorder>>,
    pub meters: Meters,
}

impl Targets {
    pub fn new(losses: Arc<Losses>, recorder: Option<Recorder>, meters: Meters) -> Self {
        Self {
            meters,
            recorder,
            flights: None,
            current: Vec::new(),
            eras: VecDeque::new(),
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
        self.sinks.values().any(|sink| sink.outbox.is_broken())
    }

    /// What `next`, and the traces in flight, need of the kernel. Without `next`, what is in force.
    pub fn needs(&self, next: Option<&[Target]>) -> Needs {
        let current = next.unwrap_or(&self.current).iter().filter(|target| target.enabled);
        let current: Vec<_> = current.map(|target| &target.selection).collect();
        let earlier: Vec<_> = self
            .eras
            .iter()
            .flat_map(|era| &era.selections)
            .map(|(_, selection)| selection)
            .collect();
        let all = || current.iter().chain(&earlier);
        let mut stuck_after: Vec<_> = all().filter_map(|selection| selection.stuck_after).collect();
        stuck_after.sort();
        stuck_after.dedup();
        let mut needs = Needs {
            types: all().fold(TypeSet::NONE, |types, selection| types.union(selection.types)),
            policy: kernel_policy(&current, &earlier, self.salt),
            interest: interest(&all().copied().collect::<Vec<_>>()),
            stuck_after,
        };
        if self.meters.are_on_with(next.unwrap_or(&self.current)) {
            (needs.interest.threshold, needs.policy.times_drives) = (0, 1);
        }
        needs
    }

    /// Traces that begin from `since` go by these targets.
    pub fn change(&mut self, targets: Vec<Target>, since: KernelTime) -> std::io::Result<()> {
        self.meters.change(&targets)?;
        self.flights.iter().for_each(|flights| flights.set(targets.iter().find_map(brief)));
        for target in &targets {
            let is_flight = target.flight.is_some();
            if target.enabled
                && let Entry::Occupied(sink) = self.sinks.entry(target.name.clone())
                && matches!(sink.get().kind, SinkKind::Flight) != is_flight
            {
                let Sink { outbox, .. } = sink.remove();
                self.delivered += outbox.progress().delivered;
                std::thread::spawn(|| outbox.finish(Instant::now() + LONGEST_FLUSH));
            }
            if target.enabled && !self.sinks.contains_key(&target.name) {
                let sink = self.start_sink(target)?;
                self.sinks.insert(target.name.clone(), sink);
            }
            if let Some(sink) = self.sinks.get_mut(&target.name) {
                sink.redaction = target.redaction.clone();
                if let (SinkKind::Collector(redirect), Some(link)) = (&sink.kind, &target.link) {
                    redirect.to(link);
                }
            }
        }
        let enabled = targets.iter().filter(|target| target.enabled);
        self.eras.push_back(Era {
            since,
            ids: enabled.clone().map(|target| TargetId::named(&target.name)).collect(),
            selections: enabled
                .map(|target| (target.name.clone(), target.selection.clone()))
                .collect(),
        });
        self.current = targets;
        Ok(())
    }

    fn start_sink(&mut self, target: &Target) -> std::io::Result<Sink> {
        let losses = Arc::new(Losses::part_of(self.losses.clone()));
        let (outbox, kind) = if let Some(link) = &target.link {
            let (outlet, redirect) = export::start(link.clone(), losses.clone())?;
            (Outbox::Packed(outlet, Default::default()), SinkKind::Collector(redirect))
        } else if let Some(flights) = self.flights.clone().filter(|_| target.flight.is_some()) {
            (flights.start(losses.clone()).into(), SinkKind::Flight)
        } else if let Some(recorder) = self.recorder.take() {
            (recorder.start(losses.clone()).into(), SinkKind::Local)
        } else {
            (terminal::start(losses.clone()).into(), SinkKind::Local)
        };
        Ok(Sink::new(outbox, kind, losses))
    }

    /// Adds the sink of a `--cluster` command. Its target has to come with the next change.
    pub fn add_remote_sink(&mut self, name: String, tapper: Tapper) {
        let losses = Arc::new(Losses::part_of(self.losses.clone()));
        let outbox = tapper.start(losses.clone()).into();
        self.sinks.insert(name, Sink::new(outbox, SinkKind::Remote, losses));
    }

    /// Whether every target joins a caller whose context is on the wire.
    pub fn trust_callers(&self) -> bool {
        self.current.iter().all(|target| !target.enabled || target.selection.application_aware)
    }

    /// Gives each target its copy. Returns what the callees have to hear, and what became of the
    /// root if shared work links to it.
    pub fn judge(&mut self, ready: Ready) -> (Vec<(Hop, Verdict)>, Option<Fate>) {
        let (trace, root) = (&ready.trace, &ready.trace.spans[0]);
        self.meters.count(trace);
        let era = self.eras.partition_point(|era| era.since <= trace.origin.began);
        let Some(era) = self.eras.get(era.saturating_sub(1)) else { return Default::default() };
        let blank = |(hop, call): (Hop, &Span)| {
            let (judges, times) = (era.ids.clone(), [call.start, call.end]);
            (hop, Verdict { judges, adoptions: Vec::new(), times, shift: ready.shift })
        };
        let mut verdicts: Vec<_> = trace.calls().map(blank).collect();
        let is_linked_to = root.kind == SpanKind::Server && !root.links.is_empty();
        let mut fate = is_linked_to.then(|| Fate { span: root.id, traces: Vec::new() });
        let rulings: Vec<_> = era.ids.iter().map(|id| (*id, ready.ruling(*id))).collect();
        let (mut trace, last) = (Some(ready.trace), era.ids.last().copied());
        for ((name, selection), (id, ruling)) in era.selections.iter().zip(rulings) {
            let owned = trace.take_if(|_| Some(id) == last).map(Cow::Owned);
            let lent = owned.or(trace.as_ref().map(Cow::Borrowed));
            let Some((sink, lent)) = self.sinks.get_mut(name).zip(lent) else { continue };
            let choice = selection.select(lent, ruling, &mut sink.allowance, &sink.losses);
            let Some(Choice { copy, root, callees }) = choice else { continue };
            for ((_, verdict), adoption) in verdicts.iter_mut().zip(callees) {
                verdict.adoptions.push((id, adoption));
            }
            if let Some(fate) = fate.as_mut().filter(|_| root.is_sampled) {
                fate.traces.push((id, root.trace));
            }
            if let Some(mut copy) = copy {
                self.meters.note_kept(name, &copy);
                sink.redaction.apply(&mut copy);
                sink.outbox.add(copy);
            }
        }
        (verdicts, fate)
    }

    pub fn flush(&mut self) {
        self.sinks.values_mut().for_each(|sink| sink.outbox.flush());
    }

    /// Forgets the settings that no open trace began under, and the sinks that only those had.
    /// Returns whether any settings went.
    pub fn tidy(&mut self, oldest_open: Option<KernelTime>, now: KernelTime) -> bool {
        let before = self.eras.len();
        while let Some(next) = self.eras.get(1)
            && (oldest_open.unwrap_or(now).since(next.since) > EVENT_DELAY
                || now.since(next.since) > LONGEST_MEMORY
                || self.eras.len() > MOST_ERAS)
        {
            self.eras.pop_front();
        }
        let is_over = |name: &String, sink: &mut Sink| {
            let is_tap = matches!(sink.kind, SinkKind::Remote);
            let is_wanted = |era: &Era| era.selections.iter().any(|(owner, _)| owner == name);
            if self.eras.iter().rev().take(if is_tap { 1 } else { usize::MAX }).any(is_wanted) {
                sink.last_wanted = Instant::now();
            }
            sink.last_wanted.elapsed() > if is_tap { LAST_CALL } else { LONGEST_FLUSH }
        };
        for (_, Sink { outbox, kind, .. }) in self.sinks.extract_if(.., is_over) {
            if matches!(kind, SinkKind::Remote) {
                std::thread::spawn(|| outbox.finish(Instant::now() + LONGEST_FLUSH));
            } else {
                self.delivered += outbox.finish(Instant::now());
            }
        }
        self.eras.len() != before
    }

    pub fn status(&self) -> Vec<TargetStatus> {
        let status = |target: &Target| {
            let sink = self.sinks.get(&target.name);
            let progress = sink.map(|sink| sink.outbox.progress()).unwrap_or_default();
            TargetStatus {
                name: target.name.clone(),
                enabled: target.enabled,
                endpoint: target.link.as_ref().map(|link| link.destination.endpoint.to_string()),
                flight: target.flight.is_some(),
                types: target.selection.types.names(),
                sample_rate: target.selection.rate.share,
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
        let (deadline, pushers) = (Instant::now() + LONGEST_FLUSH, self.meters.close(status));
        let flushed: u64 = self.sinks.into_values().map(|sink| sink.outbox.finish(deadline)).sum();
        pushers.into_iter().for_each(|pusher| pusher.finish(deadline));
        self.delivered + flushed
    }
}

fn brief(target: &Target) -> Option<Brief> {
    let (threshold, shown) = target.flight.clone()?;
    let settings = recorded_settings(shown, target.redaction.hides_any()).collect();
    Some(Brief { threshold, added: target.resource.clone(), settings })
}
