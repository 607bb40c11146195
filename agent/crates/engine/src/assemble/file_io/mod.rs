//! Places a process's file calls and block requests in its traces.

mod blocks;
mod by_content;
mod drives;

use std::time::Duration;

use blocks::Blocks;
use borehole_model::{
    event::{BlockRequest, BlockedCall, Content, FileCall, SamplingDecision, UnfinishedCall},
    loss::{Loss, Losses},
    server::Server,
    span::{Attr, Attributes, Evidence, Incomplete},
    time::KernelTime,
    trace_type::TraceType,
};
use by_content::Journals;
use drives::Drives;

use super::{
    attribution::{Attribution, link_through},
    errno,
    open_trace::OpenTraceId,
    table::TraceTable,
    tree::{Leaf, NodeId, ROOT},
};
use crate::tier::Reason;

/// How long a trace stays open for a block request that one of its calls has queued.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct FileIo {
    drives: Drives,
    blocks: Blocks,
    journals: Journals,
}

fn add_alone(table: &mut TraceTable, leaf: Leaf) {
    if let Some(id) = table.open_shared(leaf.start) {
        table.add(id, ROOT, leaf);
    }
}

impl FileIo {
    pub fn new(server: &Server) -> Self {
        let drives = Drives::new(server.profile.map(|profile| &profile.paths));
        Self { drives, blocks: Blocks::default(), journals: Journals::default() }
    }

    pub fn note_content(&mut self, content: &Content, losses: &Losses) {
        self.journals.note(content, losses);
    }

    pub fn note_key(&mut self, key: &Content, time: KernelTime) {
        self.journals.note_key(key, time);
    }

    /// `sleep` is the call's longest sleep in the kernel.
    pub fn file_call(
        &mut self,
        work: &mut Attribution,
        call: FileCall,
        end: KernelTime,
        sleep: Option<Leaf>,
    ) {
        let (id, queued) = (call.id, call.block_requests);
        let place = self.place_call(work, call, end);
        for below in self.blocks.claim(id, queued, place).into_iter().chain(sleep) {
            place.and_then(|(open_trace, node)| work.table.add(open_trace, node, below));
        }
    }

    pub fn block_request(
        &mut self,
        table: &mut TraceTable,
        request: BlockRequest,
        end: KernelTime,
    ) {
        if request.call.start == KernelTime(0) {
            let leaf = blocks::leaf_of(request, end);
            add_alone(table, Leaf { incomplete: Some(Incomplete::ParentUnseen), ..leaf });
            table.trigger = Reason::gravest(table.trigger, Some(Reason::Failure));
        } else if let Some((open_trace, node, request)) = self.blocks.finished(request, end) {
            table.add(open_trace, node, request);
        }
    }

    /// Adds a trace for a call that no probe saw begin, and that a scan has found blocked.
    pub fn blocked_call(&mut self, table: &mut TraceTable, call: BlockedCall) {
        let mut more = Attributes::default();
        more.set_some(Attr::Function, call.kernel_function);
        let leaf = Leaf {
            drive_length: call.path.as_ref().and_then(|path| self.drive_length(path)),
            subject: call.path,
            incomplete: Some(if call.has_returned {
                Incomplete::ParentUnseen
            } else {
                Incomplete::Stuck
            }),
            more: Some(more.into()),
            ..Leaf::new(call.span_name, TraceType::Os, Evidence::Process, call.since, call.seen)
        };
        add_alone(table, leaf);
        table.trigger = Reason::gravest(table.trigger, Some(Reason::SlowRequest));
    }

    /// Forgets the block requests and the syncs that are awaited, since they will not be reported.
    pub fn cut_off(&mut self) {
        (self.blocks, self.journals) = Default::default();
    }

    /// The traces that still wait for block requests.
    pub fn awaiting_blocks(&self, now: KernelTime) -> impl Iterator<Item = OpenTraceId> {
        self.blocks.awaited(now, BLOCK_TIMEOUT)
    }

