//! Names the causes that the data shows. docs/analysis.md gives each rule and its thresholds.
//!
//! The figures and shares in a finding are weighted for sampling. Whether there is enough evidence
//! is judged without weights, so that one request with a large weight cannot make a finding.

mod background;
mod contention;
mod delays;
mod drives;
mod network;
mod packet_loss;
mod queueing;
mod requests;
mod services;

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Analysis, Unit, count_of, drives::Example, groups, time_spent::Place};

const MILLISECOND: f64 = 1e6;
const SECOND: f64 = 1e9;
/// Of one cause.
const MAX_FINDINGS: usize = 5;

/// Scripts depend on these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    DriveErrors,
    Hang,
    SlowDrive,
    BackgroundWork,
    SlowClient,
    LargeListing,
    Lock,
    Network,
    Dependency,
    DriveContention,
    Cpu,
    RuntimePause,
    Queue,
    Dns,
    ServerStall,
}

impl Cause {
    pub fn name(self) -> &'static str {
        let names = [
            "drive-errors",
            "hang",
            "slow-drive",
            "background-work",
            "slow-client",
            "large-listing",
            "lock",
            "network",
            "dependency",
            "drive-contention",
            "cpu",
            "runtime-pause",
            "queue",
            "dns",
            "server-stall",
        ];
        names[self as usize]
    }
}

impl Serialize for Cause {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub cause: Cause,
    /// The drive, client, prefix, key or work that is blamed.
    pub subject: String,
    pub sentence: String,
    pub evidence: Evidence,
    #[serde(skip)]
    pub example: Example,
}

#[derive(Clone, Serialize)]
pub struct Evidence {
    pub requests: u64,
    /// How many of the requests are in the recording.
    pub kept: usize,
    pub time_lost_ns: u64,
    pub example_trace_id: String,
    pub time_spent: Vec<Place>,
    /// The mean of each part, over the requests that have a budget.
    pub time_budget: BTreeMap<&'static str, u64>,
    /// The figures that the sentence gives, which differ by cause.
    #[serde(flatten)]
    pub figures: serde_json::Value,
}

/// A finding before it is ranked and its evidence gathered.
struct Suspicion<'a> {
    cause: Cause,
    subject: String,
    sentence: String,
    figures: serde_json::Value,
    /// The requests that it explains.
    victims: Vec<&'a Unit>,
    /// Nanoseconds of theirs.
    time_lost: f64,
    /// For when it has no victims, or they would not show it.
    example: Option<Example>,
}

/// The estimated sum over all the units that these kept ones stand for.
fn total<'a>(units: impl IntoIterator<Item = &'a &'a Unit>, part: impl Fn(&Unit) -> f32) -> f64 {
    units.into_iter().map(|unit| f64::from(part(unit)) * f64::from(unit.weight)).sum()
}

/// The sum over these units alone, which is the evidence.
fn kept_total(units: &[&Unit], part: impl Fn(&Unit) -> f32) -> f64 {
    units.iter().map(|unit| f64::from(part(unit))).sum()
}

/// Such as `12 requests`, or `~120 requests` for an estimate.
fn counted_requests(units: &[&Unit]) -> String {
    count_of(units.iter().copied()).counted("request")
}

/// Sorts units into groups, in the order of their keys.
fn grouped<K: Ord>(mut units: Vec<&Unit>, key: impl Fn(&Unit) -> K) -> Vec<Vec<&Unit>> {
    units.sort_by_key(|unit| key(unit));
    units.chunk_by(|a, b| key(a) == key(b)).map(<[_]>::to_vec).collect()
}

/// The weightiest first: failing drives, and then by the time that requests lost.
pub fn find(analysis: &Analysis) -> Vec<Finding> {
    let mut found = drives::errors(analysis);
    found.extend(requests::hangs(analysis));
    let lossy = packet_loss::on_links(analysis);
    found.extend(requests::slow_clients(analysis, &lossy));
    found.extend(lossy);
    found.extend(delays::long(analysis));
    found.extend(requests::large_listings(analysis));
    found.extend(network::slow_links(analysis));
    found.extend(services::slow(analysis));
    let background = background::competing(analysis);
    let (rivals, met): (Vec<_>, Vec<_>) = contention::on_drives(analysis).into_iter().unzip();
    let contested = background.iter().map(|it| &it.victims).chain(&met).flatten();
    found.extend(drives::slow(analysis, contested.copied().collect()));
    found.extend(background.into_iter().chain(rivals));
    let queues = queueing::on_keys(analysis, &mut found);
    found.extend(queues);

    let rank =
        |it: &Suspicion| (it.cause != Cause::DriveErrors, -it.time_lost as i64, it.subject.clone());
    found.sort_by_cached_key(rank);
    let mut counts = BTreeMap::<_, usize>::new();
    found.retain(|it| {
        *counts.entry(it.cause).and_modify(|count| *count += 1).or_default() < MAX_FINDINGS
    });
    found.into_iter().filter_map(|suspicion| suspicion.confirm(analysis)).collect()
}

impl Suspicion<'_> {
    fn confirm(self, analysis: &Analysis) -> Option<Finding> {
        let worst = groups::slowest(self.victims.iter().copied(), 1);
        let example = self.example.or(worst.first().map(|unit| (unit.trace, unit.node)))?;
        let evidence = Evidence {
            requests: count_of(self.victims.iter().copied()).rounded(),
            kept: self.victims.len(),
            time_lost_ns: self.time_lost as u64,
            example_trace_id: analysis.store.id(example.0).to_string(),
            time_spent: analysis.time_spent(&self.victims),
            time_budget: analysis.time_budget(&self.victims),
            figures: self.figures,
        };
        Some(Finding {
            cause: self.cause,
            subject: self.subject,
            sentence: self.sentence,
            evidence,
            example,
        })
    }
}
