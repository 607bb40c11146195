//! Which named functions each task is working under: those on its own stack, and those on its
//! ancestors' stacks when they started it.

use std::{cell::Cell, rc::Rc};

use borehole_model::{
    event::{Stack, Task},
    profile::{FrameRule, Kind, Layer},
    server::Server,
    time::KernelTime,
    trace_type::TraceType,
};
use foldhash::HashMap;

const MAX_TASKS: usize = 65_536;

/// One call of a function that the profile names.
#[derive(Debug)]
pub struct Scope {
    pub id: u64,
    layer: &'static Layer,
    pub name: &'static str,
    pub trace_type: TraceType,
    pub first_seen: KernelTime,
    /// Whether a probe saw it begin.
    pub was_entered: bool,
    parent: Option<Rc<Scope>>,
    /// Only a timed call is known to return. After that it is nobody's parent.
    has_returned: Cell<bool>,
    /// How many calls of itself are open inside it.
    reentries: Cell<u32>,
}

fn still_open(mut scope: Option<&Rc<Scope>>) -> Option<&Rc<Scope>> {
    while let Some(ended) = scope.filter(|scope| scope.has_returned()) {
        scope = ended.parent.as_ref();
    }
    scope
}

impl Scope {
    pub fn kind(&self) -> Kind {
        self.layer.kind
    }

    pub fn has_returned(&self) -> bool {
        self.has_returned.get()
    }

    pub fn parent(&self) -> Option<&Scope> {
        still_open(self.parent.as_ref()).map(|parent| &**parent)
    }

    pub fn outwards(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(self), |scope| scope.parent())
    }
}

#[derive(Clone, Default)]
pub struct CallPath {
    /// The innermost scope.
    pub scope: Option<Rc<Scope>>,
    /// The work has shed whatever request started it.
    pub detached: bool,
}

impl CallPath {
    pub fn outwards(&self) -> impl Iterator<Item = &Scope> {
        still_open(self.scope.as_ref()).into_iter().flat_map(|scope| scope.outwards())
    }
}

/// A scope that is on its task's own stack, and its caller's address.
struct Frame(u64, Rc<Scope>);

impl Drop for Frame {
    fn drop(&mut self) {
        self.1.has_returned.set(self.1.kind().is_timed());
    }
}

#[derive(Default)]
struct TaskState {
    goid: u64,
    inherited: CallPath,
    /// What the task worked for when it was last seen.
    purpose: Option<u64>,
    /// Whether it had shed its request by then.
    detached: bool,
    /// Its frames then, outermost first.
    open: Vec<Frame>,
}

/// A task, as one event shows it.
pub struct StackSample<'a> {
    pub task: Task,
    pub stack: Stack<'a>,
    /// The request that it works for.
    pub purpose: Option<u64>,
    pub time: KernelTime,
    /// The function that it is entering, and the name that its argument gives.
    pub entering: Option<(&'static Layer, Option<&'static str>)>,
}

/// Tasks are keyed as in the kernel, by a slot that later goroutines reuse.
#[derive(Default)]
pub struct TaskTree {
    tasks: HashMap<u64, TaskState>,
    scopes: u64,
}

impl TaskTree {
    /// Returns whether there was room to remember it.
    pub fn started(&mut self, child: Task, inherited: CallPath) -> bool {
        let fits = self.tasks.len() < MAX_TASKS || self.tasks.contains_key(&child.slot);
        if fits {
            self.tasks.insert(
                child.slot,
                TaskState { goid: child.goid, inherited, ..TaskState::default() },
            );
        }
        fits
    }

    /// Forgets what each task was in, since it may leave those functions unseen.
    pub fn clear(&mut self) {
        self.tasks.clear();
    }

    fn state(&self, task: Task) -> Option<&TaskState> {
        self.tasks.get(&task.slot).filter(|state| state.goid == task.goid)
    }

    /// Where `task` was started.
    pub fn inherited_call_path(&self, task: Task) -> CallPath {
        self.state(task).map(|state| state.inherited.clone()).unwrap_or_default()
    }

    /// Where `task` was when it was last seen.
    pub fn last_call_path(&self, task: Task) -> CallPath {
        self.state(task).map_or_else(CallPath::default, |state| CallPath {
            scope: state.open.last().map(|frame| frame.1.clone()).or(state.inherited.scope.clone()),
            ..state.inherited
        })
    }

