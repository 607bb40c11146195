//! Finds the history that a command is to read, on this node or on every node, and merges the answers.

use std::{
    cell::RefCell,
    io::Cursor,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use borehole_analysis::analyze::{Analysis, load::load_within};
use borehole_history::{Detail, History, HistoryError};
use borehole_model::{
    humanize::{counted, date_time},
    live_finding::LiveFinding,
    request_row::RequestRow,
    time::Window,
};
use borehole_otlp::recording::Lines;
use itertools::Itertools;

use super::{
    cluster::Cluster,
    history_flags::usual_dir,
    run::usual_state,
    scope_flags::{AgentFlags, PeerFlags},
};
use crate::{
    config::ConfigError,
    control::{self, Answer, ControlError, Request},
    peer::Connection,
    query::{Query, Reply},
};

/// A search of a large history can find nothing for a while.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const NO_HISTORY: &str =
    "the agent keeps no history; turn it on with `borehole config set target:history history=on`";

#[derive(Clone, clap::Args)]
pub struct SourceFlags {
    /// Read the history in this directory [default: the running agent's]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["cluster", "control"])]
    pub history_dir: Option<PathBuf>,
    #[command(flatten)]
    pub agents: AgentFlags,
    #[command(flatten)]
    peers: PeerFlags,
}

impl SourceFlags {
    pub fn is_given(&self) -> bool {
        self.history_dir.is_some() || self.agents.cluster || self.agents.control.is_some()
    }

    pub fn open(&self) -> Result<Source> {
        let (peers, socket) = (self.peers.options(), self.agents.socket());
        if self.agents.cluster {
            let cluster = Cluster::find(&peers, &socket)?;
            let missing = (cluster.missing > 0).then(|| {
                format!(
                    "the answer lacks {}, which could not be reached",
                    counted(cluster.missing as u64, "agent")
                )
            });
            return Ok(Source {
                place: Place::Cluster(cluster),
                warnings: Vec::from_iter(missing).into(),
            });
        }
        ensure!(peers.is_empty(), ConfigError("to ask the peers, add --cluster".into()));
        let history = match &self.history_dir {
            Some(dir) => History::open(dir)?,
            None => self.find_history(&socket)?,
        };
        Ok(history.into())
    }

    /// An agent that has stopped has left its history in the usual place.
    fn find_history(&self, socket: &Path) -> Result<History> {
        let usual = || History::open(&usual_dir(&usual_state(self.agents.control.as_deref())));
        match control::ask(socket, &Request::Status) {
            Ok(Answer::Status(status)) => match status.history {
                Some(history) => Ok(History::open(&history.dir)?),
                None => usual().map_err(|_| anyhow!(NO_HISTORY)),
            },
            Ok(_) => bail!("the agent did not send its status"),
            Err(error @ ControlError::Denied(_)) => bail!(error),
            Err(error) => usual().map_err(|other| match other {
                HistoryError::Absent(_) => {
                    anyhow!("there is no history to read: {error}, or give --history-dir DIR")
                }
                other => other.into(),
            }),
        }
    }
}

enum Place {
    Directory(History),
    Cluster(Cluster),
}

pub struct Source {
    place: Place,
    /// What the answers so far lack.
    warnings: RefCell<Vec<String>>,
}

impl From<History> for Source {
    fn from(history: History) -> Self {
        Self { place: Place::Directory(history), warnings: RefCell::default() }
    }
}

type Replies<'a> = Box<dyn Iterator<Item = Reply<'static>> + 'a>;

/// It asks when the first reply is wanted.
fn replies_of<'a>(
    cluster: &'a Cluster,
    (address, agent): &'a (SocketAddr, Connection),
    query: Query,
) -> Replies<'a> {
    let (mut stream, mut has_failed) = (None, false);
    Box::new(std::iter::from_fn(move || {
        let next = async {
            match &mut stream {
                Some(stream) => stream,
                none => none.insert(agent.query(&query).await?),
            }
            .next()
            .await
        };
        let next = (!has_failed).then(|| {
            cluster.runtime.block_on(async { tokio::time::timeout(REPLY_TIMEOUT, next).await })
        })?;
        next.unwrap_or(Err("it does not answer".into())).unwrap_or_else(|problem| {
            has_failed = true;
            Some(Reply::Warning(format!("going on without the agent at {address}: {problem}")))
        })
    }))
}

