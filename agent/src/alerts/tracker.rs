//! Opens and resolves findings with hysteresis, so that a burst pages nobody and a fault pages once.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use borehole_model::{live_finding::LiveFinding, time::SECOND};

use crate::query::OpenFinding;

/// A finding opens once its fault has lasted this long, and diagnoses this far apart have both seen it.
const MIN_LENGTH: u64 = 10 * SECOND;
const CONFIRMATION: Duration = Duration::from_secs(3);
/// One that has not opened is forgotten after this long. It is also the oldest news that a peer can bring.
const PENDING_TIMEOUT: Duration = Duration::from_secs(15);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);
/// Of those that are open, and of those that are pending.
const MAX_FINDINGS: usize = 64;

struct Tracked {
    finding: LiveFinding,
    first_seen: Instant,
    last_seen: Instant,
}

#[derive(Default)]
pub struct Tracker {
    /// Both are by key.
    pending: BTreeMap<String, Tracked>,
    open: BTreeMap<String, Tracked>,
    changes: Vec<LiveFinding>,
}

fn is_graver(finding: &LiveFinding, than: &LiveFinding) -> bool {
    finding.severity == "critical" && than.severity != "critical"
}

impl Tracker {
    pub fn is_quiet(&self) -> bool {
        self.pending.is_empty() && self.open.is_empty()
    }

