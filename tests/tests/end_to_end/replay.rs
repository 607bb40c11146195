//! Recordings on their way to real back ends, and other producers' files on their way in.

use std::{fs, time::UNIX_EPOCH};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    backends::{
        collector::{Answer, Collector},
        jaeger::Jaeger,
        otel_collector::OtelCollector,
    },
    process::{free_port, output, wait_for},
    recording::{Recording, spans_in},
    servers::minio::Minio,
    spans::{Span, Spans},
};
use serde_json::{Value, json};

use crate::errors::{assert_one_line, outcome};

fn busy_recording(minio: &Minio) -> Result<Recording> {
    Recording::of(minio.pid(), "", || {
        (0..60).try_for_each(|index| minio.put(&format!("key-{index}"), 900_000))
    })
}

fn replay(arguments: &str) -> Result<String> {
    output(&mut agent::command(&[], &format!("replay {arguments}"))?)
}

/// Everything about each span, in an order that does not depend on the back end.
fn exactly(spans: &Spans) -> Vec<String> {
    let mut lines: Vec<_> = spans.all.iter().map(|span| format!("{span:?}")).collect();
    lines.sort();
    lines
}

#[test]
fn a_recording_replayed_into_jaeger_has_the_spans_that_proxy_sent_beside_it() -> Result<()> {
    let (minio, live) = (Minio::start()?, Jaeger::start(None)?);
    minio.local_file("file", 1_000_000)?;
    let mut proxy =
        Agent::start(&format!("proxy --pid {} --endpoint {}", minio.pid(), live.http_url))?;
    let recording = Recording::of(minio.pid(), "", || {
        minio.mc("cp file local/photos/by-mc")?;
        minio.s5cmd("cp file s3://photos/by-s5cmd")?;
        minio.boto3("round_trip.py", "by-boto3").map(drop)
    })?;
    proxy.stop()?;

    // Two agents draw their own ids and read the clock apart. A block completion can miss either.
    let shape = |spans: &Spans| {
        let describe = |span: &Span| {
            let stable = span
                .attributes
                .iter()
                .filter(|(name, _)| !name.ends_with("_ns") && *name != "borehole.incomplete");
            let stable = stable.filter(|(name, _)| span.count() == 1 || !name.ends_with("path"));
            format!("{} {:?}", spans.lineage(span), stable.collect::<Vec<_>>())
        };
        let of_requests =
            spans.all.iter().filter(|span| spans.root(span).is("S3") && !span.is("Disk"));
        let mut lines: Vec<_> = of_requests.map(describe).collect();
        lines.sort();
        lines
    };
    let (proxied, recorded) = (live.spans("minio")?, recording.spans()?);
    assert!(proxied.of_type("S3").count() >= 6 && recorded.of_type("Disk").count() > 0);
    for protocol in ["http/protobuf", "grpc"] {
        let later = Jaeger::start(None)?;
        let url = if protocol == "grpc" { &later.grpc_url } else { &later.http_url };
        replay(&format!("{recording} --protocol {protocol} --endpoint {url}"))?;
        let replayed = later.spans("minio")?;
        assert_eq!((replayed.all.len(), replayed.dangling()), (recorded.all.len(), 0));
        assert_eq!(shape(&replayed), shape(&proxied));
    }
    Ok(())
}

