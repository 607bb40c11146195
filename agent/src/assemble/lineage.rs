//! Which named functions each task is working under: those on its own stack, and those on its
//! ancestors' stacks when they started it.

use std::{collections::HashMap, rc::Rc};

use crate::{
    capture::{
        KernelTime,
        event::{Stack, Task},
    },
    discover::Server,
    profile::Mark,
    trace_type::TraceType,
};

const MOST_TASKS: usize = 65_536;

/// One call of a function that the profile names.
#[derive(Debug)]
pub struct Scope {
    pub id: u64,
    pub name: &'static str,
    pub trace_type: TraceType,
    pub first_seen: KernelTime,
    pub parent: Option<Rc<Scope>>,
}

impl Scope {
    pub fn outwards(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(self), |scope| scope.parent.as_deref())
    }
}

#[derive(Clone, Default)]
pub struct Place {
    /// The innermost scope.
    pub scope: Option<Rc<Scope>>,
    /// The work has shed whatever request started it.
    pub detached: bool,
}

#[derive(Default)]
struct TaskState {
    goid: u64,
    inherited: Place,
    /// What the task worked for when it was last seen.
    purpose: Option<u64>,
    /// The scopes that were on its own stack then, outermost first, with their callers' addresses.
    open: Vec<(u64, Rc<Scope>)>,
}

/// Tasks are keyed as in the kernel, by a slot that later goroutines reuse.
#[derive(Default)]
pub struct Lineage {
    tasks: HashMap<u64, TaskState>,
    scopes: u64,
}

impl Lineage {
    /// Returns whether there was room to remember it.
    pub fn started(&mut self, child: Task, inherited: Place) -> bool {
        let fits = self.tasks.len() < MOST_TASKS || self.tasks.contains_key(&child.slot);
        if fits {
            self.tasks.insert(
                child.slot,
                TaskState { goid: child.goid, inherited, ..TaskState::default() },
            );
        }
        fits
    }

    /// Where `task` is, going by `stack`. Returns are not seen, so a frame is taken for the same
    /// call as last time while it has the same caller and serves the same `purpose`.
    pub fn locate(
        &mut self,
        server: &Server,
        task: Task,
        stack: Stack,
        purpose: Option<u64>,
        time: KernelTime,
    ) -> Place {
        if stack.0.is_empty() && !self.tasks.contains_key(&task.slot) {
            return Place::default();
        }
        if self.tasks.get(&task.slot).is_none_or(|state| state.goid != task.goid) {
            self.started(task, Place::default());
        }
        let mut overflow = TaskState::default();
        let state = self.tasks.get_mut(&task.slot).unwrap_or(&mut overflow);
        if std::mem::replace(&mut state.purpose, purpose) != purpose {
            state.open.clear();
        }
        let mut place = state.inherited.clone();
        let mut depth = 0;
        if stack.is_cut() {
            // The outer frames are missing; they can only be the ones seen last.
            depth = state.open.len();
            place.scope = state.open.last().map(|(_, scope)| scope.clone()).or(place.scope);
        }
        let mut caller = 0;
        for address in stack.outermost_first() {
            for mark in server.marks_before(address) {
                let Mark::Span { name, trace_type } = mark else {
                    place = Place { scope: None, detached: true };
                    continue;
                };
                // A layer that calls itself is still one call of that layer.
                if place
                    .scope
                    .iter()
                    .flat_map(|scope| scope.outwards())
                    .any(|scope| scope.trace_type == *trace_type)
                {
                    continue;
                }
                if state
                    .open
                    .get(depth)
                    .is_none_or(|(from, scope)| *from != caller || scope.name != name)
                {
                    self.scopes += 1;
                    let parent = place.scope.take();
                    let scope = Scope {
                        id: self.scopes,
                        name,
                        trace_type: *trace_type,
                        first_seen: time,
                        parent,
                    };
                    state.open.truncate(depth);
                    state.open.push((caller, Rc::new(scope)));
                }
                place.scope = Some(state.open[depth].1.clone());
                depth += 1;
            }
            caller = address;
        }
        state.open.truncate(depth);
        place
    }
}
