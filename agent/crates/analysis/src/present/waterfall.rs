//! One trace as rows of bars, with its critical path marked.

use borehole_model::{
    humanize::{counted, duration, local_time, size},
    outline::label,
    span::{Attr, SpanId},
    time::Window,
};

use serde::Serialize;

use super::table::pad;
use crate::analyze::{
    Analysis, critical_path,
    drives::Example,
    store::{Span, Value},
};

const MAX_INDENT_DEPTH: usize = 12;

#[derive(Serialize)]
pub struct Waterfall {
    pub trace_id: String,
    #[serde(skip)]
    pub window: Window,
    pub rows: Vec<Row>,
    /// A summary's totals, the busiest first. Their calls' times are not known, so each bar starts
    /// at the left and is as long as the time in the calls.
    pub totals: Vec<Row>,
}

#[derive(Clone, Serialize)]
pub struct Row {
    /// Indented, and escaped.
    pub label: String,
    #[serde(rename = "duration_ns")]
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
                ("start", Some(local_time(span.start, "%F %T%.3f %Z"))),
                ("status", span.failed.then(|| "error".into())),
                ("own time on the critical path", own.map(duration)),
                (Attr::Type.name(), span.trace_type().map(|it| it.name().into())),
            ];
            let attributes = span
                .attributes
                .iter()
                .map(|(name, value)| (name.as_str().into(), readable(name.as_str(), value)));
            let facts =
                facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
            let (depth, from, took) = match span.is_total() {
                true => (1, 0, span.busy()),
                false => (node.depth.min(MAX_INDENT_DEPTH), span.start - start, span.took),
            };
            Row {
                label: " ".repeat(depth) + &name,
                took,
                from: from as f64 / length,
                until: (from.saturating_add(took) as f64 / length).min(1.0),
                is_critical: own.is_some(),
                failed: span.failed,
                attributes: facts
                    .chain(attributes)
                    .chain(analysis.store.resources[span.resource as usize].clone())
                    .collect(),
            }
        };
        let (mut rows, mut totals) = (Vec::new(), Vec::<Row>::new());
        for (node, own) in tree.0.iter().zip(own_time) {
            let is_folded = node.span.is_total() && node.parent.is_some();
            if is_folded { &mut totals } else { &mut rows }.push(row((node, own)));
        }
        totals.sort_by_key(|row| std::cmp::Reverse(row.took));
        let window = Window { since: start, until: start + length as u64 };
        Self { trace_id: analysis.store.id(trace).to_string(), window, rows, totals }
    }

    /// Nothing if the analysis has no such trace.
    pub fn of_trace(analysis: &Analysis, id: &str) -> Option<Self> {
        let units =
            analysis.units.iter().filter(|it| analysis.store.id(it.trace).to_string() == id);
        let unit = units.min_by_key(|unit| (!unit.is_served(), std::cmp::Reverse(unit.took)))?;
        Some(Self::new(analysis, (unit.trace, unit.node)))
    }

    /// One row that stands for all the totals.
    pub fn folded_totals(&self) -> Option<Row> {
        (!self.totals.is_empty()).then(|| Row {
            label: format!("▸ totals of {} of call", counted(self.totals.len() as u64, "kind")),
            took: self.totals.iter().fold(0, |sum, row| row.took.saturating_add(sum)),
            from: 0.0,
            until: self.totals.iter().map(|row| row.until).sum::<f64>().min(1.0),
            is_critical: false,
            failed: false,
            attributes: self
                .totals
                .iter()
                .map(|it| (it.label.trim().into(), duration(it.took)))
                .collect(),
        })
    }

    /// At most `most` spans, and then the folded totals.
    pub fn lines(&self, most: usize, columns: usize) -> Vec<String> {
        let totals = self.folded_totals();
        self.essential(most).into_iter().chain(&totals).map(|row| row.line(columns)).collect()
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

/// Times and sizes get their units.
fn readable(name: &str, value: &Value) -> String {
    match value.number() {
        Some(number) if name.ends_with("_ns") => duration(number),
        Some(number @ 1024..) if name.ends_with("bytes") || name.ends_with(".size") => {
            format!("{} ({number})", size(number))
        }
        _ => value.text().into(),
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
