//! Finds whose work a file call is when its thread does not say: by an id in its path, or in
//! what it writes. A call that serves several requests is linked to each, and given to none.

use std::collections::BTreeMap;

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Content, Draw, FileCall, UnfinishedCall},
    loss::{Loss, Losses},
    profile::FileRole,
    trace_type::TraceType,
};
use borehole_protocol::{Clue, products::journal};

use super::{
    budget::Budget,
    draft::{DraftId, Origin},
    process::Process,
    work::link_through,
};
use borehole_model::span::Evidence;

const MAX_WRITERS: usize = 1024;
const MAX_LOGS: usize = 1024;
const MOST_UNSTORED: usize = 16_384;
const MOST_LINKS: usize = 128;

/// The work that a call does. Absent entries are commands that no open trace stands for.
type Served = Vec<Option<DraftId>>;

#[derive(Default)]
pub struct Journals {
    /// By thread, until its call is reported.
    written: BoundedMap<u32, Vec<u8>, MAX_WRITERS>,
    /// By path, what has been written to a log since its last sync.
    unsynced: BoundedMap<String, Served, MAX_LOGS>,
    /// By their place in the log, commands that have not reached the database.
    unstored: BTreeMap<u64, Option<DraftId>>,
}

impl Journals {
    pub fn note(&mut self, content: &Content, losses: &Losses) {
        if content.starts_call {
            self.written.insert(content.thread, content.data.into(), losses);
        } else if let Some(written) = self.written.get_mut(&content.thread) {
            written.extend(content.data);
        }
    }
}

fn sole(drafts: Vec<DraftId>) -> Option<DraftId> {
    (drafts.len() == 1).then(|| drafts[0])
}

impl Process {
    /// The draft that a call belongs in, and the kind of evidence.
    pub fn owner_by_evidence(
        &mut self,
        call: &FileCall,
        budget: &mut Budget,
    ) -> Option<(DraftId, Evidence)> {
        let (written, path) =
            (self.journals.written.remove(&call.id.thread), call.path.as_deref()?);
        let Some(profile) = self.server.profile else {
            return self.owner_of_object(call, path).map(|owner| (owner, Evidence::Path));
        };
        let served = match (profile.paths.role_of(path)?, written) {
            (FileRole::Block(block), _) => {
                return Some((self.owner_of_block(call, block)?, Evidence::Path));
            }
            (FileRole::RaftLog, Some(written)) => self.logged(path, &written, &budget.losses),
            (FileRole::WriteAheadLog, Some(written)) => self.stored(path, &written, &budget.losses),
            _ if call.call.syncs() => self.journals.unsynced.remove(path)?,
            _ if call.call.closes() => {
                self.journals.unsynced.remove(path);
                return None;
            }
            _ => return None,
        };
        let owner = match served[..] {
            [only] => only.filter(|id| self.drafts.contains_key(id)),
            _ => self.share(&served, call, budget),
        };
        Some((owner?, Evidence::Content))
    }

    /// The same for a call that has not returned, whose thread is evidence too.
    pub fn owner_of_unfinished(&self, call: &UnfinishedCall) -> Option<(DraftId, Evidence)> {
        let by_path = || {
            let path = call.path.as_deref()?;
            match self.server.profile?.paths.role_of(path)? {
                FileRole::Block(block) => {
                    sole(self.holders(Clue::block_file(block), Some(call.start)))
                }
                _ => self
                    .journals
                    .unsynced
                    .get(path)
                    .filter(|it| it.len() == 1 && call.span_name.ends_with("sync"))?[0],
            }
        };
        let by_task = self.request_of(call.task, call.context, call.start);
        by_task
            .map(|id| (id, link_through(call.task)))
            .or_else(|| Some((by_path()?, Evidence::Path)))
    }

    /// For a server that keeps each object in a file named after it.
    fn owner_of_object(&self, call: &FileCall, path: &str) -> Option<DraftId> {
        let paths = [path]
            .into_iter()
            .chain(call.destination.as_deref())
            .filter(|_| !self.clues.is_empty());
        let names =
            paths.flat_map(|path| path.match_indices('/').map(move |(at, _)| &path[at + 1..]));
        sole(names.flat_map(|name| self.holders(Clue::object(name), Some(call.id.start))).collect())
    }

