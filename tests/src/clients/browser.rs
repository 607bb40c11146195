//! A real browser: headless Chromium, driven through WebDriver.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    process::{Running, free_port},
    tools,
};

pub struct Browser {
    session: String,
    _driver: Running,
}

fn post(url: &str, body: &Value) -> Result<Value> {
    let mut response = ureq::post(url).content_type("application/json").send(body.to_string())?;
    Ok(serde_json::from_reader::<_, Value>(response.body_mut().as_reader())?["value"].take())
}

impl Browser {
    pub fn open(page: &Path) -> Result<Self> {
        let port = free_port()?;
        let mut driver =
            Running::start(Command::new("chromedriver").arg(format!("--port={port}")))?;
        let url = format!("http://127.0.0.1:{port}");
        driver.wait_until("chromedriver was ready", |_| {
            ureq::get(format!("{url}/status")).call().is_ok()
        })?;
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ];
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "binary": tools::on_path("chromium").context("chromium is missing")?, "args": flags });
        let wishes =
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } });
        let session = post(&format!("{url}/session"), &wishes)?;
        let session =
            format!("{url}/session/{}", session["sessionId"].as_str().context("no session")?);
        post(&format!("{session}/url"), &json!({ "url": format!("file://{}", page.display()) }))?;
        Ok(Self { session, _driver: driver })
    }

    /// The value of a JavaScript expression.
    pub fn ask(&self, expression: &str) -> Result<Value> {
        post(
            &format!("{}/execute/sync", self.session),
            &json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = ureq::delete(&self.session).call();
    }
}
