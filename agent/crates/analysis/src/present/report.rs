//! `analyze --report`.

use super::{table::wrap, tables, waterfall::Waterfall};
use crate::analyze::{
    Analysis, compare::Changes, findings::Finding, overview::Overview, time_spent::Place,
};

const COLUMNS: usize = 110;
const MAX_ROWS: usize = 20;
const MAX_SPANS: usize = 10;

pub fn render(analysis: &Analysis, overview: &Overview) -> String {
    let mut lines = vec!["Findings".to_owned()];
    lines.extend(indented(wrap(&overview.verdict, COLUMNS - 2)));
    lines.extend(indented(time_spent(&overview.time_spent, COLUMNS - 2)));
    for (index, finding) in overview.findings.iter().enumerate() {
        lines.extend([String::new(), format!("{}. {}", index + 1, title(finding))]);
        // On one line, for grep.
        lines.extend(indented(wrap(&finding.sentence, usize::MAX / 2)));
        lines.extend(indented(evidence(finding, COLUMNS - 2)));
        if let Some(example) = finding.example.map(|example| Waterfall::new(analysis, example)) {
            lines.extend(indented(example.lines(MAX_SPANS, COLUMNS - 2)));
        }
    }
    let mut section = |title: &str, body: Vec<String>| {
        lines.extend([String::new(), title.into()]);
        lines.extend(indented(body));
    };
    if let Some(found) = &overview.changes {
        section("Changes", changes(found, COLUMNS - 2));
    }
    section("Recording", recording(overview, COLUMNS - 2));
    for (title, table) in tables::breakdowns(overview, MAX_ROWS) {
        section(title, table.lines(COLUMNS - 2));
    }
    if !overview.slowest.is_empty() {
        let ids = overview.slowest.iter().map(|entry| entry.trace_id.clone());
        let slowest = tables::slowest(&overview.slowest).with_column(">trace", ids);
        section("Slowest", slowest.lines(COLUMNS + 20));
    }
    lines.join("\n") + "\n"
}

fn indented(lines: Vec<String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}").trim_end().to_owned())
}

pub fn time_spent(places: &[Place], columns: usize) -> Vec<String> {
    let lines = [String::new()].into_iter().chain(tables::time_spent(places).lines(columns));
    lines.filter(|_| !places.is_empty()).collect()
}

pub fn title(finding: &Finding) -> String {
    format!("{} ({})", finding.cause.name(), finding.severity.name())
}

pub fn evidence(finding: &Finding, columns: usize) -> Vec<String> {
    let mut lines = wrap(&format!("{} {}", finding.when(), finding.next_step), columns);
    lines.extend(time_spent(&finding.evidence.time_spent, columns));
    let example = finding.evidence.example_trace_id.iter();
    lines.extend(example.flat_map(|id| [String::new(), format!("Example trace {id}")]));
    lines
}

/// A line on the whole, one on each file, and the warnings.
pub fn facts(overview: &Overview) -> Vec<String> {
    let files = overview.files.iter().map(|file| {
        let settings = file.settings.iter().filter(|(_, value)| *value != "off");
        let settings: String = settings.map(|(key, value)| format!(" {key}={value}")).collect();
        match &file.host {
            Some(host) => format!("{}: recorded on {host} with{settings}", file.path),
            None => format!("{}: from another producer", file.path),
        }
    });
    let warnings = overview.warnings.iter().map(|warning| format!("Warning: {warning}"));
    [tables::extent(overview)].into_iter().chain(files).chain(warnings).collect()
}

pub fn recording(overview: &Overview, columns: usize) -> Vec<String> {
    facts(overview).iter().flat_map(|fact| wrap(fact, columns)).collect()
}

pub fn changes(changes: &Changes, columns: usize) -> Vec<String> {
    let heading = format!("Before: {}", changes.against.join(", "));
    let mut lines: Vec<_> =
        [&heading].into_iter().chain(&changes.sentences).flat_map(|it| wrap(it, columns)).collect();
    for table in tables::all_changes(changes) {
        lines.push(String::new());
        lines.extend(table.lines(columns));
    }
    lines
}
