//! The loop behind the live findings.
//!
//! A fault on one node shows in the requests of the others, so no node can name it alone. The agent
//! with the lowest id therefore diagnoses the recent history of all, and the others copy its findings.

use std::{
    collections::BTreeSet,
    io::Cursor,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_analysis::analyze::{
    Analysis,
    findings::{self, Cause, Finding, Severity},
    load::load_within,
};
use borehole_history::History;
use borehole_model::{
    live_finding::LiveFinding,
    time::{MINUTE, Window},
};
use borehole_otlp::recording::Lines;
use borehole_probe::{clock::wall_clock, host};

use super::{Notifier, tracker::Tracker};
use crate::{
    history::HistorySink,
    peer::PeerClient,
    query::{Query, Reply},
};

const TICK: Duration = Duration::from_secs(2);
/// The time between diagnoses while nothing is wrong, while a finding is pending, and while one is open.
const PERIODS: [Duration; 3] =
    [Duration::from_secs(8), Duration::from_secs(3), Duration::from_secs(6)];
/// A diagnosis rests for at least this many times as long as it took.
const REST: u32 = 10;
/// What is diagnosed while nothing is wrong, and otherwise. The longer one still has the time before the fault.
const LENGTHS: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(90)];
/// Of the compressed recordings of all nodes together.
const MAX_BYTES: usize = 8 << 20;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// How often an open finding is written to the history again.
const SAVE_PERIOD: Duration = Duration::from_secs(30);
const MAX_HOSTS: usize = 4096;

pub struct Monitor {
    history: Arc<HistorySink>,
    tracker: Mutex<Tracker>,
}

fn live(finding: Finding, node: &str) -> LiveFinding {
    LiveFinding {
        cause: finding.cause.name().into(),
        severity: finding.severity.name().into(),
        subject: finding.subject,
        node: node.into(),
        summary: finding.sentence.replace("when the recording ended", "at the last look"),
        next_step: finding.next_step.into(),
        start_unix_ns: finding.start_unix_ns,
        end_unix_ns: finding.end_unix_ns,
        resolved: false,
        example_trace_id: finding.evidence.example_trace_id,
    }
}

impl Monitor {
    pub fn new(history: Arc<HistorySink>) -> Arc<Self> {
        Self { history, tracker: Mutex::default() }.into()
    }

    fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn findings(&self) -> Vec<LiveFinding> {
        self.tracker().open(Instant::now()).into_iter().map(|it| it.finding).collect()
    }

