//! Which open traces hold each clue, and how one trace becomes part of another.

use std::collections::{VecDeque, hash_map::Entry};

use borehole_model::time::KernelTime;
use borehole_protocol::Clue;
use foldhash::HashMap;

use super::{draft::DraftId, process::Process, tree::NodeId};
use borehole_model::span::Evidence;

const MOST_ADOPTED: usize = 16_384;
/// Past this a draft lets go of its oldest, as an upload does of the blocks that it has written.
const MOST_HELD: usize = 256;

/// The holders of each, oldest first.
pub type Clues = HashMap<Clue, VecDeque<DraftId>>;

/// The span that a draft's own will hang from, and the evidence for that.
#[derive(Clone, Copy)]
pub struct Adopter {
    pub draft: DraftId,
    pub node: NodeId,
    pub link: Evidence,
}

impl Process {
    pub fn hold(&mut self, id: DraftId, clue: Clue) {
        let Some(draft) = self.drafts.get_mut(&id).filter(|it| !it.clues.contains(&clue)) else {
            return;
        };
        draft.clues.push_back(clue);
        self.clues.entry(clue).or_default().push_back(id);
        if draft.clues.len() > MOST_HELD
            && let Some(oldest) = draft.clues.pop_front()
        {
            self.let_go(id, oldest);
        }
    }

    pub fn let_go(&mut self, id: DraftId, clue: Clue) {
        if let Entry::Occupied(mut holders) = self.clues.entry(clue) {
            // On a hot key there are thousands, and the oldest goes first.
            if let Some(place) = holders.get().iter().position(|holder| *holder == id) {
                holders.get_mut().remove(place);
            }
            if holders.get().is_empty() {
                holders.remove();
            }
        }
    }

    /// With a time, only those that were being served then.
    pub fn holders(&self, clue: Clue, during: Option<KernelTime>) -> Vec<DraftId> {
        let was_open = |id: &DraftId| {
            self.drafts
                .get(id)
                .is_some_and(|draft| during.is_none_or(|time| draft.was_open_at(time)))
        };
        self.clues.get(&clue).into_iter().flatten().copied().filter(was_open).collect()
    }

    /// A draft is newer than its adopter, which rules out a circle.
    pub fn adopt(
        &mut self,
        (draft, node): (DraftId, NodeId),
        child: DraftId,
        link: Evidence,
    ) -> Option<()> {
        self.drafts.get(&child).filter(|it| child > draft && it.adopter.is_none())?;
        let parent = self
            .drafts
            .get_mut(&draft)
            .filter(|it| it.awaited + it.adopted.len() < MOST_ADOPTED)?;
        parent.awaited += 1;
        self.drafts.get_mut(&child)?.adopter = Some(Adopter { draft, node, link });
        Some(())
    }
}
