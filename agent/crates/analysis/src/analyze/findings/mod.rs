//! Names the causes that the data shows, by the method in docs/analysis.md.
//!
//! `episodes`, `peers` and the hardware's bounds say what to expect. `suspects` hands each request's
//! excess to a source, with the limits that `conditions` finds. `harm` tells an incident from noise,
//! and `holders` asks who had the resource. `explain` puts each suspect into words.

mod cause;
mod conditions;
mod episodes;
mod explain;
mod harm;
mod holders;
mod peers;
mod suspects;
mod unexplained;

use std::collections::{BTreeMap, BTreeSet};

use borehole_model::humanize::{counted, date_time, period};
pub use cause::{Cause, Severity};
use conditions::Condition;
use episodes::Episodes;
use harm::Harm;
use peers::Outliers;
use serde::Serialize;
use serde_json::{Value, json};
use suspects::Source;

use super::{
    Analysis,
    contrast::{self, Values},
    drives::{DriveId, Example},
    groups,
    index::Role,
    labels::Label,
    request_log::Row,
    time_set::{SECOND, TimeSet},
    time_spent::Place,
};

/// Of one cause.
const MAX_FINDINGS: usize = 5;
/// In the ranking, a failed request counts as this much lost time.
const FAILURE: f64 = SECOND;
/// A fault that was last seen this long before the recording's end is over.
const OVER: u64 = 6_000_000_000;

#[derive(Clone, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    /// The drive, node, client, prefix, key or work that is blamed.
    pub subject: String,
    /// What is wrong, the evidence, and who was hurt.
    pub sentence: String,
    /// The end of that sentence, which says who was hurt. It can be empty.
    #[serde(skip)]
    pub hurt: String,
    pub next_step: &'static str,
    pub start_unix_ns: u64,
    pub end_unix_ns: u64,
    /// It lasted until the recording ended.
    pub ongoing: bool,
    pub evidence: Evidence,
    #[serde(skip)]
    pub example: Option<Example>,
}

impl Finding {
    /// From when to when, as a sentence.
    pub fn when(&self) -> String {
        let (start, length) = (
            date_time(self.start_unix_ns),
            period(self.end_unix_ns.saturating_sub(self.start_unix_ns)),
        );
        match self.ongoing {
            true => format!("It was seen from {start} until the recording ended, {length} later."),
            false => format!(
                "It was seen from {start} for {length}, and was over when the recording ended."
            ),
        }
    }

    /// What is wrong, and the evidence.
    pub fn claim(&self) -> &str {
        self.sentence.strip_suffix(&self.hurt).unwrap_or(&self.sentence).trim_end()
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Evidence {
    /// How many were slowed.
    pub requests: u64,
    /// How many of those are in the recording.
    pub kept: usize,
    pub failed_requests: u64,
    pub time_lost_ns: u64,
    pub example_trace_id: Option<String>,
    pub time_spent: Vec<Place>,
    /// The mean of each part, over the requests that have a budget.
    pub time_budget: BTreeMap<&'static str, u64>,
    /// The figures that the sentence gives, which differ by cause.
    #[serde(flatten)]
    pub figures: serde_json::Map<String, Value>,
}

pub struct Diagnosis {
    /// The gravest come first, and then those that cost the most.
    pub findings: Vec<Finding>,
    /// What can be said of the slow requests that no finding explains.
    pub verdict: String,
    pub time_spent: Vec<Place>,
}

/// What each step after the first three works from.
struct Context<'a> {
    analysis: &'a Analysis,
    episodes: Episodes,
    conditions: Vec<Condition>,
    outliers: Outliers<'a>,
    /// The servers call each other.
    is_cluster: bool,
    /// The longest time between two slots, in which no request is sampled.
    slot_gap: f64,
}

impl<'a> Context<'a> {
    fn new(analysis: &'a Analysis) -> Self {
        let ports = analysis.links.s3_ports.len();
        let periods = analysis.readings.servers.values().flatten().map(|it| it.slot_period_ns);
        Self {
            analysis,
            slot_gap: 2.0 * periods.max().unwrap_or(0) as f64,
            episodes: Episodes::find(&analysis.log),
            conditions: conditions::find(analysis),
            outliers: peers::find(analysis),
            // A small sample can hold no call between nodes, but nodes listen on the same port.
            is_cluster: !analysis.links.transits.is_empty()
                || analysis.readings.servers.len() > 1 && ports <= 1,
        }
    }

