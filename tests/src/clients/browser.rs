//! A real browser: headless Chromium, driven through WebDriver.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    process::{Running, free_port, wait_for},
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
        Self::at(&format!("file://{}", page.display()))
    }

    pub fn at(page: &str) -> Result<Self> {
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
            "--window-size=1280,1000",
        ];
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "binary": tools::on_path("chromium").context("chromium is missing")?, "args": flags });
        let wishes =
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } });
        let session = post(&format!("{url}/session"), &wishes)?;
        let session =
            format!("{url}/session/{}", session["sessionId"].as_str().context("no session")?);
        let browser = Self { session, _driver: driver };
        browser.visit(page).map(|()| browser)
    }

    pub fn visit(&self, page: &str) -> Result<()> {
        post(&format!("{}/url", self.session), &json!({ "url": page })).map(drop)
    }

    /// Waits until the page shows this text, and returns all of its text.
    pub fn shows(&self, text: &str) -> Result<String> {
        let all = || {
            anyhow::Ok(self.ask("document.body.innerText")?.as_str().unwrap_or_default().to_owned())
        };
        wait_for(text, || Ok(all().ok().filter(|all| all.contains(text))))
            .with_context(|| all().unwrap_or_default())
    }

    /// Clicks the first link that has this text.
    pub fn follow(&self, text: &str) -> Result<()> {
        let wanted = json!({ "using": "partial link text", "value": text });
        let found = post(&format!("{}/element", self.session), &wanted)
            .with_context(|| format!("no link has {text:?}"))?;
        let id =
            found.as_object().and_then(|it| it.values().next()?.as_str()).context("no element")?;
        post(&format!("{}/element/{id}/click", self.session), &json!({})).map(drop)
    }

    /// Types into the element that has the focus. A line break is the Enter key.
    pub fn type_text(&self, text: &str) -> Result<()> {
        let keys = text.replace('\n', "\u{e007}");
        let keys = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({ "type": it, "value": key })));
        self.act(json!({ "type": "key", "id": "keyboard", "actions": keys.collect::<Vec<_>>() }))
    }

    /// Drags the mouse over an element, between two points that are shares of its width and height.
    pub fn drag(&self, selector: &str, from: [f64; 2], to: [f64; 2]) -> Result<()> {
        let element = format!("document.querySelector('{selector}')");
        let area = self.ask(&format!(
            "({element}.scrollIntoView(), {element}.getBoundingClientRect().toJSON())"
        ))?;
        let at = |[x, y]: [f64; 2]| {
            let place = |start: &str, size: &str, share| {
                (area[start].as_f64().unwrap_or(0.0) + area[size].as_f64().unwrap_or(0.0) * share)
                    as i64
            };
            json!({ "type": "pointerMove", "x": place("x", "width", x), "y": place("y", "height", y) })
        };
        let button = |action| json!({ "type": action, "button": 0 });
        let steps = [at(from), button("pointerDown"), at(to), button("pointerUp")];
        self.act(json!({ "type": "pointer", "id": "mouse", "actions": steps }))
    }

    fn act(&self, source: Value) -> Result<()> {
        post(&format!("{}/actions", self.session), &json!({ "actions": [source] })).map(drop)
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
