//! The spans of a trace while it grows. Long runs of one call fold into one node.

use std::{cmp::Ordering, rc::Rc};

use borehole_model::{
    bounded_map::BoundedMap,
    event::{Total, TotalOf},
    hop::Hop,
    loss::Losses,
    profile::Kind,
    span::{Attributes, Evidence, Incomplete},
    time::KernelTime,
    trace_type::TraceType,
};
use foldhash::HashMap;

use super::{
    errno::Failure,
    sent::Sent,
    task_tree::{CallPath, Scope},
};

/// How many calls of one name a span shows singly, before the rest fold into one.
const SINGLE_CALLS: u32 = 16;
/// The same for the calls of a layer, per drive.
const SINGLE_SCOPES: u32 = 64;
const MIN_GROWTH: usize = 20;
const MAX_NODES: usize = 10_000;
/// Bounds the table of scopes, which folding does not.
const MAX_REMEMBERED: usize = 16_384;
const MAX_OPEN_FILES: usize = 1024;

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// A finished system call, block request, outgoing request or wait.
#[derive(Clone)]
pub struct Leaf {
    pub name: &'static str,
    pub trace_type: TraceType,
    pub link: Evidence,
    pub start: KernelTime,
    pub end: KernelTime,
    pub bytes: Option<u64>,
    pub failure: Option<Failure>,
    /// A file's path or a device's name.
    pub subject: Option<String>,
    pub destination: Option<String>,
    /// How many bytes of the path name the drive.
    pub drive_length: Option<usize>,
    pub incomplete: Option<Incomplete>,
    pub sent: Option<Box<Sent>>,
    pub more: Option<Box<Attributes>>,
}

impl Leaf {
    pub fn hop(&self) -> Option<Hop> {
        self.sent.as_ref()?.hop
    }

    pub fn new(
        name: &'static str,
        trace_type: TraceType,
        link: Evidence,
        start: KernelTime,
        end: KernelTime,
    ) -> Self {
        Self {
            name,
            trace_type,
            link,
            start,
            end,
            bytes: None,
            failure: None,
            subject: None,
            destination: None,
            drive_length: None,
            incomplete: None,
            sent: None,
            more: None,
        }
    }
}

pub struct Node {
    pub parent: NodeId,
    /// For a fold: its whole extent and bytes, its slowest call's subject, and its worst failure.
    pub call: Leaf,
    /// Whether its ends are those of the calls below it.
    pub inferred: bool,
    /// Whether probes saw both of its ends all the same.
    pub is_timed: bool,
    /// For a span that stands for work on an object.
    pub object: Option<Box<Object>>,
    pub drive: Option<Rc<str>>,
    pub count: u64,
    pub busy: u64,
    pub slowest: u64,
    /// How many have been put right below it.
    calls: u32,
}

/// What all the paths below a span have in common.
#[derive(Default)]
pub struct Object {
    is_known: bool,
    pub bucket: Option<String>,
    pub key: Option<String>,
}

