//! The lines of each screen.

use borehole_model::humanize::duration;

use super::state::{BREAKDOWNS, Breakdown, OpenTrace, State, Tab};
use crate::{
    analyze::groups::Group,
    present::{
        report,
        table::{Table, wrap},
        tables,
    },
};

#[derive(Clone, Copy, Default)]
pub enum Tone {
    #[default]
    Plain,
    Critical,
    Failed,
}

#[derive(Default)]
pub struct Page {
    /// Stays above the rows.
    pub heading: Vec<String>,
    pub rows: Vec<(String, Tone)>,
    /// About the selected row.
    pub detail: Vec<String>,
    /// Whether the detail has the room first.
    pub detail_leads: bool,
    /// Those that only this page has.
    pub keys: &'static str,
}

impl Page {
    fn of_lines(lines: Vec<String>, keys: &'static str) -> Self {
        Self {
            rows: lines.into_iter().map(|line| (line, Tone::Plain)).collect(),
            keys,
            ..Self::default()
        }
    }

    fn of_table(table: &Table, columns: usize, keys: &'static str) -> Self {
        let mut lines = table.lines(columns);
        Self { heading: vec![lines.remove(0)], ..Self::of_lines(lines, keys) }
    }
}

pub fn page(state: &State, columns: usize) -> Page {
    const NARROW: &str = "Enter its traces";
    if let Some(trace) = &state.trace {
        return waterfall(trace, columns);
    }
    let is_sampled = state.overview.requests != state.overview.kept;
    let (view, bar_columns) =
        (&state.view, columns.saturating_sub(if is_sampled { 66 } else { 56 }).min(60));
    let of_groups = |heading, groups: &[Group]| {
        let histogram =
            |group: &Group| tables::histogram(&group.figures, columns / 2).lines(columns);
        let detail = groups.get(state.selected()).map(histogram).unwrap_or_default();
        Page { detail, ..Page::of_table(&tables::groups(heading, groups), columns, NARROW) }
    };
    match state.tab {
        Tab::Findings => findings(state, columns),
        Tab::Operations => of_groups("operation", &view.groups[0]),
        Tab::Breakdown => {
            let mut page = match BREAKDOWNS[state.breakdown] {
                Breakdown::By(by) => of_groups(by.name(), &view.groups[by as usize]),
                Breakdown::Background => {
                    of_groups("work (not filtered)", &state.overview.background)
                }
                Breakdown::Drive => Page {
                    detail: wrap(
                        "The calls of the whole recording, and the time that requests waited for them.",
                        columns,
                    ),
                    ..Page::of_table(&tables::drives(state.drives()), columns, NARROW)
                },
            };
            let choice = |(index, breakdown): (usize, &Breakdown)| {
                let name = match breakdown {
                    Breakdown::By(by) => by.name(),
                    Breakdown::Drive => "drive",
                    Breakdown::Background => "background",
                };
                if index == state.breakdown { format!("[{name}]") } else { format!(" {name} ") }
            };
            page.heading.insert(0, BREAKDOWNS.iter().enumerate().map(choice).collect());
            Page { keys: "←→ by  Enter traces", ..page }
        }
        Tab::Timeline => {
            Page::of_table(&tables::timeline(&view.timeline, bar_columns), columns, NARROW)
        }
        Tab::Slowest => {
            let mut page =
                Page::of_table(&tables::slowest(&view.slowest), columns, "Enter waterfall");
            let entries = page.rows.iter_mut().zip(&view.slowest);
            entries
                .filter(|(_, entry)| entry.failed)
                .for_each(|((_, tone), _)| *tone = Tone::Failed);
            let detail = view.slowest.get(state.selected()).map(|entry| {
                [wrap(&format!("trace {}", entry.trace_id), columns), wrap(&entry.object, columns)]
                    .concat()
            });
            Page {
                detail: detail
                    .unwrap_or_else(|| vec!["Nothing matches. Esc widens the search.".into()]),
                ..page
            }
        }
        Tab::Changes => Page::of_lines(
            state.overview.changes.iter().flat_map(|it| report::changes(it, columns)).collect(),
            "",
        ),
    }
}

fn findings(state: &State, columns: usize) -> Page {
    let overview = state.overview;
    let about = [vec![String::new()], report::recording(overview, columns)].concat();
    let Some(finding) = overview.findings.get(state.selected()).or(overview.findings.last()) else {
        let lines = [
            wrap(&overview.verdict, columns),
            report::time_spent(&overview.time_spent, columns),
            about,
        ];
        return Page::of_lines(lines.concat(), "");
    };
    let rows = overview.findings.iter().map(|it| {
        let lost =
            Some(it.evidence.time_lost_ns).filter(|time| *time > 0).map_or("-".into(), duration);
        [it.cause.name().into(), it.severity.name().into(), it.subject.clone(), lost]
    });
    Page {
        detail: [wrap(&finding.sentence, columns), report::evidence(finding, columns), about]
            .concat(),
        detail_leads: true,
        ..Page::of_table(
            &Table::new(["cause", "severity", "where", ">time lost"], rows),
            columns,
            "Enter example",
        )
    }
}

fn waterfall(trace: &OpenTrace, columns: usize) -> Page {
    let rows = trace.rows();
    let attributes = rows.get(trace.cursor.selected).into_iter().flat_map(|row| &row.attributes);
    let detail =
        attributes.flat_map(|(name, value)| wrap(&format!("{name}: {value}"), columns)).collect();
    if trace.attributes.is_some() {
        return Page::of_lines(detail, "");
    }
    let line = |row: &&crate::present::waterfall::Row| match (row.failed, row.is_critical) {
        (true, _) => (row.line(columns), Tone::Failed),
        (_, true) => (row.line(columns), Tone::Critical),
        _ => (row.line(columns), Tone::Plain),
    };
    Page {
        heading: vec![format!("trace {}   * critical path   ! failed", trace.waterfall.trace_id)],
        rows: rows.iter().map(line).collect(),
        detail,
        detail_leads: false,
        keys: if trace.only_critical { "Enter attrs  c all" } else { "Enter attrs  c path" },
    }
}