    fn length(&self) -> f64 {
        (self.analysis.extent.end - self.analysis.extent.start) as f64
    }

    fn name(&self, label: Label) -> &'a str {
        Some(&self.analysis.labels[label]).filter(|name| !name.is_empty()).unwrap_or("(redacted)")
    }

    fn values(&self, row: &Row) -> Values<'a> {
        contrast::values(&row.attributes, &self.analysis.labels)
    }

    fn rows_during(&self, times: &TimeSet) -> impl Iterator<Item = &'a Row> + Clone {
        let (rows, first) =
            (&self.analysis.log.rows, times.bounds().map_or(u64::MAX, |[start, _]| start));
        rows[rows.partition_point(|row| row.end < first)..]
            .iter()
            .filter(|row| times.share_of(row.times()) > 0.0)
    }

    /// The recorded host that an address names.
    fn host_at(&self, address: Label) -> Option<Label> {
        let name = &self.analysis.labels[address];
        let names = [name, name.split('.').next()?]
            .into_iter()
            .filter_map(|it| self.analysis.labels.find(it));
        names.into_iter().find(|host| self.analysis.readings.servers.contains_key(host))
    }

    fn condition(&self, source: Source) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.source == source)
    }

    fn is_busy(&self, drive: DriveId, row: &Row) -> bool {
        let first = self.analysis.readings.volume_of(drive).map(|volume| volume.drives[0]);
        let busy = first.and_then(|first| self.condition(Source::Drive(first)));
        busy.is_some_and(|busy| busy.times.overlap(row.times()) > 0.0)
    }
}

/// A finding before it is ranked, and its evidence gathered.
struct Candidate<'a> {
    cause: Cause,
    severity: Severity,
    subject: String,
    /// What is wrong, and the evidence.
    claim: String,
    figures: Value,
    harm: Harm<'a>,
    times: TimeSet,
    /// The requests that it has failed, by error.
    failures: BTreeMap<String, f64>,
    /// The time that its consequences have cost, so that it comes before them.
    consequences: f64,
    /// For when it has no victims, or they would not show it.
    example: Option<Example>,
}

impl<'a> Candidate<'a> {
    fn new(cause: Cause, subject: impl Into<String>, claim: String, harm: Harm<'a>) -> Self {
        Self {
            cause,
            severity: harm.severity(),
            subject: subject.into(),
            claim,
            figures: json!({}),
            times: harm.times.clone(),
            harm,
            failures: BTreeMap::new(),
            consequences: 0.0,
            example: None,
        }
    }

    fn with(self, figures: Value) -> Self {
        Self { figures, ..self }
    }

    fn cost(&self) -> f64 {
        self.harm.lost + FAILURE * self.failures.values().sum::<f64>() + self.consequences
    }

    /// A grave fault disturbs everything a little. Such a side effect is not worth a finding.
    fn dwarfs(&self, other: &Self) -> bool {
        let is_a_wait = other.failures.is_empty() && !other.harm.victims.is_empty();
        is_a_wait
            && other.severity == Severity::Warning
            && other.harm.share < 0.2
            && other.cost() < 0.15 * self.harm.lost
            && other.harm.share_where(|it| self.times.share_of(it.row.times()) > 0.5) >= 0.75
    }

