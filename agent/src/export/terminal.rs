//! Draws traces as trees.

use std::{collections::HashMap, fmt::Write as _, io::Write as _, sync::Arc};

use super::Outlet;
use crate::{
    figures::{duration, time_of_day},
    loss::{Loss, Losses},
    span::{Span, Trace},
    span_label,
};

const LABEL_WIDTH: usize = 88;

/// Prints to standard output until that is closed.
pub fn start(losses: Arc<Losses>) -> Outlet {
    Outlet::spawn(losses, |queue| {
        while let Some(traces) = queue.take(1000) {
            let text: String = traces.iter().map(render).collect();
            let written = std::io::stdout().write_all(text.as_bytes());
            let spans = traces.iter().map(|trace| trace.spans.len()).sum();
            queue.settle(spans, written.is_err().then_some(Loss::ExportFailed));
            if written.is_err() {
                return;
            }
        }
    })
}

fn render(trace: &Trace) -> String {
    let mut text = String::new();
    for (label, span) in outline(trace) {
        let _ = write!(
            text,
            "{label:LABEL_WIDTH$} {:>9}",
            duration(span.end.saturating_sub(span.start))
        );
        if !label.starts_with(['├', '└', '│', ' ']) {
            let _ = write!(text, "  {}Z", time_of_day(span.start));
        }
        text.push('\n');
    }
    text + "\n"
}

/// Each span's line without its time, in the order that they are drawn.
pub fn outline(trace: &Trace) -> Vec<(String, &Span)> {
    let mut children: HashMap<_, Vec<&Span>> = HashMap::new();
    let mut roots = Vec::new();
    for span in &trace.spans {
        span.parent.and_then(|parent| children.get_mut(&parent)).unwrap_or(&mut roots).push(span);
        children.insert(span.id, Vec::new());
    }
    roots.sort_by_key(|span| span.start);
    let mut lines = Vec::new();
    let mut waiting: Vec<_> =
        roots.into_iter().rev().map(|span| (span, String::new(), "", "")).collect();
    while let Some((span, indent, branch, below)) = waiting.pop() {
        lines.push((format!("{indent}{branch}{}", label(span, branch.is_empty())), span));
        let mut own = children.remove(&span.id).unwrap_or_default();
        own.sort_by_key(|span| span.start);
        for (index, child) in own.into_iter().rev().enumerate() {
            let (branch, next) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            waiting.push((child, format!("{indent}{below}"), branch, next));
        }
    }
    lines
}

fn label(span: &Span, is_root: bool) -> String {
    let attributes = &span.attributes;
    span_label::label(&span.name, is_root, |key| attributes.text(key), |key| attributes.number(key))
}
