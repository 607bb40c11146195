//! `top`, against hangs that are really there.

use std::{process::Command, thread::scope};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    clients::{
        raw_client::{RawClient, head},
        terminal::Terminal,
    },
    process::{Running, output, wait_for},
    servers::minio::{Minio, Options},
};
use serde_json::Value;

use crate::{findings::Rigged, history::left_on};

fn frames(top: &Agent) -> Vec<Value> {
    top.0.stdout().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Waits for a row of this table that `holds`.
pub fn row(top: &Agent, table: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    let find = |frame: Value| frame[table].as_array()?.iter().find(|row| holds(row)).cloned();
    let found = wait_for(table, || Ok(frames(top).into_iter().find_map(find)));
    found.map_err(|error| error.context(format!("{:#}", frames(top).pop().unwrap_or_default())))
}

fn is_below(row: &Value, dir: &str) -> bool {
    row["path"].as_str().is_some_and(|path| path.contains(dir))
}

#[test]
fn a_delete_is_shown_behind_the_download_that_nobody_reads() -> Result<()> {
    let minio = Minio::start_with(&Options { in_memory: true, ..Options::default() })?;
    minio.put("hot", 40 << 20)?;
    let mut top = Agent::start(&format!("top --json --interval 1s --pid {}", minio.pid()))?;
    let terminal =
        Terminal::start(&format!("{} top --pid {}", agent::binary()?.display(), minio.pid()))?;
    terminal.shows("in flight: 0 requests")?;
    let [mut reader, mut deleter] =
        [RawClient::connect(&minio.address)?, RawClient::connect(&minio.address)?];
    let length = reader.send(&head("GET /photos/hot", ""))?.read_head()?.length;
    deleter.send(&head("DELETE /photos/hot", ""))?;

    let delete = row(&top, "requests", |it| it["state"] == "same_key")?;
    assert_eq!(
        [&delete["operation"], &delete["key"], &delete["client"]],
        ["s3.DeleteObject", "hot", "127.0.0.1"]
    );
    assert_eq!(delete["same_key"][0]["operation"], "s3.GetObject");
    row(&top, "requests", |it| it["operation"] == "s3.GetObject" && it["state"] == "sending")?;
    let screen = terminal.shows("behind s3.GetObject")?;
    assert!(screen.find("sending") < screen.find("behind"), "the oldest comes first:\n{screen}");
    terminal.press("q", "exit 0")?;

    reader.skip(length)?;
    assert_eq!(deleter.read()?.status, 204);
    (0..25).try_for_each(|index| minio.put(&index.to_string(), 10))?;
    let uploads = |frame: Value| {
        let rows = frame["operations"].as_array().cloned().unwrap_or_default();
        rows.iter()
            .filter(|it| it["operation"] == "s3.PutObject")
            .filter_map(|it| it["count"].as_u64())
            .sum::<u64>()
    };
    wait_for("the uploads", || {
        Ok((frames(&top).into_iter().map(uploads).sum::<u64>() == 25).then_some(()))
    })?;
    top.stop()?;
    assert_eq!(frames(&top).pop().unwrap()["request_count"], 0);
    Ok(())
}

#[test]
fn calls_on_a_hung_drive_and_a_hung_fuse_mount_are_shown_even_if_they_hung_first() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d3")?;
    let flags = format!("--json --interval 1s --pid {}", minio.pid());
    let mut top = Agent::start(&format!("top {flags}"))?;
    drive.set_delay(100_000);
    scope(|scope| {
        let upload = scope.spawn(|| minio.put("hung", 600_000));
        let mut look = || {
            let is_hung = |it: &Value| it["call"]["age_ns"].as_u64() > Some(1_500_000_000);
            let request = row(&top, "requests", is_hung)?;
            anyhow::ensure!(
                request["key"] == "hung" && is_below(&request["call"], "/d3/"),
                "{request}"
            );
            row(&top, "blocks", |it| it["device"] == *drive.device && it["name"] == "disk.write")?;
            top.stop()?;

            let served = drive.served.path().display().to_string();
            let writer = Running::start(Command::new("sync").arg(&served))?;
            let mut late = Agent::start(&format!("top {flags} --pid {}", writer.pid()))?;
            let on_fuse =
                row(&late, "calls", |it| it["pid"] == writer.pid() && it["path"] == *served)?;
            let on_drive = row(&late, "calls", |it| it["path"] == request["call"]["path"])?;
            for call in [on_fuse, on_drive] {
                anyhow::ensure!(
                    call["began_earlier"] == true && call["kernel_function"].is_string(),
                    "{call}"
                );
            }
            late.stop()?;
            let text = output(&mut agent::command(
                &[],
                &format!("top --once --redact --pid {}", minio.pid()),
            )?)?;
            drive.set_delay(0);
            anyhow::ensure!(text.contains("over ") && !text.contains("/.minio.sys"), "{text}");
            Ok(())
        };
        let outcome = look();
        drive.set_delay(0);
        outcome.and(upload.join().unwrap())
    })
}

#[test]
fn top_and_watch_ask_the_running_agent_so_they_see_what_began_earlier_and_load_no_probes()
-> Result<()> {
    let minio = Minio::start_with(&Options { in_memory: true, ..Options::default() })?;
    minio.put("hot", 40 << 20)?;
    let service = left_on(&minio, "")?;
    let mut reader = RawClient::connect(&minio.address)?;
    let length = reader.send(&head("GET /photos/hot", ""))?.read_head()?.length;
    let [mut top, mut watch] = ["top --json --interval 1s", "watch --type s3"]
        .map(|command| Agent(Running::start(&mut service.client(command).unwrap()).unwrap()));
    watch.await_tracing(1)?;
    row(&top, "requests", |it| it["key"] == "hot" && it["state"] == "sending")?;
    minio.put("new", 10)?;
    watch.0.wait_until("it drew the upload", |it| {
        it.stdout().contains("s3.PutObject  photos/new  200  10 B")
    })?;
    for command in [&top, &watch] {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", command.0.pid()))?.flatten();
        assert!(
            descriptors
                .flat_map(|it| it.path().read_link())
                .all(|it| !it.to_string_lossy().contains("bpf"))
        );
    }
    reader.skip(length)?;
    top.stop().and(watch.stop())?;
    wait_for("their targets to go", || {
        Ok((service.status()?["targets"].as_array().unwrap().len() == 2).then_some(()))
    })
}
