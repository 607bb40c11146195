//! What is kept of one recording in order to compare it with another.

use std::collections::{BTreeMap, BTreeSet};

use borehole_model::stats::duration_step;
use foldhash::HashMap;

use crate::analyze::{
    Analysis,
    contrast::{self, Population},
    estimate::{DEVIATIONS, Interval},
    index::CallsPerRequest,
    mean::Mean,
    readings::times_of,
    request_log::Row,
    time_set::SECOND,
};

/// The variance of the logarithm of the times within one row, which span a factor of two.
const WITHIN_ROW: f64 = 0.04;
/// The fewest bins of time that show how much a figure varies from one to the next.
const ENOUGH_BINS: usize = 5;

/// Requests with the same attributes, and about the same time.
pub struct Kind {
    values: Vec<String>,
    pub took: f64,
    pub count: f64,
}

#[derive(Default)]
pub struct Operation {
    /// The logarithm of the time of those that succeeded. Its mean gives a typical time.
    pub log_time: Mean,
    pub errors: Mean,
    /// The logarithm of the requests a second.
    pub log_rate: Mean,
    pub calls: CallsPerRequest,
    /// The quickest come first.
    pub kinds: Vec<Kind>,
}

pub struct Summary {
    pub operations: BTreeMap<String, Operation>,
    pub cpu_per_request: Mean,
    pub versions: BTreeSet<String>,
    /// It has the ordinary requests, in totals or in a sample.
    pub is_representative: bool,
}

impl Operation {
    fn of(analysis: &Analysis, rows: &[&Row]) -> Self {
        let (mut it, mut bins, mut kinds) =
            (Self::default(), HashMap::<_, Mean>::default(), HashMap::default());
        for row in rows {
            let (seen, is_error) = (f64::from(row.kept), row.attributes.is_error());
            it.errors.add(f64::from(u8::from(is_error)), row.count, seen);
            if !is_error {
                for mean in [&mut it.log_time, bins.entry(row.end / analysis.log.bin).or_default()]
                {
                    mean.add(row.took.max(1.0).ln(), row.count, seen);
                }
                let (time, count): &mut (f64, f64) =
                    kinds.entry((row.attributes, duration_step(row.took as u64))).or_default();
                (*time, *count) = (*time + row.took * row.count, *count + row.count);
            }
        }
        // Requests that are near in time are alike, so the bins vary more than their counts suggest.
        let (mut by_bin, seen) = (Mean::default(), it.errors.effective_count());
        bins.values()
            .filter(|_| bins.len() >= ENOUGH_BINS)
            .for_each(|bin| by_bin.add(bin.value(), bin.weight, 1.0));
        it.log_time.min_variance =
            by_bin.variance().max(WITHIN_ROW / it.log_time.effective_count().max(1.0));
        it.errors.min_variance = (2.0 / seen).powi(2);
        let seconds = (analysis.extent.end - analysis.extent.start).max(1) as f64 / SECOND;
        it.log_rate.add((it.errors.weight / seconds).ln(), 1.0, 1.0);
        it.log_rate.min_variance = 1.0 / seen + (0.2 / seconds).powi(2);
        it.kinds.extend(kinds.into_iter().map(|((attributes, _), (time, count))| Kind {
            values: contrast::values(&attributes, &analysis.labels).map(String::from).into(),
            took: time / count,
            count,
        }));
        it.kinds.sort_by(|a, b| a.took.total_cmp(&b.took));
        Self {
            calls: analysis.calls.get(&rows[0].attributes.operation).copied().unwrap_or_default(),
            ..it
        }
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let mut below = 0.0;
        let found = self.kinds.iter().find(|kind| {
            below += kind.count;
            below >= share * self.log_time.weight
        });
        found.or(self.kinds.last()).map_or(0.0, |kind| kind.took)
    }

    /// Where the true quantile lies.
    pub fn quantile_interval(&self, share: f64) -> Interval {
        let margin = DEVIATIONS * (share * (1.0 - share) / self.log_time.effective_count()).sqrt();
        let high = if share + margin < 1.0 { self.quantile(share + margin) } else { f64::INFINITY };
        Interval { low: self.quantile(share - margin), high }
    }

    /// Each request counts as much as `weight` says.
    pub fn population(&self, weight: impl Fn(&Kind) -> f64) -> Population<'_> {
        self.kinds
            .iter()
            .map(|kind| (std::array::from_fn(|at| &*kind.values[at]), kind.count * weight(kind)))
            .collect()
    }
}

impl Summary {
    pub fn of(analysis: &Analysis) -> Self {
        let (rows, mut by_operation) = (&analysis.log.rows, BTreeMap::<_, Vec<_>>::new());
        analysis
            .log
            .requests()
            .for_each(|row| by_operation.entry(row.attributes.operation).or_default().push(row));
        let named = |(name, rows): (_, Vec<_>)| {
            (analysis.labels[name].to_owned(), Operation::of(analysis, &rows))
        };
        let (mut cpu_per_request, servers) = (Mean::default(), &analysis.readings.servers);
        for reading in servers.values().flatten() {
            let [first, after] =
                times_of(reading).map(|time| rows.partition_point(|row| row.end < time));
            // Every node of a cluster works for every request.
            let requests =
                rows[first..after].iter().map(|row| row.count).sum::<f64>() / servers.len() as f64;
            if requests > 0.0 {
                cpu_per_request.add(reading.usage.cpu_ns as f64 / requests, requests, 1.0);
            }
        }
        let versions = servers.values().flatten().filter(|it| !it.version.is_empty());
        Self {
            operations: by_operation.into_iter().map(named).collect(),
            cpu_per_request,
            versions: versions
                .map(|reading| &reading.version)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .cloned()
                .collect(),
            is_representative: rows.iter().any(|row| row.is_exact)
                || !analysis.files.iter().any(crate::analyze::weights::has_no_sample),
        }
    }
}
