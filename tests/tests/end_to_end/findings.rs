//! Faults injected into a real MinIO, and the cause that `analyze` names first.

use std::{
    fs,
    sync::{
        MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{scope, sleep},
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    clients::raw_client::{RawClient, head},
    faults::{cgroup::Cgroup, slow_drive::SlowDrive},
    hosts::memory_dir::MemoryDir,
    process::{output, turn, wait_for},
    recording::Recording,
    servers::minio::{Minio, Options},
    spans::{Span, Spans, budget_share},
};
use serde_json::Value;

/// The fields drop in order: the server lets go of the drive before that is unmounted.
pub struct Rigged {
    pub minio: Minio,
    pub drive: SlowDrive,
    _dir: MemoryDir,
}

impl Rigged {
    /// With this directory, among the drives or above them all, on a drive that can be made to misbehave.
    pub fn start(dir: &str) -> Result<Self> {
        let drives = MemoryDir::mount()?;
        let drive = SlowDrive::mount(&drives.path().join("drives").join(dir))?;
        let minio = Minio::start_with(&Options {
            drives: Some(drives.path().join("drives")),
            ..Options::default()
        })?;
        Ok(Self { minio, drive, _dir: drives })
    }

    /// Uploads `key` while the drive stands still for 4 s.
    pub fn stall_upload(&self, key: &str) -> Result<()> {
        let Self { minio, drive, .. } = self;
        drive.set_delay(60_000);
        scope(|scope| {
            let upload = scope.spawn(|| minio.put(key, 600_000));
            sleep(Duration::from_secs(4));
            drive.set_delay(0);
            upload.join().unwrap()
        })
    }
}

pub fn with_healthy_drives(tls: bool) -> Result<Minio> {
    Minio::start_with(&Options { in_memory: true, tls, ..Options::default() })
}

/// A server whose CPUs are taken by another test has a real fault, which is then named first.
/// Only one server at a time can be preferred, so this waits for its turn.
fn first_call_on_cpus(minio: &Minio) -> Result<(Cgroup, MutexGuard<'static, ()>)> {
    let (turn, cgroup) = (turn(), Cgroup::enter(minio.pid(), "cpu")?);
    cgroup.set(["cpu.shares", "102400"], ["cpu.weight", "10000"])?;
    Ok((cgroup, turn))
}

pub fn everyday_traffic(minio: &Minio, rounds: usize) -> Result<()> {
    let mut client = RawClient::connect(&minio.address)?;
    (0..rounds).try_for_each(|round| {
        minio.put(&format!("everyday-{round}"), 600_000)?;
        client.ask(&format!("GET /photos/everyday-{round}"), "").map(drop)
    })
}

/// Runs `fault` while two other clients download, each up to 50 times a second.
pub fn under_load(minio: &Minio, fault: impl FnOnce() -> Result<()>) -> Result<()> {
    /// Also when an assertion fails.
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    let download = || {
        let mut client = RawClient::connect(&minio.address)?;
        while !is_over.load(Relaxed) {
            anyhow::ensure!(client.ask("GET /photos/load", "")?.status == 200);
            sleep(Duration::from_millis(20));
        }
        Ok(())
    };
    minio.put("load", 1000)?;
    scope(|scope| {
        let (clients, ending) = ([(); 2].map(|()| scope.spawn(download)), Ending(&is_over));
        fault()?;
        drop(ending);
        clients.into_iter().try_for_each(|client| client.join().unwrap())
    })
}

/// The S3 requests that took this many milliseconds.
pub fn slow_requests(spans: &Spans, least: u64) -> impl Iterator<Item = &Span> {
    let whole = spans.of_type("S3").filter(|span| span.get("borehole.incomplete") != "stuck");
    whole.filter(move |span| span.milliseconds() >= least)
}

/// Also checks that its example is a trace of the recording.
pub fn first_finding(recording: &Recording, cause: &str) -> Result<Value> {
    let analysis = recording.analyze("")?;
    let first = analysis["findings"][0].clone();
    assert_eq!(first["cause"], cause, "{:#} {:#}", analysis["findings"], analysis["verdict"]);
    assert!(recording.text()?.contains(first["evidence"]["example_trace_id"].as_str().unwrap()));
    Ok(first)
}

#[test]
fn a_healthy_run_gives_no_finding() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let _cpus = first_call_on_cpus(&minio)?;
    minio.boto3("mixed_load.py", "prepare 600 8")?;
    let recording =
        Recording::of(minio.pid(), "", || minio.boto3("mixed_load.py", "run 600 8").map(drop))?;
    let analysis = recording.analyze("")?;
    assert_eq!(analysis["findings"], serde_json::json!([]));
    assert!(analysis["requests"].as_u64() >= Some(600));
    Ok(())
}

