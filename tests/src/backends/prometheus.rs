//! A real Prometheus that scrapes agents, and evaluates the shipped rules.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    process::{Running, free_port, wait_for},
    tools, workspace,
};

pub struct Prometheus {
    url: String,
    _process: Running,
    _dir: TempDir,
}

impl Prometheus {
    /// Returns once it has taken a page.
    pub fn scraping(target: &str) -> Result<Self> {
        Self::start(&[target.into()], &[])
    }

    pub fn start(targets: &[String], alertmanagers: &[&str]) -> Result<Self> {
        let (dir, address) = (tempfile::tempdir()?, format!("127.0.0.1:{}", free_port()?));
        let settings = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "scrape_configs": [{ "job_name": "borehole", "static_configs": [{ "targets": targets }] }],
            "rule_files": [workspace().join("deploy/prometheus-rules.yaml")],
            "alerting": { "alertmanagers": [{ "static_configs": [{ "targets": alertmanagers }] }] },
        });
        fs::write(dir.path().join("prometheus.yml"), settings.to_string())?;
        let flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--enable-feature=exemplar-storage",
            "--web.listen-address",
            &address,
        ];
        let mut command = Command::new(tools::prometheus()?);
        let mut process = Running::start(command.args(flags).current_dir(&dir))?;
        process.wait_until("Prometheus was ready", |it| it.stderr().contains("Server is ready"))?;
        let it = Self { url: format!("http://{address}"), _process: process, _dir: dir };
        it.await_sum("up", targets.len() as f64).map(|()| it)
    }

    /// The data of a call to its API, such as `query` or `query_exemplars`.
    pub fn ask(&self, call: &str, query: &str) -> Result<Value> {
        let mut answer =
            ureq::get(format!("{}/api/v1/{call}", self.url)).query("query", query).call()?;
        let mut answer: Value = serde_json::from_str(&answer.body_mut().read_to_string()?)?;
        ensure!(answer["status"] == "success", "{query}: {answer}");
        Ok(answer["data"].take())
    }

    /// Nothing if no series matches.
    pub fn sum(&self, query: &str) -> Result<Option<f64>> {
        let data = self.ask("query", &format!("sum({query})"))?;
        Ok(data["result"][0]["value"][1].as_str().map(str::parse).transpose()?)
    }

    /// Waits until the sum has reached `expected`, and fails if it is then more.
    pub fn await_sum(&self, query: &str, expected: f64) -> Result<()> {
        let sum = wait_for(query, || Ok(self.sum(query)?.filter(|sum| *sum >= expected)))?;
        ensure!(sum == expected, "{query} is {sum}, not {expected}");
        Ok(())
    }
}
