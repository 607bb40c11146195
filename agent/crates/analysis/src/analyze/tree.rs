//! The spans of one trace, in the order that they are drawn: each is followed by all below it.

use std::ops::Range;

use borehole_model::{
    span::Attr,
    trace_type::TraceType::{Internal, Rpc},
};

use super::store::Span;

pub struct Node<'a> {
    pub span: Span<'a>,
    pub parent: Option<usize>,
    pub depth: usize,
    /// The index after its last descendant.
    pub until: usize,
}

pub struct Tree<'a>(pub Vec<Node<'a>>);

impl<'a> Tree<'a> {
    /// A span that was given twice counts once. One whose parent is missing is a root, and so is
    /// the earliest of a loop.
    pub fn new(mut spans: Vec<Span<'a>>) -> Self {
        spans.sort_unstable_by_key(|span| (u64::from_be_bytes(span.id), span.start));
        spans.dedup_by_key(|span| (span.id, span.start));
        let parent_of = |span: &Span| {
            let wanted = Some(u64::from_be_bytes(span.parent)).filter(|id| *id != 0)?;
            spans.binary_search_by_key(&wanted, |span| u64::from_be_bytes(span.id)).ok()
        };
        let edges =
            spans.iter().enumerate().map(|(index, span)| (parent_of(span), span.start, index));
        let mut edges: Vec<_> = edges.collect();
        edges.sort_unstable();

        let mut unplaced: Vec<_> = spans.into_iter().map(Some).collect();
        let (mut nodes, mut waiting) = (Vec::<Node>::with_capacity(unplaced.len()), Vec::new());
        for (.., root) in &edges {
            waiting.push((*root, None));
            while let Some((index, parent)) = waiting.pop() {
                let Some(span) = unplaced[index].take() else { continue };
                let children = &edges[edges.partition_point(|edge| edge.0 < Some(index))..];
                let children = &children[..children.partition_point(|edge| edge.0 == Some(index))];
                waiting.extend(children.iter().rev().map(|edge| (edge.2, Some(nodes.len()))));
                let depth = parent.map_or(0, |parent: usize| nodes[parent].depth + 1);
                nodes.push(Node { span, parent, depth, until: nodes.len() + 1 });
            }
        }
        for index in (0..nodes.len()).rev() {
            if let Node { parent: Some(parent), until, .. } = nodes[index] {
                nodes[parent].until = nodes[parent].until.max(until);
            }
        }
        Self(nodes)
    }

    /// The node and all below it.
    pub fn from(&self, index: usize) -> Range<usize> {
        index..self.0[index].until
    }

    /// The address of the service that this span waited for, unless that is traced or is another node.
    pub fn service_called_by(&self, index: usize) -> Option<String> {
        let call = &self[index];
        let is_foreign = call.outgoing
            && call.trace_type().is_some_and(|it| !matches!(it, Internal | Rpc))
            && self.children(index).next().is_none();
        is_foreign.then_some(())?;
        let host = call.text(Attr::ServerAddress).unwrap_or("(redacted)");
        Some(call.number(Attr::ServerPort).map_or(host.into(), |port| format!("{host}:{port}")))
    }

    /// How many files and directories were opened below a node.
    pub fn opens(&self, index: usize) -> u64 {
        let spans = self.from(index).map(|below| &self[below]);
        spans.filter(|span| span.name.starts_with("os.open")).map(Span::count).sum()
    }

    pub fn children(&self, index: usize) -> impl Iterator<Item = usize> {
        let within = move |child: usize| Some(child).filter(|child| *child < self.0[index].until);
        std::iter::successors(within(index + 1), move |child| within(self.0[*child].until))
    }
}

impl<'a> std::ops::Index<usize> for Tree<'a> {
    type Output = Span<'a>;

    fn index(&self, index: usize) -> &Span<'a> {
        &self.0[index].span
    }
}
