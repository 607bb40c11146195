//! A long-lived `borehole run`, with a control socket of its own.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    agent::{self, Agent},
    process::{Running, output, wait_for},
};

pub struct Service {
    pub agent: Agent,
    /// Its working directory, which holds its socket.
    pub dir: TempDir,
    command: Command,
}

impl Service {
    /// Returns once it answers.
    pub fn start(dir: TempDir, arguments: &str, environment: &[(&str, &str)]) -> Result<Self> {
        Self::start_in(&[], dir, arguments, environment)
    }

    pub fn start_in(
        wrapper: &[String],
        dir: TempDir,
        arguments: &str,
        environment: &[(&str, &str)],
    ) -> Result<Self> {
        let mut command = agent::command(wrapper, &format!("run --control control {arguments}"))?;
        command.current_dir(&dir).envs(environment.iter().copied());
        let mut service = Self { agent: Agent(Running::start(&mut command)?), dir, command };
        service.await_answer()?;
        Ok(service)
    }

    /// Kills it, and starts it as before.
    pub fn crash_and_restart(&mut self) -> Result<()> {
        self.agent.0.signal(crate::process::Signal::KILL)?;
        self.agent.0.wait()?;
        self.agent = Agent(Running::start(&mut self.command)?);
        self.await_answer()
    }

    fn await_answer(&mut self) -> Result<()> {
        let mut status = self.client("status")?;
        self.agent.0.wait_until("it answered", |_| output(&mut status).is_ok())
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("control")
    }

    pub fn history_dir(&self) -> PathBuf {
        self.dir.path().join("history")
    }

    /// The rows that `requests --json` gives with these arguments.
    pub fn rows(&self, arguments: &str) -> Result<Vec<Value>> {
        self.ask(&format!("requests --json {arguments}"))?
            .lines()
            .map(|it| Ok(serde_json::from_str(it)?))
            .collect()
    }

    /// Waits until the history has at least `count` such rows.
    pub fn await_rows(&self, arguments: &str, count: usize) -> Result<Vec<Value>> {
        wait_for(arguments, || Ok(Some(self.rows(arguments)?).filter(|rows| rows.len() >= count)))
    }

    pub fn ask_json(&self, arguments: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.ask(&format!("{arguments} --json"))?)?)
    }

    /// A command that asks it, such as `status`.
    pub fn client(&self, arguments: &str) -> Result<Command> {
        let mut command = agent::command(&[], arguments)?;
        command.arg("--control").arg(self.socket());
        Ok(command)
    }

    pub fn ask(&self, arguments: &str) -> Result<String> {
        output(&mut self.client(arguments)?)
    }

    pub fn status(&self) -> Result<Value> {
        self.ask_json("status")
    }

    /// Waits until its status says that the servers are so busy that it samples in slots.
    pub fn await_slots(&self) -> Result<()> {
        wait_for("slots", || Ok((self.status()?["deep_tier"]["uses_slots"] == true).then_some(())))
    }

    /// A setting's value and its source.
    pub fn setting(&self, scope_and_key: &str) -> Result<[String; 2]> {
        let shown: Value =
            serde_json::from_str(&self.ask(&format!("config get --json {scope_and_key}"))?)?;
        Ok(["value", "source"].map(|field| shown[0][field].as_str().unwrap_or_default().into()))
    }
}

/// The sum of the series on a metrics port whose lines start with `name` and contain `label`.
pub fn metric_sum(port: u16, name: &str, label: &str) -> Result<f64> {
    let url = format!("http://127.0.0.1:{port}/metrics");
    let page = ureq::get(url).call()?.into_body().read_to_string()?;
    let lines = page.lines().filter(|line| line.starts_with(name) && line.contains(label));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}
