//! The chain of spans that a span's end waited for.

use std::cmp::Reverse;

use borehole_model::trace_type::TraceType::{Disk, Os, Storage};

use super::tree::Tree;

/// The nodes on the path, each with the nanoseconds that are its own. They add up to the length
/// of `top`. Going back from a span's end, the child that ended last is the one it waited for.
pub fn critical_path(tree: &Tree, top: usize) -> Vec<(usize, u64)> {
    let answered = tree[top].end();
    let (mut path, mut children) = (Vec::new(), Vec::new());
    let mut waiting = vec![(top, tree[top].start, answered, tree[top].took)];
    while let Some((index, from, until, mut own)) = waiting.pop() {
        // A server that answers at quorum did not wait for the drives and nodes that were still at work.
        let was_awaited = |child: &usize| {
            let span = &tree[*child];
            let is_io = span.is(Storage) || span.is(Os) || span.is(Disk);
            let outlasts = span.outgoing
                && span.type_index.is_some()
                && span.end() > tree[index].end().min(answered);
            !(outlasts
                || span.is_in_budget()
                || is_io && (span.end() > answered || span.is_total()))
        };
        children.clear();
        children.extend(tree.children(index).filter(was_awaited));
        children.sort_by_key(|child| Reverse(tree[*child].end()));
        let mut cursor = until;
        for child in &children {
            let span = &tree[*child];
            let (start, end) = (span.start.max(from), span.end().min(until));
            if end <= cursor && start < end {
                // The gaps between the calls of a fold are its parent's.
                let share = (end - start).min(span.busy()).min(own);
                waiting.push((*child, start, end, share));
                (own, cursor) = (own - share, start);
            }
        }
        path.push((index, own));
    }
    path
}
