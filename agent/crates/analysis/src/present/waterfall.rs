//! One trace as rows of bars, with its critical path marked.

use borehole_model::{
    humanize::{duration, moment},
    outline::label,
    span::{Attr, SpanId},
};

use super::table::pad;
use crate::analyze::{Analysis, critical_path, drives::Example, store::Span};

const MAX_INDENT_DEPTH: usize = 12;

pub struct Waterfall {
    pub trace_id: String,
    pub rows: Vec<Row>,
}

pub struct Row {
    /// Indented, and escaped.
    pub label: String,
    pub took: u64,
    /// Its ends, as shares of the whole trace.
    pub from: f64,
    pub until: f64,
    pub is_critical: bool,
    pub failed: bool,
    pub attributes: Vec<(String, String)>,
}

impl Waterfall {
    pub fn new(analysis: &Analysis, (trace, top): Example) -> Self {
        let mut reader = analysis.store.reader();
        let tree = reader.tree(trace);
        let root = std::iter::successors(Some(top as usize), |index| tree.0[*index].parent)
            .last()
            .unwrap_or(0);
        let mut own_time = vec![None; tree.0.len()];
        for (index, own) in
            [root, top as usize].into_iter().flat_map(|top| critical_path(&tree, top))
        {
            own_time[index] = Some(own);
        }
        let spans = || tree.0.iter().map(|node| &node.span);
        let start = spans().map(|span| span.start).min().unwrap_or(0);
        let length = (spans().map(|span| span.end()).max().unwrap_or(0) - start).max(1) as f64;
        let row = |(node, own): (&crate::analyze::tree::Node, Option<u64>)| {
            let span = &node.span;
            let host_of = |span: &Span| analysis.hosts[span.resource as usize];
            let name =
                match node.parent.is_some_and(|parent| host_of(&tree[parent]) != host_of(span)) {
                    true => format!("[{}] {}", &analysis.labels[host_of(span)], span.name),
                    false => span.name.into(),
                };
            let name = label(&name, node.depth == 0, |key| span.text(key), |key| span.number(key));
            let facts = [
                ("span", Some(format!("{} {}", span.name, SpanId::from_bytes(span.id)))),
                ("start", Some(moment(span.start))),
                ("status", span.failed.then(|| "error".into())),
                ("own time on the critical path", own.map(duration)),
                (Attr::Type.name(), span.trace_type().map(|it| it.name().into())),
            ];
            let attributes =
                span.attributes.iter().map(|(name, value)| (name.0.into(), value.text().into()));
            let facts =
                facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
            Row {
                label: " ".repeat(node.depth.min(MAX_INDENT_DEPTH)) + &name,
                took: span.took,
                from: (span.start - start) as f64 / length,
                until: (span.end() - start) as f64 / length,
                is_critical: own.is_some(),
                failed: span.failed,
                attributes: facts
                    .chain(attributes)
                    .chain(analysis.store.resources[span.resource as usize].clone())
                    .collect(),
            }
        };
        Self {
            trace_id: analysis.store.id(trace).to_string(),
            rows: tree.0.iter().zip(own_time).map(row).collect(),
        }
    }

    /// At most this many rows, in order. Failed spans go last, and before them the critical path.
    pub fn essential(&self, most: usize) -> Vec<&Row> {
        let mut rows: Vec<_> = self.rows.iter().enumerate().collect();
        rows.sort_by_key(|(index, row)| {
            (*index > 0, !row.failed, !row.is_critical, std::cmp::Reverse(row.took))
        });
        rows.truncate(most);
        rows.sort_by_key(|(index, _)| *index);
        rows.into_iter().map(|(_, row)| row).collect()
    }
}

impl Row {
    /// The marks do not depend on colour: `*` and a solid bar are critical, and `!` has failed.
    pub fn line(&self, columns: usize) -> String {
        let bar_columns = (columns / 4).max(1);
        let first = ((self.from * bar_columns as f64) as usize).min(bar_columns - 1);
        let length =
            ((self.until * bar_columns as f64).ceil() as usize).saturating_sub(first).max(1);
        format!(
            "{}{}{} {:>10} {}{}",
            if self.is_critical { '*' } else { ' ' },
            if self.failed { '!' } else { ' ' },
            pad(&self.label, columns.saturating_sub(bar_columns + 14)),
            duration(self.took),
            " ".repeat(first),
            if self.is_critical { "█" } else { "░" }.repeat(length)
        )
    }
}
