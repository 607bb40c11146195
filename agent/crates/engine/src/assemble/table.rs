//! The open traces of one process. Only this table opens them, attaches work to them and closes them.

use std::{collections::BTreeMap, rc::Rc};

use borehole_model::{
    event::{Draw, Task},
    loss::Losses,
    span::{Attr, Evidence, Link},
    time::KernelTime,
    trace_type::TraceType,
};
use borehole_protocol::Clue;
use foldhash::HashMap;

use super::{
    budget::Budget,
    clues::Clues,
    draft::{Adopter, Draft, DraftId, Group, Root},
    interest::Interest,
    lineage::Place,
    time_budget::{self, ProcessWaits},
    timeline::{SHORTEST_SPAN, State, Stretch},
    tree::{Leaf, NodeId},
};

const MOST_ADOPTED: usize = 16_384;
/// Past this many keys a trace drops its oldest, as an upload does for the blocks that it has written.
const MOST_HELD: usize = 256;
pub const MOST_LINKS: usize = 128;
/// The open traces share this many intervals equally, but each may hold a number within the range.
const MAX_INTERVALS: usize = 1 << 19;
const INTERVALS_PER_TRACE: [usize; 2] = [16, 2048];

pub struct TraceTable {
    drafts: BTreeMap<DraftId, Box<Draft>>,
    background: HashMap<Group, DraftId>,
    clues: Clues,
    last_id: DraftId,
    pub budget: Rc<Budget>,
    pub interest: Interest,
    pub waits: ProcessWaits,
    /// While RPC is read, the kernel reports all of the process's work in detail.
    pub reads_rpc: bool,
    pub random: fastrand::Rng,
}

impl TraceTable {
    pub fn new(budget: Rc<Budget>, waits: ProcessWaits, random: fastrand::Rng) -> Self {
        let (drafts, background, clues, interest) = Default::default();
        Self {
            drafts,
            background,
            clues,
            last_id: 0,
            budget,
            interest,
            waits,
            reads_rpc: false,
            random,
        }
    }

    pub fn losses(&self) -> &Losses {
        &self.budget.losses
    }

    pub fn get(&self, id: DraftId) -> Option<&Draft> {
        self.drafts.get(&id).map(|draft| &**draft)
    }

    pub fn get_mut(&mut self, id: DraftId) -> Option<&mut Draft> {
        self.drafts.get_mut(&id).map(|draft| &mut **draft)
    }

    pub fn is_open(&self, id: DraftId) -> bool {
        self.drafts.contains_key(&id)
    }

