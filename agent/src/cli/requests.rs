//! `requests`: lists the history's rows.

use std::io::{self, BufWriter, Write, stdout};

use anyhow::{Context, Result};
use borehole_analysis::{analyze::filter::Filter, present::tables};
use borehole_model::{
    humanize::moment,
    request_row::{RequestRow, TEXT_COLUMNS},
    text::{self, Escaped},
};
use serde::Serialize;

use super::{source::SourceFlags, window::WindowFlags};
use crate::{config::ConfigError, query::MAX_LIMIT};

const TABLE_ROWS: usize = 100;
const MIN_COLUMNS: usize = 150;

#[derive(clap::Args)]
#[group(id = "requests")]
pub struct Arguments {
    /// Words, and operation: bucket: user: tenant: client: node: status:403 status:5xx min:500ms is:error
    #[arg(value_name = "TERM")]
    search: Vec<String>,
    #[command(flatten)]
    window: WindowFlags,
    /// List only this many of the latest [default: 100 in a table, and all with --json or --csv]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=MAX_LIMIT as i64))]
    limit: Option<u32>,
    /// Print a JSON object on each line
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV, with a heading
    #[arg(long)]
    csv: bool,
    #[command(flatten)]
    source: SourceFlags,
}

/// A row, as JSON has it.
#[derive(Serialize)]
pub struct TimedRow<'a> {
    time: String,
    #[serde(flatten)]
    row: &'a RequestRow<'a>,
}

impl<'a> From<&'a RequestRow<'a>> for TimedRow<'a> {
    fn from(row: &'a RequestRow<'a>) -> Self {
        Self { time: moment(row.start_unix_ns), row }
    }
}

pub fn run(Arguments { search, window, limit, json, csv, source }: Arguments) -> Result<()> {
    let search = search.join(" ");
    Filter::for_rows(&search).map_err(|fix| ConfigError(format!("invalid search: {fix}")))?;
    let (window, source) = (window.resolve(None)?, source.open()?);
    let limit = limit.map(|limit| limit as usize).or((!json && !csv).then_some(TABLE_ROWS));
    let mut rows: Box<dyn Iterator<Item = RequestRow>> = match limit {
        Some(limit) => Box::new(source.latest_rows(&search, window, limit)?.into_iter()),
        None => Box::new(source.rows(&search, window)?),
    };
    let mut out = BufWriter::new(stdout().lock());
    let written = if json {
        rows.try_for_each(|row| {
            writeln!(out, "{}", text::escape_json(&serde_json::to_string(&TimedRow::from(&row))?))
        })
    } else if csv {
        write_csv(&mut out, rows)
    } else {
        let rows: Vec<_> = rows.collect();
        match rows.len() {
            0 => log::info!("no request in the history matches; {}", source.reach()),
            count if Some(count) == limit => {
                log::info!("these are the latest {count}; --limit or --csv gives more")
            }
            _ => {}
        }
        let columns = rustix::termios::tcgetwinsize(stdout())
            .map_or(4096, |it| usize::from(it.ws_col).max(MIN_COLUMNS));
        tables::requests(&rows).lines(columns).iter().try_for_each(|line| writeln!(out, "{line}"))
    };
    match written.and_then(|()| out.flush()) {
        // A closed pipe is the reader's business.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    format!("{}{}", if is_formula { "'" } else { "" }, Escaped(cell))
}

fn write_csv<'a>(out: impl Write, rows: impl Iterator<Item = RequestRow<'a>>) -> io::Result<()> {
    const FIGURES: [&str; 6] =
        ["time", "duration_ns", "status", "failed", "request_bytes", "response_bytes"];
    let (mut writer, cause) =
        (csv::Writer::from_writer(out), |error: csv::Error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        });
    writer.write_record(FIGURES.iter().chain(TEXT_COLUMNS)).map_err(cause)?;
    for row in rows {
        let figures = [
            moment(row.start_unix_ns),
            row.duration_ns.to_string(),
            row.status.to_string(),
            row.failed.to_string(),
            row.request_bytes.to_string(),
            row.response_bytes.to_string(),
        ];
        writer.write_record(figures.into_iter().chain(row.texts().map(as_text))).map_err(cause)?;
    }
    writer.flush()
}