impl Source {
    pub fn name(&self) -> String {
        match &self.place {
            Place::Directory(history) => history.dir().display().to_string(),
            Place::Cluster(cluster) => {
                format!("the history of {}", counted(cluster.agents.len() as u64, "node"))
            }
        }
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }

    /// Each history's name, and its replies.
    fn ask(&self, query: Query) -> Result<Vec<(String, Replies<'_>)>> {
        let all: Vec<(String, Replies)> = match &self.place {
            Place::Directory(history) => vec![(self.name(), query.answer(history)?)],
            Place::Cluster(cluster) => {
                let named = cluster
                    .agents
                    .iter()
                    .map(|agent| (format!("the history at {}", agent.0), agent));
                named
                    .map(|(name, agent)| (name, replies_of(cluster, agent, query.clone())))
                    .collect()
            }
        };
        let note = |reply: &Reply| {
            if let Reply::Warning(warning) = reply {
                log::warn!("{warning}");
                self.warnings.borrow_mut().push(warning.clone());
            }
        };
        Ok(all
            .into_iter()
            .map(|(name, it)| (name, Box::new(it.inspect(note)) as Replies))
            .collect())
    }

    fn merged_rows(&self, query: Query) -> Result<impl Iterator<Item = RequestRow<'static>>> {
        let rows = |reply| if let Reply::Rows(rows) = reply { rows } else { Vec::new() };
        let each: Vec<_> = self.ask(query)?.into_iter().map(|(_, it)| it.flat_map(rows)).collect();
        Ok(each.into_iter().kmerge_by(|a, b| a.end() < b.end()))
    }

    /// Every wanted row, about in the order of their ends.
    pub fn rows(
        &self,
        search: &str,
        window: Window,
    ) -> Result<impl Iterator<Item = RequestRow<'static>>> {
        self.merged_rows(Query::Rows { search: search.into(), window, limit: None })
    }

    /// The latest `limit` of them, in order.
    pub fn latest_rows(
        &self,
        search: &str,
        window: Window,
        limit: usize,
    ) -> Result<Vec<RequestRow<'static>>> {
        let rows =
            self.merged_rows(Query::Rows { search: search.into(), window, limit: Some(limit) })?;
        Ok(rows.tail(limit).collect())
    }

    pub fn rows_with_id(&self, id: &str) -> Result<Vec<RequestRow<'static>>> {
        Ok(self.merged_rows(Query::RowsWithId(id.into()))?.collect())
    }

    pub fn window_of_trace(&self, id: &str) -> Result<Option<Window>> {
        let mut replies =
            self.ask(Query::WindowOfTrace(id.into()))?.into_iter().flat_map(|it| it.1);
        Ok(replies
            .find_map(|reply| if let Reply::Window(window) = reply { Some(window) } else { None }))
    }

    /// The live findings of this window, the latest first. Every node has each of them.
    pub fn findings(&self, window: Window) -> Result<Vec<LiveFinding>> {
        let replies = self.ask(Query::Findings(window))?.into_iter().flat_map(|it| it.1);
        let all = replies
            .flat_map(|reply| if let Reply::Findings(all) = reply { all } else { Vec::new() });
        let latest_first = all
            .sorted_by_key(|it| std::cmp::Reverse((it.start_unix_ns, it.resolved, it.end_unix_ns)));
        Ok(latest_first.unique_by(|it| (it.start_unix_ns, it.key())).collect())
    }

    pub fn analyze(&self, window: Window, detail: Detail) -> Result<Analysis> {
        let files = self.ask(Query::Recordings { window, detail })?.into_iter().flat_map(
            |(name, replies)| {
                replies.filter_map(move |reply| match reply {
                    Reply::Recording(bytes) => Lines::new(name.as_ref(), Cursor::new(bytes)).ok(),
                    _ => None,
                })
            },
        );
        Ok(Analysis::new(load_within(files, window)?))
    }

    /// For an error: how far back it goes.
    pub fn reach(&self) -> String {
        match &self.place {
            Place::Directory(history) => match history.oldest() {
                Ok(Some(oldest)) => format!("it goes back to {}", date_time(oldest)),
                _ => "it is still empty".into(),
            },
            Place::Cluster(_) => "`borehole status --cluster` says how far back it goes".into(),
        }
    }
}