    /// The oldest comes first.
    pub fn iter(&self) -> impl Iterator<Item = (DraftId, &Draft)> {
        self.drafts.iter().map(|(id, draft)| (*id, &**draft))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (DraftId, &mut Draft)> {
        self.drafts.iter_mut().map(|(id, draft)| (*id, &mut **draft))
    }

    /// Returns nothing, and counts a loss, when too many traces are open.
    pub fn open(&mut self, root: Root, draw: Draw, time: KernelTime) -> Option<DraftId> {
        let draw = if self.reads_rpc { draw.in_detail() } else { draw };
        self.budget.allows_draft().then(|| {
            self.budget.drafts.change(0, 1);
            self.last_id += 1;
            self.drafts.insert(self.last_id, Draft::new(root, draw, time).into());
            self.last_id
        })
    }

    /// Opens a trace for something that concerns many requests. It is sampled by itself.
    pub fn open_shared(&mut self, time: KernelTime) -> Option<DraftId> {
        let draw = Draw(self.random.u64(..)).in_detail();
        self.open(Root::Shared, draw, time)
    }

    /// Returns the request's trace, unless the work has left the request or has none. It then
    /// returns the trace that gathers such background work.
    pub fn draft_for(
        &mut self,
        request: Option<DraftId>,
        place: &Place,
        task: Task,
        draw: Draw,
        time: KernelTime,
    ) -> Option<DraftId> {
        if request.is_some() && !place.detached {
            return request;
        }
        let group = Group::of(place, task);
        if let Some(id) = self.background(group) {
            return Some(id);
        }
        let id = self.open(Root::Background(group), draw, time)?;
        self.background.insert(group, id);
        Some(id)
    }

    pub fn background(&self, group: Group) -> Option<DraftId> {
        self.background.get(&group).copied()
    }

    /// Returns a group's trace. The group's later work will go to a new one.
    pub fn end_background(&mut self, group: Group) -> Option<DraftId> {
        self.background.remove(&group)
    }

    /// Returns the span for the innermost function of `place`, if there is room for more spans.
    pub fn node_of(
        &mut self,
        id: DraftId,
        place: &Place,
        drive: Option<&Rc<str>>,
    ) -> Option<NodeId> {
        let draft = self.drafts.get_mut(&id)?;
        draft.has_room(&self.budget).then_some(())?;
        let before = draft.tree.len();
        let node = draft.tree.node_of(place.outwards().next(), drive, draft.opened);
        self.budget.nodes.change(before, draft.tree.len());
        Some(node)
    }

    pub fn has_room(&mut self, id: DraftId) -> bool {
        self.drafts.get_mut(&id).is_some_and(|draft| draft.has_room(&self.budget))
    }

    /// Adds a finished span to a trace.
    pub fn add(&mut self, id: DraftId, parent: NodeId, leaf: Leaf) -> Option<NodeId> {
        let state = match leaf.trace_type {
            TraceType::Os => Some(State::InFileCall),
            _ => leaf.sent.as_ref().map(|_| State::AwaitingService),
        };
        if let Some(state) = state {
            self.add_stretch(id, Stretch::new(state, [leaf.start, leaf.end]));
        }
        let draft = self.drafts.get_mut(&id)?;
        draft.touch(leaf.end);
        // A call that was let in is finished even at the limit, or its new scopes would be empty.
        if matches!(leaf.trace_type, TraceType::Disk | TraceType::Wait)
            && !draft.has_room(&self.budget)
        {
            return None;
        }
        let before = draft.tree.len();
        let node = draft.tree.add(parent, leaf);
        self.budget.nodes.change(before, draft.tree.len());
        Some(node)
    }

    /// Adds a span that began under `request`. If that has closed since, it is background work.
    pub fn add_late(
        &mut self,
        request: Option<DraftId>,
        place: &Place,
        task: Task,
        draw: Draw,
        leaf: Leaf,
    ) -> Option<(DraftId, NodeId)> {
        let request = request.filter(|request| self.is_open(*request));
        let id = self.draft_for(request, place, task, draw, leaf.start)?;
        let parent = self.node_of(id, place, None)?;
        Some((id, self.add(id, parent, leaf)?))
    }

    /// Notes what a trace's work was doing for a while, for its time budget.
    pub fn add_stretch(&mut self, id: DraftId, stretch: Stretch) {
        let Some(draft) = self.drafts.get_mut(&id).filter(|_| self.waits.are_traced) else {
            return;
        };
        if stretch.end <= draft.began() || draft.ended().is_some_and(|end| stretch.start >= end) {
            return;
        }
        let [fewest, most] = INTERVALS_PER_TRACE;
        let most = (MAX_INTERVALS / self.budget.drafts.get().max(1)).clamp(fewest, most);
        // Background work is settled only if it becomes part of a call.
        let is_served = matches!(draft.root, Root::Request { .. } | Root::Call(_));
        if is_served || self.reads_rpc && draft.timeline.stretches.len() < most {
            draft.timeline.add(stretch);
        }
        if is_served && draft.timeline.stretches.len() > most {
            let (until, before) =
                (draft.ended().unwrap_or(draft.timeline.middle()), draft.tree.len());
            time_budget::settle(draft, until, &self.waits, &self.budget);
            self.budget.nodes.change(before, draft.tree.len());
            draft.timeline.stretches.truncate(most);
        }
    }

    /// Notes that some of a request's bytes lay in the socket before the server read them.
    pub fn add_unread_time(&mut self, id: DraftId, [arrived, read]: [KernelTime; 2]) {
        let waited = read.0.saturating_sub(arrived.0);
        if let Some(draft) = self.get_mut(id).filter(|_| waited >= SHORTEST_SPAN) {
            draft.arrived.get_or_insert(arrived);
            draft.facts.add(Attr::Unread, waited);
            self.add_stretch(id, Stretch::new(State::Unread, [arrived, read]));
        }
    }

    /// Lets later work find this trace by a key that both carry.
    pub fn hold(&mut self, id: DraftId, clue: Clue) {
        let Some(draft) = self.drafts.get_mut(&id).filter(|it| !it.clues.contains(&clue)) else {
            return;
        };
        draft.clues.push_back(clue);
        self.clues.insert(clue, id);
        if draft.clues.len() > MOST_HELD
            && let Some(oldest) = draft.clues.pop_front()
        {
            self.clues.remove(oldest, id);
        }
    }

    pub fn let_go(&mut self, id: DraftId, clue: Clue) {
        self.clues.remove(clue, id);
    }

    pub fn has_clues(&self) -> bool {
        !self.clues.is_empty()
    }

    /// Returns the traces that have this key. With a time, only those that were being served then.
    pub fn holders(&self, clue: Clue, during: Option<KernelTime>) -> Vec<DraftId> {
        let was_open = |draft: &Draft| during.is_none_or(|time| draft.was_open_at(time));
        self.clues.get(clue).filter(|id| self.get(*id).is_some_and(was_open)).collect()
    }

    /// Makes `child` a part of another trace. A child must be the newer, which rules out a cycle.
    pub fn adopt(&mut self, (draft, node): (DraftId, NodeId), child: DraftId, link: Evidence) {
        let is_free = child > draft && self.get(child).is_some_and(|it| it.adopter.is_none());
        let has_room = |it: &&mut Draft| is_free && it.awaited + it.adopted.len() < MOST_ADOPTED;
        if let Some(parent) = self.get_mut(draft).filter(has_room) {
            parent.awaited += 1;
            self.drafts
                .entry(child)
                .and_modify(|it| it.adopter = Some(Adopter { draft, node, link }));
        }
    }

    /// Gives the root of `from` a span link to another trace.
    pub fn link(&mut self, from: DraftId, to: Link) {
        self.drafts.entry(from).and_modify(|draft| draft.links.push(to));
    }

    /// Fixes the ids of a trace's root, which has this type, so that others can link to it.
    pub fn link_to(&mut self, id: DraftId, trace_type: TraceType) -> Option<Link> {
        Some(self.drafts.get_mut(&id)?.link(trace_type, &mut self.random))
    }

    /// Drops a request at once if no target can want it and no more work can join it.
    pub fn discard_if_unwanted(&mut self, id: DraftId) -> bool {
        let is_unwanted = self.get(id).is_some_and(|draft| self.interest.is_done_with(draft));
        if is_unwanted {
            self.drafts.remove(&id);
            self.budget.drafts.change(1, 0);
        }
        is_unwanted
    }

    /// Closes the traces that `picks` chooses, and calls `on_close` for each. It returns those
    /// that are not part of another, and that some target may want.
    pub fn close(
        &mut self,
        picks: impl Fn(DraftId, &mut Draft) -> bool,
        mut on_close: impl FnMut(DraftId, &mut Draft),
    ) -> Vec<Draft> {
        let mut taken: BTreeMap<_, _> =
            self.drafts.extract_if(.., |id, draft| picks(*id, draft)).collect();
        let mut closed = Vec::new();
        // The newest goes first, since a child is newer than its parent.
        while let Some((id, mut draft)) = taken.pop_last() {
            self.budget.drafts.change(1, 0);
            on_close(id, &mut draft);
            draft.clues.iter().for_each(|clue| self.clues.remove(*clue, id));
            if let Root::Background(group) = draft.root
                && self.background(group) == Some(id)
            {
                self.background.remove(&group);
            }
            let parent = draft.adopter.map(|it| it.draft);
            match parent.and_then(|id| taken.get_mut(&id).or(self.drafts.get_mut(&id))) {
                Some(parent) => {
                    parent.awaited -= 1;
                    parent.adopted.push(*draft);
                }
                None => {
                    self.budget.nodes.change(draft.nodes(), 0);
                    closed.extend(Some(*draft).filter(|draft| !self.interest.passes_over(draft)));
                }
            }
        }
        closed.reverse();
        closed.iter_mut().for_each(|draft| time_budget::close(draft, &self.waits, &self.budget));
        closed
    }
}
