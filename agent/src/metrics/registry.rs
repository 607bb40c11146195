//! The running counts of requests and file calls. It does no I/O, and keeps the real names, so
//! that a change of redaction holds for all that was counted.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borehole_common::latency::Latencies;
use borehole_engine::sample::Redaction;
use borehole_model::{
    domains::Ambiguity,
    loss::{Loss, Losses},
    profile,
    span::{Attr, Span, Trace, TraceId},
};
use foldhash::HashMap;

use super::{
    family::{Family, Labels, Series, Unit},
    histogram::{Exemplar, Histogram},
};

/// Of requests that name their bucket; of those that do not; and of drives.
pub const MAX_SERIES: usize = 1024;
const MAX_BUCKET_LENGTH: usize = 255;

/// An HTTP request or a remote call of a client's.
pub struct Request<'a> {
    pub root: &'a Span,
    pub is_call: bool,
    service: &'a str,
    trace: TraceId,
    ambiguity: Ambiguity,
}

impl<'a> Request<'a> {
    pub fn of(trace: &'a Trace) -> Option<Self> {
        let is_call = trace.is_served_call();
        let root = trace.spans.first().filter(|_| is_call || trace.is_request())?;
        let service = trace.resource.text("service.name").unwrap_or_default();
        Some(Self { root, is_call, service, trace: trace.id, ambiguity: trace.origin.ambiguity })
    }

