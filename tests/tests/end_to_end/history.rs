//! What an agent that was simply left on can say later.

use std::{fs, os::unix::fs::PermissionsExt, process::Command, time::SystemTime};

use anyhow::Result;
use borehole_tests::{
    agent,
    bench::history_rows,
    clients::raw_client::RawClient,
    process::{Signal, output, wait_for},
    servers::minio::Minio,
    service::Service,
};
use serde_json::Value;

use crate::{
    errors::assert_one_line,
    findings::{Rigged, with_healthy_drives},
};

/// An agent with no endpoint.
pub fn left_on(minio: &Minio, arguments: &str) -> Result<Service> {
    let mut service =
        Service::start(tempfile::tempdir()?, &format!("--pid {} {arguments}", minio.pid()), &[])?;
    service.agent.await_tracing(1)?;
    Ok(service)
}

pub fn request_id(minio: &Minio, line: &str) -> Result<String> {
    Ok(RawClient::connect(&minio.address)?
        .ask(line, "")?
        .header("x-amz-request-id")
        .unwrap()
        .into())
}

#[test]
fn the_rows_equal_the_clients_log_for_borehole_and_for_duckdb_and_so_do_the_totals() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let mut service = left_on(&minio, "")?;
    let log = history_rows::mixed_load(&minio, 4000, 1000)?;
    history_rows::compare(&service.await_rows("", log.len())?, &log)?;
    let with = |status| log.iter().filter(|(_, [own, ..])| *own == status).count();
    assert_eq!(
        [
            service.rows("status:403")?.len(),
            service.rows("op:get status:2xx bucket:=private")?.len()
        ],
        [with(403), 0]
    );
    assert!([200, 204, 206, 403, 404].into_iter().all(|status| with(status) > 0));
    service.agent.stop()?;
    history_rows::compare(&history_rows::by_duckdb(&service.history_dir())?, &log)?;
    assert_eq!(service.history_dir().metadata()?.permissions().mode() & 0o777, 0o700);

    let [sent, received] = [1, 2].map(|at| log.iter().map(|(_, it)| it[at]).sum::<u64>());
    // The second time, only the per-minute totals are left.
    for gone in ["", "traces"] {
        if !gone.is_empty() {
            fs::remove_dir_all(service.history_dir().join(gone))?;
            let files =
                fs::read_dir(service.history_dir().join("totals"))?.flatten().map(|it| it.path());
            files
                .filter(|it| it.to_string_lossy().contains("per-second"))
                .try_for_each(fs::remove_file)?;
        }
        let report = service.ask_json("analyze --since 1h")?;
        let usage =
            report["usage"].as_array().unwrap().iter().find(|it| it["by"] == "client").unwrap();
        let totals = [
            &report["requests"],
            &usage["requests"],
            &usage["request_bytes"],
            &usage["response_bytes"],
        ];
        assert_eq!(totals, [4000, 4000, sent, received], "without {gone:?}");
    }
    Ok(())
}

/// The time of day in Tokyo, which is nine hours ahead.
fn in_tokyo() -> String {
    let time = SystemTime::now() + std::time::Duration::from_secs(9 * 3600);
    humantime::format_rfc3339_millis(time).to_string()[11..23].into()
}

