//! Finds whose work a file call is when its thread does not say: by an id in its path, or in
//! what it writes. A call that serves several requests is linked to each, and given to none.

use std::collections::BTreeMap;

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Content, FileCall, SamplingDecision, UnfinishedCall},
    loss::{Loss, Losses},
    profile::{FileRole, Profile},
    span::Evidence,
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::{CorrelationKey, products::journal};

use crate::assemble::{
    open_trace::{OpenTraceId, Root},
    table::{MAX_LINKS, TraceTable},
};

const MAX_WRITERS: usize = 1024;
const MAX_LOGS: usize = 1024;
const MAX_UNSTORED: usize = 16_384;

/// The work that a call does. Absent entries are commands that no open trace stands for.
type Served = Vec<Option<OpenTraceId>>;

#[derive(Default)]
pub struct Journals {
    /// By thread, until its call is reported.
    written: BoundedMap<u32, Vec<u8>, MAX_WRITERS>,
    /// By thread, the block whose row it has last looked up, and when.
    looked_up: BoundedMap<u32, Option<(u64, KernelTime)>, MAX_WRITERS>,
    /// By path, what has been written to a log since its last sync.
    unsynced: BoundedMap<String, Served, MAX_LOGS>,
    /// By their place in the log, commands that have not reached the database.
    unstored: BTreeMap<u64, Option<OpenTraceId>>,
}

impl Journals {
    pub fn note(&mut self, content: &Content, losses: &Losses) {
        if content.starts_call {
            self.written.insert(content.thread, content.data.into(), losses);
        } else if let Some(written) = self.written.get_mut(&content.thread) {
            written.extend(content.data);
        }
    }

    pub fn note_key(&mut self, key: &Content, time: KernelTime) {
        let block = journal::block_of_row(key.data).map(|block| (block, time));
        self.looked_up.insert_uncounted(key.thread, block);
    }

    /// The open trace that a call belongs in, and the kind of evidence.
    pub fn owner_of(
        &mut self,
        table: &mut TraceTable,
        profile: Option<&Profile>,
        call: &FileCall,
    ) -> Option<(OpenTraceId, Evidence)> {
        let (written, path) = (self.written.remove(&call.id.thread), call.path.as_deref()?);
        let Some(profile) = profile else {
            return owner_of_object(table, call, path).map(|owner| (owner, Evidence::Path));
        };
        let (role, start) = (profile.paths.role_of(path), call.id.start);
        let holders = |key| table.traces_with(key, Some(start));
        let of_copy =
            || sole(holders(CorrelationKey::container_files(profile.paths.container_at(path)?)));
        let served = match (role, written) {
            (Some(FileRole::Block(block)), _)
                if !holders(CorrelationKey::block_file(block)).is_empty() =>
            {
                return Some((owner_of_block(table, call, block)?, Evidence::Path));
            }
            (None | Some(FileRole::Block(_)), _) => return Some((of_copy()?, Evidence::Path)),
            (Some(FileRole::Table), _) => {
                let (block, time) = (*self.looked_up.get(&call.id.thread)?)?;
                return Some((owner_of_row(table, block, [time, start])?, Evidence::Content));
            }
            (Some(FileRole::RaftLog), Some(written)) => self.logged(table, path, &written, start),
            (Some(FileRole::WriteAheadLog), Some(written)) => self.stored(table, path, &written),
            _ if call.call.syncs() => self.unsynced.remove(path)?,
            _ if call.call.closes() => {
                self.unsynced.remove(path);
                return None;
            }
            _ => return None,
        };
        let owner = match served[..] {
            [only] => only.filter(|id| table.is_open(*id)),
            _ => share(table, &served, call),
        };
        Some((owner?, Evidence::Content))
    }

    /// The same for a call that has not returned.
    pub fn owner_of_unfinished(
        &self,
        table: &TraceTable,
        profile: &Profile,
        call: &UnfinishedCall,
    ) -> Option<OpenTraceId> {
        let path = call.path.as_deref()?;
        match profile.paths.role_of(path)? {
            FileRole::Block(block) => {
                sole(table.traces_with(CorrelationKey::block_file(block), Some(call.start)))
            }
            _ => self
                .unsynced
                .get(path)
                .filter(|it| it.len() == 1 && call.span_name.ends_with("sync"))?[0],
        }
    }

    fn logged(
        &mut self,
        table: &mut TraceTable,
        path: &str,
        written: &[u8],
        start: KernelTime,
    ) -> Served {
        let mut served = Served::new();
        for entry in journal::raft_entries(written) {
            let owner = entry
                .correlation_key
                .and_then(|correlation_key| sole(table.traces_with(correlation_key, None)))
                .or_else(|| await_grant(table, entry.makes?, start));
            if entry.is_stored_by_index {
                let unstored = &mut self.unstored;
                if unstored.len() >= MAX_UNSTORED {
                    let is_awaited = unstored.pop_first().is_some_and(|(_, owner)| owner.is_some());
                    table.losses().add(Loss::TableEvicted, is_awaited.into());
                }
                unstored.insert(entry.index, owner);
                expect_more(table, owner, true);
            }
            served.push(owner);
        }
        self.note_unsynced(path, &served, table.losses());
        served
    }