    /// Gives up on the block requests of a trace that closes, and returns whether it had any.
    pub fn give_up_blocks(&mut self, id: OpenTraceId) -> bool {
        self.blocks.give_up(id)
    }

    pub fn sweep(&mut self, now: KernelTime, losses: &Losses) {
        losses.add(Loss::BlockUnmatched, self.blocks.sweep(now));
    }

    /// The trace of a call that has not returned, and the evidence for that.
    pub fn owner_of_unfinished(
        &self,
        work: &Attribution,
        call: &UnfinishedCall,
    ) -> Option<(OpenTraceId, Evidence)> {
        let is_detached = work.task_tree.inherited_call_path(call.task).detached;
        let by_task = work.request_of(call.task, call.context, call.start).filter(|_| !is_detached);
        let by_path = || self.journals.owner_of_unfinished(work.table, work.server.profile?, call);
        by_task
            .map(|id| (id, link_through(call.task)))
            .or_else(|| Some((by_path()?, Evidence::Path)))
    }

    /// How many bytes at the start of this path name a drive.
    pub fn drive_length(&mut self, path: &str) -> Option<usize> {
        self.drives.of(path).map(|drive| drive.len())
    }

    fn place_call(
        &mut self,
        work: &mut Attribution,
        call: FileCall,
        end: KernelTime,
    ) -> Option<(OpenTraceId, NodeId)> {
        let start = call.id.start;
        let (request, place) = work.locate(call.task, call.context, call.stack, start);
        let (table, profile) = (&mut *work.table, work.server.profile);
        let quotas = table.quotas.clone();
        let (evidence, sampling) = (
            self.journals.owner_of(table, profile, &call),
            SamplingDecision(call.context.sampling),
        );
        let owner = evidence.map(|(owner, _)| owner).or(request);
        let id = table.open_trace_for(owner, &place, call.task, sampling, start)?;

        let path = call.path.as_deref();
        let in_storage =
            place.scope.as_ref().is_some_and(|scope| scope.trace_type == TraceType::Storage);
        // A stream is opened by a Storage call and read by whoever it was handed to.
        let opener = path
            .filter(|_| !in_storage && !call.call.takes_path())
            .and_then(|path| table.get(id)?.tree.opener_of(path));
        let drive = path.and_then(|path| self.drives.of(path));
        let parent = match opener {
            Some(opener) => table.has_room(id).then_some(opener)?,
            None => table.node_of(id, &place, drive.as_ref())?,
        };
        let tree = &mut table.get_mut(id)?.tree;
        if let Some((drive, profile)) = drive.as_ref().zip(profile) {
            let paths = path.into_iter().chain(call.destination.as_deref());
            for object in
                paths.filter_map(|path| profile.paths.object_at(path.strip_prefix(&**drive)?))
            {
                tree.note_object(parent, object, profile.paths.is_own_bucket(object.0));
            }
        }
        if let Some(path) = path.filter(|_| in_storage && call.call.opens() && call.result >= 0) {
            tree.note_opened(path, parent, &quotas.losses);
        } else if let Some(path) = path.filter(|_| call.call.closes()) {
            tree.note_closed(path);
        }
        let leaf = Leaf {
            name: call.call.span_name,
            trace_type: TraceType::Os,
            link: evidence
                .map(|(_, link)| link)
                .or(opener.map(|_| Evidence::Path))
                .unwrap_or(link_through(call.task)),
            start,
            end,
            bytes: u64::try_from(call.result).ok().filter(|_| call.call.moves_bytes()),
            failure: errno::failure(call.result),
            subject: call.path,
            destination: call.destination,
            drive_length: drive.map(|drive| drive.len()),
            incomplete: call.path_cut.then_some(Incomplete::PathCut),
            sent: None,
            more: None,
        };
        Some((id, table.add(id, parent, leaf)?))
    }
}
