//! `analyze --html`: one page with no script, and nothing to fetch.

use borehole_model::humanize::count;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    charts,
    markup::{self, STYLE, inert, table, time_spent, track},
    report, tables,
    waterfall::Waterfall,
};
use crate::analyze::{Analysis, groups::Group, overview::Overview};

const MAX_ROWS: usize = 100;
const MAX_HISTOGRAMS: usize = 12;
const MAX_WATERFALLS: usize = 5;
/// How every page starts, and so what may be replaced by a new one.
pub const START: &str = r#"<!DOCTYPE html><html lang="en" data-generator="borehole">"#;

pub fn render(analysis: &Analysis, overview: &Overview) -> String {
    let waterfall =
        |example, is_open| markup::waterfall(&Waterfall::new(analysis, example), is_open);
    let heat_map = analysis.heat_map();
    let page = html! {
        (DOCTYPE) html lang="en" data-generator="borehole" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Borehole: " (tables::extent(overview)) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header { strong { "Borehole" } span { (tables::extent(overview)) } }
                (markup::opening(overview, |index, finding| html! {
                    (time_spent(&finding.evidence.time_spent))
                    @if let Some(example) = finding.example { (waterfall(example, index == 0)) }
                }))
                @if let Some(changes) = &overview.changes {
                    h2 { "Changes since " (inert(&changes.against.join(", "))) }
                    ul { @for sentence in &changes.sentences { li { (inert(sentence)) } } }
                    @for changes in tables::all_changes(changes) { (table(&changes)) }
                }
                h2 { "Recording" }
                ul { @for fact in report::facts(overview) { li { (inert(&fact)) } } }
                h2 { "Timeline" }
                (charts::heat_map(&heat_map))
                (charts::request_rates(&heat_map))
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

fn histogram(Group { name, figures }: &Group) -> Markup {
    let most = figures.histogram.into_iter().max().unwrap_or(1) as f64;
    html! { figure {
        figcaption { (inert(name)) }
        .plot { @for (bound, held) in tables::histogram_steps(figures) {
            span.figure { (bound) } (track(0.0, held as f64 / most)) span.figure { (count(held)) }
        } }
    } }
}
