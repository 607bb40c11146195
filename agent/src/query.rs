//! What can be asked of one node's history, and how that is answered. A command asks a directory
//! and a peer alike, so the filtering always happens where the data is.

use std::time::Duration;

use borehole_analysis::analyze::filter::Filter;
use borehole_history::{Detail, History, HistoryError, Rows};
use borehole_model::{live_finding::LiveFinding, request_row::RequestRow, time::Window};
use borehole_probe::clock::wall_clock;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

const ROWS_PER_REPLY: usize = 1024;
/// They are sorted in memory.
pub const MAX_LIMIT: usize = 100_000;
/// Of the requests that share one trace id.
const MAX_ROWS_WITH_ID: usize = 100;
const GZIP: u8 = 0x1f;

#[derive(Clone, Serialize, Deserialize)]
pub enum Query {
    /// With a `limit`, only that many of the latest.
    Rows {
        search: String,
        window: Window,
        limit: Option<usize>,
    },
    RowsWithId(String),
    WindowOfTrace(String),
    Recordings {
        window: Window,
        detail: Detail,
    },
    Findings(Window),
    /// These two are asked by the other agents, and answered from memory.
    OpenFindings,
    Recent {
        length: Duration,
        max_bytes: usize,
    },
}

/// An open finding, as one agent tells another. It has an age, since their clocks can differ.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenFinding {
    pub finding: LiveFinding,
    pub unseen_for: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Reply<'a> {
    #[serde(borrow)]
    Rows(Vec<RequestRow<'a>>),
    Window(Window),
    Findings(Vec<LiveFinding>),
    OpenFindings(Vec<OpenFinding>),
    /// Something is missing from the answer.
    Warning(String),
    /// It is sent as it is, and every other reply as JSON.
    #[serde(skip)]
    Recording(Vec<u8>),
}

impl Reply<'_> {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Recording(gzip) => gzip,
            other => serde_json::to_vec(&other).expect("its maps have keys of text"),
        }
    }

    pub fn decode(bytes: Vec<u8>) -> Option<Reply<'static>> {
        if bytes.first() == Some(&GZIP) {
            return Some(Reply::Recording(bytes));
        }
        Some(match serde_json::from_slice(&bytes).ok()? {
            Reply::Rows(rows) => {
                Reply::Rows(rows.into_iter().map(RequestRow::into_owned).collect())
            }
            Reply::Window(window) => Reply::Window(window),
            Reply::Findings(findings) => Reply::Findings(findings),
            Reply::OpenFindings(findings) => Reply::OpenFindings(findings),
            Reply::Warning(text) => Reply::Warning(text),
            Reply::Recording(gzip) => Reply::Recording(gzip),
        })
    }
}

pub type Replies = Box<dyn Iterator<Item = Reply<'static>>>;

fn warning(error: HistoryError) -> Reply<'static> {
    Reply::Warning(error.to_string())
}

fn batched(rows: Rows) -> Replies {
    let batches = rows.batching(|rows| {
        let (found, errors): (Vec<_>, Vec<_>) = rows.take(ROWS_PER_REPLY).partition_result();
        let is_any = !(found.is_empty() && errors.is_empty());
        is_any.then(|| errors.into_iter().map(warning).chain([Reply::Rows(found)]))
    });
    Box::new(batches.flatten())
}

impl Query {
    pub fn reads_disk(&self) -> bool {
        !matches!(self, Self::OpenFindings | Self::Recent { .. })
    }

    /// The files are read as the replies are taken.
    pub fn answer(self, history: &History) -> anyhow::Result<Replies> {
        Ok(match self {
            Self::Rows { search, window, limit } => {
                let filter = Filter::for_rows(&search).map_err(anyhow::Error::msg)?;
                let limit = limit.map(|limit| limit.clamp(1, MAX_LIMIT));
                batched(history.rows(window, limit, move |row| filter.matches(row))?)
            }
            Self::RowsWithId(id) => {
                batched(Box::new(history.rows_with_id(&id)?.take(MAX_ROWS_WITH_ID)))
            }
            Self::WindowOfTrace(id) => {
                Box::new(history.window_of_trace(&id)?.map(Reply::Window).into_iter())
            }
            Self::Recordings { window, detail } => {
                let recordings = history.recordings(window, detail, wall_clock())?;
                Box::new(recordings.map(|it| it.map_or_else(warning, Reply::Recording)))
            }
            Self::Findings(window) => {
                Box::new([Reply::Findings(history.findings(window)?)].into_iter())
            }
            Self::OpenFindings | Self::Recent { .. } => Box::new(std::iter::empty()),
        })
    }
}
