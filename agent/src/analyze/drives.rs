//! Which drive each call went to, and how each drive's calls fared.

use std::{collections::BTreeMap, num::NonZeroU16};

use foldhash::HashMap;

use super::{
    labels::Label,
    store::{Span, TraceIndex},
    tree::Tree,
};
use crate::{
    profile,
    span::key,
    trace_type::TraceType::{Disk, Os},
};

const MOST_DRIVES: usize = 4096;
/// Kinds of call, and of error, for one drive.
const MOST_KINDS: usize = 64;
const STEPS_PER_DOUBLING: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DriveId(NonZeroU16);

/// Counts and total nanoseconds, in steps of length that grow by at most a quarter.
#[derive(Clone, Default)]
pub struct Latencies(Vec<(u64, f64)>);

impl Latencies {
    pub(super) fn add(&mut self, count: u64, each: u64) {
        let doublings = (each | 1024).ilog2();
        let step = (each >> (doublings - 2)) as u32 % STEPS_PER_DOUBLING;
        let index =
            ((doublings - 10) * STEPS_PER_DOUBLING + if each < 1024 { 0 } else { step }) as usize;
        self.add_at(index, (count, count as f64 * each as f64));
    }

    fn add_at(&mut self, index: usize, (count, time): (u64, f64)) {
        self.0.resize(self.0.len().max(index + 1), (0, 0.0));
        self.0[index] = (self.0[index].0 + count, self.0[index].1 + time);
    }

    pub fn merge(mut self, other: &Self) -> Self {
        other.0.iter().enumerate().for_each(|(index, step)| self.add_at(index, *step));
        self
    }

    /// How many calls took at least this long, and their total time.
    pub fn from(&self, nanoseconds: f64) -> (u64, f64) {
        let steps = self.0.iter().filter(|(count, time)| *time >= nanoseconds * *count as f64);
        steps.fold((0, 0.0), |sum, step| (sum.0 + step.0, sum.1 + step.1))
    }

    pub fn count(&self) -> u64 {
        self.from(0.0).0
    }

    pub fn mean(&self) -> f64 {
        self.from(0.0).1 / self.count().max(1) as f64
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let mut left = (share * self.count() as f64).ceil().max(1.0) as u64;
        let step = self.0.iter().find(|(count, _)| {
            left = left.saturating_sub(*count);
            left == 0
        });
        step.map_or(0.0, |(count, time)| time / *count as f64)
    }
}

/// A unit's trace, and its span's place there.
pub type Example = (TraceIndex, u32);

#[derive(Default)]
pub struct Drive {
    pub host: Label,
    /// Its folder, or its device where no folder is known.
    pub path: String,
    /// The first is the one that its file system is on, and the rest lie below that.
    pub devices: Vec<String>,
    /// Bytes that the server wrote to it.
    pub written: f64,
    pub calls: BTreeMap<String, Latencies>,
    /// By call and error.
    pub errors: BTreeMap<(String, String), (u64, Example)>,
    /// Nanoseconds on the critical paths of requests.
    pub awaited: f64,
    /// Nanoseconds in calls that no request caused.
    pub background: f64,
    pub slowest: Option<(u64, Example)>,
}

impl Drive {
    pub fn note_device(&mut self, device: &str) {
        if self.devices.len() < MOST_KINDS && !self.devices.iter().any(|known| known == device) {
            self.devices.push(device.into());
        }
    }
}

pub struct Drives {
    pub all: Vec<Drive>,
    by_host: HashMap<Label, HashMap<String, DriveId>>,
}

