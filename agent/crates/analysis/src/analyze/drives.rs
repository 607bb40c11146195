//! Which drive each call went to, and how each drive's calls fared.

use std::{collections::BTreeMap, num::NonZeroU16};

use borehole_model::{
    profile,
    span::{Attr, Incomplete},
    trace_type::TraceType::{Disk, Os},
};
use foldhash::HashMap;

use super::{
    activity::Cause,
    estimate::Estimate,
    labels::Label,
    latencies::Latencies,
    store::{Span, TraceIndex},
    tree::Tree,
    weights::Weight,
};

const MAX_DRIVES: usize = 4096;
/// Kinds of call, and of error, for one drive.
const MAX_KINDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DriveId(NonZeroU16);

/// A unit's trace, and its span's place there.
pub type Example = (TraceIndex, u32);

#[derive(Default)]
pub struct Drive {
    pub host: Label,
    /// Its directory, or its device where no directory is known.
    pub path: String,
    /// The first is the one that its file system is on, and the rest lie below that.
    pub devices: Vec<String>,
    /// Bytes that the server wrote to it.
    pub written: f64,
    pub calls: BTreeMap<String, Latencies>,
    /// By call and error.
    pub errors: BTreeMap<(String, String), (Estimate, Example)>,
    /// When its first and its last failed call ended.
    pub failing: Option<[u64; 2]>,
    /// When the last call that took a second returned.
    pub last_long_call: u64,
    /// Nanoseconds on the critical paths of requests.
    pub awaited: f64,
    /// Nanoseconds in calls that no request caused.
    pub background: f64,
    pub slowest: Option<(u64, Example)>,
}

impl Drive {
    /// A drive that is known only by its device holds logs rather than data.
    pub fn is_directory(&self) -> bool {
        self.path.starts_with('/')
    }

    pub fn note_device(&mut self, device: &str) {
        if self.devices.len() < MAX_KINDS && !self.devices.iter().any(|known| known == device) {
            self.devices.push(device.into());
        }
    }

    /// `cause` is the background work that made the call, if no request did.
    pub fn add(&mut self, call: &Span, weight: Weight, example: Example, cause: Option<Cause>) {
        let (count, busy) = (call.count(), call.busy());
        let mean_weight = weight.of_call(busy / count, call.failed);
        if call.name.contains("write") {
            self.written += call.number(Attr::Bytes).unwrap_or(0) as f64 * f64::from(mean_weight);
        }
        let slowest = call.number(Attr::Slowest).unwrap_or(busy / count).min(busy);
        if !self.calls.contains_key(call.name) && self.calls.len() < MAX_KINDS {
            self.calls.insert(call.name.into(), Latencies::default());
        }
        if let Some(latencies) = self.calls.get_mut(call.name) {
            let others = (busy - slowest) / (count - 1).max(1);
            latencies.add(1, slowest, weight.of_call(slowest, call.failed));
            latencies.add(count - 1, others, weight.of_call(others, call.failed));
        }
        if let Some(cause) = cause {
            self.background += busy as f64 * f64::from(cause.concurrent_weight(mean_weight));
        }
        self.slowest = self.slowest.max(Some((slowest, example)));
        if slowest >= 1_000_000_000 && !call.is_marked(Incomplete::Stuck) {
            self.last_long_call = self.last_long_call.max(call.end());
        }
        if call.failed {
            let [first, last] = self.failing.unwrap_or([call.end(); 2]);
            self.failing = Some([first.min(call.end()), last.max(call.end())]);
        }
        if call.failed && self.errors.len() < MAX_KINDS {
            let kind = (call.name.into(), call.text(Attr::Error).unwrap_or("an error").into());
            let (seen, shown) = self.errors.entry(kind).or_insert((Estimate::default(), example));
            *seen += Estimate::of(1, weight.of_call(slowest, true).max(1.0));
            // A request shows the harm better than background work does.
            *shown = if cause.is_some() { *shown } else { example };
        }
    }
}

pub struct Drives {
    pub all: Vec<Drive>,
    by_host: HashMap<Label, HashMap<String, DriveId>>,
}

impl Drives {
    pub(super) fn new() -> Self {
        Self { all: Vec::new(), by_host: HashMap::default() }
    }