#[test]
fn a_slow_drive_is_named_and_is_what_changed() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d3")?;
    let before = Recording::of(minio.pid(), "", || everyday_traffic(minio, 15))?;
    drive.set_delay(3);
    let recording = Recording::of(minio.pid(), "", || everyday_traffic(minio, 15))?;

    let (found, path) = (first_finding(&recording, "slow-drive")?, minio.drives.join("d3"));
    assert_eq!(found["subject"], path.to_str().unwrap());
    assert!(found["sentence"].to_string().contains(&drive.device), "{found:#}");
    assert!(found["evidence"]["requests"].as_u64() >= Some(15), "{found:#}");
    assert!(found["evidence"]["time_spent"][0]["place"].as_str().unwrap().ends_with("/d3"));
    let changes = recording.analyze(&format!("--against {before}"))?["changes"]["sentences"].take();
    let is_about_uploads = |it: &Value| {
        it.to_string().contains("s3.PutObject is") && it.to_string().contains("% slower (+")
    };
    assert!(changes.as_array().unwrap().iter().any(is_about_uploads), "{changes:#}");
    Ok(())
}

#[test]
fn a_failing_drive_is_named() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d2")?;
    let recording = Recording::of(minio.pid(), "", || {
        everyday_traffic(minio, 5)?;
        drive.fail();
        everyday_traffic(minio, 10)
    })?;
    let found = first_finding(&recording, "drive-errors")?;
    assert_eq!(
        [&found["subject"], &found["evidence"]["error"]],
        [minio.drives.join("d2").to_str().unwrap(), "EIO"]
    );
    Ok(())
}

#[test]
fn a_hung_drive_is_named() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d4")?;
    let recording = Recording::reserve()?;
    let mut agent = recording.start(minio.pid(), "--stuck-after 1s")?;
    drive.set_delay(600_000);
    let body = "x".repeat(600_000);
    let mut client = RawClient::connect(&minio.address)?;
    client.send(&head("PUT /photos/hangs", "Content-Length: 600000\r\n"))?.send(&body)?;
    wait_for("the report", || {
        Ok(recording.text().is_ok_and(|text| text.contains("\"stuck\"")).then_some(()))
    })?;
    agent.stop()?;
    drive.set_delay(0);
    assert_eq!(
        first_finding(&recording, "hang")?["subject"],
        minio.drives.join("d4").to_str().unwrap()
    );
    Ok(())
}

#[test]
fn a_file_system_that_froze_before_the_recording_is_named() -> Result<()> {
    let Rigged { minio, .. } = &Rigged::start("d4")?;
    let (drive, recording) = (minio.drives.join("d4"), Recording::reserve()?);
    let freeze = |flag| output(std::process::Command::new("fsfreeze").arg(flag).arg(&drive));
    freeze("--freeze")?;
    let record = || {
        let mut client = RawClient::connect(&minio.address)?;
        client.send(&head("PUT /photos/hangs", "Content-Length: 1\r\n"))?.send("x")?;
        let mut agent = recording.start(minio.pid(), "")?;
        wait_for("the report", || {
            Ok(recording.text().is_ok_and(|text| text.contains("\"stuck\"")).then_some(()))
        })?;
        agent.stop()
    };
    record().and(freeze("--unfreeze"))?;
    let first = recording.analyze("")?["findings"][0].take();
    assert!(first["cause"] == "hang" && first["subject"] == drive.to_str().unwrap(), "{first:#}");
    Ok(())
}

#[test]
fn a_client_that_reads_or_sends_slowly_is_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    minio.put("large", 30 << 20)?;
    let mut client = RawClient::connect(&minio.address)?;
    let pause = || sleep(Duration::from_millis(100));
    let download = Recording::of(minio.pid(), "", || {
        everyday_traffic(&minio, 10)?;
        client.send(&head("GET /photos/large", ""))?.read_head()?;
        (0..30).try_for_each(|_| client.skip(1 << 20).map(|()| pause()))
    })?;
    let upload = Recording::of(minio.pid(), "--type s3", || {
        client.send(&head("PUT /photos/trickle", "Content-Length: 20\r\n"))?;
        (0..20).try_for_each(|_| client.send("x").map(|_| pause()))?;
        client.read().map(drop)
    })?;
    let secure = with_healthy_drives(true)?;
    secure.local_file("file", 200_000)?;
    let mut trickle =
        secure.curl("--limit-rate 50k --upload-file file", &format!("{}/photos/k", secure.url()));
    let over_tls = Recording::of(secure.pid(), "", || output(&mut trickle).map(drop))?;
    for (recording, verb) in
        [(download, "it reads at"), (upload, "it sends at"), (over_tls, "it sends at")]
    {
        let found = first_finding(&recording, "slow-client")?;
        assert!(found["subject"] == "127.0.0.1" && found["sentence"].to_string().contains(verb));
        assert_eq!(found["evidence"]["time_spent"][0]["place"], "waiting for the client");
    }
    Ok(())
}

