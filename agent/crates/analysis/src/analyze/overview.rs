//! All that a report says of an analysis. It is also the form of `analyze --json`.

use borehole_model::{
    humanize::counted,
    request_row::RequestRow,
    span::Attr,
    trace_type::TraceType,
    usage::{UsageBy, UsageRow, proxy_advice},
};
use borehole_otlp::recording::notes::CURRENT_FORMAT;
use serde::Serialize;

use super::{
    Analysis, Unit,
    compare::Changes,
    count_of,
    drives::Example,
    estimate::Estimate,
    filter::{Filter, Term},
    findings::{self, Diagnosis, Finding},
    groups::{self, Dimension, DriveFigures, Group, Period},
    load::FileFacts,
    time_spent::Place,
    weights,
};

const SLOWEST: usize = 20;
const PERIODS: usize = 60;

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
    /// An estimate, in a sampled recording that has no totals.
    pub requests: u64,
    /// Whether `requests`, and the requests and bytes in `usage`, were counted one by one.
    pub has_exact_totals: bool,
    /// How many requests are in the recording.
    pub kept: u64,
    pub operations: Vec<Group>,
    pub buckets: Vec<Group>,
    pub clients: Vec<Group>,
    pub users: Vec<Group>,
    pub nodes: Vec<Group>,
    pub drives: Vec<DriveFigures>,
    pub usage: Vec<UsageRow>,
    pub background: Vec<Group>,
    /// Subscriptions and the like, by operation. They are in no other figure.
    pub long_running: Vec<Group>,
    pub timeline: Vec<Period>,
    pub slowest: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
    /// How often an operation can have happened and yet be missing from the sample.
    #[serde(skip)]
    pub max_missed: f64,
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
        let (Diagnosis { findings, verdict, time_spent }, timeline) = std::thread::scope(|scope| {
            scope.spawn(|| groups = Dimension::ALL.map(|by| self.groups(&units, by)));
            (findings::diagnose(self), self.timeline(&units, PERIODS))
        });
        let [operations, buckets, clients, users, nodes] = groups;
        let requests = count_of(units.iter().copied().filter(|unit| unit.is_served()));
        let by_operation =
            |term| self.groups(&self.select(&Filter(vec![term])), Dimension::Operation);
        let max_weight = self.sampling.max_weight("").max(requests.max_weight);
        let (usage, has_exact_totals) = (self.usage(), self.has_exact_totals());
        let counted =
            usage.iter().filter(|row| row.by == UsageBy::User).map(|it| it.usage.requests);
        let is_sampled = has_exact_totals && self.sampling.max_weight("") > 1.0;
        Overview {
            findings,
            verdict,
            time_spent,
            warnings: self.warnings(requests),
            files: self.shown_files(),
            start_unix_ns: self.extent.start,
            end_unix_ns: self.extent.end,
            spans: self.spans,
            traces: self.traces,
            requests: if is_sampled { counted.sum() } else { requests.rounded() },
            has_exact_totals,
            usage,
            kept: requests.kept,
            operations,
            buckets,
            clients,
            users,
            nodes,
            drives: self.drive_figures(),
            background: by_operation(Term::Background),
            long_running: by_operation(Term::LongRunning),
            timeline,
            slowest: self.slowest(&units, SLOWEST),
            changes: None,
            max_missed: Estimate::default().interval(max_weight).high,
        }
    }

    pub fn slowest(&self, units: &[&Unit], most: usize) -> Vec<Entry> {
        let mut reader = self.store.reader();
        let entry = |unit: &Unit| {
            let tree = reader.tree(unit.trace);
            let span = &tree[unit.node as usize];
            let name = span.text(Attr::Key).or(span.text(Attr::Prefix)).unwrap_or_default();
            Entry {
                trace_id: self.store.id(unit.trace).to_string(),
                name: span.name.into(),
                object: span
                    .text(Attr::Bucket)
                    .map_or(name.into(), |bucket| format!("{bucket}/{name}")),
                start_unix_ns: unit.start,
                duration_ns: unit.took,
                status: span.number(Attr::Status),
                failed: unit.attributes.failed,
                example: (unit.trace, unit.node),
            }
        };
        groups::slowest(units.iter().copied(), most).into_iter().map(entry).collect()
    }

    /// These units as the history would have them.
    pub fn rows<'a>(&self, units: impl Iterator<Item = &'a Unit>) -> Vec<RequestRow<'static>> {
        let mut reader = self.store.reader();
        let row = |unit: &Unit| {
            let span = &reader.tree(unit.trace)[unit.node as usize];
            let text = |attr| span.text(attr).unwrap_or_default();
            let row = RequestRow {
                start_unix_ns: unit.start,
                duration_ns: unit.took,
                status: unit.attributes.status,
                failed: unit.attributes.failed,
                request_bytes: span.number(Attr::RequestSize).unwrap_or(0),
                response_bytes: span.number(Attr::ResponseSize).unwrap_or(0),
                request_id: text(Attr::RequestId).into(),
                trace_id: self.store.id(unit.trace).to_string().into(),
                node: self.labels[unit.attributes.host].into(),
                operation: span.name.into(),
                bucket: text(Attr::Bucket).into(),
                key: span.text(Attr::Key).unwrap_or(text(Attr::Prefix)).into(),
                user: text(Attr::User).into(),
                tenant: self.tenants.of(text(Attr::User)).unwrap_or_default().into(),
                client: text(Attr::ClientAddress).into(),
                user_agent: text(Attr::UserAgent).into(),
                error: text(Attr::Error).into(),
            };
            row.into_owned()
        };
        units.map(row).collect()
    }

    /// A history keeps its totals for longer than its sampled traces.
    fn lacks_sample(&self) -> bool {
        let sampled = self.units.iter().find(|unit| unit.is_served() && unit.weight > 1.0);
        let before =
            self.log.requests().take_while(|row| sampled.is_none_or(|it| row.end < it.start));
        let expected = before.map(|row| row.count).sum::<f64>() / self.sampling.max_weight("");
        self.sampling.max_weight("") > 1.0 && expected > 50.0
    }

    /// The files of one history count as one.
    fn shown_files(&self) -> Vec<FileFacts> {
        let mut files = self.files.clone();
        files.dedup_by(|next, whole| {
            let is_part = next.is_history() && next.path == whole.path;
            if is_part {
                whole.spans += next.spans;
                whole.unreadable_stats += next.unreadable_stats;
                whole.damage = whole.damage.take().or(next.damage.take());
                for (name, count) in std::mem::take(&mut next.losses) {
                    *whole.losses.entry(name).or_default() += count;
                }
            }
            is_part
        });
        files
    }

    /// What limits the trust that the findings deserve.
    fn warnings(&self, requests: Estimate) -> Vec<String> {
        let mut warnings = Vec::new();
        for file in &self.shown_files() {
            let path = &file.path;
            let losses: Vec<_> =
                file.losses.iter().map(|(name, count)| format!("{name}={count}")).collect();
            let is_open = file.format.is_some()
                && file.end.is_none()
                && file.damage.is_none()
                && !file.is_history();
            let remarks = [
                file.damage.clone(),
                is_open.then(|| format!("{path:?} ends at a flush: its recorder was killed, ran out of room, or still runs")),
                (file.format > Some(CURRENT_FORMAT)).then(|| format!("{path:?} is from a newer Borehole; upgrade to see all of it")),
                (!losses.is_empty()).then(|| format!("the recorder of {path:?} lost: {}", losses.join(" "))),
                (file.unreadable_stats > 0).then(|| format!("{path:?} has {} of statistics that cannot be read", counted(file.unreadable_stats, "note"))),
                weights::has_no_sample(file).then(|| {
                    format!("{path:?} was sampled at 0, so its figures leave out the ordinary requests; record with a rate above 0 to estimate them")
                }),
            ];
            warnings.extend(remarks.into_iter().flatten());
        }
        let incomplete = self.requests().filter(|unit| unit.flags.is_incomplete()).count() as u64;
        let remarks = [
            (requests.rounded() > requests.kept).then(|| {
                format!("the figures are estimates from a sample of {}", counted(requests.kept, "request"))
            }),
            self.lacks_sample().then(|| "some of this time has no sampled traces, so only the requests and bytes of the usage are whole".into()),
            self.untrusted_proxy().map(proxy_advice),
            self.readings.are_dropped.then(|| "the files hold too many statistics, so the findings rest on the traces alone; give fewer".into()),
            (self.followed > 0).then(|| {
                format!("callers chose to keep {}, and those that they did not sample are missing", counted(self.followed, "request"))
            }),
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
