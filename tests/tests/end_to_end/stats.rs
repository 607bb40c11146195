//! The statistics in a recording, against the client's log and the kernel's own figures.

use std::fs;

use anyhow::Result;
use borehole_tests::{
    clients::workload::Workload,
    process::wait_for,
    recording::Recording,
    servers::minio::{BUCKET, Minio, USER},
};
use serde_json::Value;

use crate::findings::with_healthy_drives;

const UPLOADS: usize = 300;

fn notes(recording: &Recording) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for line in recording.text()?.lines() {
        let line: Value = serde_json::from_str(line)?;
        let attributes = line["resourceSpans"][0]["resource"]["attributes"].as_array().unwrap();
        for note in attributes.iter().filter(|it| it["key"] == "borehole.stats") {
            found.push(serde_json::from_str(note["value"]["stringValue"].as_str().unwrap())?);
        }
    }
    Ok(found)
}

fn record_uploads(minio: &Minio, flags: &str) -> Result<Recording> {
    let uploads = Workload { keys: UPLOADS, ..Workload::new("PUT", "planted/", 1000) };
    let recording = Recording::reserve()?;
    recording.start(minio.pid(), flags)?.stop_after(|| {
        uploads.from(3, "planted-client/1").store(&minio.address)?;
        let has_a_reading = |text: String| text.contains("total_bytes");
        wait_for("a reading", || Ok(recording.text().is_ok_and(has_a_reading).then_some(())))
    })?;
    Ok(recording)
}

#[test]
fn every_request_is_counted_whatever_the_sample_rate() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let notes = notes(&record_uploads(&minio, "--sample-rate 0.001")?)?;
    let groups = notes.iter().filter_map(|it| it["requests"].as_array()).flatten();
    let uploads: Vec<_> = groups.filter(|it| it["operation"] == "s3.PutObject").collect();
    let sum = |name| uploads.iter().map(|it| it["sums"][name].as_u64().unwrap()).sum::<u64>();
    assert_eq!([sum("count"), sum("request_bytes")], [UPLOADS as u64, 1000 * UPLOADS as u64]);
    assert_eq!(
        ["bucket", "prefix", "user", "client", "user_agent"].map(|name| &uploads[0][name]),
        [BUCKET, "planted/", USER, "127.0.0.3", "planted-client/1"]
    );

    let last = &notes.iter().rfind(|it| it["resources"].is_object()).unwrap()["resources"];
    let space = rustix::fs::statvfs(&minio.drives)?;
    assert_eq!(last["file_systems"][0]["space"]["total_bytes"], space.f_blocks * space.f_frsize);
    let limits = fs::read_to_string(format!("/proc/{}/limits", minio.pid()))?;
    let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    assert_eq!(last["max_open_files"].to_string(), line.split_whitespace().nth(3).unwrap());
    Ok(())
}

#[test]
fn redaction_hides_the_names_in_them() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let recording = record_uploads(&minio, "--redact")?;
    assert!(notes(&recording)?.iter().any(|it| it["requests"].is_array()));
    let text = recording.text()?;
    for name in ["planted", BUCKET, USER, "127.0.0.3"] {
        assert!(!text.contains(name), "{name}");
    }
    Ok(())
}
