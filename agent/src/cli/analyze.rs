//! `analyze`: reads recordings and shows what they hold.

use std::{
    io::{IsTerminal, Read, Write, stdin, stdout},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use borehole_analysis::{
    analyze::{Analysis, compare, load::load},
    present::{html, report, ui},
};
use borehole_model::text;

use super::{arguments::Analyze, output_file::OutputFile, progress::Progress, reading::Inputs};
use crate::{config::ConfigError, signals};

pub fn run(Analyze { files, against, report, json, html }: Analyze) -> Result<()> {
    let page = html.as_deref().map(page_file).transpose()?;
    let inputs = Inputs::open(&files)?;
    // Summed up and dropped first, so that only one recording is in memory at a time.
    let before = other(&against)?.map(|analysis| compare::Before::of(&analysis));
    let analysis = open(inputs)?;
    let mut overview = analysis.overview();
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
    (!files.is_empty()).then(|| open(Inputs::open(files)?)).transpose()
}

fn open(inputs: Inputs) -> Result<Analysis> {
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
        load(inputs.files).map(Analysis::new)
    })?;
    analysis
        .files
        .iter()
        .filter_map(|file| file.damage.as_ref())
        .for_each(|damage| log::warn!("{damage}"));
    Ok(analysis)
}
