//! Places a process's file calls, goroutines and block requests in its traces.

use super::{
    budget::Budget,
    draft::{DraftId, Group, Origin},
    errno,
    lineage::Place,
    process::Process,
    tree::{Leaf, NodeId},
};
use crate::{
    capture::{
        KernelTime,
        event::{BlockRequest, Draw, FileCall, Spawn, Task},
    },
    loss::Loss,
    trace_type::TraceType,
};

/// The evidence for a parent that was found through the task that made the call.
pub fn link_through(task: Task) -> &'static str {
    if task.goid == 0 { "thread" } else { "goroutine" }
}

impl Process {
    pub fn spawn(&mut self, spawn: &Spawn, time: KernelTime, budget: &Budget) {
        let request = self.request_of(spawn.parent, spawn.context, time);
        let place = self.lineage.locate(&self.server, spawn.parent, spawn.stack, request, time);
        if let Some(draft) =
            request.filter(|_| !place.detached).and_then(|id| self.drafts.get_mut(&id))
        {
            draft.touch(time);
        }
        if !self.lineage.started(spawn.child, place) {
            budget.losses.add(Loss::TaskTableFull, 1);
        }
    }

    pub fn file_call(&mut self, call: FileCall, end: KernelTime, budget: &mut Budget) {
        let (id, queued) = (call.id, call.block_requests);
        let place = self.place_call(call, end, budget);
        for request in self.blocks.claim(id, queued, place) {
            place.and_then(|(draft, node)| self.add(draft, node, request, budget));
        }
    }

    pub fn block_request(&mut self, request: BlockRequest, end: KernelTime, budget: &mut Budget) {
        if let Some((draft, node, request)) = self.blocks.finished(request, end) {
            self.add(draft, node, request, budget);
        }
    }

    fn place_call(
        &mut self,
        call: FileCall,
        end: KernelTime,
        budget: &mut Budget,
    ) -> Option<(DraftId, NodeId)> {
        let start = call.id.start;
        let request = self.request_of(call.task, call.context, start);
        let place = self.lineage.locate(&self.server, call.task, call.stack, request, start);
        let id = match request.filter(|_| !place.detached) {
            Some(request) => request,
            None => {
                self.background_draft(&place, call.task, Draw(call.context.draw), start, budget)?
            }
        };
        let draft = self.drafts.get_mut(&id)?;
        let tree = &mut draft.tree;
        if !budget.allows_node(tree.is_full()) {
            draft.incomplete.get_or_insert("span_limit");
            return None;
        }
        let path = call.path.as_deref();
        let in_storage =
            place.scope.as_ref().is_some_and(|scope| scope.trace_type == TraceType::Storage);
        // A stream is opened by a Storage call and read by whoever it was handed to.
        let opener = path
            .filter(|_| !in_storage && !call.call.takes_path())
            .and_then(|path| tree.opener_of(path));
        let drive = path.and_then(|path| self.drives.of(path));
        budget.nodes -= tree.len();
        let parent = opener
            .unwrap_or_else(|| tree.node_of(place.scope.as_deref(), drive.as_ref(), draft.opened));
        budget.nodes += tree.len();
        if let Some(path) = path.filter(|_| in_storage && call.call.opens() && call.result >= 0) {
            tree.note_opened(path, parent);
        }
        let leaf = Leaf {
            name: call.call.span_name,
            trace_type: TraceType::Os,
            link: if opener.is_some() { "path" } else { link_through(call.task) },
            start,
            end,
            bytes: u64::try_from(call.result).ok().filter(|_| call.call.moves_bytes()),
            failure: errno::failure(call.result),
            subject: call.path,
            destination: call.destination,
            drive_length: drive.map(|drive| drive.len()),
            incomplete: call.path_cut.then_some("path_cut"),
        };
        Some((id, self.add(id, parent, leaf, budget)?))
    }

    fn background_draft(
        &mut self,
        place: &Place,
        task: Task,
        draw: Draw,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<DraftId> {
        let outermost = place.scope.as_ref().and_then(|scope| scope.outwards().last());
        let group = outermost.map_or(Group::Task { slot: task.slot, goid: task.goid }, |scope| {
            Group::Scope(scope.id)
        });
        if let Some(id) = self.background.get(&group) {
            return Some(*id);
        }
        let id = self.open(Origin::Background(group), draw, time, budget)?;
        self.background.insert(group, id);
        Some(id)
    }

    fn add(
        &mut self,
        draft: DraftId,
        parent: NodeId,
        leaf: Leaf,
        budget: &mut Budget,
    ) -> Option<NodeId> {
        let draft = self.drafts.get_mut(&draft)?;
        draft.touch(leaf.end);
        // A call that was let in is finished even at the limit, or its new scopes would be empty.
        if leaf.trace_type == TraceType::Disk && !budget.allows_node(draft.tree.is_full()) {
            draft.incomplete.get_or_insert("span_limit");
            return None;
        }
        budget.nodes -= draft.tree.len();
        let node = draft.tree.add(parent, leaf);
        budget.nodes += draft.tree.len();
        Some(node)
    }
}