    /// Ranks it before a finding that it has caused.
    fn precede(&mut self, consequence: &Self) {
        self.consequences += consequence.cost();
        self.severity = self.severity.max(consequence.severity);
    }

    fn confirm(self, context: &Context<'a>) -> Finding {
        let (analysis, harm) = (context.analysis, &self.harm);
        let worst = groups::slowest(harm.units.iter().copied(), 1);
        let example = self.example.or(worst.first().map(|unit| (unit.trace, unit.node)));
        let failed: f64 = self.failures.values().sum();
        let commonest = self.failures.iter().max_by(|a, b| a.1.total_cmp(b.1));
        let failures = commonest
            .filter(|_| !matches!(self.cause, Cause::RequestErrors | Cause::AdmissionLimit));
        let failures = failures.map(|(error, _)| {
            format!(
                "{} failed, most often with {error}.",
                counted(failed.round() as u64, "request")
            )
        });
        // The claim itself tells of requests that have not ended.
        let has_ended = harm.units.first().is_none_or(|unit| unit.role != Role::Stuck);
        let hurt = if has_ended { harm.in_words(context) } else { String::new() };
        let hurt = format!("{hurt} {}", failures.unwrap_or_default()).trim().to_owned();
        let longest = harm.victims.iter().map(|it| it.excess).fold(0.0, f64::max);
        let waits =
            json!({ "longest_wait_ns": longest as u64, "mean_wait_ns": harm.mean_excess() as u64 });
        let figures = [waits, self.figures].into_iter().filter_map(|it| it.as_object().cloned());
        let [start, end] =
            self.times.bounds().unwrap_or([analysis.extent.start, analysis.extent.end]);
        Finding {
            cause: self.cause,
            severity: self.severity,
            subject: self.subject,
            sentence: format!("{} {hurt}", self.claim).trim().into(),
            hurt,
            next_step: self.cause.next_step(),
            start_unix_ns: start,
            end_unix_ns: end,
            ongoing: end.saturating_add(OVER) >= analysis.extent.end,
            evidence: Evidence {
                requests: harm.count.round() as u64,
                kept: harm.units.len(),
                failed_requests: failed.round() as u64,
                time_lost_ns: harm.lost as u64,
                example_trace_id: example.map(|(trace, _)| analysis.store.id(trace).to_string()),
                time_spent: analysis.time_spent(&harm.units),
                time_budget: analysis.time_budget(&harm.units),
                figures: figures.flatten().collect(),
            },
            example,
        }
    }
}

/// The verdict above findings that explain the incident.
pub fn heading(findings: usize) -> String {
    let order = if findings > 1 { ", the gravest first" } else { "" };
    format!("{}{order}.", counted(findings as u64, "finding"))
}

pub fn diagnose(analysis: &Analysis) -> Diagnosis {
    let context = Context::new(analysis);
    let (mut found, left) = explain::all(&context, suspects::find(&context));
    found.sort_by_cached_key(|it| {
        // A drive that fails is urgent even while the quorum hides it.
        (
            std::cmp::Reverse(it.severity),
            it.cause != Cause::DriveErrors,
            -it.cost() as i64,
            it.subject.clone(),
        )
    });
    let is_minor: Vec<_> =
        found.iter().map(|it| found.iter().any(|other| other.dwarfs(it))).collect();
    let mut is_minor = is_minor.into_iter();
    let mut named = BTreeSet::new();
    found
        .retain(|it| is_minor.next() != Some(true) && named.insert((it.cause, it.subject.clone())));
    let mut counts = BTreeMap::<_, usize>::new();
    found.retain(|it| {
        *counts.entry(it.cause).and_modify(|count| *count += 1).or_default() < MAX_FINDINGS
    });
    let (verdict, time_spent) = unexplained::verdict(&context, &found, left);
    let findings = found.into_iter().map(|candidate| candidate.confirm(&context)).collect();
    Diagnosis { findings, verdict, time_spent }
}
