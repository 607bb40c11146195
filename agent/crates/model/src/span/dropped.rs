//! Finds the new parent of a span whose ancestors have been dropped.

use std::hash::Hash;

use foldhash::HashMap;

/// Bounds the walk up a chain of parents, which in another producer's file can be a loop.
const MAX_DEPTH: usize = 1000;

/// The spans that have been dropped, each with its parent. `K` identifies a span.
pub struct DroppedSpans<K>(HashMap<K, Option<K>>);

impl<K> Default for DroppedSpans<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Copy + Eq + Hash> DroppedSpans<K> {
    pub fn insert(&mut self, span: K, parent: Option<K>) {
        self.0.insert(span, parent);
    }

    pub fn contains(&self, span: K) -> bool {
        self.0.contains_key(&span)
    }

    /// Returns this span if it is kept, or else its nearest kept ancestor, if it has one.
    pub fn nearest_kept(&self, mut span: K) -> Option<K> {
        for _ in 0..MAX_DEPTH {
            let Some(parent) = self.0.get(&span) else { break };
            span = (*parent)?;
        }
        Some(span)
    }
}
