//! How long calls took to pass between each two hosts: the caller's time less the callee's, so
//! that neither a drive nor a difference of clocks is in it.

use std::num::NonZeroU16;

use borehole_model::span::Attr;
use indexmap::IndexMap;

use super::{labels::Label, latencies::Latencies, tree::Tree, weights::Weight};

const MAX_LINKS: usize = u16::MAX as usize;
/// A longer answer goes at the pace of whoever reads it.
const MAX_ANSWER_LENGTH: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(NonZeroU16);

impl LinkId {
    fn at(index: usize) -> Self {
        Self(NonZeroU16::MIN.saturating_add(index as u16))
    }
}

#[derive(Default)]
pub struct Links(IndexMap<[Label; 2], Latencies, foldhash::fast::RandomState>);

impl Links {
    /// Takes in a trace's calls, and gives the link of each node that is a caller's span.
    pub fn add(
        &mut self,
        tree: &Tree,
        hosts: &[Label],
        weights: &[Weight],
    ) -> Vec<(usize, LinkId)> {
        let mut crossings = Vec::new();
        for node in tree.0.iter().filter(|node| node.span.served) {
            let Some(call) = node.parent.filter(|parent| tree[*parent].outgoing) else { continue };
            let (caller, callee) = (&tree[call], &node.span);
            let mut ends = [caller, callee].map(|span| hosts[span.resource as usize]);
            ends.sort();
            let is_plain =
                [caller, callee].iter().all(|it| !it.failed && it.text(Attr::Incomplete).is_none())
                    && caller.number(Attr::RpcResponseSize).unwrap_or(0) <= MAX_ANSWER_LENGTH;
            if is_plain
                && ends[0] != ends[1]
                && (self.0.len() < MAX_LINKS || self.0.contains_key(&ends))
            {
                let entry = self.0.entry(ends);
                crossings.push((call, LinkId::at(entry.index())));
                let transit = caller.took.saturating_sub(callee.took);
                entry.or_default().add(1, transit, weights[call].of_span);
            }
        }
        crossings.sort_unstable_by_key(|(call, _)| *call);
        crossings
    }

    pub fn iter(&self) -> impl Iterator<Item = (LinkId, [Label; 2], &Latencies)> {
        self.0.iter().enumerate().map(|(index, (ends, times))| (LinkId::at(index), *ends, times))
    }
}