#[test]
fn a_stall_that_is_over_is_explained_by_its_time_and_by_a_request_id() -> Result<()> {
    let rigged = Rigged::start("d3")?;
    let (minio, service) = (&rigged.minio, left_on(&rigged.minio, "")?);
    let before = in_tokyo();
    (0..5).try_for_each(|key| minio.put(&key.to_string(), 600_000))?;
    rigged.stall_upload("stalled")?;
    let slow = service.await_rows("min:3s stalled", 1)?.remove(0);
    let after = in_tokyo();
    let [absent, denied] =
        ["GET /photos/absent", "GET /private/key"].map(|line| request_id(minio, line).unwrap());
    service.await_rows("is:error", 2)?;

    let analyze = |times: &str| {
        let report =
            output(service.client(&format!("analyze --json {times}"))?.env("TZ", "JST-9"))?;
        anyhow::Ok(serde_json::from_str::<Value>(&report)?)
    };
    let then = wait_for("its totals", || {
        Ok(Some(analyze(&format!("--since {before} --until {after}"))?)
            .filter(|it| it["requests"] == 6))
    })?;
    assert!(
        then["findings"][0]["subject"].as_str().is_some_and(|it| it.ends_with("/d3")),
        "{then:#}"
    );
    let later = wait_for("the later totals", || {
        Ok(analyze(&format!("--since {after}")).ok().filter(|it| it["requests"] == 2))
    })?;
    assert!(
        later["findings"].as_array().unwrap().iter().all(|it| it["severity"] == "info"),
        "{later:#}"
    );
    let whole = output(&mut agent::command(
        &[],
        &format!("analyze --report {}", service.history_dir().display()),
    )?)?;
    assert!(whole.contains("/d3") && whole.contains("8 requests"), "{whole}");

    for id in ["request_id", "trace_id"].map(|field| slow[field].as_str().unwrap()) {
        let shown = service.ask(&format!("show {}", id.to_lowercase()))?;
        let has =
            |words: &[&str]| shown.lines().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(
            has(&["object", "photos/stalled"])
                && has(&["* s3.PutObject", "█"])
                && has(&["Drive", "/d3"]),
            "{shown}"
        );
    }
    for (id, status, error) in [(absent, 404, "NoSuchKey"), (denied, 403, "AccessDenied")] {
        let row = service.ask_json(&format!("show {id}"))?["requests"][0].take();
        assert!(row["status"] == status && row["error"] == error, "{row}");
    }
    let socket = service.socket().display().to_string();
    assert_one_line(
        &[],
        &format!("show 0123456789ABCDEF --control {socket}"),
        1,
        &["goes back to"],
    )?;
    assert_one_line(
        &[],
        &format!("analyze --since 2020-01-01 --until 2020-01-02 --control {socket}"),
        1,
        &["goes back to"],
    )?;
    assert_one_line(&[], &format!("requests drive:d3 --control {socket}"), 2, &["analyze"])?;
    let reach = "slow-or-failed-requests  since 20";
    wait_for(reach, || Ok(service.ask("status")?.contains(reach).then_some(())))
}

#[test]
fn a_killed_agent_leaves_its_rows_and_their_hashes_stay_the_same() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let mut service = left_on(&minio, "--redact --sample-rate 1")?;
    minio.put("secret-plans", 10)?;
    service.await_rows("", 1)?;
    service.crash_and_restart()?;
    service.agent.await_tracing(1)?;
    minio.put("secret-plans", 10)?;
    service.await_rows("", 2)?;
    service.agent.0.signal(Signal::KILL)?;
    service.agent.0.wait()?;

    let rows = service.rows("")?;
    let names =
        |row: &Value| ["bucket", "key", "client"].map(|it| row[it].as_str().unwrap().to_owned());
    assert!(rows.len() == 2 && names(&rows[0]) == names(&rows[1]), "{rows:#?}");
    assert!(names(&rows[0]).iter().all(|name| name.len() == 16));
    let mut unpack = Command::new("sh");
    let recordings =
        output(unpack.args(["-c", "zcat */*.jsonl.gz"]).current_dir(service.history_dir()))?;
    let all = recordings + &service.ask("requests --csv")?;
    assert!(
        all.contains("s3.PutObject")
            && ["secret-plans", "photos"].iter().all(|name| !all.contains(name))
    );
    Ok(())
}

#[test]
fn a_hostile_key_stays_text_in_a_table_in_json_and_in_csv() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let service = left_on(&minio, "")?;
    request_id(&minio, "GET /photos/=cmd%7C%22a,b%22%1B%5B2J%0Anext")?;
    assert_eq!(service.await_rows("", 1)?[0]["key"], "=cmd|\"a,b\"\x1b[2J\nnext");
    let [table, csv] = ["requests", "requests --csv"].map(|it| service.ask(it).unwrap());
    assert!(
        [&table, &csv].iter().all(|text| text.lines().count() == 2 && !text.contains('\x1b')),
        "{table}{csv}"
    );
    assert!(csv.contains(r#",photos,"'=cmd|""a,b""\u{1b}[2J\nnext","#), "{csv}");
    Ok(())
}

#[test]
fn with_the_history_off_nothing_is_attached_or_written() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    for (flag, variables) in [("--history off", &[][..]), ("", &[("BOREHOLE_HISTORY", "off")])] {
        let service = Service::start(
            tempfile::tempdir()?,
            &format!("--pid {} {flag}", minio.pid()),
            variables,
        )?;
        let status = service.status()?;
        assert!(
            status["probes_attached"] == false
                && status["history"].is_null()
                && !service.history_dir().exists()
        );
        assert_one_line(
            &[],
            &format!("requests --control {}", service.socket().display()),
            1,
            &["history=on"],
        )?;
        service.ask("config set target:history history=on")?;
        minio.put("seen", 10)?;
        wait_for("the row", || Ok(service.rows("seen").ok().filter(|rows| rows.len() == 1)))?;
    }
    Ok(())
}