#[test]
fn a_huge_listing_is_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    minio.put_many("crowd", 6000)?;
    let _cpus = first_call_on_cpus(&minio)?;
    let recording = Recording::of(minio.pid(), "", || {
        everyday_traffic(&minio, 10)?;
        assert_eq!(minio.mc("ls --recursive local/photos/crowd/")?.lines().count(), 6000);
        Ok(())
    })?;
    assert_eq!(first_finding(&recording, "large-listing")?["subject"], "photos/crowd/");
    Ok(())
}

#[test]
fn healing_that_competes_for_the_drives_is_named() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("")?;
    for index in 0..24 {
        minio.put(&format!("damaged/{index}"), 2 << 20)?;
    }
    fs::remove_dir_all(minio.drives.join("d1/photos/damaged"))?;
    drive.set_delay(1);
    let mut client = RawClient::connect(&minio.address)?;
    let mut probe = || client.put("/photos/probe", "x").map(|_| sleep(Duration::from_millis(50)));
    let recording = Recording::of(minio.pid(), "", || {
        (0..40).try_for_each(|_| probe())?;
        scope(|scope| {
            let heal =
                || minio.mc("admin heal --recursive --force --scan deep local/photos/damaged");
            let healing = scope.spawn(heal);
            while !healing.is_finished() {
                probe()?;
            }
            healing.join().unwrap().map(drop)
        })
    })?;
    assert_eq!(fs::read_dir(minio.drives.join("d1/photos/damaged"))?.count(), 24);
    assert_eq!(first_finding(&recording, "background-work")?["subject"], "healing.Object");
    Ok(())
}

#[test]
fn requests_that_queue_on_one_key_are_named() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let _cpus = first_call_on_cpus(&minio)?;
    let recording = Recording::of(minio.pid(), "", || {
        (0..20).try_for_each(|index| minio.put(&format!("cold-{index}"), 10))?;
        scope(|scope| {
            let writers =
                [(); 24].map(|()| scope.spawn(|| (0..15).try_for_each(|_| minio.put("hot", 10))));
            writers.into_iter().try_for_each(|writer| writer.join().unwrap())
        })
    })?;
    assert_eq!(first_finding(&recording, "lock")?["subject"], "photos/hot");
    Ok(())
}

/// Signed requests wait for a webhook, which takes `delay` milliseconds. Also returns its address.
pub fn with_webhook(delay: &'static AtomicU64) -> Result<(Minio, String)> {
    let webhook = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let address = webhook.server_addr().to_string();
    std::thread::spawn(move || {
        for request in webhook.incoming_requests() {
            sleep(Duration::from_millis(delay.load(Relaxed)));
            let _ = request.respond(tiny_http::Response::from_string(r#"{"result":true}"#));
        }
    });
    let environment = vec![("MINIO_POLICY_PLUGIN_URL", format!("http://{address}"))];
    let minio = Minio::start_with(&Options { environment, in_memory: true, ..Options::default() })?;
    minio.local_file("file", 10)?;
    Ok((minio, address))
}

#[test]
fn a_slow_webhook_is_named_and_explains_its_requests_time() -> Result<()> {
    static DELAY: AtomicU64 = AtomicU64::new(0);
    let (minio, address) = with_webhook(&DELAY)?;
    let record = |delay| {
        DELAY.store(delay, Relaxed);
        Recording::of(minio.pid(), "", || {
            under_load(&minio, || minio.mc("cp file local/photos/signed").map(drop))
        })
    };
    assert_eq!(record(0)?.analyze("")?["findings"], serde_json::json!([]));
    let recording = record(1000)?;
    assert!(budget_share(slow_requests(&recording.spans()?, 1000), &["service"]) > 0.9);
    let finding = first_finding(&recording, "dependency")?;
    assert_eq!(finding["subject"], address);
    let places = finding["evidence"]["time_spent"].as_array().unwrap();
    let [waited, whole] =
        [&places[0], places.last().unwrap()].map(|it| it["slow_ns"].as_f64().unwrap());
    assert_eq!(places[0]["place"], format!("waiting for {address}"));
    assert!(waited >= 1e9 && waited >= 0.9 * whole, "{finding:#}");
    Ok(())
}
