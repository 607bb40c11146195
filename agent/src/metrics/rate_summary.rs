//! A registry's histograms as rates and latencies, for people.

use std::{collections::BTreeMap, time::Duration};

use borehole_engine::sample::Redaction;
use serde::{Deserialize, Serialize};

use super::{
    Registry,
    family::Series,
    histogram::{Histogram, bounds},
};

#[derive(Serialize, Deserialize)]
pub struct RateSummary {
    /// A service, or a drive's mount point and device.
    pub place: String,
    pub operation: String,
    pub count: u64,
    pub per_second: f64,
    pub mean_ns: u64,
    /// The bound of the bucket that holds the 99th percentile; absent past the last.
    pub p99_below_ns: Option<u64>,
}

impl RateSummary {
    pub fn total_ns(&self) -> u64 {
        self.mean_ns.saturating_mul(self.count)
    }

    /// Adds it to another node's row for the same, if there is one.
    pub fn add_to(self, all: &mut Vec<Self>) {
        let Some(sum) =
            all.iter_mut().find(|it| (&it.place, &it.operation) == (&self.place, &self.operation))
        else {
            return all.push(self);
        };
        sum.mean_ns =
            sum.total_ns().saturating_add(self.total_ns()) / (sum.count + self.count).max(1);
        (sum.count, sum.per_second) = (sum.count + self.count, sum.per_second + self.per_second);
        sum.p99_below_ns = sum.p99_below_ns.zip(self.p99_below_ns).map(|(a, b)| a.max(b));
    }
}

/// Of requests, and of drives; in each, those that took the most time first.
pub fn rate_summaries(
    registry: &Registry,
    period: Duration,
    redaction: &Redaction,
) -> [Vec<RateSummary>; 2] {
    let mut tables = [BTreeMap::<_, Histogram>::new(), BTreeMap::new()];
    for family in registry.families(redaction) {
        let Series::Histograms(series) = family.series else { continue };
        for (labels, histogram) in series.into_iter().filter(|(_, it)| it.count() > 0) {
            let label = |name| labels.iter().find(|it| it.0 == name).map(|it| it.1.clone());
            let drive = label("mountpoint")
                .zip(label("device"))
                .map(|(at, device)| format!("{at} ({device})"));
            let table = &mut tables[usize::from(drive.is_some())];
            table
                .entry((drive.or(label("service")), label("operation")))
                .or_default()
                .merge(&histogram);
        }
    }
    let rate_summary = |((place, operation), histogram): ((Option<_>, Option<_>), Histogram)| {
        let (count, mut below) = (histogram.count(), 0);
        let p99 = bounds().zip(histogram.counts).find(|(_, more)| {
            below += more;
            below * 100 >= count * 99
        });
        RateSummary {
            place: place.unwrap_or_default(),
            operation: operation.unwrap_or_default(),
            count,
            per_second: count as f64 / period.as_secs_f64(),
            mean_ns: (histogram.seconds * 1e9 / count.max(1) as f64) as u64,
            p99_below_ns: p99.map(|(bound, _)| (bound * 1e9).round() as u64),
        }
    };
    tables.map(|table| {
        let mut rate_summaries: Vec<_> = table.into_iter().map(rate_summary).collect();
        rate_summaries.sort_by_key(|it| std::cmp::Reverse(it.total_ns()));
        rate_summaries
    })
}
