//! The faults of docs/waits.md again, on a server that is so busy that the deep tier is off when
//! each begins. The recordings keep one request in a hundred, and the slow and failed ones.

use std::{
    sync::atomic::AtomicU64,
    thread::{scope, sleep},
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    agent::Agent,
    bench::overhead::gauges::has_tracepoint,
    clients::traffic::{Mix, Traffic},
    faults::{cpu_limit::CpuLimit, name_server, redis::with_redis},
    hosts::network::SWITCH,
    process::{Signal, turn, wait_for},
    recording::Recording,
    servers::minio::Minio,
};

use crate::{
    connections::{behind_a_link, transfer_with_loss},
    findings::{Rigged, first_finding, with_healthy_drives, with_webhook},
    stalls::stalled,
    waits::{OnFuse, delete_behind_download, upload_beside_dd},
};

const PRODUCTION: &str = "--sample-rate 0.01 --keep-slow 500ms --keep-errors";

/// Returns once the deep tier is off.
fn start(minio: &Minio, flags: &str) -> Result<(Recording, Agent, Traffic)> {
    let (recording, traffic) =
        (Recording::reserve()?, Traffic::start(&[&minio.address], Mix::Downloads)?);
    let agent = recording.start(minio.pid(), &format!("{PRODUCTION} {flags}"))?;
    wait_for("the detaching", || Ok((!has_tracepoint(agent.0.pid(), "sys_enter")?).then_some(())))?;
    Ok((recording, agent, traffic))
}

fn record(minio: &Minio, flags: &str, fault: impl FnOnce() -> Result<()>) -> Result<Recording> {
    let _turn = turn();
    let (recording, mut agent, traffic) = start(minio, flags)?;
    // A finding compares slow requests with usual ones, and those come from slots.
    sleep(Duration::from_secs(6));
    agent.stop_after(|| fault().and_then(|()| traffic.stop().map(drop)))?;
    Ok(recording)
}

#[test]
fn a_healthy_run_gives_no_finding() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    minio.boto3("mixed_load.py", "prepare 600 8")?;
    let recording = record(&minio, "", || minio.boto3("mixed_load.py", "run 600 8").map(drop))?;
    assert_eq!(recording.analyze("")?["findings"], serde_json::json!([]));
    Ok(())
}

#[test]
fn a_cpu_limit_is_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let recording = record(&minio, "", || {
        let _limit = CpuLimit::set(minio.pid(), 10)?;
        (0..15).try_for_each(|index| minio.put(&index.to_string(), 8 << 20))
    })?;
    first_finding(&recording, "cpu").map(drop)
}

#[test]
fn a_lock_is_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    minio.put("hot", 40 << 20)?;
    let recording = record(&minio, "", || delete_behind_download(&minio))?;
    assert_eq!(first_finding(&recording, "lock")?["subject"], "photos/hot");
    Ok(())
}

#[test]
fn a_slow_name_server_is_named() -> Result<()> {
    let (names, minio) = with_redis()?;
    names.state().delay = Duration::from_millis(500);
    let recording = record(&minio, "", || (0..6).try_for_each(|_| minio.put("told", 10)))?;
    assert_eq!(first_finding(&recording, "dns")?["subject"], name_server::ADDRESS);
    Ok(())
}

#[test]
fn a_stopped_server_is_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let recording = record(&minio, "", || stalled(&minio, || minio.put("held", 1)).map(drop))?;
    first_finding(&recording, "server-stall").map(drop)
}

#[test]
fn a_slow_webhook_is_named() -> Result<()> {
    static DELAY: AtomicU64 = AtomicU64::new(0);
    let (minio, address) = with_webhook(&DELAY)?;
    let recording = record(&minio, "", || {
        DELAY.store(1000, std::sync::atomic::Ordering::Relaxed);
        minio.mc("cp file local/photos/signed").map(drop)
    })?;
    assert_eq!(first_finding(&recording, "dependency")?["subject"], address);
    Ok(())
}

#[test]
fn packet_loss_in_either_direction_is_named() -> Result<()> {
    let (network, minio) = behind_a_link()?;
    for receiver in [&[][..], &network.nodes[0].wrapper] {
        let recording = record(&minio, "", || transfer_with_loss(&minio, receiver))?;
        assert_eq!(first_finding(&recording, "network")?["subject"], SWITCH);
    }
    Ok(())
}

#[test]
fn another_process_that_fills_the_drive_is_named() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d3")?;
    let recording = record(minio, &format!("--drive-users {}", drive.device), || {
        drive.set_delay(1);
        upload_beside_dd(minio)
    })?;
    assert_eq!(first_finding(&recording, "drive-contention")?["evidence"]["process"], "dd");
    Ok(())
}

#[test]
fn a_hung_fuse_mount_is_named() -> Result<()> {
    let (OnFuse { minio, bindfs, mount, .. }, _turn) = (&OnFuse::start()?, turn());
    let (recording, mut agent, _traffic) = start(minio, "")?;
    bindfs.signal(Signal::STOP)?;
    scope(|scope| {
        let upload = scope.spawn(|| minio.put("hangs", 600_000));
        let is_reported = |text: String| text.contains("hangs") && text.contains("/d4/");
        let stopped =
            wait_for("the reports", || Ok(recording.text().is_ok_and(is_reported).then_some(())));
        let stopped = stopped.and_then(|()| agent.stop());
        bindfs.signal(Signal::CONT)?;
        stopped.and_then(|_| upload.join().unwrap())
    })?;
    assert_eq!(first_finding(&recording, "hang")?["subject"], mount.to_str().unwrap());
    Ok(())
}

#[test]
fn a_lone_stall_of_a_drive_is_named() -> Result<()> {
    let rigged @ Rigged { minio, .. } = &Rigged::start("d3")?;
    let recording = record(minio, "", || rigged.stall_upload("stalls"))?;
    let found = first_finding(&recording, "slow-drive")?;
    assert_eq!(found["subject"], minio.drives.join("d3").to_str().unwrap());
    Ok(())
}