    pub fn iter(&self) -> impl Iterator<Item = (DriveId, &Drive)> + Clone {
        (1..).filter_map(NonZeroU16::new).map(DriveId).zip(&self.all)
    }

    /// Takes in the drives that a trace names.
    pub fn learn(&mut self, tree: &Tree, hosts: &[Label]) {
        for (index, node) in tree.0.iter().enumerate() {
            let host = hosts[node.span.resource as usize];
            if let Some(root) = node.span.text(Attr::Drive) {
                self.insert(host, root);
            } else if node.span.is(Disk) && node.parent.is_some_and(|parent| tree[parent].is(Os)) {
                continue;
            } else if is_outside_storage(tree, index) && self.by_path(host, &node.span).is_none() {
                let path = node.span.text(Attr::FilePath).unwrap_or_default();
                // A log beside a data directory is judged apart from it, whichever is seen first.
                let is_apart =
                    |it: &&str| path.starts_with('/') || self.on_device(host, it).is_none();
                let device = device_of(tree, index).filter(is_apart);
                root_of(path).or(device).and_then(|root| self.insert(host, root));
            }
        }
    }

    pub fn learn_path(&mut self, host: Label, path: &str) {
        root_of(path).and_then(|root| self.insert(host, root));
    }

    /// Nothing if there are too many.
    pub fn insert(&mut self, host: Label, path: &str) -> Option<DriveId> {
        if self.find(host, path).is_none() && self.all.len() < MAX_DRIVES {
            self.all.push(Drive { host, path: path.into(), ..Drive::default() });
            let id = NonZeroU16::new(self.all.len() as u16).map(DriveId);
            self.by_host.entry(host).or_default().extend(id.map(|id| (path.into(), id)));
        }
        self.find(host, path)
    }

    pub fn on_device(&self, host: Label, device: &str) -> Option<DriveId> {
        let drives = self.by_host.get(&host)?.values().copied();
        drives.filter(|id| self[*id].devices.first().is_some_and(|own| own == device)).min()
    }

    fn find(&self, host: Label, path: &str) -> Option<DriveId> {
        self.by_host.get(&host)?.get(path).copied()
    }

    fn by_path(&self, host: Label, span: &Span) -> Option<DriveId> {
        self.of_path(host, span.text(Attr::FilePath)?)
    }

    pub fn of_path(&self, host: Label, path: &str) -> Option<DriveId> {
        let ends = path.match_indices('/').map(|(at, _)| at).skip(1).chain([path.len()]);
        ends.take(16).find_map(|end| self.find(host, &path[..end]))
    }

    /// The drive of each node: its own, that of the span above it, that of its path, or its device.
    pub fn of_spans(&self, tree: &Tree, hosts: &[Label]) -> Vec<Option<DriveId>> {
        let mut drives = Vec::with_capacity(tree.0.len());
        for (index, node) in tree.0.iter().enumerate() {
            let host = hosts[node.span.resource as usize];
            drives.push(match node.span.text(Attr::Drive) {
                Some(root) => self.find(host, root),
                None if node.span.is(Os) || node.span.is(Disk) => {
                    (node.parent.and_then(|parent| drives[parent]))
                        .or_else(|| self.by_path(host, &node.span))
                        .or_else(|| self.find(host, device_of(tree, index)?))
                        .or_else(|| self.on_device(host, device_of(tree, index)?))
                }
                None => None,
            });
        }
        drives
    }
}

fn root_of(path: &str) -> Option<&str> {
    profile::all().iter().find_map(|profile| profile.paths.drive_of(path))
}

fn is_outside_storage(tree: &Tree, index: usize) -> bool {
    (tree[index].is(Os) || tree[index].is(Disk))
        && tree.0[index].parent.is_none_or(|parent| tree[parent].text(Attr::Drive).is_none())
}

fn device_of<'a>(tree: &'a Tree, index: usize) -> Option<&'a str> {
    tree.from(index).find_map(|below| tree[below].text(Attr::Device))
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

    /// The same, and its device.
    pub fn drive_and_device(&self, id: DriveId) -> String {
        match self.drives[id].devices.first().filter(|device| **device != self.drives[id].path) {
            Some(device) => format!("{} ({device})", self.drive_name(id)),
            None => self.drive_name(id),
        }
    }
}
