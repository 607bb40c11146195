//! Places a process's file calls, goroutines and block requests in its traces.

use borehole_model::{
    event::{BlockRequest, Context, Draw, FileCall, Spawn, Stack, Task},
    loss::Loss,
    profile::Kind,
    time::KernelTime,
    trace_type::TraceType,
};

use super::{
    budget::Budget,
    draft::{DraftId, Group, Origin},
    errno,
    lineage::{Place, Sighting},
    process::Process,
    timeline::{State, Stretch},
    tree::{Leaf, NodeId},
};
use borehole_model::span::Evidence;
use borehole_model::span::Incomplete;

/// The evidence for a parent that was found through the task that made the call.
pub fn link_through(task: Task) -> Evidence {
    if task.goid == 0 { Evidence::Thread } else { Evidence::Goroutine }
}

pub fn group_of(place: &Place, task: Task) -> Group {
    match place.outwards().last() {
        Some(scope) if scope.kind() == Kind::Layer => Group::Scope(scope.id),
        Some(scope) => Group::Piece(scope.id),
        None => Group::Task { slot: task.slot, goid: task.goid },
    }
}

impl Process {
    pub fn sighting<'a>(
        &self,
        task: Task,
        context: Context,
        stack: Stack<'a>,
        time: KernelTime,
    ) -> Sighting<'a> {
        Sighting {
            task,
            stack,
            purpose: self.request_of(task, context, time),
            time,
            entering: None,
        }
    }

    pub fn spawn(&mut self, spawn: &Spawn, time: KernelTime, budget: &Budget) {
        let sighting = self.sighting(spawn.parent, spawn.context, spawn.stack, time);
        let (request, place) = (sighting.purpose, self.lineage.locate(&self.server, &sighting));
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
        let sleep = self.waits.sleep_in(id);
        for below in self.blocks.claim(id, queued, place).into_iter().chain(sleep) {
            place.and_then(|(draft, node)| self.add(draft, node, below, budget));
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
        let sighting = self.sighting(call.task, call.context, call.stack, start);
        let place = self.lineage.locate(&self.server, &sighting);
        let (evidence, draw) = (self.owner_by_evidence(&call, budget), Draw(call.context.draw));
        let owner = evidence.map(|(owner, _)| owner).or(sighting.purpose);
        let id = self.draft_for(owner, &place, call.task, draw, start, budget)?;
        let draft = self.drafts.get_mut(&id)?;
        let path = call.path.as_deref();
        let in_storage =
            place.scope.as_ref().is_some_and(|scope| scope.trace_type == TraceType::Storage);
        // A stream is opened by a Storage call and read by whoever it was handed to.
        let opener = path
            .filter(|_| !in_storage && !call.call.takes_path())
            .and_then(|path| draft.tree.opener_of(path));
        let drive = path.and_then(|path| self.drives.of(path));
        let parent = match opener {
            Some(opener) => draft.has_room(budget).then_some(opener)?,
            None => draft.node_of(&place, drive.as_ref(), budget)?,
        };
        let tree = &mut draft.tree;
        if let Some((drive, profile)) = drive.as_ref().zip(self.server.profile) {
            let paths = path.into_iter().chain(call.destination.as_deref());
            for object in
                paths.filter_map(|path| profile.paths.object_at(path.strip_prefix(&**drive)?))
            {
                tree.note_object(parent, object, profile.paths.is_own_bucket(object.0));
            }
        }
        if let Some(path) = path.filter(|_| in_storage && call.call.opens() && call.result >= 0) {
            tree.note_opened(path, parent, &budget.losses);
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
        Some((id, self.add(id, parent, leaf, budget)?))
    }

    /// That of the request, unless the work has shed it; or else the one that gathers such work.
    pub fn draft_for(
        &mut self,
        request: Option<DraftId>,
        place: &Place,
        task: Task,
        draw: Draw,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<DraftId> {
        if request.is_some() && !place.detached {
            return request;
        }
        let group = group_of(place, task);
        if let Some(id) = self.background.get(&group) {
            return Some(*id);
        }
        let id = self.open(Origin::Background(group), draw, time, budget)?;
        self.background.insert(group, id);
        Some(id)
    }

    pub fn add(
        &mut self,
        draft: DraftId,
        parent: NodeId,
        leaf: Leaf,
        budget: &mut Budget,
    ) -> Option<NodeId> {
        let state = match leaf.trace_type {
            TraceType::Os => Some(State::InFileCall),
            _ => leaf.sent.as_ref().map(|_| State::AwaitingService),
        };
        if let Some(state) = state {
            self.add_stretch(draft, Stretch::new(state, [leaf.start, leaf.end]), budget);
        }
        let draft = self.drafts.get_mut(&draft)?;
        draft.touch(leaf.end);
        // A call that was let in is finished even at the limit, or its new scopes would be empty.
        if matches!(leaf.trace_type, TraceType::Disk | TraceType::Wait) && !draft.has_room(budget) {
            return None;
        }
        budget.nodes -= draft.tree.len();
        let node = draft.tree.add(parent, leaf);
        budget.nodes += draft.tree.len();
        Some(node)
    }
}
