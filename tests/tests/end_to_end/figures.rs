//! The counts and percentiles of a recording, against what the client sent.

use std::{net::Shutdown, thread::sleep, time::Duration};

use anyhow::Result;
use borehole_tests::{
    clients::raw_client::{RawClient, head},
    process::{Running, bystander, free_port, wait_for},
    recording::Recording,
    service::Service,
};
use serde_json::Value;

use crate::{errors::assert_one_line, findings::with_healthy_drives};

fn operation<'a>(analysis: &'a Value, name: &str) -> &'a Value {
    let all = analysis["operations"].as_array().unwrap();
    all.iter().find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

#[test]
fn a_sampled_recording_gives_the_figures_of_all_requests_and_no_false_change() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let [sampled, whole] = [Recording::reserve()?, Recording::reserve()?];
    let flags = "--type s3 --sample-rate 0.1 --keep-slow 500ms --keep-errors";
    let recorders = [sampled.start(minio.pid(), flags)?, whole.start(minio.pid(), "--type s3")?];
    // 2,000 uploads, of which 8 are slow and 8 are broken off.
    let mut client = RawClient::connect(&minio.address)?;
    (0..1984).try_for_each(|_| client.put("/photos/quick", "x").map(drop))?;
    let open = |index| {
        let mut client = RawClient::connect(&minio.address)?;
        client.send(&head(&format!("PUT /photos/{index}"), "Content-Length: 1\r\n"))?;
        anyhow::Ok(client)
    };
    (0..8).try_for_each(|index| open(index).map(drop))?;
    let slow = (8..16).map(open).collect::<Result<Vec<_>>>()?;
    sleep(Duration::from_millis(1500));
    slow.into_iter().try_for_each(|mut client| client.send("x")?.read().map(drop))?;
    recorders.into_iter().try_for_each(|mut it| it.stop_after(|| Ok(())).map(drop))?;

    let (estimate, truth) = (sampled.analyze(&format!("--against {whole}"))?, whole.analyze("")?);
    let [estimated, exact] = [&estimate, &truth].map(|it| operation(it, "s3.PutObject"));
    assert_eq!([&exact["count"], &exact["kept"], &exact["errors"]], [2000, 2000, 8]);
    // Five standard deviations of a sample of 200.
    assert!(estimated["count"].as_u64().unwrap().abs_diff(2000) < 670, "{estimated}");
    assert!(estimated["kept"].as_u64() < Some(300) && estimated["errors"] == 8, "{estimated}");
    assert!(estimated["p99_ns"].as_u64() < Some(1_000_000_000), "{estimated}");
    let changes = &estimate["changes"]["sentences"];
    assert!(changes[0].as_str().unwrap().starts_with("No "), "{changes:#}");
    Ok(())
}

#[test]
fn a_client_that_gives_up_is_a_failure_in_spans_and_in_metrics() -> Result<()> {
    let (minio, address) = (with_healthy_drives(false)?, format!("127.0.0.1:{}", free_port()?));
    let flags = format!("--pid {} --metrics-listen {address}", minio.pid());
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(1)?;
    // A download that nobody reads holds the key's lock, so the deletes wait.
    minio.put("hot", 40 << 20)?;
    let mut reader = RawClient::connect(&minio.address)?;
    reader.send(&head("GET /photos/hot", ""))?.read_head()?;
    let recording = Recording::of(minio.pid(), "--type s3 --sample-rate 0 --keep-errors", || {
        (0..5).try_for_each(|_| {
            let mut client = RawClient::connect(&minio.address)?;
            client.send(&head("DELETE /photos/hot", ""))?;
            sleep(Duration::from_millis(100));
            client.0.get_ref().shutdown(Shutdown::Write)?;
            assert_eq!(client.read_head()?.status, 499);
            Ok(())
        })
    })?;
    let spans = recording.spans()?;
    let kept: Vec<_> = spans.all.iter().map(|it| (it.line(&["error.type"]), it.failed)).collect();
    assert_eq!(kept, vec![("s3.DeleteObject client_disconnected".into(), true); 5]);
    wait_for("the metrics", || {
        let text =
            ureq::get(format!("http://{address}/metrics")).call()?.body_mut().read_to_string()?;
        let is_count =
            |line: &str| line.contains("DeleteObject") && line.ends_with(r#"kind="failed"} 5"#);
        Ok(text.lines().any(is_count).then_some(()))
    })
}

#[test]
fn an_operators_capture_keeps_what_the_caller_did_not_sample() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let mut client = RawClient::connect(&minio.address)?;
    let recording = Recording::of(minio.pid(), "--type s3,os", || {
        (1..=20).try_for_each(|id| {
            let context = format!("traceparent: 00-{id:032x}-{id:016x}-00\r\n");
            client.ask("GET /photos/absent", &context).map(drop)
        })
    })?;
    let spans = recording.spans()?;
    assert_eq!(spans.of_type("S3").filter(|it| spans.below(it).next().is_some()).count(), 20);
    Ok(())
}

#[test]
fn a_subscription_sets_no_percentile_and_saves_no_flight_file() -> Result<()> {
    let minio = with_healthy_drives(false)?;
    let flags = format!("--pid {} --flight 1s --sample-rate 1 --type s3,admin", minio.pid());
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(1)?;
    assert_eq!(service.setting("target:flight sample_rate")?, ["1", "--sample-rate"]);
    let recording = Recording::of(minio.pid(), "--type s3,admin --stuck-after 1s", || {
        let mut watcher = Running::start(&mut minio.mc_command("watch local/photos")?)?;
        let mut tracer = Running::start(&mut minio.mc_command("admin trace local")?)?;
        for subscriber in [&mut watcher, &mut tracer] {
            subscriber.wait_until("it saw an upload", |it| {
                minio.put("seen", 1).is_ok() && it.stdout().contains("seen")
            })?;
        }
        sleep(Duration::from_secs(2));
        Ok(())
    })?;
    let said = service.agent.stop()?;
    assert!(!said.contains("a request was slow"), "{said}");
    let analysis = recording.analyze("")?;
    assert_eq!(operation(&analysis, "s3.ListenBucketNotification"), &Value::Null);
    assert_eq!(analysis["long_running"].as_array().unwrap().len(), 2, "{analysis:#}");
    assert_eq!(analysis["findings"], serde_json::json!([]));
    Ok(())
}

#[test]
fn a_sampling_flag_with_nowhere_to_go_is_refused() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (process, dir) = (bystander()?, dir.path().display());
    let run = format!(
        "run --pid {} --control {dir}/control --history off --sample-rate 0.5",
        process.pid()
    );
    assert_one_line(&[], &run, 2, &["--sample-rate has no effect", "--endpoint"])
}