impl Drives {
    pub fn new() -> Self {
        Self { all: Vec::new(), by_host: HashMap::default() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (DriveId, &Drive)> + Clone {
        (1..).filter_map(NonZeroU16::new).map(DriveId).zip(&self.all)
    }

    /// Takes in the drives that a trace names.
    pub fn learn(&mut self, tree: &Tree, hosts: &[Label]) {
        for (index, node) in tree.0.iter().enumerate() {
            let host = hosts[node.span.resource as usize];
            if let Some(root) = node.span.text(key::DRIVE) {
                self.insert(host, root);
            } else if node.span.is(Disk) && node.parent.is_some_and(|parent| tree[parent].is(Os)) {
                continue;
            } else if is_outside_storage(tree, index) && self.by_path(host, &node.span).is_none() {
                let path = node.span.text(key::FILE_PATH).unwrap_or_default();
                let root = profile::all().iter().find_map(|profile| profile.paths.drive_of(path));
                root.or(device_of(tree, index)).inspect(|root| self.insert(host, root));
            }
        }
    }

    fn insert(&mut self, host: Label, path: &str) {
        if self.find(host, path).is_none() && self.all.len() < MOST_DRIVES {
            self.all.push(Drive { host, path: path.into(), ..Drive::default() });
            let id = NonZeroU16::new(self.all.len() as u16).map(DriveId);
            self.by_host.entry(host).or_default().extend(id.map(|id| (path.into(), id)));
        }
    }

    fn find(&self, host: Label, path: &str) -> Option<DriveId> {
        self.by_host.get(&host)?.get(path).copied()
    }

    fn by_path(&self, host: Label, span: &Span) -> Option<DriveId> {
        let path = span.text(key::FILE_PATH)?;
        let ends = path.match_indices('/').map(|(at, _)| at).skip(1).chain([path.len()]);
        ends.take(16).find_map(|end| self.find(host, &path[..end]))
    }

    /// The drive of each node: its own, that of the span above it, that of its path, or its device.
    pub fn of_spans(&self, tree: &Tree, hosts: &[Label]) -> Vec<Option<DriveId>> {
        let mut drives = Vec::with_capacity(tree.0.len());
        for (index, node) in tree.0.iter().enumerate() {
            let host = hosts[node.span.resource as usize];
            drives.push(match node.span.text(key::DRIVE) {
                Some(root) => self.find(host, root),
                None if node.span.is(Os) || node.span.is(Disk) => {
                    (node.parent.and_then(|parent| drives[parent]))
                        .or_else(|| self.by_path(host, &node.span))
                        .or_else(|| self.find(host, device_of(tree, index)?))
                }
                None => None,
            });
        }
        drives
    }

    pub fn add(&mut self, id: DriveId, call: &Span, example: Example, in_background: bool) {
        let drive = &mut self[id];
        if call.name.contains("write") {
            drive.written += call.number(key::BYTES).unwrap_or(0) as f64;
        }
        let (count, busy) = (call.count(), call.busy());
        let slowest = call.number(key::SLOWEST).unwrap_or(busy / count).min(busy);
        if !drive.calls.contains_key(call.name) && drive.calls.len() < MOST_KINDS {
            drive.calls.insert(call.name.into(), Latencies::default());
        }
        if let Some(latencies) = drive.calls.get_mut(call.name) {
            latencies.add(1, slowest);
            latencies.add(count - 1, (busy - slowest) / (count - 1).max(1));
        }
        drive.background += if in_background { busy as f64 } else { 0.0 };
        drive.slowest = drive.slowest.max(Some((slowest, example)));
        if call.failed && drive.errors.len() < MOST_KINDS {
            let kind = (call.name.into(), call.text(key::ERROR).unwrap_or("an error").into());
            let (seen, shown) = drive.errors.entry(kind).or_insert((0, example));
            *seen += 1;
            // A request shows the harm better than background work does.
            *shown = if in_background { *shown } else { example };
        }
    }
}

fn is_outside_storage(tree: &Tree, index: usize) -> bool {
    (tree[index].is(Os) || tree[index].is(Disk))
        && tree.0[index].parent.is_none_or(|parent| tree[parent].text(key::DRIVE).is_none())
}

fn device_of<'a>(tree: &'a Tree, index: usize) -> Option<&'a str> {
    tree.from(index).find_map(|below| tree[below].text(key::DEVICE))
}

impl std::ops::Index<DriveId> for Drives {
    type Output = Drive;

    fn index(&self, id: DriveId) -> &Drive {
        &self.all[usize::from(id.0.get()) - 1]
    }
}

impl std::ops::IndexMut<DriveId> for Drives {
    fn index_mut(&mut self, id: DriveId) -> &mut Drive {
        &mut self.all[usize::from(id.0.get()) - 1]
    }
}

impl super::Analysis {
    /// With its host, where the drives are on more than one.
    pub fn drive_name(&self, id: DriveId) -> String {
        let drive = &self.drives[id];
        match self.drives.by_host.len() {
            0 | 1 => drive.path.clone(),
            _ => format!("{}:{}", &self.labels[drive.host], drive.path),
        }
    }
}
