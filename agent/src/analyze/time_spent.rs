//! Where some requests spent their time on the critical path, beside typical ones of their kind.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Analysis, Unit, critical_path, groups};
use crate::trace_type::TraceType::{Disk, Os};

/// How many requests are looked at on each side.
const SAMPLE: usize = 200;
const MOST_PLACES: usize = 5;

/// Means for one request.
#[derive(Clone, Serialize)]
pub struct Place {
    pub place: String,
    pub slow_ns: u64,
    /// Absent when there are no other requests of these kinds.
    pub typical_ns: Option<u64>,
}

fn sample<'a>(units: &[&'a Unit]) -> Vec<&'a Unit> {
    units.iter().copied().step_by(units.len().div_ceil(SAMPLE).max(1)).collect()
}

impl Analysis {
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
        places.truncate(MOST_PLACES);
        places.extend((!slow.is_empty()).then_some(whole));
        places
    }

    /// For each of `sampled`, a request of its class from around the median of those not `slow`.
    fn typical_beside(&self, slow: &[&Unit], sampled: &[&Unit]) -> Vec<&Unit> {
        let mut excluded: Vec<_> =
            slow.iter().map(|unit| (unit.start, unit.trace, unit.node)).collect();
        excluded.sort_unstable();
        let classes: BTreeSet<_> = sampled.iter().map(|unit| unit.class()).collect();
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
        let peer = |(index, unit): (usize, &&Unit)| {
            near_median.get(&unit.class()).map(|found| found[index % found.len()])
        };
        sampled.iter().enumerate().filter_map(peer).collect()
    }

    fn means(&self, units: &[&Unit]) -> BTreeMap<String, u64> {
        let (mut reader, mut sums) = (self.store.reader(), BTreeMap::<String, u64>::new());
        for unit in units {
            let tree = reader.tree(unit.trace);
            let drives = self.drives.of_spans(&tree, &self.hosts);
            let mut path = critical_path(&tree, unit.node as usize);
            path.sort_by_key(|(_, own)| std::cmp::Reverse(*own));
            // When the wait for the client fell is not recorded. It lies in the longest gaps.
            let mut client_wait = unit.client_wait as u64;
            for (index, mut own) in path {
                let call =
                    tree.0[index].parent.filter(|parent| tree[*parent].is(Os)).unwrap_or(index);
                let name = tree[call].name;
                let place = match drives[call] {
                    _ if tree[call].type_index.is_none() => format!("in {name}"),
                    Some(drive) if tree[call].is(Os) || tree[call].is(Disk) => {
                        format!("{name} on {}", self.drive_name(drive))
                    }
                    None if tree[call].is(Os) || tree[call].is(Disk) => name.to_owned(),
                    _ if let Some(callee) =
                        tree.children(call).find(|it| tree[call].outgoing && tree[*it].served) =>
                    {
                        let host = self.hosts[tree[callee].resource as usize];
                        format!("on the way to and from {}", &self.labels[host])
                    }
                    _ if let Some(service) = tree.service_called_by(call) => {
                        format!("waiting for {service}")
                    }
                    _ => {
                        let waited = own.min(client_wait);
                        (own, client_wait) = (own - waited, client_wait - waited);
                        *sums.entry("waiting for the client".into()).or_default() += waited;
                        if self.has(Os) {
                            format!("in {name}, between calls")
                        } else {
                            format!("in {name}")
                        }
                    }
                };
                *sums.entry(place).or_default() += own;
            }
        }
        sums.into_iter().map(|(place, sum)| (place, sum / units.len() as u64)).collect()
    }
}
