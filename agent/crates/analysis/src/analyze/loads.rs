//! Who used each device, in the seconds for which that was counted.

use std::collections::BTreeMap;

use borehole_model::span::{Attr, name};

use super::{
    labels::{Label, Labels},
    tree::Tree,
};

const MAX_LOADS: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub requests: f64,
    pub bytes: f64,
}

pub struct Load {
    pub start: u64,
    pub end: u64,
    pub traced: Usage,
    /// Each process or kernel thread, with whether it is the latter.
    pub others: Vec<(Label, bool, Usage)>,
}

/// By host and device.
#[derive(Default)]
pub struct Loads(pub BTreeMap<(Label, String), Vec<Load>>, usize);

impl Usage {
    pub fn add(&mut self, other: Self) {
        (self.requests, self.bytes) = (self.requests + other.requests, self.bytes + other.bytes);
    }
}

impl Loads {
    pub fn add(&mut self, tree: &Tree, hosts: &[Label], labels: &mut Labels) -> Option<()> {
        let whole = &tree.0.first()?.span;
        (whole.name == name::DRIVE_LOAD && self.1 < MAX_LOADS).then_some(())?;
        let mut load = Load {
            start: whole.start,
            end: whole.end(),
            traced: Usage::default(),
            others: Vec::new(),
        };
        for user in tree.children(0).map(|index| &tree[index]) {
            let number = |name| user.number(name).unwrap_or(0) as f64;
            let usage = Usage { requests: number(Attr::BlockRequests), bytes: number(Attr::Bytes) };
            match user.text(Attr::OwnerKind)? {
                "traced" => load.traced.add(usage),
                kind => {
                    load.others.push((labels.of(user.text(Attr::Owner)?), kind == "kernel", usage))
                }
            }
        }
        self.1 += 1 + load.others.len();
        let device = (hosts[whole.resource as usize], whole.text(Attr::Device)?.into());
        self.0.entry(device).or_default().push(load);
        Some(())
    }
}