    pub(super) fn bucket(&self) -> &'a str {
        let named = self.root.attributes.text(Attr::Bucket);
        named.filter(|name| name.len() <= MAX_BUCKET_LENGTH).unwrap_or_default()
    }

    pub(super) fn status(&self) -> u64 {
        self.root.attributes.number(Attr::Status).unwrap_or(0)
    }

    /// Anyone can ask for a bucket that is not there, and must not use up the series that way.
    pub(super) fn proves_its_bucket(&self) -> bool {
        let error = self.root.attributes.text(Attr::Error);
        (200..400).contains(&self.status())
            || matches!(error, Some("NoSuchKey" | "KEY_NOT_FOUND"))
            || error.is_none() && self.root.attributes.text(Attr::RpcStatus).is_some()
    }

    fn is_refused(&self) -> bool {
        let has_error = || self.root.attributes.text(Attr::Error).is_some();
        !self.root.failed && (self.status() >= 400 || self.is_call && has_error())
    }

    fn nanoseconds(&self) -> u64 {
        self.root.end.saturating_sub(self.root.start)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Drive {
    pub device: String,
    pub mount_point: String,
    pub operation: &'static str,
}

/// The age of the oldest file call in flight on one file system.
pub struct OldestCall {
    pub device: String,
    pub mount_point: String,
    pub age: Duration,
}

#[derive(Default)]
struct Tally {
    is_of_calls: bool,
    durations: Histogram,
    refused: u64,
    failed: u64,
    /// The least of any of its requests: one that is certain shows that the name is a bucket's.
    ambiguity: Ambiguity,
}

type ByName<T> = HashMap<String, T>;

pub struct Registry {
    /// By service, bucket and operation, with a place in `tallies`. No bucket is the empty one.
    places: ByName<ByName<ByName<usize>>>,
    tallies: Vec<Tally>,
    with_bucket: usize,
    drives: HashMap<Drive, Histogram>,
    losses: Arc<Losses>,
}

impl Registry {
    pub fn new(losses: Arc<Losses>) -> Self {
        let (places, tallies, drives) = Default::default();
        Self { places, tallies, with_bucket: 0, drives, losses }
    }

    fn place(&self, request: &Request, bucket: &str) -> Option<usize> {
        self.places.get(request.service)?.get(bucket)?.get(&*request.root.name).copied()
    }

    fn place_or_new(&mut self, request: &Request, bucket: &str) -> Option<usize> {
        self.place(request, bucket).or_else(|| {
            let without_bucket = self.tallies.len() - self.with_bucket;
            if MAX_SERIES == if bucket.is_empty() { without_bucket } else { self.with_bucket } {
                self.losses.add(Loss::SeriesTableFull, 1);
                return None;
            }
            self.with_bucket += usize::from(!bucket.is_empty());
            let buckets = self.places.entry(request.service.into()).or_default();
            let (operations, place) =
                (buckets.entry(bucket.into()).or_default(), self.tallies.len());
            operations.insert(request.root.name.to_string(), place);
            let (is_of_calls, ambiguity) = (request.is_call, request.ambiguity);
            self.tallies.push(Tally { is_of_calls, ambiguity, ..Tally::default() });
            Some(place)
        })
    }

    pub fn count(&mut self, request: &Request) {
        let bucket = request.bucket();
        let is_known =
            || self.places.get(request.service).is_some_and(|it| it.contains_key(bucket));
        let is_named = !bucket.is_empty() && (request.proves_its_bucket() || is_known());
        let own = if is_named { self.place_or_new(request, bucket) } else { None };
        let Some(place) = own.or_else(|| self.place_or_new(request, "")) else { return };
        let tally = &mut self.tallies[place];
        tally.ambiguity = tally.ambiguity.min(request.ambiguity);
        // The length of a subscription is its client's choice, and no latency.
        if !profile::stays_open(&request.root.name, request.root.attributes.number(Attr::Status)) {
            tally.durations.add_one(request.nanoseconds());
        }
        tally.failed += u64::from(request.root.failed);
        tally.refused += u64::from(request.is_refused());
    }

    /// For a request that has just been counted, as a target has kept it.
    pub fn point_to(&mut self, kept: &Request) {
        if let Some(place) = self.place(kept, kept.bucket()).or_else(|| self.place(kept, "")) {
            let (trace, span, end) = (kept.trace, kept.root.id, kept.root.end);
            let exemplar = Exemplar { trace, span, nanoseconds: kept.nanoseconds(), end };
            self.tallies[place].durations.point_to(exemplar);
        }
    }

    pub fn count_calls(&mut self, drive: &Drive, latencies: &Latencies) {
        if self.drives.len() < MAX_SERIES || self.drives.contains_key(drive) {
            self.drives.entry(drive.clone()).or_default().add_many(latencies);
        } else {
            self.losses.add(Loss::SeriesTableFull, latencies.counts.iter().sum());
        }
    }

    /// Every drive that has had a call has a series, so that a rule sees it go back to 0.
    pub fn oldest_calls(&self, in_flight: &[OldestCall], redaction: &Redaction) -> Family {
        let known = self.drives.keys().map(|it| (&it.device, &it.mount_point, Duration::ZERO));
        let mut ages = BTreeMap::<_, f64>::new();
        for (device, point, age) in
            known.chain(in_flight.iter().map(|it| (&it.device, &it.mount_point, it.age)))
        {
            let point = redaction.mount_point(point).unwrap_or_default();
            let oldest =
                ages.entry(vec![("device", device.clone()), ("mountpoint", point)]).or_default();
            *oldest = oldest.max(age.as_secs_f64());
        }
        Family {
            name: "drive.oldest.call.age",
            unit: Unit::Seconds,
            help: "The age of the oldest file call in flight, by file system. A call shows after 1 to 2 s.",
            series: Series::Gauges(ages),
        }
    }

    /// The durations and the errors of the remote calls, or of the HTTP requests.
    fn series(&self, of_calls: bool, redaction: &Redaction) -> [Series; 2] {
        let (mut durations, mut errors) = (BTreeMap::<_, Histogram>::new(), BTreeMap::new());
        for (service, buckets) in &self.places {
            for (bucket, operations) in buckets {
                let tallies = operations.iter().map(|(name, place)| (name, &self.tallies[*place]));
                for (operation, tally) in tallies.filter(|(_, it)| it.is_of_calls == of_calls) {
                    let shown =
                        redaction.bucket(bucket, tally.ambiguity).filter(|_| !bucket.is_empty());
                    let labels: Labels = vec![
                        ("service", service.clone()),
                        ("operation", operation.clone()),
                        ("bucket", shown.unwrap_or_default()),
                    ];
                    for (kind, count) in [("refused", tally.refused), ("failed", tally.failed)] {
                        let labels = [&labels[..], &[("kind", kind.into())]].concat();
                        *errors.entry(labels).or_default() += count as f64;
                    }
                    durations.entry(labels).or_default().merge(&tally.durations);
                }
            }
        }
        [Series::Histograms(durations), Series::Counters(errors)]
    }

    pub fn families(&self, redaction: &Redaction) -> Vec<Family> {
        let [[durations, errors], [call_durations, call_errors]] =
            [false, true].map(|of_calls| self.series(of_calls, redaction));
        let of_drive = |(drive, histogram): (&Drive, &Histogram)| {
            let Drive { device, mount_point, operation } = drive.clone();
            let labels = vec![
                ("device", device),
                ("mountpoint", redaction.mount_point(&mount_point).unwrap_or_default()),
                ("operation", operation.into()),
            ];
            (labels, histogram.clone())
        };
        vec![
            Family {
                name: "request.duration",
                unit: Unit::Seconds,
                help: "Every HTTP request of a client, whatever the sample rate.",
                series: durations,
            },
            Family {
                name: "request.errors",
                unit: Unit::None,
                help: "Requests that were refused with a 4xx, or that failed.",
                series: errors,
            },
            Family {
                name: "rpc.duration",
                unit: Unit::Seconds,
                help: "Every remote call that an Ozone or HDFS server has answered, whatever the sample rate.",
                series: call_durations,
            },
            Family {
                name: "rpc.errors",
                unit: Unit::None,
                help: "Remote calls that were refused, or that failed.",
                series: call_errors,
            },
            Family {
                name: "drive.call.duration",
                unit: Unit::Seconds,
                help: "The file calls of the traced servers, by file system. It is an estimate on a busy server.",
                series: Series::Histograms(self.drives.iter().map(of_drive).collect()),
            },
        ]
    }
}
