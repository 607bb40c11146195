//! Where some requests spent their time on the critical path, beside typical ones of their kind.

use std::collections::{BTreeMap, BTreeSet};

use borehole_model::{span::Attr, trace_type::TraceType::Os};
use serde::Serialize;

use super::{
    Analysis, Unit,
    breakdown::{self, Breakdown, Part},
    groups,
    store::Span,
};

/// How many requests are looked at on each side.
const SAMPLE: usize = 200;
const MAX_PLACES: usize = 5;

/// Means for one request.
#[derive(Clone, Serialize)]
pub struct Place {
    pub place: String,
    pub slow_ns: u64,
    /// Absent when there are no other requests of these kinds.
    pub typical_ns: Option<u64>,
}

/// A request, and how much it counts in a mean.
#[derive(Clone, Copy)]
struct Weighted<'a> {
    unit: &'a Unit,
    weight: f64,
}

fn sample<'a>(units: &[&'a Unit]) -> Vec<Weighted<'a>> {
    let chosen = units.iter().step_by(units.len().div_ceil(SAMPLE).max(1));
    chosen.map(|unit| Weighted { unit, weight: unit.weight.into() }).collect()
}

impl Analysis {
    /// By the last word of each part's attribute.
    pub fn time_budget(&self, units: &[&Unit]) -> BTreeMap<&'static str, u64> {
        let (mut reader, mut sums) = (self.store.reader(), BTreeMap::<_, f64>::new());
        let mut count = 0.0;
        for Weighted { unit, weight } in sample(units) {
            let span = &reader.tree(unit.trace)[unit.node as usize];
            if span.number(Attr::Unexplained).is_some() {
                count += weight;
                for name in Attr::TIME_BUDGET {
                    let sum =
                        sums.entry(name.name().trim_start_matches("borehole.time.")).or_default();
                    *sum += span.number(name).unwrap_or(0).min(span.took) as f64 * weight;
                }
            }
        }
        sums.into_iter().map(|(name, sum)| (name, (sum / count) as u64)).collect()
    }

    /// The places where `slow` requests lost the most, and last the whole request.
    pub fn time_spent(&self, slow: &[&Unit]) -> Vec<Place> {
        let sampled = sample(slow);
        let [slow, typical] =
            [&sampled, &self.typical_beside(slow, &sampled)].map(|units| self.means(units));
        let place = |place: String, slow_ns, typical_ns| Place {
            place,
            slow_ns,
            typical_ns: Some(typical_ns).filter(|_| !typical.is_empty()),
        };
        let whole = place("the whole request".into(), slow.values().sum(), typical.values().sum());
        let places = slow.iter().filter(|(_, time)| **time > whole.slow_ns / 100);
        let mut places: Vec<_> = places
            .map(|(name, time)| place(name.clone(), *time, typical.get(name).copied().unwrap_or(0)))
            .collect();
        places.sort_by_key(|place| place.typical_ns.unwrap_or(0) as i64 - place.slow_ns as i64);
        places.truncate(MAX_PLACES);
        places.extend((!slow.is_empty()).then_some(whole));
        places
    }

    /// For each of `sampled`, a request of its class from around the median of those not `slow`.
    fn typical_beside(&self, slow: &[&Unit], sampled: &[Weighted]) -> Vec<Weighted<'_>> {
        let mut excluded: Vec<_> =
            slow.iter().map(|unit| (unit.start, unit.trace, unit.node)).collect();
        excluded.sort_unstable();
        let classes: BTreeSet<_> = sampled.iter().map(|it| it.unit.class()).collect();
        let others = || {
            let alike = self.requests().filter(|unit| classes.contains(&unit.class()));
            alike.filter(|unit| {
                excluded.binary_search(&(unit.start, unit.trace, unit.node)).is_err()
            })
        };
        let figures = groups::figures_by(others(), Unit::class);
        let mut near_median = BTreeMap::<_, Vec<_>>::new();
        for unit in others() {
            let (median, found) =
                (figures[&unit.class()].p50_ns, near_median.entry(unit.class()).or_default());
            if unit.took.abs_diff(median) <= median / 4 && found.len() < SAMPLE {
                found.push(unit);
            }
        }
        let peer = |(index, slow): (usize, &Weighted)| {
            let found = near_median.get(&slow.unit.class())?;
            Some(Weighted { unit: found[index % found.len()], weight: slow.weight })
        };
        sampled.iter().enumerate().filter_map(peer).collect()
    }

    fn means(&self, units: &[Weighted]) -> BTreeMap<String, u64> {
        let (mut reader, mut sums) = (self.store.reader(), BTreeMap::<String, f64>::new());
        for Weighted { unit, weight } in units {
            let tree = &reader.tree(unit.trace);
            let (hosts, drives, stalls) = (&self.hosts[..], &self.drives, &self.stalls);
            let drive_of = &drives.of_spans(tree, hosts);
            for part in (Breakdown { tree, hosts, drives, drive_of, stalls }).of(unit.node as usize)
            {
                *sums.entry(self.in_words(&part, &tree[part.node])).or_default() +=
                    part.time as f64 * weight;
            }
        }
        let count: f64 = units.iter().map(|it| it.weight).sum();
        sums.into_iter().map(|(place, sum)| (place, (sum / count) as u64)).collect()
    }

    fn in_words(&self, part: &Part, span: &Span) -> String {
        use breakdown::Place::*;
        let name = span.name;
        match &part.place {
            Drive(drive) if span.served => {
                format!("while a call was blocked on {}", self.drive_name(*drive))
            }
            Drive(drive) => format!("{name} on {}", self.drive_name(*drive)),
            FileSystem if span.served => "while a file call was blocked".into(),
            FileSystem => name.into(),
            Link(host) => format!("on the way to and from {}", &self.labels[*host]),
            Peer(other) | Service(other) => format!("waiting for {other}"),
            NameServer(server) => format!("waiting for the name server {server}"),
            Client => "waiting for the client".into(),
            Unread => "unread in its socket".into(),
            Queue => "in the server's queue".into(),
            Election(_) => "waiting to retry, during an election".into(),
            Paused => "paused by the runtime".into(),
            Throttled => "throttled by the CPU limit".into(),
            CpuWait => "waiting for a CPU".into(),
            OnCpu => "on a CPU".into(),
            Blocked(site) if site.is_empty() => "blocked".into(),
            Blocked(site) => format!("blocked in {site}"),
            Unseen | Unexplained if span.type_index.is_some() && self.has(Os) => {
                format!("in {name}, between calls")
            }
            Unseen | Unexplained => format!("in {name}"),
        }
    }
}
