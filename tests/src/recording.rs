//! A recording on disk: made by `borehole record`, and read without Borehole's help or with it.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    agent::{self, Agent},
    backends::collector,
    process::output,
    spans::Spans,
};

pub const PRODUCTION_SAMPLING: &str = "--sample-rate 0.01 --keep-slow 500ms --keep-errors";

pub struct Recording {
    pub path: PathBuf,
    pub dir: TempDir,
}

impl Recording {
    /// A name that no file has yet.
    pub fn reserve() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        Ok(Self { path: dir.path().join("recording.jsonl.gz"), dir })
    }

    /// Records a process while `traffic` runs.
    pub fn of(pid: u32, arguments: &str, traffic: impl FnOnce() -> Result<()>) -> Result<Self> {
        let recording = Self::reserve()?;
        recording.start(pid, arguments)?.stop_after(traffic)?;
        Ok(recording)
    }

    /// Records at rate 1 and in the production shape at once. `trace` starts an agent with its arguments.
    pub fn at_both_rates(
        trace: impl Fn(&str) -> Result<Agent>,
        traffic: impl FnOnce() -> Result<()>,
    ) -> Result<[Self; 2]> {
        let [whole, sampled] = [Self::reserve()?, Self::reserve()?];
        let mut first = trace(&format!("record -o {whole}"))?;
        trace(&format!("record -o {sampled} {PRODUCTION_SAMPLING}"))?.stop_after(traffic)?;
        first.stop().map(|_| [whole, sampled])
    }

    pub fn start(&self, pid: u32, arguments: &str) -> Result<Agent> {
        Agent::start(&format!("record --pid {pid} -o {self} {arguments}"))
    }

    /// As gzip gives it. That fails unless the file is whole.
    pub fn text(&self) -> Result<String> {
        output(Command::new("gzip").arg("-dc").arg(&self.path))
    }

    pub fn spans(&self) -> Result<Spans> {
        spans_in(&self.text()?)
    }

    /// What `analyze --json` says of it.
    pub fn analyze(&self, arguments: &str) -> Result<Value> {
        let mut command = agent::command(&[], &format!("analyze --json {self} {arguments}"))?;
        Ok(serde_json::from_str(&output(&mut command)?)?)
    }
}

impl std::fmt::Display for Recording {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.display().fmt(out)
    }
}

/// Reads OTLP/JSON lines with OpenTelemetry's own types.
pub fn spans_in(lines: &str) -> Result<Spans> {
    let requests = lines.lines().map(serde_json::from_str::<ExportTraceServiceRequest>);
    let requests = requests.collect::<Result<Vec<_>, _>>()?;
    Ok(Spans::new(requests.into_iter().flat_map(collector::spans_of).collect()))
}

/// Of a recording that was printed among other text.
pub fn spans_on_console(console: &str) -> Result<Spans> {
    let lines: Vec<_> = console.lines().filter(|line| line.starts_with('{')).collect();
    spans_in(&lines.join("\n"))
}
