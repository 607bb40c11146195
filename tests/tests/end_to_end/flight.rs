//! The flight recorder of `run`.

use std::{fs, path::PathBuf};

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    process::wait_for,
    recording::Recording,
    servers::minio::{Minio, Options},
    service::Service,
    spans::budget_share,
};

use crate::findings::{Rigged, everyday_traffic, under_load};

fn files(service: &Service) -> Vec<PathBuf> {
    let entries = fs::read_dir(service.dir.path().join("flights")).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.map(|entry| entry.path()).filter(|it| it.extension().is_some()).collect();
    files.sort();
    files
}

fn dump(service: &Service) -> Result<Recording> {
    let recording = Recording::reserve()?;
    service.ask(&format!("dump -o {recording}")).map(|_| recording)
}

#[test]
fn one_stall_under_load_is_saved_and_its_drive_is_named() -> Result<()> {
    let rigged @ Rigged { minio, .. } = &Rigged::start("d3")?;
    let mut service =
        Service::start(tempfile::tempdir()?, &format!("--pid {} --flight 2s", minio.pid()), &[])?;
    service.agent.await_tracing(1)?;
    everyday_traffic(minio, 60)?;
    assert_eq!(dump(&service)?.analyze("")?["findings"], serde_json::json!([]));
    assert_eq!(files(&service).len(), 1, "only the dump");

    under_load(minio, || rigged.stall_upload("stalled"))?;
    everyday_traffic(minio, 10)?;
    let path = wait_for("the recording", || Ok(files(&service).get(1).cloned()))?;
    let recording = Recording { path, ..Recording::reserve()? };
    let (spans, first) = (recording.spans()?, &recording.analyze("")?["findings"][0]);
    assert!(spans.request("s3.PutObject", "stalled").unwrap().milliseconds() > 2000);
    assert!(spans.all.iter().any(|span| span.get("aws.s3.key").starts_with("everyday")));
    assert!(budget_share(spans.request("s3.PutObject", "stalled"), &["disk"]) > 0.9);
    assert_eq!(first["cause"], "slow-drive", "{first:#}");
    assert!(first["subject"].as_str().unwrap().ends_with("/d3"), "{first:#}");
    Ok(())
}

#[test]
fn it_is_turned_on_live_keeps_its_caps_and_forgets_names_that_are_now_hidden() -> Result<()> {
    let (minio, collector) = (
        Minio::start_with(&Options { in_memory: true, ..Options::default() })?,
        Collector::start()?,
    );
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!("--pid {} --flight-max-files 2", minio.pid()),
        &[],
    )?;
    let refusal = |service: &Service, arguments| service.ask(arguments).unwrap_err().to_string();
    assert!(refusal(&service, "dump").contains("flight=on"));
    service.ask("config set target:local flight=1h sample_rate=1 type=s3")?;
    assert!(refusal(&service, "config set target:other flight=on").contains("one target only"));
    assert!(
        refusal(&service, "config set target:local endpoint=http://localhost:1")
            .contains("of its own")
    );
    service.agent.await_tracing(1)?;
    minio.put("plain-name", 10)?;
    let path = service.ask("dump")?.trim().into();
    assert!(
        Recording { path, ..Recording::reserve()? }
            .spans()?
            .request("s3.PutObject", "plain-name")
            .is_some()
    );

    service.ask("config set agent redact=key")?;
    minio.put("plain-name", 10)?;
    for _ in 0..2 {
        let recording = dump(&service)?;
        let (spans, text) = (recording.spans()?, recording.text()?);
        assert!(spans.of_type("S3").count() == 1 && !text.contains("plain-name"), "{text}");
    }
    assert_eq!(files(&service).len(), 2);

    service.ask(&format!(
        "config set target:local flight=off redact=off endpoint={}",
        collector.url
    ))?;
    minio.put("exported", 10)?;
    collector.await_request("s3.PutObject", "exported").map(drop)
}
