//! The pieces of HTML that `analyze --html` and `borehole ui` share. All text goes through `inert`.

use borehole_model::{
    humanize::{counted, date_time, duration, period},
    text::Escaped,
};
use maud::{Markup, html};

use super::{
    table::Table,
    tables,
    waterfall::{Row, Waterfall},
};
use crate::analyze::{
    findings::{Finding, Severity},
    overview::Overview,
    time_spent::Place,
};

pub const STYLE: &str = include_str!("page.css");
const MAX_SPANS: usize = 200;

/// maud escapes markup. This shows control characters, and those that would reorder the text.
pub fn inert(text: &str) -> String {
    Escaped(text).to_string()
}

/// What is wrong, since when, and who is hurt. `more` gives what ends each finding.
pub fn opening(overview: &Overview, more: impl Fn(usize, &Finding) -> Markup) -> Markup {
    let worst = overview.findings.first().filter(|it| it.severity > Severity::Info);
    html! {
        @match worst {
            Some(finding) => h1.(finding.severity.name()) {
                (if finding.ongoing { "Wrong now: " } else { "Was wrong: " }) (finding.cause.name()) " " (inert(&finding.subject))
            },
            None => h1 { "No incident was found" },
        }
        p { (inert(&overview.verdict)) }
        (time_spent(&overview.time_spent))
        @for (index, finding) in overview.findings.iter().enumerate() { (self::finding(finding, more(index, finding))) }
    }
}

pub fn finding(finding: &Finding, more: Markup) -> Markup {
    let length = period(finding.end_unix_ns.saturating_sub(finding.start_unix_ns));
    html! { article.(finding.severity.name()) {
        h3 { span.badge { (finding.severity.name()) } " " (finding.cause.name()) " " (inert(&finding.subject)) }
        dl {
            dt { "What is wrong" } dd { (inert(finding.claim())) }
            dt { "Since when" }
            dd { (date_time(finding.start_unix_ns)) ", for " (length) (if finding.ongoing { " so far." } else { ". It is over." }) }
            @if !finding.hurt.is_empty() { dt { "Who is hurt" } dd { (inert(&finding.hurt)) } }
            dt { "What to do" } dd { (finding.next_step) }
        }
        (more)
    } }
}

pub fn time_spent(places: &[Place]) -> Markup {
    html! { @if !places.is_empty() { (table(&tables::time_spent(places))) } }
}

pub fn table(table: &Table) -> Markup {
    linked_table(table, 0, |_| None)
}

/// `link` gives the address that one column's cell of each row leads to.
pub fn linked_table(
    table: &Table,
    linked: usize,
    link: impl Fn(usize) -> Option<String>,
) -> Markup {
    html! { .scrolls { table {
        tr { @for (column, heading) in table.heading_row().iter().enumerate() { th.figure[table.is_figure(column)] { (heading) } } }
        @for (index, row) in table.rows.iter().enumerate() {
            tr { @for (column, cell) in row.iter().enumerate() {
                td.figure[table.is_figure(column)] {
                    @match (column == linked).then(|| link(index)).flatten() {
                        Some(address) => a href=(address) { (cell) },
                        None => (cell),
                    }
                }
            } }
        }
    } } }
}

/// A bar between two shares of its width.
pub fn track(from: f64, until: f64) -> Markup {
    let place = format!("left:{:.2}%;width:{:.2}%", 100.0 * from, 100.0 * (until - from));
    html! { span.track { @if until > 0.0 { span style=(place) {} } } }
}

fn span_line(row: &Row) -> Markup {
    html! { summary {
        span.label { (if row.is_critical { "* " } else { "  " }) (row.label) }
        span.figure { (duration(row.took)) }
        (track(row.from, row.until))
    } }
}

fn span(row: &Row) -> Markup {
    html! { details.span.critical[row.is_critical].failed[row.failed] {
        (span_line(row))
        table { @for (name, value) in &row.attributes { tr { th { (inert(name)) } td { (inert(value)) } } } }
    } }
}

pub fn waterfall(waterfall: &Waterfall, is_open: bool) -> Markup {
    let (rows, all) = (waterfall.essential(MAX_SPANS), waterfall.rows.len());
    html! { details.waterfall open[is_open] {
        summary {
            "Trace " (waterfall.trace_id) ": " (rows[0].label) ", " (duration(rows[0].took)) ", "
            @if rows.len() < all { (rows.len()) " of " } (counted(all as u64, "span"))
        }
        p { "* marks the critical path. Click a span for its attributes." }
        @for row in rows { (span(row)) }
        @if let Some(folded) = waterfall.folded_totals() {
            details.span.totals { (span_line(&folded)) @for row in &waterfall.totals { (span(row)) } }
        }
    } }
}
