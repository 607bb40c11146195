//! The requests and calls that have been sent and not answered.

use std::collections::VecDeque;

use borehole_model::{event::Task, hop::Hop};
use foldhash::HashMap;

use crate::assemble::{open_trace::OpenTraceId, task_tree::CallPath, tree::Leaf};

const MAX_OPEN: usize = 16_384;
const MAX_DISPLACED: usize = 256;

pub struct Open {
    pub task: Task,
    pub leaf: Leaf,
    pub call_path: CallPath,
    pub open_trace: Option<OpenTraceId>,
    pub request: Option<OpenTraceId>,
    pub connection: u32,
    /// Its own port and the server's, when it goes over loopback.
    pub ports: Option<[u16; 2]>,
}

#[derive(Default)]
pub struct Outgoing {
    /// By the slot of the task that waits for the answer.
    waiting: HashMap<u64, Open>,
    /// Calls whose sender has gone on to another: streams, until a task takes them over.
    displaced: VecDeque<Open>,
}

impl Outgoing {
    pub fn all(&self) -> impl Iterator<Item = &Open> {
        self.waiting.values()
    }

    pub fn of(&mut self, task: Task) -> Option<&mut Open> {
        self.waiting.get_mut(&task.slot).filter(|open| open.task == task)
    }

    pub fn finish(&mut self, task: Task) -> Option<Open> {
        self.of(task)?;
        self.waiting.remove(&task.slot)
    }

    pub fn has_room_for(&self, task: Task) -> bool {
        self.waiting.len() < MAX_OPEN || self.waiting.contains_key(&task.slot)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Open> + use<> {
        std::mem::take(&mut self.waiting).into_values()
    }

    pub fn insert(&mut self, open: Open) {
        self.displaced.extend(self.waiting.insert(open.task.slot, open));
        self.displaced.drain(..self.displaced.len().saturating_sub(MAX_DISPLACED));
    }

    pub fn hand_over(&mut self, hop: Hop, task: Task) -> Option<()> {
        let is_it = |open: &Open| open.leaf.hop() == Some(hop);
        let open = self.waiting.extract_if(|_, open| is_it(open)).next().map(|(_, open)| open);
        let open =
            open.or_else(|| self.displaced.remove(self.displaced.iter().position(is_it)?))?;
        self.insert(Open { task, ..open });
        Some(())
    }
}
