//! `analyze`: reads the history or recordings, and shows what they hold.

use std::{
    io::{IsTerminal, Read, Write, stdin, stdout},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use borehole_analysis::{
    analyze::{Analysis, compare, load::load_within},
    present::{html, report, ui},
};
use borehole_history::{Detail, History, HistoryError};
use borehole_model::{
    humanize::date_time,
    text,
    time::{MINUTE, Window},
};

use super::{
    output_file::OutputFile,
    progress::Progress,
    reading::Inputs,
    source::{Source, SourceFlags},
    window::WindowFlags,
};
use crate::{
    config::{ConfigError, read_tenants},
    signals,
};

/// How much of the history is read without `--since`.
pub const USUAL_LENGTH: u64 = 15 * MINUTE;

#[derive(clap::Args)]
#[group(id = "analyze")]
pub struct Arguments {
    /// Say what has changed since this recording (repeatable)
    #[arg(long, value_name = "FILE")]
    against: Vec<PathBuf>,
    /// Print a report; the default when not in a terminal
    #[arg(long, conflicts_with = "json")]
    report: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one self-contained web page
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    #[command(flatten)]
    window: WindowFlags,
    #[command(flatten)]
    input: InputFlags,
}

/// What is to be analysed.
#[derive(clap::Args)]
pub struct InputFlags {
    /// Recordings, OTLP/JSON files of other producers, or directories of them [default: the last 15 minutes of the history]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Name the tenant of each access key, from this TOML file
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
}

impl InputFlags {
    /// Nothing if it is files. A history's directory can be given in place of them.
    pub fn history(&self) -> Result<Option<Source>> {
        const BOTH: &str =
            "give files, or a history with --history-dir, --control or --cluster, but not both";
        ensure!(self.files.is_empty() || !self.source.is_given(), ConfigError(BOTH.into()));
        match &self.files[..] {
            [] => self.source.open().map(Some),
            [dir] if dir.is_dir() => match History::open(dir) {
                Err(HistoryError::Absent(_)) => Ok(None),
                opened => Ok(Some(opened?.into())),
            },
            _ => Ok(None),
        }
    }

    pub fn file_names(&self) -> String {
        self.files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(", ")
    }

    /// What is named is read whole, unless a time is given.
    pub fn usual_length(&self) -> Option<u64> {
        self.files.is_empty().then_some(USUAL_LENGTH)
    }

    pub fn analyze(
        &self,
        history: Option<&Source>,
        window: Window,
        detail: Detail,
    ) -> Result<Analysis> {
        let tenants = self.tenants.as_deref().map(read_tenants).transpose()?;
        let mut analysis = match history {
            Some(history) => history.analyze(window, detail)?,
            None => open(Inputs::open(&self.files)?, window)?,
        };
        analysis.tenants.0.extend(tenants.into_iter().flat_map(|tenants| tenants.0));
        Ok(analysis)
    }
}

pub fn run(Arguments { against, report, json, html, window, input }: Arguments) -> Result<()> {
    let page = html.as_deref().map(page_file).transpose()?;
    let (window, history) = (window.resolve(input.usual_length())?, input.history()?);
    // A wrong name is found before any work is done.
    history.is_none().then(|| Inputs::check(&input.files)).transpose()?;
    // Summed up and dropped first, so that only one recording is in memory at a time.
    let before = other(&against)?.map(|analysis| compare::Before::of(&analysis));
    let analysis = input.analyze(history.as_ref(), window, Detail::AllTraces)?;
    if analysis.is_empty() && (history.is_some() || window != Window::ALL) {
        let until =
            if window.until == Window::ALL.until { "now".into() } else { date_time(window.until) };
        let fix = history
            .map_or("leave out --since and --until to see what the files cover".into(), |it| {
                it.reach()
            });
        bail!("nothing was recorded from {} to {until}; {fix}", date_time(window.since));
    }
    let mut overview = analysis.overview();
    overview.warnings.extend(history.iter().flat_map(Source::take_warnings));
    before.inspect(|before| compare::compare(before, &analysis, &mut overview));

    let is_interactive = stdin().is_terminal()
        && stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let has_page = page.is_some();
    if let Some(mut page) = page {
        let written = page.file.write_all(html::render(&analysis, &overview).as_bytes());
        written.map_err(|error| {
            anyhow!("cannot write {:?}: {error}; give another place", page.path)
        })?;
        page.keep()?;
        log::info!("wrote {:?}", page.path);
    }
    match (json, report) {
        (true, _) => print(&(text::escape_json(&serde_json::to_string_pretty(&overview)?) + "\n")),
        (_, false) if has_page => Ok(()),
        (_, false) if is_interactive => {
            let stop = signals::flag(&[signals::SIGINT, signals::SIGTERM])?;
            ui::run(&analysis, &overview, &stop).context("cannot use this terminal; try --report")
        }
        _ => print(&report::render(&analysis, &overview)),
    }
}

/// A closed pipe is the reader's business, not an error.
pub fn print(text: &str) -> Result<()> {
    match stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

/// Only an earlier page is replaced: `--html` before a list of recordings would cost the first.
fn page_file(path: &Path) -> Result<OutputFile> {
    let mut start = Vec::new();
    if path.is_file() {
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(html::START.len() as u64).read_to_end(&mut start));
        if read.is_err() || !(start.is_empty() || start == html::START.as_bytes()) {
            let message =
                format!("{path:?} exists and is not a page from --html; give another name");
            return Err(ConfigError(message).into());
        }
    }
    OutputFile::create(path, true)
}

fn other(files: &[PathBuf]) -> Result<Option<Analysis>> {
    (!files.is_empty()).then(|| open(Inputs::open(files)?, Window::ALL)).transpose()
}

fn open(inputs: Inputs, window: Window) -> Result<Analysis> {
    let (share, mut progress) = (inputs.share_read(), Progress::new());
    let (done, finished) = std::sync::mpsc::channel::<()>();
    let analysis = std::thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(Duration::from_millis(100))
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                progress.show(|| format!("reading: {}", share()));
            }
        });
        let _done = done;
        load_within(inputs.files, window).map(Analysis::new)
    })?;
    analysis
        .files
        .iter()
        .filter_map(|file| file.damage.as_ref())
        .for_each(|damage| log::warn!("{damage}"));
    Ok(analysis)
}