    fn owner_of_block(&self, call: &FileCall, block: u64) -> Option<DraftId> {
        let could_make_it = |id: &DraftId| {
            self.drafts.get(id).and_then(|draft| draft.rpc()).is_some_and(|rpc| {
                let command = &rpc.call.command;
                let within = command.offset.and_then(|offset| call.position.checked_sub(offset));
                let takes_whole_block = command.is_stream && command.writes;
                let has_these_bytes =
                    takes_whole_block || within.is_some_and(|within| Some(within) < command.size);
                match call.call.moves_bytes() {
                    true => has_these_bytes && command.writes == call.call.writes(),
                    false => command.offset.is_some() || takes_whole_block || !call.call.opens(),
                }
            })
        };
        let mut holders = self.holders(Clue::block_file(block), Some(call.id.start));
        holders.retain(could_make_it);
        sole(holders)
    }

    fn logged(&mut self, path: &str, written: &[u8], losses: &Losses) -> Served {
        let mut served = Served::new();
        for entry in journal::raft_entries(written) {
            let owner = entry.clue.and_then(|clue| sole(self.holders(clue, None)));
            if entry.is_stored_by_index {
                let unstored = &mut self.journals.unstored;
                if unstored.len() >= MOST_UNSTORED {
                    let is_awaited = unstored.pop_first().is_some_and(|(_, owner)| owner.is_some());
                    losses.add(Loss::TableEvicted, is_awaited.into());
                }
                unstored.insert(entry.index, owner);
                self.expect_more(owner, true);
            }
            served.push(owner);
        }
        self.note_unsynced(path, &served, losses);
        served
    }

    fn stored(&mut self, path: &str, written: &[u8], losses: &Losses) -> Served {
        let applied = journal::applied_index(written)
            .map(|last| self.journals.unstored.extract_if(..=last, |_, _| true));
        let mut served: Served = applied.into_iter().flatten().map(|(_, owner)| owner).collect();
        for row in journal::stored_blocks(written) {
            // The commands for one block are applied in order.
            let owner = self.holders(row, None).first().copied();
            owner.inspect(|owner| self.let_go(*owner, row));
            served.push(owner);
        }
        served.iter().for_each(|owner| self.expect_more(*owner, false));
        self.note_unsynced(path, &served, losses);
        served
    }

    fn expect_more(&mut self, id: Option<DraftId>, expects_more: bool) {
        if let Some(draft) = id.and_then(|id| self.drafts.get_mut(&id)) {
            draft.expects_more = expects_more;
        }
    }

    fn note_unsynced(&mut self, path: &str, served: &Served, losses: &Losses) {
        let unsynced = self.journals.unsynced.entry(path.into(), losses);
        unsynced.extend(served);
        unsynced.drain(..unsynced.len().saturating_sub(MOST_LINKS));
    }

    /// Opens a draft for this one call, with links to and from the requests that it serves.
    fn share(&mut self, served: &Served, call: &FileCall, budget: &mut Budget) -> Option<DraftId> {
        let has_room =
            |id: &&DraftId| self.drafts.get(id).is_some_and(|it| it.links.len() < MOST_LINKS);
        let open: Vec<_> =
            served.iter().flatten().filter(has_room).take(MOST_LINKS).copied().collect();
        open.first()?;
        let draw = Draw(self.random.u64(..));
        let shared = self.open(Origin::Shared, draw, call.id.start, budget)?;
        let back = self.drafts.get_mut(&shared)?.link(TraceType::Os, &mut self.random);
        for id in open {
            let draft = self.drafts.get_mut(&id)?;
            let link = draft.link(TraceType::Rpc, &mut self.random);
            draft.touch(call.id.start);
            draft.links.push(back);
            self.drafts.get_mut(&shared)?.links.push(link);
        }
        Some(shared)
    }
}