    /// Answers another agent's query.
    pub fn answer(&self, query: &Query) -> Vec<Reply<'static>> {
        let recent = match query {
            Query::Recent { length, max_bytes } => {
                self.history.recent().recording(*length, *max_bytes)
            }
            _ => None,
        };
        let open = Reply::OpenFindings(self.tracker().open(Instant::now()));
        recent.map(Reply::Recording).into_iter().chain([open]).collect()
    }

    pub fn start(self: Arc<Self>, peers: Option<PeerClient>, notifier: Notifier) {
        let restorer = self.clone();
        // The disk may be the one that hangs.
        std::thread::spawn(move || restorer.restore());
        std::thread::spawn(move || {
            let (mut due, mut saved, mut hosts) = (Instant::now(), Instant::now(), BTreeSet::new());
            loop {
                std::thread::sleep(TICK.min(due.saturating_duration_since(Instant::now())));
                if !self.history.is_on() || peers.as_ref().is_some_and(|it| self.follow_leader(it))
                {
                    due = Instant::now() + TICK;
                } else if Instant::now() >= due {
                    let took = self.diagnose(peers.as_ref(), &mut hosts);
                    due = Instant::now() + self.period().max(took * REST);
                }
                let changes = self.tracker().take_changes(Instant::now());
                let open = self.findings();
                changes.iter().for_each(log_change);
                let is_due = saved.elapsed() >= SAVE_PERIOD;
                saved = if is_due { Instant::now() } else { saved };
                let lines = changes.iter().chain(open.iter().filter(|_| is_due));
                lines
                    .flat_map(serde_json::to_string)
                    .for_each(|it| self.history.disk.add_line_of_findings(it));
                notifier.tell(&open, &changes);
            }
        });
    }

    fn period(&self) -> Duration {
        let tracker = self.tracker();
        PERIODS[if tracker.is_quiet() {
            0
        } else if tracker.is_confirming() {
            1
        } else {
            2
        }]
    }

    /// So that a webhook hears that a finding has resolved, also after a restart.
    fn restore(&self) -> Option<()> {
        let lately = Window { since: wall_clock() - 10 * MINUTE, ..Window::ALL };
        let mut findings = History::open(&self.history.disk.dir).ok()?.findings(lately).ok()?;
        findings.retain(|finding| !finding.resolved);
        self.tracker().restore(findings, Instant::now());
        Some(())
    }

    /// Returns false if no agent with a lower id answers, so that this one leads.
    fn follow_leader(&self, peers: &PeerClient) -> bool {
        let mut before = peers.live().into_iter().take_while(|(id, _)| *id < peers.own_id());
        let replies =
            before.find_map(|(_, at)| peers.ask(&[at], &Query::OpenFindings, PEER_TIMEOUT).pop());
        replies.map(|replies| self.take_in(replies)).is_some()
    }

    /// Adopts the findings among these, and returns the recordings.
    fn take_in(&self, replies: impl IntoIterator<Item = Reply<'static>>) -> Vec<Vec<u8>> {
        let mut recordings = Vec::new();
        for reply in replies {
            match reply {
                Reply::OpenFindings(open) => self.tracker().adopt(open, Instant::now()),
                Reply::Recording(recording) => recordings.push(recording),
                _ => {}
            }
        }
        recordings
    }

    /// `hosts` are those whose servers have been seen to run. Returns how long the analysis took.
    fn diagnose(&self, peers: Option<&PeerClient>, hosts: &mut BTreeSet<String>) -> Duration {
        let others: Vec<_> = peers.iter().flat_map(|peers| peers.live().into_values()).collect();
        let length = LENGTHS[usize::from(!self.tracker().is_quiet())];
        let max_bytes = MAX_BYTES / (others.len() + 1);
        let replies =
            peers.map(|it| it.ask(&others, &Query::Recent { length, max_bytes }, PEER_TIMEOUT));
        let mut recordings = self.take_in(replies.into_iter().flatten().flatten());
        recordings.extend(self.history.recent().recording(length, max_bytes));
        let (began, now) = (Instant::now(), wall_clock());
        let window = Window { since: now - length.as_nanos() as u64, ..Window::ALL };
        let files =
            recordings.into_iter().flat_map(|it| Lines::new("recent".as_ref(), Cursor::new(it)));
        let Ok(analysis) = load_within(files, window).map(Analysis::new) else {
            return began.elapsed();
        };
        let node =
            if peers.is_some_and(PeerClient::has_peers) { String::new() } else { host::name() };
        let found = findings::diagnose(&analysis).findings.into_iter();
        let found = found.filter(|it| it.ongoing && it.severity > Severity::Info);
        let found = found.map(|finding| live(finding, &node)).collect();
        hosts.extend(
            analysis.running_hosts().take(MAX_HOSTS.saturating_sub(hosts.len())).map(str::to_owned),
        );
        // A server's exit soon leaves the recent history, and nothing else need show that it is gone.
        let is_still_down = |it: &LiveFinding| {
            it.cause == Cause::ServerDown.name()
                && hosts.contains(&it.subject)
                && !analysis.running_hosts().any(|host| host == it.subject)
                && now.saturating_sub(it.start_unix_ns) < 24 * 60 * MINUTE
        };
        let mut tracker = self.tracker();
        tracker.observe(found, Instant::now());
        tracker.hold(is_still_down, Instant::now(), now);
        began.elapsed()
    }
}

fn log_change(
    LiveFinding { cause, subject, severity, summary, next_step, resolved, .. }: &LiveFinding,
) {
    match resolved {
        true => log::info!("finding resolved: {cause} {subject}"),
        false => {
            log::warn!("finding opened: {cause} {subject} ({severity}): {summary} {next_step}")
        }
    }
}
