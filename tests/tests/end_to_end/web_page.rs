//! `borehole ui`, in a real browser.

use anyhow::Result;
use borehole_tests::{
    agent,
    clients::{browser::Browser, raw_client::RawClient},
    process::{Running, wait_for},
};

use crate::{
    findings::Rigged,
    history::{left_on, request_id},
};

const HOSTILE: &str = r#"<img src=x onerror=document.title='owned'>"quoted""#;
const HOSTILE_IN_A_PATH: &str = "%3Cimg%20src=x%20onerror=document.title='owned'%3E%22quoted%22";

/// The command, and its address.
fn serve(mut command: std::process::Command) -> Result<(Running, String)> {
    let mut ui = Running::start(&mut command)?;
    ui.wait_until("it was listening", |ui| ui.stdout().ends_with('\n'))?;
    let url = ui.stdout().trim().to_owned();
    Ok((ui, url))
}

#[test]
fn the_page_names_the_fault_explains_a_drag_and_keeps_hostile_keys_as_text() -> Result<()> {
    let rigged = Rigged::start("d3")?;
    let (minio, service) = (&rigged.minio, left_on(&rigged.minio, "--sample-rate 1")?);
    (0..40).try_for_each(|key| minio.put(&format!("quick/{key}"), 600_000))?;
    rigged.stall_upload(&format!("{HOSTILE_IN_A_PATH}/stalled"))?;
    let denied = request_id(minio, "GET /private/key")?;
    wait_for("the totals", || {
        Ok(service
            .ask_json("analyze")
            .ok()
            .filter(|it| it["usage"][0]["requests"] == 42 && it["kept"] == 42))
    })?;
    let (_ui, url) = serve(service.client("ui")?)?;
    let browser = Browser::at(&url)?;
    let is_inert = |view: &str| {
        let foreign = "[...document.querySelectorAll('[src], [href]')].filter(it => !(it.src || it.href).match(/^data:|127.0.0.1/))";
        let found = browser
            .ask(&format!("[document.images.length, {foreign}.length, document.title == 'owned']"))
            .unwrap();
        assert_eq!(found.to_string(), "[0,0,false]", "{view}");
    };

    let text = browser.shows("Since when")?;
    let heading = browser.ask("document.querySelector('h1').innerText")?.to_string();
    assert!(
        heading.contains("slow-drive") && heading.contains("/d3") && text.contains("Who is hurt"),
        "{text}"
    );
    // Only one of the requests that were hurt is under that prefix.
    assert!(!text.contains("requests under <img"), "{text}");
    assert!(
        browser
            .ask(
                "[...document.querySelectorAll('.heat-map text')].map(it => it.textContent.trim())"
            )?
            .to_string()
            .contains("\"1 s\"")
    );
    browser.drag(".heat-map .surface", [0.02, 0.01], [0.99, 0.3])?;
    browser.shows("The region has 1 request")?;
    let region = browser.ask("location.href")?;
    browser.visit(region.as_str().unwrap())?;
    let explanation = browser.ask("document.querySelector('#region').innerText")?;
    assert!(
        [HOSTILE, "/d3"].iter().all(|it| explanation.as_str().unwrap().contains(it)),
        "{explanation}"
    );
    assert!(browser.ask("document.querySelector('.selection').offsetWidth")?.as_u64() > Some(500));
    is_inert("overview");

    for (view, text) in [("Tenants", &*format!("photos/{HOSTILE}/")), ("Drives", "slow-drive (")] {
        browser.follow(view)?;
        browser.shows(text)?;
        is_inert(view);
    }
    browser.follow("Requests")?;
    browser.shows("quick/39")?;
    browser.type_text("min:3s <img\n")?;
    wait_for("the search", || {
        Ok((browser.ask("document.querySelectorAll('tr').length").is_ok_and(|it| it == 2))
            .then_some(()))
    })?;
    is_inert("search");
    browser.ask("document.querySelector('td a').click()")?;
    assert!(browser.shows("Waterfall")?.contains(HOSTILE));
    assert!(browser.ask("document.querySelectorAll('.span.critical').length")?.as_u64() > Some(2));
    is_inert("waterfall");
    browser.visit(&format!("{url}show?q={denied}"))?;
    browser.shows("AccessDenied")?;
    browser.visit(&format!("{url}requests?since=%22%3E%3Cimg%20src=x%3E"))?;
    browser.shows("such as 02:50")?;
    is_inert("mistake");

    let (address, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let status = |path: &str, host: &str| {
        let request = format!("GET /{path} HTTP/1.1\r\nHost: {host}\r\n\r\n");
        RawClient::connect(address).unwrap().send(&request).unwrap().read().unwrap().status
    };
    assert!(address.starts_with("127.0.0.1:"));
    assert_eq!(
        [
            status(path, "localhost:8080"),
            status(path, "evil.example"),
            status("", address),
            status(&path[1..], address)
        ],
        [200, 403, 403, 403]
    );

    // The same, over files.
    let (_ui, url) = serve(agent::command(
        &[],
        &format!("ui {}", service.history_dir().join("open").display()),
    )?)?;
    browser.visit(&url)?;
    browser.follow("Open an example request")?;
    assert!(browser.shows("Waterfall")?.contains(HOSTILE));
    Ok(())
}
