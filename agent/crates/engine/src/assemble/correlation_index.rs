//! Which open traces have each correlation key.

use std::collections::{VecDeque, hash_map::Entry};

use borehole_protocol::CorrelationKey;
use foldhash::HashMap;

use super::open_trace::OpenTraceId;

#[derive(Default)]
pub struct CorrelationIndex(HashMap<CorrelationKey, VecDeque<OpenTraceId>>);

impl CorrelationIndex {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The oldest comes first.
    pub fn get(&self, correlation_key: CorrelationKey) -> impl Iterator<Item = OpenTraceId> {
        self.0.get(&correlation_key).into_iter().flatten().copied()
    }

    pub fn insert(&mut self, correlation_key: CorrelationKey, id: OpenTraceId) {
        self.0.entry(correlation_key).or_default().push_back(id);
    }

    pub fn remove(&mut self, correlation_key: CorrelationKey, id: OpenTraceId) {
        if let Entry::Occupied(mut traces_with) = self.0.entry(correlation_key) {
            // On a hot key there are thousands, and the oldest goes first.
            if let Some(place) = traces_with.get().iter().position(|holder| *holder == id) {
                traces_with.get_mut().remove(place);
            }
            if traces_with.get().is_empty() {
                traces_with.remove();
            }
        }
    }
}
