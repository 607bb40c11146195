//! A real Alertmanager that notifies nobody.

use std::{fs, process::Command};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Running, free_port};

pub struct Alertmanager {
    pub address: String,
    _process: Running,
    _dir: TempDir,
}

impl Alertmanager {
    pub fn start(host: &str) -> Result<Self> {
        let (dir, address) = (tempfile::tempdir()?, format!("{host}:{}", free_port()?));
        let settings =
            json!({ "route": { "receiver": "nobody" }, "receivers": [{ "name": "nobody" }] });
        fs::write(dir.path().join("settings.yml"), settings.to_string())?;
        let mut command = Command::new("prometheus-alertmanager");
        command.args([
            "--config.file=settings.yml",
            "--storage.path=data",
            "--cluster.listen-address=",
        ]);
        let mut process =
            Running::start(command.args(["--web.listen-address", &address]).current_dir(&dir))?;
        process.wait_until("Alertmanager was ready", |_| {
            ureq::get(format!("http://{address}/-/ready")).call().is_ok()
        })?;
        Ok(Self { address, _process: process, _dir: dir })
    }

    /// Those that are firing.
    pub fn alerts(&self) -> Result<Vec<Value>> {
        let mut answer = ureq::get(format!("http://{}/api/v2/alerts", self.address)).call()?;
        Ok(serde_json::from_reader(answer.body_mut().as_reader())?)
    }
}