    fn stored(&mut self, table: &mut TraceTable, path: &str, written: &[u8]) -> Served {
        let applied = journal::applied_index(written)
            .map(|last| self.unstored.extract_if(..=last, |_, _| true));
        let mut served: Served = applied.into_iter().flatten().map(|(_, owner)| owner).collect();
        for row in journal::stored_blocks(written) {
            // The commands for one block are applied in order.
            let owner = table.traces_with(row, None).first().copied();
            owner.inspect(|owner| table.unindex(*owner, row));
            // The row of one that began between slots may have been written unseen.
            served.push(owner.filter(|it| table.get(*it).is_some_and(|it| !it.is_shallow)));
        }
        served.iter().for_each(|owner| expect_more(table, *owner, false));
        self.note_unsynced(path, &served, table.losses());
        served
    }

    fn note_unsynced(&mut self, path: &str, served: &Served, losses: &Losses) {
        let unsynced = self.unsynced.entry(path.into(), losses);
        unsynced.extend(served);
        unsynced.drain(..unsynced.len().saturating_sub(MAX_LINKS));
    }
}

fn sole(open_traces: Vec<OpenTraceId>) -> Option<OpenTraceId> {
    (open_traces.len() == 1).then(|| open_traces[0])
}

/// For a server that keeps each object in a file named after it.
fn owner_of_object(table: &TraceTable, call: &FileCall, path: &str) -> Option<OpenTraceId> {
    let paths = [path]
        .into_iter()
        .chain(call.destination.as_deref())
        .filter(|_| table.has_correlation_keys());
    let names = paths.flat_map(|path| path.match_indices('/').map(move |(at, _)| &path[at + 1..]));
    sole(
        names
            .flat_map(|name| table.traces_with(CorrelationKey::object(name), Some(call.id.start)))
            .collect(),
    )
}

fn owner_of_block(table: &TraceTable, call: &FileCall, block: u64) -> Option<OpenTraceId> {
    let could_make_it = |id: &OpenTraceId| {
        table.get(*id).and_then(|open_trace| open_trace.rpc()).is_some_and(|rpc| {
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
    let mut traces_with = table.traces_with(CorrelationKey::block_file(block), Some(call.id.start));
    traces_with.retain(could_make_it);
    sole(traces_with)
}

/// The call that has looked up a block's row, and that was still being served at the read.
fn owner_of_row(table: &TraceTable, block: u64, times: [KernelTime; 2]) -> Option<OpenTraceId> {
    let mut calls = table.traces_with(CorrelationKey::block_file(block), Some(times[0]));
    // A command for one chunk needs no row, unless it also stores one.
    calls.retain(|id| {
        let command = table.get(*id).and_then(|it| it.rpc()).map(|rpc| &rpc.call.command);
        command.is_some_and(|it| it.offset.is_none() || it.is_stream || it.stored_as.is_some())
    });
    sole(calls).filter(|id| table.get(*id).is_some_and(|it| it.was_open_at(times[1])))
}

/// Opens a trace for work that has made something. The call that waits for it is known by its reply.
fn await_grant(
    table: &mut TraceTable,
    grant: CorrelationKey,
    start: KernelTime,
) -> Option<OpenTraceId> {
    let id = table.open_shared(start)?;
    table.index(id, grant);
    expect_more(table, Some(id), true);
    Some(id)
}

fn expect_more(table: &mut TraceTable, id: Option<OpenTraceId>, expects_more: bool) {
    if let Some(open_trace) = id.and_then(|id| table.get_mut(id)) {
        open_trace.expects_more = expects_more;
    }
}

/// Opens a trace for this one call, with links to and from the requests that it serves.
fn share(table: &mut TraceTable, served: &Served, call: &FileCall) -> Option<OpenTraceId> {
    let has_room = |id: &OpenTraceId| table.get(*id).is_some_and(|it| it.links.len() < MAX_LINKS);
    let open: Vec<_> = served.iter().flatten().copied().filter(has_room).take(MAX_LINKS).collect();
    open.first()?;
    let sampling = SamplingDecision(table.random.u64(..));
    let shared = table.open(Root::Shared, sampling, call.id.start)?;
    let back = table.link_to(shared, TraceType::Os)?;
    for id in open {
        let link = table.link_to(id, TraceType::Rpc)?;
        table.get_mut(id)?.touch(call.id.start);
        table.link(id, back);
        table.link(shared, link);
    }
    Some(shared)
}
