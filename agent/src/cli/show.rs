//! `show`: one request from the history.

use anyhow::{Result, anyhow, ensure};
use borehole_analysis::{
    analyze::findings::{self, Finding},
    present::{report, table::wrap, tables, waterfall::Waterfall},
};
use borehole_history::Detail;
use borehole_model::{
    humanize::{date_time, period},
    live_finding::LiveFinding,
    request_row::RequestRow,
    text::{self, Escaped},
    time::{SECOND, Window},
};
use itertools::Itertools;
use serde_json::json;

use super::{
    analyze::print,
    requests::TimedRow,
    source::{Source, SourceFlags},
};
use crate::config::ConfigError;

const COLUMNS: usize = 110;
const MAX_SPANS: usize = 60;
const MAX_ID_LENGTH: usize = 256;
/// This much before and after a request is diagnosed with it.
const CONTEXT: u64 = 30 * SECOND;

#[derive(clap::Args)]
#[group(id = "show")]
pub struct Arguments {
    /// An x-amz-request-id, or a trace id
    id: String,
    /// Show every span, and unfold the totals
    #[arg(long, conflicts_with = "json")]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceFlags,
}

/// All that the history has of one id.
#[derive(Default)]
pub struct Found {
    /// A caller's trace can hold several requests, and background work has none.
    pub rows: Vec<RequestRow<'static>>,
    pub waterfall: Option<Waterfall>,
    pub findings: Vec<Finding>,
    /// Those that the agents had open, and that the diagnosis of what is left has not found again.
    pub live_findings: Vec<LiveFinding>,
}

/// People paste an id with its header's name, with the mark that `requests` gives it, or in another case.
fn spellings(typed: &str) -> Vec<String> {
    let typed = text::unquote(typed).trim_end_matches(['*', ',', '.', ' ']);
    let id = text::unquote(typed.rsplit([':', ' ', '=']).next().unwrap_or(typed));
    let mut all = vec![id.to_owned(), id.to_uppercase(), id.to_lowercase(), typed.to_owned()];
    all.retain(|it| !it.is_empty());
    all.into_iter().unique().collect()
}

pub fn find(source: &Source, typed: &str) -> Result<Option<Found>> {
    let (spellings, mut rows) = (spellings(typed), Vec::new());
    for id in &spellings {
        rows = if rows.is_empty() { source.rows_with_id(id)? } else { rows };
    }
    let is_trace_id = |id: &&String| {
        id.len() == 32 && id.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    let (trace_id, window) = match (rows.first(), spellings.iter().find(is_trace_id)) {
        (Some(row), _) => {
            (row.trace_id.to_string(), Window { since: row.start_unix_ns, until: row.end() })
        }
        (None, Some(id)) if let Some(window) = source.window_of_trace(id)? => (id.clone(), window),
        _ => return Ok(None),
    };
    let analysis = source.analyze(window.widened(CONTEXT), Detail::AllTraces)?;
    let waterfall = Waterfall::of_trace(&analysis, &trace_id);
    let own = waterfall
        .as_ref()
        .filter(|_| rows.is_empty())
        .map_or(window, |it| it.window)
        .widened(SECOND);
    let mut findings = findings::diagnose(&analysis).findings;
    findings.retain(|finding| own.overlaps([finding.start_unix_ns, finding.end_unix_ns]));
    let mut live_findings = source.findings(own)?;
    live_findings.retain(|live| findings.iter().all(|it| it.cause.name() != live.cause));
    Ok(Some(Found { rows, waterfall, findings, live_findings }))
}

impl Found {
    /// Why there is no waterfall.
    pub fn lack_of_trace(&self) -> &'static str {
        match self.rows.iter().any(|row| !row.trace_id.is_empty()) {
            true => "Its trace was kept, and is no longer in the history.",
            false => {
                "Its trace was not kept. The history keeps a sample, and the slow and failed requests."
            }
        }
    }

    fn lines(&self, shows_all: bool) -> Vec<String> {
        let mut lines = Vec::new();
        for row in &self.rows {
            let facts = tables::request_facts(row).into_iter();
            lines.extend(
                facts
                    .map(|(name, value)| format!("{name:<12}{}", Escaped(&value)))
                    .chain([String::new()]),
            );
        }
        match &self.waterfall {
            Some(waterfall) if shows_all => lines.extend(
                waterfall.rows.iter().chain(&waterfall.totals).map(|row| row.line(COLUMNS)),
            ),
            Some(waterfall) => {
                lines.extend(waterfall.lines(MAX_SPANS, COLUMNS));
                let more = waterfall.rows.len().saturating_sub(MAX_SPANS) + waterfall.totals.len();
                lines.extend((more > 0).then(|| {
                    format!("  * marks the critical path. --all shows {more} more spans.")
                }));
            }
            None => lines.push(self.lack_of_trace().into()),
        }
        for finding in &self.findings {
            lines.extend([String::new(), format!("At that time: {}", report::title(finding))]);
            lines.extend(wrap(&format!("{} {}", finding.sentence, finding.next_step), COLUMNS));
        }
        for LiveFinding { cause, severity, summary, start_unix_ns, end_unix_ns, .. } in
            &self.live_findings
        {
            let (start, length) =
                (date_time(*start_unix_ns), period(end_unix_ns.saturating_sub(*start_unix_ns)));
            let title = format!("At that time: {cause} ({severity}), from {start} for {length}");
            lines.extend(
                [String::new(), Escaped(&title).to_string()]
                    .into_iter()
                    .chain(wrap(summary, COLUMNS)),
            );
        }
        if self.findings.is_empty() && self.live_findings.is_empty() {
            lines.extend([String::new(), "There was no finding at that time.".into()]);
        }
        lines
    }
}

pub fn run(Arguments { id, all, json, source: flags }: Arguments) -> Result<()> {
    let is_sane = id.len() <= MAX_ID_LENGTH && !spellings(&id).is_empty();
    ensure!(
        is_sane,
        ConfigError("give an x-amz-request-id, such as 1886A3C2F04D7B19, or a trace id".into())
    );
    let source = flags.open()?;
    let found = find(&source, &id)?.ok_or_else(|| {
        let elsewhere =
            if flags.agents.cluster { "" } else { ", and --cluster asks the other nodes too" };
        anyhow!("no request in the history has the id {id:?}; {}{elsewhere}", source.reach())
    })?;
    if !json {
        return print(&(found.lines(all).join("\n") + "\n"));
    }
    let Found { rows, waterfall, findings, live_findings } = &found;
    let rows: Vec<_> = rows.iter().map(TimedRow::from).collect();
    let all = json!({ "requests": rows, "trace": waterfall, "findings": findings, "live_findings": live_findings });
    print(&(text::escape_json(&serde_json::to_string_pretty(&all)?) + "\n"))
}