/// A parent, a name, and a drive, a peer or a device.
type RunKey = (NodeId, &'static str, Option<Rc<str>>);

#[derive(Default)]
struct Run {
    length: u32,
    last: NodeId,
}

#[derive(Default)]
pub struct Tree {
    /// Node `n` is at index `n - 1`. Each parent comes before its children.
    nodes: Vec<Node>,
    scopes: HashMap<u64, NodeId>,
    runs: HashMap<RunKey, Run>,
    root_calls: u32,
    open_files: BoundedMap<String, OpenFile, MAX_OPEN_FILES>,
}

#[derive(Default)]
struct OpenFile {
    /// The Storage node that opened it last.
    opener: NodeId,
    descriptors: u32,
}

impl Tree {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_full(&self) -> bool {
        self.nodes.len() >= MAX_NODES
    }

    pub fn into_nodes(self) -> Vec<Node> {
        self.nodes
    }

    /// The node for `scope`, made along with its ancestors if need be. None starts before `floor`.
    pub fn node_of(
        &mut self,
        scope: Option<&Scope>,
        drive: Option<&Rc<str>>,
        floor: KernelTime,
    ) -> NodeId {
        let Some(scope) = scope else { return ROOT };
        let own_drive = drive.filter(|_| scope.trace_type == TraceType::Storage);
        if let Some(&id) = self.scopes.get(&scope.id) {
            // A loop over drives looks like one call, until the drive changes.
            let known = &mut self.nodes[id - 1].drive;
            if own_drive.is_none_or(|drive| known.get_or_insert_with(|| drive.clone()) == drive) {
                return id;
            }
        }
        let parent = self.node_of(scope.parent(), drive, floor);
        let start = if self.scopes.contains_key(&scope.id) {
            KernelTime(u64::MAX)
        } else {
            scope.first_seen.max(floor)
        };
        let call = Leaf::new(scope.name, scope.trace_type, Evidence::Goroutine, start, floor);
        let is_on_object = scope.kind() == Kind::Unit || scope.trace_type == TraceType::Internal;
        let object = is_on_object.then(Box::default);
        let node = Node { drive: own_drive.cloned(), object, ..Node::new(parent, call) };
        let id = self.insert(node, SINGLE_SCOPES);
        if self.scopes.len() >= MAX_REMEMBERED {
            // Scopes are numbered in order, and the old ones that still matter are the outer ones.
            let nodes = &self.nodes;
            let recent = scope.id.saturating_sub(MAX_REMEMBERED as u64 / 2);
            self.scopes.retain(|scope, node| {
                *scope >= recent || (nodes[*node - 1].parent == ROOT && nodes[*node - 1].count == 1)
            });
        }
        self.scopes.insert(scope.id, id);
        id
    }

    /// That of the innermost scope that has one.
    pub fn known_node(&self, call_path: &CallPath) -> Option<NodeId> {
        call_path.outwards().find_map(|scope| self.scopes.get(&scope.id).copied())
    }

    pub fn add(&mut self, parent: NodeId, call: Leaf) -> NodeId {
        self.extend(parent, call.start, call.end);
        let busy = call.end.0.saturating_sub(call.start.0);
        // The callee's spans will hang from a call between nodes, so it has to stay single.
        let singles =
            if call.sent.as_ref().is_some_and(|sent| sent.system.is_some() || sent.hop.is_some()) {
                u32::MAX
            } else {
                SINGLE_CALLS
            };
        self.insert(
            Node { inferred: false, busy, slowest: busy, ..Node::new(parent, call) },
            singles,
        )
    }

    pub fn leaf(&mut self, id: NodeId) -> &mut Leaf {
        &mut self.nodes[id - 1].call
    }

    /// Makes a leaf last until `end`.
    pub fn prolong(&mut self, id: NodeId, end: KernelTime) {
        let node = &mut self.nodes[id - 1];
        node.call.end = node.call.end.max(end);
        let (parent, start) = (node.parent, node.call.start);
        self.extend(parent, start, end);
    }

    pub fn hops(&self) -> impl Iterator<Item = Hop> {
        self.nodes.iter().filter_map(|node| node.call.hop())
    }

    /// Makes a scope's node, and those above it, cover this time.
    pub fn extend(&mut self, mut above: NodeId, start: KernelTime, end: KernelTime) {
        while above != ROOT && self.nodes[above - 1].inferred {
            let node = &mut self.nodes[above - 1];
            node.call.start = node.call.start.min(start);
            node.call.end = node.call.end.max(end);
            above = node.parent;
        }
    }

    pub fn note_return(&mut self, scope: &Scope) {
        if let Some(id) = self.scopes.get(&scope.id) {
            let node = &mut self.nodes[id - 1];
            node.is_timed = scope.was_entered && node.call.start == scope.first_seen;
        }
    }

    /// A call below this node has touched an object. Only Internal spans take the product's own.
    pub fn note_object(&mut self, mut above: NodeId, (bucket, key): (&str, &str), is_own: bool) {
        while above != ROOT {
            let node = &mut self.nodes[above - 1];
            above = node.parent;
            let takes_it = is_own == (node.call.trace_type == TraceType::Internal);
            let Some(object) = node.object.as_mut().filter(|_| takes_it) else { continue };
            if !std::mem::replace(&mut object.is_known, true) {
                (object.bucket, object.key) = (Some(bucket.into()), Some(key.into()));
            }
            object.bucket.take_if(|known| known != bucket);
            let has_bucket = object.bucket.is_some();
            object.key.take_if(|known| known != key || !has_bucket);
        }
    }

    /// Adds the sum of calls that the kernel did not report singly, as lasting `start` to `end`.
    pub fn add_total(&mut self, total: Total, start: KernelTime, end: KernelTime) {
        let mut call = match total.of {
            TotalOf::Call(name) => Leaf::new(name, TraceType::Os, Evidence::Goroutine, start, end),
            TotalOf::Device(device) => Leaf {
                subject: Some(device),
                ..Leaf::new("storage.Totals", TraceType::Storage, Evidence::Goroutine, start, end)
            },
        };
        (call.bytes, call.incomplete) =
            (Some(total.bytes).filter(|bytes| *bytes > 0), Some(Incomplete::Summary));
        self.nodes.push(Node {
            count: total.count,
            busy: total.nanoseconds,
            ..Node::new(ROOT, call)
        });
    }

    fn insert(&mut self, node: Node, singles: u32) -> NodeId {
        let parent = node.parent;
        let calls =
            if parent == ROOT { &mut self.root_calls } else { &mut self.nodes[parent - 1].calls };
        *calls = calls.saturating_add(1);
        // Most spans have too few children for any to fold, and so need no runs counted.
        match (*calls).cmp(&SINGLE_CALLS) {
            Ordering::Less => return self.push(node),
            Ordering::Equal => self.count_runs_below(parent),
            Ordering::Greater => {}
        }
        let run = self.runs.entry(node.run()).or_default();
        if run.length <= singles {
            *run = Run { length: run.length + 1, last: self.nodes.len() + 1 };
            return self.push(node);
        }
        self.nodes[run.last - 1].absorb(node);
        run.last
    }

    fn count_runs_below(&mut self, parent: NodeId) {
        for child in self.nodes[parent..].iter().filter(|node| node.parent == parent) {
            self.runs.entry(child.run()).or_default().length += 1;
        }
    }

    /// Thousands of trees linger at once, so one grows by less than a vector would.
    fn push(&mut self, node: Node) -> NodeId {
        if self.nodes.len() == self.nodes.capacity() && !self.nodes.is_empty() {
            self.nodes.reserve_exact(MIN_GROWTH.max(self.nodes.len() / 2));
        }
        self.nodes.push(node);
        self.nodes.len()
    }

    pub fn note_opened(&mut self, path: &str, opener: NodeId, losses: &Losses) {
        let file = self.open_files.entry(path.to_owned(), losses);
        *file = OpenFile { opener, descriptors: file.descriptors + 1 };
    }

    pub fn note_closed(&mut self, path: &str) {
        match self.open_files.get_mut(path) {
            Some(OpenFile { descriptors: left @ 2.., .. }) => *left -= 1,
            _ => _ = self.open_files.remove(path),
        }
    }

    pub fn opener_of(&self, path: &str) -> Option<NodeId> {
        self.open_files.get(path).map(|file| file.opener)
    }
}

impl Node {
    fn new(parent: NodeId, call: Leaf) -> Self {
        Self {
            parent,
            call,
            inferred: true,
            is_timed: false,
            object: None,
            drive: None,
            count: 1,
            busy: 0,
            slowest: 0,
            calls: 0,
        }
    }

    fn run(&self) -> RunKey {
        let is_to_peer = |sent: &&Sent| sent.method.is_none() && sent.system.is_none();
        let peer = || Some(self.call.sent.as_deref().filter(is_to_peer)?.host.as_str().into());
        let is_block = self.call.trace_type == TraceType::Disk;
        let device = || self.call.subject.as_deref().filter(|_| is_block).map(Rc::from);
        (self.parent, self.call.name, self.drive.clone().or_else(peer).or_else(device))
    }

    fn absorb(&mut self, other: Node) {
        self.count += 1;
        if self.inferred {
            return;
        }
        let (all, one) = (&mut self.call, other.call);
        self.busy += other.busy;
        all.start = all.start.min(one.start);
        all.end = all.end.max(one.end);
        all.bytes = all.bytes.into_iter().chain(one.bytes).reduce(u64::saturating_add);
        all.failure =
            all.failure.into_iter().chain(one.failure).max_by_key(|failure| failure.is_fault);
        if other.slowest > self.slowest {
            self.slowest = other.slowest;
            (all.drive_length, all.more) = (one.drive_length, one.more);
            (all.subject, all.destination, all.incomplete, all.sent) =
                (one.subject, one.destination, one.incomplete, one.sent);
        }
    }
}
