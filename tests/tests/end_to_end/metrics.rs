//! Metrics as a real Prometheus and a real Collector get them, against what the client sent and
//! what strace saw.

use std::{fs, net::TcpStream, process::Command};

use anyhow::Result;
use borehole_tests::{
    backends::{
        collector::Collector, jaeger::Jaeger, otel_collector::OtelCollector, prometheus::Prometheus,
    },
    clients::raw_client::RawClient,
    process::{Running, Signal, bystander, free_port, output, wait_for},
    servers::minio::{Minio, Options},
    service::Service,
    workspace,
};
use serde_json::Value;

use crate::{errors::assert_one_line, findings::Rigged};

const REQUESTS: &str = "borehole_request_duration_seconds";
const CALLS: &str = "borehole_drive_call_duration_seconds";

/// Returns the address of its metrics too. The tests in `deep_tier` cover metrics from slots.
fn serving(pid: u32, flags: &str) -> Result<(Service, String)> {
    let address = format!("127.0.0.1:{}", free_port()?);
    let flags = format!("--pid {pid} --metrics-listen {address} --deep-tier always {flags}");
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(1).map(|()| (service, address))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[test]
fn every_request_is_counted_at_any_rate_and_exemplars_lead_to_kept_traces() -> Result<()> {
    let minio = Minio::start_with(&Options { in_memory: true, ..Options::default() })?;
    let collector = Collector::start()?;
    let flags = format!("--endpoint {} --sample-rate 0.1", collector.url);
    let (mut service, address) = serving(minio.pid(), &flags)?;
    let (prometheus, mut client) =
        (Prometheus::scraping(&address)?, RawClient::connect(&minio.address)?);
    for round in 0..200 {
        assert_eq!(client.put(&format!("/photos/{round}"), "data")?.status, 200);
        for (path, status) in
            [("photos/0", 200), ("photos/no", 404), (&format!("no-{round}/0"), 403)]
        {
            assert_eq!(client.ask(&format!("GET /{path}"), "")?.status, status);
        }
    }
    let get = r#"service="minio",operation="s3.GetObject""#;
    for (query, count) in [
        (format!(r#"{REQUESTS}_count{{{get},bucket=""}}"#), 200),
        (format!(r#"{REQUESTS}_count{{{get},bucket="photos"}}"#), 400),
        (format!(r#"{REQUESTS}_count{{operation="s3.PutObject",bucket="photos"}}"#), 200),
        (format!(r#"{REQUESTS}_bucket{{le="+Inf"}}"#), 800),
        (format!("count({REQUESTS}_count)"), 3),
        (r#"borehole_request_errors_total{kind="refused"}"#.into(), 400),
        (r#"borehole_request_errors_total{kind="failed"}"#.into(), 0),
        (r#"borehole_servers{state="traced"}"#.into(), 1),
    ] {
        prometheus.await_sum(&query, count.into())?;
    }

    let dashboard: Value =
        serde_json::from_slice(&fs::read(workspace().join("deploy/grafana-dashboard.json"))?)?;
    let queries: Vec<_> = list(&dashboard["panels"]).flat_map(|it| list(&it["targets"])).collect();
    assert!(queries.len() >= 10);
    for query in queries.iter().filter_map(|query| query["expr"].as_str()) {
        let query = query.replace("$__rate_interval", "1m").replace("$instance", ".*");
        wait_for(&query, || prometheus.sum(&query))?;
    }

    let exemplars = prometheus.ask("query_exemplars", &format!("{REQUESTS}_bucket"))?;
    service.agent.stop()?;
    let (spans, mut followed) = (collector.spans(), 0);
    assert!((30..200).contains(&spans.of_type("S3").count()));
    for series in list(&exemplars) {
        for exemplar in list(&series["exemplars"]) {
            let ids = &exemplar["labels"];
            let span =
                spans.all.iter().find(|it| ids["trace_id"] == it.trace && ids["span_id"] == it.id);
            assert_eq!(series["seriesLabels"]["operation"], span.unwrap().name);
            let seconds: f64 = exemplar["value"].as_str().unwrap().parse()?;
            assert_eq!((seconds * 1e9).round() as u64, span.unwrap().end - span.unwrap().start);
            followed += 1;
        }
    }
    assert!(followed >= 3, "{exemplars}");
    Ok(())
}

#[test]
fn with_no_target_each_sync_is_counted_on_its_drive_and_the_slow_drive_stands_out() -> Result<()> {
    let Rigged { minio, drive, .. } = &Rigged::start("d3")?;
    let (_service, address) = serving(minio.pid(), "")?;
    let prometheus = Prometheus::scraping(&address)?;
    let (log, mut strace) = (tempfile::NamedTempFile::new()?, Command::new("strace"));
    strace.args(["-f", "-y", "-e", "trace=fsync,fdatasync", "-p", &minio.pid().to_string(), "-o"]);
    let mut strace = Running::start(strace.arg(log.path()))?;
    strace.wait_until("strace attached", |it| it.stderr().contains("attached"))?;
    drive.set_delay(30);
    (0..10).try_for_each(|round| minio.put(&round.to_string(), 600_000))?;
    prometheus.await_sum(&format!("{REQUESTS}_count"), 10.0)?;
    strace.signal(Signal::INT)?;
    strace.wait()?;

    let slow = minio.drives.join("d3").display().to_string();
    let seen = fs::read_to_string(log)?.lines().filter(|line| line.contains(&slow)).count();
    let syncs = format!(r#"operation="sync",device="{}",mountpoint="{slow}""#, drive.device);
    assert!(seen >= 10);
    prometheus.await_sum(&format!("{CALLS}_count{{{syncs}}}"), seen as f64)?;
    assert!(prometheus.sum(&format!("{CALLS}_sum{{{syncs}}}"))? >= Some(10.0 * 0.03));
    let busiest = prometheus.ask("query", &format!("topk(1, {CALLS}_sum)"))?;
    assert_eq!(busiest["result"][0]["metric"]["mountpoint"], slow);
    assert_eq!(prometheus.sum(&format!(r#"{CALLS}_count{{mountpoint=~"/proc.*|/sys.*"}}"#))?, None);
    Ok(())
}

/// The buckets and counts of the uploads, in the last request of the target with this service name.
fn uploads(requests: &str, name: &str) -> Vec<[String; 2]> {
    let last = requests.lines().rfind(|line| line.contains(&format!("\"{name}\"")));
    let last: Value = serde_json::from_str(last.unwrap_or_default()).unwrap_or_default();
    let metrics = &last["resourceMetrics"][0]["scopeMetrics"][0]["metrics"];
    let durations = list(metrics).filter(|it| it["name"] == "borehole.request.duration");
    let read = |point: &Value| {
        let label = |name: &str| {
            let found = list(&point["attributes"]).find(|it| it["key"] == name);
            found.and_then(|it| it["value"]["stringValue"].as_str()).unwrap_or_default()
        };
        let count = point["count"].as_str().unwrap_or_default();
        (label("operation") == "s3.PutObject").then(|| [label("bucket").into(), count.into()])
    };
    durations.flat_map(|it| list(&it["histogram"]["dataPoints"])).filter_map(read).collect()
}

#[test]
fn each_target_gets_metrics_by_its_own_filters_and_redaction() -> Result<()> {
    let (minio, dir) = (Minio::start()?, tempfile::tempdir()?);
    let file = dir.path().join("metrics.json");
    let (collector, [http, grpc]) = OtelCollector::receiving_metrics(&file)?;
    let (mut service, address) = serving(minio.pid(), "--redact bucket=drop")?;
    for settings in [
        format!("target:a service_name=often endpoint={http} metrics=1s sample_rate=0"),
        format!(
            "target:b service_name=at-exit endpoint={grpc} protocol=grpc metrics=1h redact=off prefix=b"
        ),
    ] {
        service.ask(&format!("config set {settings}"))?;
    }
    ["a1", "a2", "b1"].into_iter().try_for_each(|key| minio.put(key, 10))?;
    let often = || Ok((uploads(&fs::read_to_string(&file)?, "often") == [["", "3"]]).then_some(()));
    wait_for("three uploads", often)?;
    let page =
        ureq::get(format!("http://{address}/metrics")).call()?.into_body().read_to_string()?;
    assert!(page.contains("operation=\"s3.PutObject\"} 3") && !page.contains("photos"), "{page}");

    let refusal = service.ask("config set target:a endpoint=http://localhost:1/spans").unwrap_err();
    assert!(refusal.to_string().contains("ends in /v1/traces"), "{refusal}");
    assert!(!service.agent.stop()?.contains("metrics_unsent"));
    collector.stop()?;
    let requests = fs::read_to_string(&file)?;
    assert_eq!(uploads(&requests, "at-exit"), [["photos", "1"]]);
    assert!(requests.lines().all(|line| line.contains("at-exit") == line.contains("traceId")));
    assert!(requests.lines().all(|line| line.contains("at-exit") == line.contains("photos")));
    Ok(())
}

#[test]
fn the_port_answers_past_idle_clients_and_is_open_only_when_asked_for() -> Result<()> {
    let other = bystander()?;
    let listens = |service: &Service| {
        let owner = format!("pid={},", service.agent.0.pid());
        output(Command::new("ss").arg("-Hltnp")).map(|all| all.contains(&owner))
    };
    let (service, address) = serving(other.pid(), "")?;
    let _idle = (0..100).map(|_| TcpStream::connect(&address)).collect::<Result<Vec<_>, _>>()?;
    let status = |line| anyhow::Ok(RawClient::connect(&address)?.ask(line, "")?.status);
    wait_for("readiness", || Ok((status("GET /readyz")? == 200).then_some(())))?;
    let asked = ["GET /healthz", "GET /metrics?a=b", "GET /", "POST /metrics"].map(status);
    assert_eq!(asked.map(Result::unwrap), [200, 200, 404, 405]);

    let watch = format!("watch --pid {} --metrics-listen", other.pid());
    assert_one_line(&[], &format!("{watch} {address}"), 1, &["free port"])?;
    assert_one_line(&[], &format!("{watch} :0"), 2, &[":9464"])?;
    let without = Service::start(tempfile::tempdir()?, &format!("--pid {}", other.pid()), &[])?;
    assert_eq!([listens(&service)?, listens(&without)?], [true, false]);
    Ok(())
}

#[test]
fn the_fleets_collector_passes_on_spans_and_metrics() -> Result<()> {
    let (minio, jaeger, dir) = (Minio::start()?, Jaeger::start(None)?, tempfile::tempdir()?);
    let file = dir.path().join("metrics.json");
    let (_back_end, [metrics, _]) = OtelCollector::receiving_metrics(&file)?;
    let (fleet, endpoint) = OtelCollector::of_fleet(&jaeger.http_url, &metrics)?;
    let flags = format!("--pid {} --endpoint {endpoint} --protocol grpc", minio.pid());
    let settings = [("BOREHOLE_TARGET_METRICS", "1s")];
    let mut service = Service::start(tempfile::tempdir()?, &flags, &settings)?;
    service.agent.await_tracing(1)?;
    minio.put("cat", 10)?;
    let spans = jaeger.await_request("s3.PutObject", "cat")?;
    assert!(spans.below(spans.request("s3.PutObject", "cat").unwrap()).any(|span| span.is("OS")));
    let counted = || {
        Ok((uploads(&fs::read_to_string(&file)?, "borehole") == [["photos", "1"]]).then_some(()))
    };
    wait_for("the upload's count", counted)?;
    let log = fleet.stop()?;
    assert!(!log.contains("\twarn\t") && !log.contains("\terror\t"), "{log}");
    Ok(())
}

#[test]
fn promtool_passes_the_shipped_rules() -> Result<()> {
    let mut promtool = Command::new("promtool");
    let tests = workspace().join("tests/tests/end_to_end/prometheus-rules-test.yaml");
    let said = borehole_tests::process::output(promtool.args(["test", "rules"]).arg(tests))?;
    assert!(said.contains("SUCCESS"), "{said}");
    Ok(())
}
