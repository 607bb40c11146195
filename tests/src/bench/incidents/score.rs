//! Compares what `analyze` says of an incident's recordings with what was done to the server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::Deserialize;

use super::{Expected, Shape, run::BEFORE};
use crate::{agent, process::output};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Right,
    /// A warning or worse names something else.
    Wrong,
    Missing,
}

pub struct Outcome {
    pub verdict: Verdict,
    /// The first findings, or else the report's verdict.
    pub said: String,
}

#[derive(Deserialize)]
struct Report {
    findings: Vec<Finding>,
    verdict: String,
}

#[derive(Deserialize)]
struct Finding {
    cause: String,
    severity: String,
    subject: String,
    sentence: String,
}

impl Expected {
    fn is_named_by(&self, finding: &Finding) -> bool {
        let has = |name: &String| finding.subject.contains(name) || finding.sentence.contains(name);
        // Only a client that harms nobody else is rightly no more than information.
        let is_grave_enough = (finding.severity == "info") == (finding.cause == "slow-client");
        self.causes.contains(&finding.cause) && self.names.iter().all(has) && is_grave_enough
    }
}

fn files_in(dir: &Path, start: &str) -> Result<Vec<PathBuf>> {
    let all = fs::read_dir(dir)?.flatten();
    let chosen = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    Ok(chosen.map(|entry| entry.path()).collect())
}

pub fn judge(dir: &Path, shape: Shape, expected: &[Expected]) -> Result<Outcome> {
    let mut command = agent::command(&[], "analyze --json")?;
    command.args(files_in(dir, shape.name())?);
    for before in files_in(dir, &format!("{BEFORE}{}", shape.name()))? {
        command.arg("--against").arg(before);
    }
    let Report { findings, verdict: summary } = serde_json::from_str(&output(&mut command)?)?;
    let first = &findings[..findings.len().min(expected.len().max(1))];
    let is_false = |finding: &Finding| {
        finding.severity != "info" && !expected.iter().any(|it| it.is_named_by(finding))
    };
    let verdict = match () {
        _ if first.iter().any(is_false) => Verdict::Wrong,
        _ if expected.iter().all(|it| first.iter().any(|found| it.is_named_by(found))) => {
            Verdict::Right
        }
        _ => Verdict::Missing,
    };
    let line = |it: &Finding| format!("{} {}: {}", it.severity, it.cause, it.sentence);
    let lines: Vec<_> = findings.iter().map(line).collect();
    Ok(Outcome { verdict, said: if lines.is_empty() { summary } else { lines.join("\n") } })
}