    pub fn is_confirming(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Takes what a diagnosis has found to be going on, the gravest first.
    pub fn observe(&mut self, found: Vec<LiveFinding>, now: Instant) {
        for finding in found {
            let key = finding.key();
            let first_seen = self.pending.remove(&key).map_or(now, |it| it.first_seen);
            let has_lasted =
                finding.end_unix_ns.saturating_sub(finding.start_unix_ns) >= MIN_LENGTH;
            if self.open.contains_key(&key) || has_lasted && now - first_seen >= CONFIRMATION {
                self.note_open(finding, now);
            } else if self.pending.len() < MAX_FINDINGS && !self.is_covered(&finding) {
                self.pending.insert(key, Tracked { finding, first_seen, last_seen: now });
            }
        }
    }

    /// Takes what another agent has open.
    pub fn adopt(&mut self, others: Vec<OpenFinding>, now: Instant) {
        for OpenFinding { finding, unseen_for } in others {
            let seen = now.checked_sub(unseen_for).filter(|_| unseen_for < PENDING_TIMEOUT);
            seen.into_iter().for_each(|seen| self.note_open(finding.clone(), seen));
        }
    }

    /// Takes what was open when the agent last stopped. Their receivers know of them already.
    pub fn restore(&mut self, findings: Vec<LiveFinding>, now: Instant) {
        findings.into_iter().for_each(|finding| self.note_open(finding, now));
        self.changes.clear();
    }

    /// Counts these open findings as seen.
    pub fn hold(&mut self, goes_on: impl Fn(&LiveFinding) -> bool, now: Instant, unix_nanos: u64) {
        for tracked in self.open.values_mut().filter(|it| goes_on(&it.finding)) {
            (tracked.last_seen, tracked.finding.end_unix_ns) = (now, unix_nanos);
        }
    }

    /// One fault can look like several causes in turn, as when a drive hangs and is then slow.
    fn is_covered(&self, finding: &LiveFinding) -> bool {
        let covers =
            |open: &LiveFinding| open.subject == finding.subject && !is_graver(finding, open);
        self.open.values().any(|it| covers(&it.finding))
    }

    fn note_open(&mut self, mut finding: LiveFinding, seen: Instant) {
        let key = finding.key();
        if let Some(known) = self.open.get_mut(&key) {
            // A diagnosis sees only the last of a long fault, and an alert's labels must not flap.
            finding.start_unix_ns = known.finding.start_unix_ns;
            if is_graver(&finding, &known.finding) {
                self.changes.push(finding.clone());
            } else if seen < known.last_seen {
                return;
            } else {
                finding.severity = known.finding.severity.clone();
            }
            (known.finding, known.last_seen) = (finding, seen.max(known.last_seen));
        } else if self.open.len() < MAX_FINDINGS && !self.is_covered(&finding) {
            self.resolve(|it| it.finding.subject == finding.subject);
            self.changes.push(finding.clone());
            self.open.insert(key, Tracked { finding, first_seen: seen, last_seen: seen });
        }
    }

    fn resolve(&mut self, is_over: impl Fn(&Tracked) -> bool) {
        let over = self.open.extract_if(.., |_, tracked| is_over(tracked));
        self.changes.extend(over.map(|(_, it)| LiveFinding { resolved: true, ..it.finding }));
    }

    /// Returns those that have opened, become critical or resolved since last time.
    pub fn take_changes(&mut self, now: Instant) -> Vec<LiveFinding> {
        self.pending.retain(|_, it| now - it.last_seen < PENDING_TIMEOUT);
        self.resolve(|it| now - it.last_seen >= RESOLVE_TIMEOUT);
        std::mem::take(&mut self.changes)
    }

    pub fn open(&self, now: Instant) -> Vec<OpenFinding> {
        let told = |it: &Tracked| OpenFinding {
            finding: it.finding.clone(),
            unseen_for: now - it.last_seen,
        };
        self.open.values().map(told).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding(cause: &str, severity: &str, [start, end]: [u64; 2]) -> LiveFinding {
        LiveFinding {
            cause: cause.into(),
            subject: "/mnt/d3".into(),
            severity: severity.into(),
            start_unix_ns: start * SECOND,
            end_unix_ns: end * SECOND,
            ..LiveFinding::default()
        }
    }

    /// Diagnoses every three seconds for three minutes, and returns each change with its second.
    fn changes(found_at: impl Fn(u64) -> Vec<LiveFinding>) -> Vec<String> {
        let (mut tracker, start, mut told) = (Tracker::default(), Instant::now(), Vec::new());
        for second in (0..180).step_by(3) {
            let now = start + Duration::from_secs(second);
            tracker.observe(found_at(second), now);
            told.extend(tracker.take_changes(now).into_iter().map(|it| {
                format!(
                    "{second} {} {}",
                    it.cause,
                    if it.resolved { "resolved" } else { &it.severity }
                )
            }));
        }
        told
    }

    fn during(
        seconds: std::ops::Range<u64>,
        second: u64,
        cause: &str,
        severity: &str,
    ) -> Vec<LiveFinding> {
        seconds
            .contains(&second)
            .then(|| finding(cause, severity, [seconds.start, second]))
            .into_iter()
            .collect()
    }

    #[test]
    fn a_burst_opens_nothing_and_a_fault_that_comes_and_goes_opens_once() {
        assert_eq!(changes(|second| during(0..9, second, "cpu", "critical")), [""; 0]);
        let flapping = |second| {
            during(0..100, second, "cpu", "warning").into_iter().filter(move |_| second % 12 == 0)
        };
        assert_eq!(changes(|it| flapping(it).collect()), ["12 cpu warning", "126 cpu resolved"]);
    }

    #[test]
    fn one_subject_has_one_finding_at_a_time_which_only_grows_graver() {
        let told = changes(|second| {
            let causes = [
                (0..30, "slow-drive", "warning"),
                (15..60, "hang", "critical"),
                (45..70, "slow-drive", "warning"),
            ];
            causes
                .into_iter()
                .flat_map(|(times, cause, severity)| during(times, second, cause, severity))
                .collect()
        });
        assert_eq!(
            told,
            [
                "12 slow-drive warning",
                "27 slow-drive resolved",
                "27 hang critical",
                "87 hang resolved"
            ]
        );
    }

    #[test]
    fn agents_that_tell_each_other_resolve_together_and_do_not_reopen() {
        let ([mut leader, mut follower], start) = (<[Tracker; 2]>::default(), Instant::now());
        let mut told = Vec::new();
        for second in (0..90).step_by(3) {
            let now = start + Duration::from_secs(second);
            leader.observe(during(0..20, second, "cpu", "warning"), now);
            follower.adopt(leader.open(now), now);
            told.extend(leader.take_changes(now).iter().map(|it| (second, "leader", it.resolved)));
            leader.adopt(follower.open(now), now);
            told.extend(
                follower.take_changes(now).iter().map(|it| (second, "follower", it.resolved)),
            );
        }
        assert_eq!(
            told,
            [
                (12, "leader", false),
                (12, "follower", false),
                (48, "leader", true),
                (48, "follower", true)
            ]
        );
    }
}
