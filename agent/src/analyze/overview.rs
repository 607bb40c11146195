//! All that a report says of an analysis. It is also the form of `analyze --json`.

use serde::Serialize;

use super::{
    Analysis, Unit,
    compare::Changes,
    drives::Example,
    filter::{Filter, Term},
    findings::{self, Finding},
    groups::{self, Dimension, DriveFigures, Group, Period},
    load::FileFacts,
    time_spent::Place,
};
use crate::{
    figures::{counted, duration},
    recording::notes::CURRENT_FORMAT,
    span::key,
    trace_type::TraceType,
};

const SLOWEST: usize = 20;
const PERIODS: usize = 60;
/// A request stands out from this many times the median of its kind, and from this length.
const OUTLIER: (u64, u64) = (10, 100_000_000);
/// A request this long is slow, even if all of its kind are.
const SLOW_ANYWAY: u64 = 1_000_000_000;

#[derive(Serialize)]
pub struct Overview {
    pub findings: Vec<Finding>,
    /// Also says so when the data shows no cause.
    pub verdict: String,
    /// For the slow requests that the verdict speaks of when there is no finding.
    pub time_spent: Vec<Place>,
    pub warnings: Vec<String>,
    pub files: Vec<FileFacts>,
    pub start_unix_ns: u64,
    pub end_unix_ns: u64,
    pub spans: u64,
    pub traces: u64,
    pub requests: u64,
    pub operations: Vec<Group>,
    pub buckets: Vec<Group>,
    pub clients: Vec<Group>,
    pub users: Vec<Group>,
    pub nodes: Vec<Group>,
    pub drives: Vec<DriveFigures>,
    pub background: Vec<Group>,
    pub timeline: Vec<Period>,
    pub slowest: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
}

/// A unit in a list.
#[derive(Serialize)]
pub struct Entry {
    pub trace_id: String,
    pub name: String,
    /// Its bucket, and its key or prefix.
    pub object: String,
    pub start_unix_ns: u64,
    pub duration_ns: u64,
    pub status: Option<u64>,
    pub failed: bool,
    #[serde(skip)]
    pub example: Example,
}

impl Analysis {
    pub fn overview(&self) -> Overview {
        let units = self.select(&Filter::default());
        let mut groups = <[Vec<Group>; 5]>::default();
        let (findings, (verdict, time_spent), timeline) = std::thread::scope(|scope| {
            scope.spawn(|| groups = Dimension::ALL.map(|by| self.groups(&units, by)));
            let findings = findings::find(self);
            let verdict = self.verdict(&findings);
            (findings, verdict, self.timeline(&units, PERIODS))
        });
        let [operations, buckets, clients, users, nodes] = groups;
        Overview {
            findings,
            verdict,
            time_spent,
            warnings: self.warnings(),
            files: self.files.clone(),
            start_unix_ns: self.extent.start,
            end_unix_ns: self.extent.end,
            spans: self.spans,
            traces: self.traces,
            requests: units.iter().filter(|unit| unit.is_served()).count() as u64,
            operations,
            buckets,
            clients,
            users,
            nodes,
            drives: self.drive_figures(),
            background: self
                .groups(&self.select(&Filter(vec![Term::Background])), Dimension::Operation),
            timeline,
            slowest: self.slowest(&units, SLOWEST),
            changes: None,
        }
    }

    pub fn slowest(&self, units: &[&Unit], most: usize) -> Vec<Entry> {
        let mut reader = self.store.reader();
        let entry = |unit: &Unit| {
            let tree = reader.tree(unit.trace);
            let span = &tree[unit.node as usize];
            let name = span.text(key::KEY).or(span.text(key::PREFIX)).unwrap_or_default();
            Entry {
                trace_id: self.store.id(unit.trace).to_string(),
                name: span.name.into(),
                object: span
                    .text(key::BUCKET)
                    .map_or(name.into(), |bucket| format!("{bucket}/{name}")),
                start_unix_ns: unit.start,
                duration_ns: unit.took,
                status: span.number(key::STATUS),
                failed: unit.failed,
                example: (unit.trace, unit.node),
            }
        };
        groups::slowest(units.iter().copied(), most).into_iter().map(entry).collect()
    }

    fn verdict(&self, findings: &[Finding]) -> (String, Vec<Place>) {
        if !findings.is_empty() {
            return (
                format!("{}, the weightiest first.", counted(findings.len() as u64, "finding")),
                Vec::new(),
            );
        }
        let usual = groups::figures_by(self.requests(), Unit::class);
        let is_slow = |unit: &&Unit| {
            unit.took >= (OUTLIER.0 * usual[&unit.class()].p50_ns).clamp(OUTLIER.1, SLOW_ANYWAY)
        };
        let slow: Vec<_> = self.requests().filter(is_slow).collect();
        let failed = self.requests().filter(|unit| unit.failed).count() as u64;
        let mut verdict = match groups::slowest(slow.iter().copied(), 1).first() {
            _ if usual.is_empty() => "No finding: the recording holds no requests.".into(),
            None => "No finding, and no request stands out as slow.".into(),
            Some(worst) => format!(
                "No finding. {} took long, up to {} (trace {}), and the data does not show a cause.",
                counted(slow.len() as u64, "request"),
                duration(worst.took),
                self.store.id(worst.trace)
            ),
        };
        if failed > 0 {
            verdict += &format!(
                " {} failed, or lost the client; search for is:error.",
                counted(failed, "request")
            );
        }
        (verdict, self.time_spent(&slow))
    }

    /// What limits the trust that the findings deserve.
    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for file in &self.files {
            let (path, setting) = (&file.path, |name| file.settings.get(name).map(String::as_str));
            let losses: Vec<_> =
                file.losses.iter().map(|(name, count)| format!("{name}={count}")).collect();
            let is_open = file.format.is_some() && file.end.is_none() && file.damage.is_none();
            let remarks = [
                file.damage.clone(),
                is_open.then(|| format!("{path:?} ends at a flush: its recorder was killed, ran out of room, or still runs")),
                (file.format > Some(CURRENT_FORMAT)).then(|| format!("{path:?} is from a newer Borehole; upgrade to see all of it")),
                (!losses.is_empty()).then(|| format!("the recorder of {path:?} lost: {}", losses.join(" "))),
                (setting("sample_rate").filter(|rate| *rate != "1"))
                    .map(|rate| format!("{path:?} was sampled at {rate}, so counts and percentiles are of what was kept")),
            ];
            warnings.extend(remarks.into_iter().flatten());
        }
        let incomplete = self.requests().filter(|unit| unit.incomplete).count() as u64;
        let remarks = [
            (incomplete > 0).then(|| format!("{} had an incomplete trace", counted(incomplete, "request"))),
            (self.cut_traces > 0).then(|| format!("{} too large to read whole", counted(self.cut_traces, "trace"))),
            (self.has(TraceType::S3) && !self.has(TraceType::Os) && !self.has(TraceType::Disk)).then(|| {
                "there are no OS spans, so drives, listings and background work cannot be judged; record without --type".into()
            }),
        ];
        warnings.extend(remarks.into_iter().flatten());
        warnings
    }
}
