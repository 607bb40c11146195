use std::sync::Arc;

use borehole_engine::sample::Redaction;
use borehole_model::{
    loss::{Loss, Losses},
    span::{Attr, Trace},
    trace_type::TraceType,
};
use proptest::prelude::*;

use super::{
    Registry, Request,
    registry::MAX_SERIES,
    text::{Format, Page},
};

fn request(bucket: &str, status: u64, milliseconds: u64) -> Trace {
    let mut trace = Trace::chain(&[TraceType::S3]);
    let root = &mut trace.spans[0];
    (root.name, root.end, root.failed) = ("s3.Get".into(), milliseconds * 1_000_000, status >= 500);
    root.attributes.set(Attr::Method, "GET");
    root.attributes.set(Attr::Bucket, bucket.to_owned());
    root.attributes.set(Attr::Status, status);
    trace
}

fn registry_of(traces: &[Trace], losses: Arc<Losses>) -> Registry {
    let mut registry = Registry::new(losses);
    traces.iter().filter_map(Request::of).for_each(|request| registry.count(&request));
    registry
}

fn page(registry: &Registry, redact: &str, format: Format) -> String {
    Page(&registry.families(&Redaction::parse(redact, b"").unwrap()), format).to_string()
}

/// The rest of each line that starts with a metric's name.
fn lines(traces: &[Trace], redact: &str, metric: &str) -> Vec<String> {
    let page = page(&registry_of(traces, Arc::default()), redact, Format::Prometheus);
    let start = format!("borehole_request_{metric}{{operation=\"s3.Get\"");
    page.lines().filter_map(|line| Some(line.strip_prefix(&start)?.to_owned())).collect()
}

const COUNT: &str = "duration_seconds_count";

#[test]
fn a_bucket_gets_its_series_once_the_server_has_shown_that_it_is_there() {
    let traces = [("b", 403), ("b", 200), ("b", 403), ("b", 503), ("made-up", 404), ("too", 500)];
    let traces = traces.map(|(bucket, status)| request(bucket, status, 1));
    assert_eq!(lines(&traces, "", COUNT), ["} 3", r#",bucket="b"} 3"#]);
    let errors = [
        r#",kind="failed"} 1"#,
        r#",kind="refused"} 2"#,
        r#",bucket="b",kind="failed"} 1"#,
        r#",bucket="b",kind="refused"} 1"#,
    ];
    assert_eq!(lines(&traces, "", "errors_total"), errors);
}

#[test]
fn a_duration_on_a_bound_belongs_below_it() {
    let traces = [1, 2, 61_000].map(|milliseconds| request("", 200, milliseconds));
    let buckets = lines(&traces, "", "duration_seconds_bucket");
    assert_eq!(buckets[2..5], [r#",le="0.0005"} 0"#, r#",le="0.001"} 1"#, r#",le="0.0025"} 2"#]);
    assert_eq!(buckets[17..], [r#",le="60.0"} 2"#, r#",le="+Inf"} 3"#]);
    assert_eq!(lines(&traces, "", "duration_seconds_sum"), ["} 61.003"]);
}

#[test]
fn reports_of_stuck_requests_and_calls_between_nodes_are_not_counted() {
    let mut traces = [0; 3].map(|_| request("", 200, 1));
    traces[0].origin.stuck_for = Some(Default::default());
    traces[1].spans[0].attributes.set(Attr::RpcSystem, "any");
    assert_eq!(lines(&traces, "", COUNT), ["} 1"]);
}

#[test]
fn dropped_buckets_are_added_up_and_hashed_ones_are_as_in_spans() {
    let mut traces = ["first", "second"].map(|bucket| request(bucket, 200, 1));
    assert_eq!(lines(&traces, "bucket=drop", COUNT), ["} 2"]);
    let hashed = lines(&traces[..1], "bucket", COUNT);
    Redaction::parse("bucket", b"").unwrap().apply(&mut traces[0]);
    let in_span = traces[0].spans[0].attributes.text(Attr::Bucket).unwrap();
    assert_eq!(hashed, [format!(",bucket=\"{in_span}\"}} 1")]);
}

#[test]
fn past_the_bound_a_request_is_counted_without_its_bucket() {
    let traces: Vec<_> = (0..MAX_SERIES + 7).map(|it| request(&it.to_string(), 200, 1)).collect();
    let (counts, losses) = (lines(&traces, "", COUNT), Arc::<Losses>::default());
    registry_of(&traces, losses.clone());
    assert_eq!((counts.len(), &*counts[0]), (MAX_SERIES + 1, "} 7"));
    assert_eq!(losses.get(Loss::SeriesTableFull), 7);
}

#[test]
fn only_open_metrics_has_exemplars() {
    let traces = [request("b", 200, 2)];
    let mut registry = registry_of(&traces, Arc::default());
    registry.point_to(&Request::of(&traces[0]).unwrap());
    let ids = format!("trace_id=\"{:032x}\",span_id=\"{:016x}\"", 1, 1);
    let line = format!("le=\"0.0025\"}} 1 # {{{ids}}} 0.002 0.002\n");
    assert!(page(&registry, "", Format::OpenMetrics).contains(&line));
    assert!(!page(&registry, "", Format::Prometheus).contains("trace_id"));
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn a_name_from_the_wire_stays_inside_its_quotes(bucket in r#"[a"\\\n\r\x1b{}\u{202e}]{1,9}"#) {
        let counts = lines(&[request(&bucket, 200, 1)], "", COUNT);
        let value = counts[0].strip_prefix(",bucket=\"").and_then(|it| it.strip_suffix("\"} 1"));
        let unescaped = value.unwrap().replace(r"\\", "").replace("\\\"", "");
        prop_assert!(unescaped.chars().all(|c| c.is_ascii_graphic() && !"\"\\".contains(c)));
    }
}

#[test]
fn a_served_remote_call_is_counted_apart_from_the_requests() {
    let mut call = Trace::chain(&[TraceType::Rpc]);
    (call.origin.is_served_call, call.spans[0].name) = (true, "om.LookupKey".into());
    call.spans[0].attributes.set(Attr::Error, "KEY_NOT_FOUND");
    let page = page(&registry_of(&[call], Arc::default()), "", Format::Prometheus);
    let line = r#"borehole_rpc_errors_total{operation="om.LookupKey",kind="refused"} 1"#;
    assert!(page.contains(line) && !page.contains("borehole_request_errors_total{"), "{page}");
}
