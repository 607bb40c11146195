//! Which open traces have each correlation key.

use std::collections::{VecDeque, hash_map::Entry};

use borehole_protocol::Clue;
use foldhash::HashMap;

use super::draft::DraftId;

#[derive(Default)]
pub struct Clues(HashMap<Clue, VecDeque<DraftId>>);

impl Clues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The oldest comes first.
    pub fn get(&self, clue: Clue) -> impl Iterator<Item = DraftId> {
        self.0.get(&clue).into_iter().flatten().copied()
    }

    pub fn insert(&mut self, clue: Clue, id: DraftId) {
        self.0.entry(clue).or_default().push_back(id);
    }

    pub fn remove(&mut self, clue: Clue, id: DraftId) {
        if let Entry::Occupied(mut holders) = self.0.entry(clue) {
            // On a hot key there are thousands, and the oldest goes first.
            if let Some(place) = holders.get().iter().position(|holder| *holder == id) {
                holders.get_mut().remove(place);
            }
            if holders.get().is_empty() {
                holders.remove();
            }
        }
    }
}
