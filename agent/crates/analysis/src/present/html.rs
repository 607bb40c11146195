//! `analyze --html`: one page with no script, and nothing to fetch.

use borehole_model::{
    humanize::{count, counted, duration, time_of_day},
    text::Escaped,
};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{report, table::Table, tables, waterfall::Waterfall};
use crate::analyze::{
    Analysis,
    drives::Example,
    groups::{Group, Period},
    overview::Overview,
    time_spent::Place,
};

const MAX_ROWS: usize = 100;
const MAX_HISTOGRAMS: usize = 12;
const MAX_WATERFALLS: usize = 5;
const MAX_SPANS: usize = 200;
/// How every page starts, and so what may be replaced by a new one.
pub const START: &str = r#"<!DOCTYPE html><html lang="en" data-generator="borehole">"#;

pub fn render(analysis: &Analysis, overview: &Overview) -> String {
    let waterfall = |example, is_open| waterfall(analysis, example, is_open);
    let page = html! {
        (DOCTYPE) html lang="en" data-generator="borehole" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Borehole: " (tables::extent(overview)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Borehole analysis" }
                h2 { "Findings" }
                p { (inert(&overview.verdict)) }
                (time_spent(&overview.time_spent))
                @for (index, finding) in overview.findings.iter().enumerate() {
                    article {
                        h3 { (index + 1) ". " (report::title(finding)) }
                        p { (inert(&finding.sentence)) }
                        p { (finding.when()) " " (finding.next_step) }
                        (time_spent(&finding.evidence.time_spent))
                        @if let Some(example) = finding.example { (waterfall(example, index == 0)) }
                    }
                }
                @if let Some(changes) = &overview.changes {
                    h2 { "Changes since " (inert(&changes.against.join(", "))) }
                    ul { @for sentence in &changes.sentences { li { (inert(sentence)) } } }
                    @for changes in tables::all_changes(changes) { (table(&changes)) }
                }
                h2 { "Recording" }
                ul { @for fact in report::facts(overview) { li { (inert(&fact)) } } }
                h2 { "Timeline" }
                (plot("Requests", &overview.timeline, |period| period.figures.count, count))
                (plot("p99", &overview.timeline, |period| period.figures.p99_ns, duration))
                @if overview.timeline.iter().any(|period| period.figures.errors > 0) {
                    (plot("Errors", &overview.timeline, |period| period.figures.errors, count))
                }
                h2 { "Latency" }
                .plots { @for operation in overview.operations.iter().take(MAX_HISTOGRAMS) { (histogram(operation)) } }
                @for (title, breakdown) in tables::breakdowns(overview, MAX_ROWS) { h2 { (title) } (table(&breakdown)) }
                h2 { "Slowest" }
                (table(&tables::slowest(&overview.slowest)))
                @for entry in overview.slowest.iter().take(MAX_WATERFALLS) { (waterfall(entry.example, false)) }
            }
        }
    };
    page.into_string()
}

/// maud escapes markup. This shows control characters, and those that would reorder the text.
fn inert(text: &str) -> String {
    Escaped(text).to_string()
}

fn time_spent(places: &[Place]) -> Markup {
    html! { @if !places.is_empty() { (table(&tables::time_spent(places))) } }
}

fn table(table: &Table) -> Markup {
    html! { table {
        tr { @for (column, heading) in table.heading_row().iter().enumerate() { th.figure[table.is_figure(column)] { (heading) } } }
        @for row in &table.rows {
            tr { @for (column, cell) in row.iter().enumerate() { td.figure[table.is_figure(column)] { (cell) } } }
        }
    } }
}

fn track(from: f64, until: f64) -> Markup {
    let place = format!("left:{:.2}%;width:{:.2}%", 100.0 * from, 100.0 * (until - from));
    html! { span.track { @if until > 0.0 { span style=(place) {} } } }
}

fn plot(
    title: &str,
    periods: &[Period],
    value: fn(&Period) -> u64,
    shown: fn(u64) -> String,
) -> Markup {
    let most = periods.iter().map(value).max().unwrap_or(0);
    html! { figure {
        figcaption { (title) " in each " (duration(periods.first().map_or(0, |it| it.length_ns))) ", up to " (shown(most)) }
        svg role="img" aria-label=(title) viewBox={ "0 0 " (periods.len()) " 100" } preserveAspectRatio="none" {
            @for (index, period) in periods.iter().enumerate() {
                @let height = (100.0 * value(period) as f64 / most.max(1) as f64).ceil();
                rect x=(index) y=(100.0 - height) width="0.9" height=(height) {
                    title { (time_of_day(period.start_unix_ns)) ": " (shown(value(period))) }
                }
            }
        }
        .axis { @for period in periods.first().into_iter().chain(periods.last()) { span { (time_of_day(period.start_unix_ns)) " UTC" } } }
    } }
}

fn histogram(Group { name, figures }: &Group) -> Markup {
    let most = figures.histogram.into_iter().max().unwrap_or(1) as f64;
    html! { figure {
        figcaption { (inert(name)) }
        .plot { @for (bound, held) in tables::histogram_steps(figures) {
            span.figure { (bound) } (track(0.0, held as f64 / most)) span.figure { (count(held)) }
        } }
    } }
}

fn waterfall(analysis: &Analysis, example: Example, is_open: bool) -> Markup {
    let waterfall = Waterfall::new(analysis, example);
    let (rows, all) = (waterfall.essential(MAX_SPANS), waterfall.rows.len());
    html! { details open[is_open] {
        summary {
            "Trace " (waterfall.trace_id) ": " (rows[0].label) ", " (duration(rows[0].took)) ", "
            @if rows.len() < all { (rows.len()) " of " } (counted(all as u64, "span"))
        }
        p { "* marks the critical path. Click a span for its attributes." }
        @for row in rows {
            details.span.critical[row.is_critical].failed[row.failed] {
                summary {
                    span.label { (if row.is_critical { "* " } else { "  " }) (row.label) }
                    span.figure { (duration(row.took)) }
                    (track(row.from, row.until))
                }
                table { @for (name, value) in &row.attributes { tr { th { (inert(name)) } td { (inert(value)) } } } }
            }
        }
    } }
}
