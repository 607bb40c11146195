//! Counts the samples of one process's CPU by function, and by the background work above that.

use std::cmp::Reverse;

use borehole_model::{event::Stack, server::Symbols, stats::CpuSamples};
use foldhash::HashMap;

use super::spans::is_used_by_requests;

/// Later functions count as unknown until the counts are next taken.
const MAX_FUNCTIONS: usize = 128;

#[derive(Default)]
pub struct CpuCounts(HashMap<(String, &'static str), u64>);

impl CpuCounts {
    pub fn add(&mut self, stack: Stack, symbols: &dyn Symbols) {
        let mut innermost_first = stack.0.iter().map(|address| u64::from_ne_bytes(*address));
        let function = innermost_first.find_map(|address| symbols.function_before(address));
        let rules = stack.outermost_first().flat_map(|address| symbols.frame_rules_before(address));
        let mut layers = rules.filter_map(|rule| rule.layer()).map(|layer| &layer.named);
        let work = layers.next().filter(|named| !is_used_by_requests(named.trace_type));
        let mut key = (function.unwrap_or_default(), work.map_or("", |named| &named.name));
        if self.0.len() >= MAX_FUNCTIONS && !self.0.contains_key(&key) {
            key.0.clear();
        }
        *self.0.entry(key).or_default() += 1;
    }

    /// The most frequent come first.
    pub fn take(&mut self) -> Vec<CpuSamples> {
        let samples = |((function, work), count): ((String, &str), u64)| CpuSamples {
            function,
            work: work.into(),
            count,
        };
        let mut all: Vec<_> = self.0.drain().map(samples).collect();
        all.sort_by_key(|samples| Reverse(samples.count));
        all
    }
}
