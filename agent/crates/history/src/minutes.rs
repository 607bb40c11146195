//! Adds the statistics of each second up to those of each minute, which are small enough to last.

use std::collections::BTreeMap;

use borehole_model::{
    stats::{FileSystem, RequestGroup, RequestSums, Resources, Stats, duration_step, size_step},
    time::{MINUTE, SECOND},
    usage::OTHERS,
};
use foldhash::HashMap;

/// A week of this many groups takes about an eighth of the default size.
const MAX_GROUPS: usize = 384;
/// While a minute lasts, it has up to this many.
const MAX_WAITING_GROUPS: usize = 4096;
const MAX_FUNCTIONS: usize = 8;
/// The last requests of a minute are counted by this long after its end.
const LATENESS: u64 = 5 * SECOND;

#[derive(Default)]
struct Minute {
    groups: Vec<RequestGroup>,
    resources: Option<Resources>,
}

/// `S` tells the servers apart.
pub struct MinuteTotals<S>(BTreeMap<u64, Vec<(S, Minute)>>);

impl<S> Default for MinuteTotals<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: Clone + PartialEq> MinuteTotals<S> {
    fn minute(&mut self, server: &S, time: u64) -> &mut Minute {
        let servers = self.0.entry(time / MINUTE).or_default();
        match servers.iter().position(|(known, _)| known == server) {
            Some(index) => &mut servers[index].1,
            None => &mut servers.push_mut((server.clone(), Minute::default())).1,
        }
    }

    pub fn add(&mut self, server: &S, stats: Stats) {
        for group in stats.requests {
            let groups = &mut self.minute(server, group.end_unix_ns).groups;
            groups.push(group);
            if groups.len() > MAX_WAITING_GROUPS {
                shrink(groups, MAX_WAITING_GROUPS / 2);
            }
        }
        if let Some(reading) = stats.resources {
            let sum = &mut self.minute(server, reading.end_unix_ns).resources;
            *sum = Some(sum.take().into_iter().fold(reading, followed));
        }
    }

    /// Takes the minutes that are over.
    pub fn take(&mut self, now: u64) -> Vec<(S, Stats)> {
        let current = self.0.split_off(&(now.saturating_sub(LATENESS) / MINUTE));
        let stats = |(server, Minute { mut groups, mut resources }): (S, Minute)| {
            shrink(&mut groups, MAX_GROUPS);
            // Digits that say nothing would be a quarter of a group's size.
            groups.iter_mut().for_each(|group| group.end_unix_ns -= group.end_unix_ns % SECOND);
            if let Some(Resources { cpu_samples, .. }) = &mut resources {
                cpu_samples.sort_by_key(|it| std::cmp::Reverse(it.count));
                cpu_samples.truncate(MAX_FUNCTIONS);
            }
            (server, Stats { requests: groups, resources, is_per_minute: true })
        };
        std::mem::replace(&mut self.0, current).into_values().flatten().map(stats).collect()
    }
}

/// Merges the groups that are alike. If more than `most` are left, the smaller ones lose their
/// names, the least telling first.
fn shrink(groups: &mut Vec<RequestGroup>, most: usize) {
    let steps: [fn(&mut RequestGroup); 5] = [
        |it| it.user_agent.clear(),
        |it| it.prefix.clear(),
        |it| it.client = OTHERS.into(),
        |it| it.bucket = OTHERS.into(),
        |it| (it.user, it.tenant) = (OTHERS.into(), String::new()),
    ];
    merge(groups);
    for forget in steps {
        if groups.len() > most {
            groups.sort_by_key(|group| std::cmp::Reverse(group.sums.duration_ns));
            groups[most / 2..].iter_mut().for_each(forget);
            merge(groups);
        }
    }
}

fn merge(groups: &mut Vec<RequestGroup>) {
    let (mut places, mut merged) = (HashMap::default(), Vec::<RequestGroup>::new());
    for group in groups.drain(..) {
        let RequestSums { count, duration_ns, request_bytes, response_bytes, .. } = group.sums;
        let [took, bytes] =
            [duration_ns, request_bytes + response_bytes].map(|it| it / count.max(1));
        let names = RequestGroup { end_unix_ns: 0, sums: RequestSums::default(), ..group.clone() };
        let place =
            *places.entry((names, duration_step(took), size_step(bytes))).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(known) => {
                known.sums += group.sums;
                known.end_unix_ns = known.end_unix_ns.max(group.end_unix_ns);
            }
            None => merged.push(group),
        }
    }
    *groups = merged;
}

/// One reading that covers both. Counters are added, and the rest is as it was last.
fn followed(mut later: Resources, earlier: Resources) -> Resources {
    if later.has_exited {
        return Resources { has_exited: true, end_unix_ns: later.end_unix_ns, ..earlier };
    }
    later.start_unix_ns = earlier.start_unix_ns;
    later.usage += earlier.usage;
    for file_system in &mut later.file_systems {
        let is_same = |it: &&FileSystem| {
            (&it.mount_point, &it.device) == (&file_system.mount_point, &file_system.device)
        };
        let before = earlier.file_systems.iter().find(is_same).and_then(|it| it.io);
        file_system.io.iter_mut().zip(before).for_each(|(io, before)| *io += before);
    }
    for samples in earlier.cpu_samples {
        let mut known = later.cpu_samples.iter_mut();
        match known.find(|it| (&it.function, &it.work) == (&samples.function, &samples.work)) {
            Some(known) => known.count += samples.count,
            None => later.cpu_samples.push(samples),
        }
    }
    later
}