    /// The scope that ends as `task` returns from `layer`. It stays open until [`Self::leave`].
    pub fn returning(&self, task: Task, layer: &Layer) -> Option<Rc<Scope>> {
        let Frame(_, scope) =
            self.state(task)?.open.iter().rfind(|frame| std::ptr::eq(frame.1.layer, layer))?;
        (scope.reentries.replace(scope.reentries.get().saturating_sub(1)) == 0)
            .then(|| scope.clone())
    }

    pub fn leave(&mut self, task: Task, scope: &Scope) {
        if let Some(state) = self.tasks.get_mut(&task.slot) {
            state.open.retain(|frame| frame.1.id < scope.id);
        }
    }

    /// Where a task is, going by its stack. Without a probe, a frame is taken for the same call
    /// as last time while it has the same caller and serves the same purpose.
    pub fn locate(&mut self, server: &Server, sample: &StackSample) -> CallPath {
        let StackSample { task, stack, purpose, time, entering } = *sample;
        if stack.0.is_empty() && !self.tasks.contains_key(&task.slot) {
            return CallPath::default();
        }
        if self.state(task).is_none() {
            self.started(task, CallPath::default());
        }
        let mut overflow = TaskState::default();
        let state = self.tasks.get_mut(&task.slot).unwrap_or(&mut overflow);
        // A job goes on after the request that started it has been forgotten.
        let outlives_request = state.detached && purpose.is_none();
        if std::mem::replace(&mut state.purpose, purpose) != purpose && !outlives_request {
            state.open.clear();
        }
        let mut call_path = CallPath {
            scope: still_open(state.inherited.scope.as_ref()).cloned(),
            ..state.inherited
        };
        let mut depth = 0;
        if stack.is_cut() {
            // The outer frames are missing; they can only be the ones seen last.
            depth = state.open.len();
            call_path.scope = state.open.last().map(|frame| frame.1.clone()).or(call_path.scope);
        }
        let mut caller = 0;
        for (index, address) in stack.outermost_first().enumerate() {
            for mark in server.symbols.frame_rules_before(address) {
                if mark.layer().map_or(matches!(mark, FrameRule::Detach), |layer| layer.detaches) {
                    call_path = CallPath { scope: None, detached: true };
                }
                let Some(layer) = mark.layer() else { continue };
                let entry = entering.filter(|(entered, _)| {
                    index + 1 == stack.0.len() && std::ptr::eq(*entered, layer)
                });
                let is_within =
                    |trace_type| call_path.outwards().any(|scope| scope.trace_type == trace_type);
                let named = layer
                    .within
                    .iter()
                    .find(|named| is_within(named.trace_type))
                    .unwrap_or(&layer.named);
                // A layer that calls itself is still one call of that layer. A unit can be part of a long job.
                let is_repeat = |scope: &Scope| {
                    scope.trace_type == named.trace_type
                        && (layer.kind != Kind::Unit || scope.kind() == Kind::Unit)
                };
                if call_path.outwards().any(is_repeat) {
                    let own = state.open[..depth]
                        .iter()
                        .rfind(|frame| entry.is_some() && std::ptr::eq(frame.1.layer, layer));
                    own.inspect(|Frame(_, scope)| scope.reentries.update(|count| count + 1));
                    continue;
                }
                let is_known = |Frame(from, scope): &Frame| {
                    *from == caller && std::ptr::eq(scope.layer, layer)
                };
                if entry.is_some() || !state.open.get(depth).is_some_and(is_known) {
                    let is_own_trace = layer.kind == Kind::Unit
                        && (purpose.is_none() || call_path.detached)
                        && call_path.outwards().all(|scope| scope.kind() != Kind::Unit);
                    self.scopes += 1;
                    let scope = Scope {
                        id: self.scopes,
                        layer,
                        name: entry.and_then(|(_, name)| name).unwrap_or(&named.name),
                        trace_type: named.trace_type,
                        first_seen: time,
                        was_entered: entry.is_some(),
                        parent: call_path.scope.take().filter(|_| !is_own_trace),
                        has_returned: Cell::new(false),
                        reentries: Cell::new(0),
                    };
                    state.open.truncate(depth);
                    state.open.push(Frame(caller, Rc::new(scope)));
                }
                call_path.scope = Some(state.open[depth].1.clone());
                depth += 1;
            }
            caller = address;
        }
        state.open.truncate(depth);
        state.detached = call_path.detached;
        call_path
    }
}