#[test]
fn replay_waits_for_a_busy_collector_and_counts_what_one_refuses() -> Result<()> {
    let recording = busy_recording(&Minio::start()?)?;
    let recorded = recording.spans()?;
    let run = |script: &[Answer], arguments: &str| {
        let collector = Collector::start()?;
        collector.log().script.extend(script);
        let (code, _, log) =
            outcome(&[], &format!("replay {recording} --endpoint {} {arguments}", collector.url))?;
        anyhow::Ok((code, log, collector))
    };
    let refuse = |status, retry_after| Answer::Refuse { status, retry_after };

    let (code, log, busy) =
        run(&[refuse(429, Some(6)), refuse(503, None), Answer::Accept, refuse(503, None)], "")?;
    assert!(code == 0 && log.contains("waiting: it answered HTTP 429"), "{log}");
    assert_eq!(exactly(&busy.spans()), exactly(&recorded));
    let posts = &busy.log().posts;
    assert!(posts.len() > 4 && (posts[1].at - posts[0].at).as_secs() >= 6);

    let (code, log, strict) = run(&[refuse(400, None), Answer::Reject { spans: 7 }], "")?;
    let refused = recorded.all.len() - strict.spans().all.len() + 7;
    assert!(
        code == 1 && log.contains(&format!("refused {refused} of {} spans", recorded.all.len())),
        "{log}"
    );

    let before = UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let chosen = run(&[], "--type s3,os --shift-to-now")?.2.spans();
    assert_eq!(chosen.all.len(), recorded.of_type("S3").chain(recorded.of_type("OS")).count());
    let last_end = chosen.all.iter().map(|span| span.end).max().unwrap();
    assert!(
        chosen.dangling() == 0
            && (before..UNIX_EPOCH.elapsed()?.as_nanos() as u64).contains(&last_end)
    );
    let [old, new] =
        [&recorded, &chosen].map(|spans| spans.request("s3.PutObject", "key-0").unwrap());
    assert_eq!((new.end - new.start, &new.trace), (old.end - old.start, &old.trace));
    assert!(chosen.below(new).any(|call| call.name == "os.fdatasync" && call.parent == new.id));

    let (code, _, log) =
        outcome(&[], &format!("replay {recording} --endpoint http://127.0.0.1:{}", free_port()?))?;
    assert!(
        code == 1
            && log.contains("0 spans accepted")
            && log.contains("check that a collector listens"),
        "{log}"
    );
    Ok(())
}

#[test]
fn the_opentelemetry_collector_reads_a_recording_and_borehole_reads_its_files() -> Result<()> {
    let minio = Minio::start()?;
    let recording = busy_recording(&minio)?;
    let (recorded, file) = (recording.spans()?, |name: &str| recording.dir.path().join(name));
    let collector = OtelCollector::reading(&recording.path, &file("read"))?;
    let read = wait_for("every span", || {
        let spans = spans_in(&fs::read_to_string(file("read")).unwrap_or_default()).ok();
        Ok(spans.filter(|spans| spans.all.len() >= recorded.all.len()))
    })?;
    let log = collector.stop()?;
    assert!(!log.contains("\terror\t") && !log.contains("\twarn\t"), "{log}");
    assert_eq!(exactly(&read), exactly(&recorded));

    let (collector, url) = OtelCollector::receiving(&[
        json!({ "path": file("plain") }),
        json!({ "path": file("packed"), "compression": "zstd" }),
        json!({ "path": file("protobuf"), "format": "proto" }),
    ])?;
    let server = Recording::of(minio.pid(), "", || {
        minio.boto3("instrumented_app.py", &format!("by-the-app {url}")).map(drop)
    })?;
    collector.stop()?;
    let application = spans_in(&fs::read_to_string(file("plain"))?)?;
    for name in ["plain", "packed"] {
        let (path, sink) = (file(name).display().to_string(), Collector::start()?);
        replay(&format!("{path} --endpoint {}", sink.url))?;
        assert_eq!(exactly(&sink.spans()), exactly(&application));
        // The application's file and the server's hold two halves of one trace.
        let [alone, merged] = [server.analyze("")?, server.analyze(&path)?];
        let operations = merged["operations"].as_array().unwrap().iter().map(|it| &it["name"]);
        assert_eq!(operations.collect::<Vec<&Value>>(), ["save photo", "s3.PutObject"]);
        assert_eq!(merged["traces"], alone["traces"]);
        assert_eq!(
            merged["spans"],
            alone["spans"].as_u64().unwrap() + application.all.len() as u64
        );
    }
    assert_one_line(
        &[],
        &format!("analyze {}", file("protobuf").display()),
        1,
        &["not a recording", "format json"],
    )
}
