//! A history on a disk where it must not be, or that is full or hangs.

use std::{fs, process::Command};

use anyhow::Result;
use borehole_tests::{
    bench::history_rows::mixed_load,
    faults::slow_drive::SlowDrive,
    hosts::memory_dir::MemoryDir,
    process::{free_port, output, wait_for},
    service::{Service, metric_sum},
};

use crate::{
    errors::assert_one_line,
    findings::{Rigged, with_healthy_drives},
    history::left_on,
};

fn await_problem(service: &Service, words: &str) -> Result<()> {
    wait_for(words, || {
        Ok(service.status()?["history"]["problem"]
            .as_str()
            .filter(|it| it.contains(words))
            .map(drop))
    })
}

fn await_lost_rows(service: &Service, count: u64) -> Result<()> {
    let lost = wait_for("the lost rows", || {
        Ok(service.status()?["losses"]["history_rows"].as_u64().filter(|it| *it >= count))
    })?;
    assert_eq!(lost, count);
    Ok(())
}

#[test]
fn a_directory_on_the_servers_drive_is_refused() -> Result<()> {
    let Rigged { minio, .. } = &Rigged::start("")?;
    let dir = minio.drives.join("history");
    let service = left_on(minio, &format!("--history-dir {}", dir.display()))?;
    minio.put("key", 10)?;
    await_problem(&service, "where a traced server stores its data")?;
    await_lost_rows(&service, 1)?;
    assert_eq!(fs::read_dir(dir.join("open"))?.count(), 0);
    let occupied = format!(
        "run --pid {} --control {1}/socket --history-dir {1}",
        minio.pid(),
        minio.dir.path().display()
    );
    assert_one_line(&[], &occupied, 2, &["other files", "--history-dir"])
}

#[test]
fn a_nearly_full_disk_keeps_its_last_space_and_what_was_written_and_costs_counted_rows()
-> Result<()> {
    let (minio, disk) = (with_healthy_drives(false)?, MemoryDir::mount()?);
    output(Command::new("mount").args(["-o", "remount,size=20m"]).arg(disk.path()))?;
    let service = left_on(&minio, &format!("--history-dir {}/history", disk.path().display()))?;
    minio.put("before", 10)?;
    service.await_rows("before", 1)?;
    fs::write(disk.path().join("filler"), vec![0; 19 << 20])?;
    await_problem(&service, "nearly full")?;
    mixed_load(&minio, 80, 1000)?;
    await_lost_rows(&service, 80)?;
    fs::remove_file(disk.path().join("filler"))?;
    minio.put("after", 10)?;
    assert_eq!(
        service.await_rows("", 2)?.iter().map(|it| &it["key"]).collect::<Vec<_>>(),
        ["before", "after"]
    );
    assert!(service.status()?["history"]["problem"].is_null());
    Ok(())
}

#[test]
fn a_disk_that_hangs_does_not_stall_capture() -> Result<()> {
    let (minio, dir, port) = (with_healthy_drives(false)?, MemoryDir::mount()?, free_port()?);
    let place = dir.path().join("disk");
    let _disk = SlowDrive::mount(&place)?;
    let service = left_on(
        &minio,
        &format!("--history-dir {}/history --metrics-listen 127.0.0.1:{port}", place.display()),
    )?;
    let freeze = |flag| output(Command::new("fsfreeze").arg(flag).arg(&place));
    freeze("--freeze")?;
    let meanwhile = || {
        mixed_load(&minio, 800, 1000)?;
        let counted = || metric_sum(port, "borehole_request_duration_seconds_count", "");
        wait_for("the metrics", || Ok((counted()? == 800.0).then_some(())))?;
        await_problem(&service, "hangs")
    };
    meanwhile().and(freeze("--unfreeze"))?;
    assert_eq!(service.await_rows("", 800)?.len(), 800);
    Ok(())
}
