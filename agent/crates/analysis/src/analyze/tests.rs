use std::sync::Arc;

use borehole_model::{
    span::{Attr, Attributes, SpanKind, Trace, name},
    trace_type::TraceType::{self, Disk, Os, S3, Scanner, Storage, Wait},
};
use borehole_otlp::recording::{
    span_lines,
    testing::{FORMAT_1, lines_of},
};
use proptest::prelude::*;

mod sampled;
mod stats;

use super::{critical_path, load::load, *};
use crate::present::{html, report};

const MS: u64 = 1_000_000;
const EPOCH: u64 = 1_700_000_000_000 * MS;

/// Builds a trace. Times are in milliseconds.
struct Sketch(Trace);

impl Sketch {
    fn new(id: u64, name: &'static str, trace_type: TraceType, times: [u64; 2]) -> Self {
        let mut sketch = Self(Trace { id: u128::from(id).into(), ..Trace::chain(&[]) });
        sketch.add(None, name, trace_type, times);
        sketch.0.spans[0].kind =
            if trace_type == S3 { SpanKind::Server } else { SpanKind::Internal };
        sketch
    }

    fn add(
        &mut self,
        parent: Option<u64>,
        name: &'static str,
        trace_type: TraceType,
        [start, end]: [u64; 2],
    ) -> u64 {
        let (id, mut span) =
            (self.0.spans.len() as u64 + 1, Trace::chain(&[trace_type]).spans.remove(0));
        (span.id, span.parent, span.name, span.kind) =
            (id.into(), parent.map(Into::into), name.into(), SpanKind::Internal);
        (span.start, span.end) = (EPOCH + start * MS, EPOCH + end * MS);
        self.0.spans.push(span);
        id
    }

    /// On the span that was added last.
    fn set(&mut self, name: Attr, value: impl Into<borehole_model::span::Value>) -> &mut Self {
        self.0.spans.last_mut().unwrap().attributes.set(name, value);
        self
    }

    fn sync(&mut self, drive: usize, times: [u64; 2]) -> &mut Self {
        let storage = self.add(Some(1), "storage.CreateFile", Storage, times);
        self.set(Attr::Drive, format!("/d{drive}")).add(Some(storage), "os.fdatasync", Os, times);
        self.set(Attr::FilePath, format!("/d{drive}/.minio.sys/tmp/part.1"))
    }
}

/// An upload each 100 ms, which waits for every drive. `syncs` gives the drives' times.
fn uploads(count: u64, syncs: impl Fn(u64) -> [u64; 4]) -> Vec<Trace> {
    let upload = |index| {
        let (start, syncs) = (index * 100, syncs(index));
        let mut sketch = Sketch::new(
            index + 1,
            "s3.PutObject",
            S3,
            [start, start + syncs.iter().max().unwrap() + 1],
        );
        sketch
            .set(Attr::Bucket, "b")
            .set(Attr::Key, format!("Key-{index}"))
            .set(Attr::Method, "PUT");
        syncs
            .into_iter()
            .enumerate()
            .for_each(|(drive, took)| _ = sketch.sync(drive, [start, start + took]));
        sketch.0
    };
    (0..count).map(upload).collect()
}

fn analysis(files: &[Vec<Trace>]) -> Analysis {
    let lines = |traces: &Vec<Trace>| lines_of(span_lines(traces, &[]).unwrap().concat());
    Analysis::new(load(files.iter().map(lines).collect()).unwrap())
}

fn causes(traces: Vec<Trace>) -> Vec<String> {
    let findings = findings::diagnose(&analysis(&[traces])).findings;
    findings.iter().map(|it| format!("{} {}", it.cause.name(), it.subject)).collect()
}

/// Scanner calls on each drive, 1,000 a second in all, during these uploads.
fn scanner(during: std::ops::Range<u64>) -> impl Iterator<Item = Trace> {
    during.map(|index| {
        let times = [index * 100, index * 100 + 99];
        let mut sketch = Sketch::new(10_000 + index, "scanner.ScanCycle", Scanner, times);
        (0..4).for_each(|drive| {
            _ = sketch.sync(drive, times).set(Attr::Count, 25).set(Attr::Busy, 50 * MS)
        });
        sketch.0
    })
}

#[test]
fn requests_that_lay_unread_blame_the_server_once_whether_or_not_it_resumed() {
    let report = || {
        let mut sketch = Sketch::new(1, "s3.Unknown", S3, [100, 10_100]);
        sketch.set(Attr::Unread, 10_000 * MS).set(Attr::Incomplete, "stuck");
        sketch.0
    };
    let mut resumed = Sketch::new(2, "s3.GetObject", S3, [0, 12_008]);
    resumed.set(Attr::Method, "GET").set(Attr::Unread, 12_000 * MS);
    for (traces, words) in [
        (vec![report()], "1 request still lay unread"),
        (vec![report(), resumed.0], "1 request took 12.0 s on average"),
    ] {
        let [finding] = &findings::diagnose(&analysis(&[traces])).findings[..] else { panic!() };
        assert_eq!(finding.cause.name(), "server-stall");
        assert!(finding.sentence.contains(words), "{}", finding.sentence);
    }
}

#[test]
fn the_critical_path_follows_what_was_waited_for() {
    let mut sketch = Sketch::new(1, "s3.GetObject", S3, [0, 100]);
    sketch.sync(0, [10, 20]).sync(1, [10, 40]).sync(2, [10, 500]);
    sketch.add(Some(1), "os.read", Os, [50, 90]);
    sketch.set(Attr::Count, 9).set(Attr::Busy, 4 * MS);
    let analysis = analysis(&[vec![sketch.0]]);
    let mut reader = analysis.store.reader();
    let tree = reader.tree(analysis.units[0].trace);
    let mut path = critical_path(&tree, 0);
    path.sort();
    let shown = path
        .iter()
        .map(|(index, own)| (tree[*index].name, tree[*index].text(Attr::Drive), own / MS));
    assert_eq!(
        shown.collect::<Vec<_>>(),
        [
            ("s3.GetObject", None, 66),
            ("storage.CreateFile", Some("/d1"), 0),
            ("os.fdatasync", None, 30),
            ("os.read", None, 4)
        ]
    );
}

#[test]
fn a_drive_is_slow_beside_its_peers_even_now_and_then() {
    assert_eq!(causes(uploads(50, |_| [1, 1, 40, 1])), ["slow-drive /d2"]);
    assert_eq!(
        causes(uploads(500, |index| [1, if index % 50 == 0 { 400 } else { 1 }, 1, 1])),
        ["slow-drive /d1"]
    );
    assert_eq!(causes(uploads(50, |_| [300; 4])), ["drive-saturation /d0, /d1, /d2, /d3"]);
}

#[test]
fn stalls_that_hit_every_drive_or_one_by_chance_blame_none() {
    assert_eq!(causes(uploads(200, |index| [if index % 20 == 0 { 90 } else { 2 }; 4])), [""; 0]);
    assert_eq!(causes(uploads(50, |_| [20, 30, 25, 20])), [""; 0]);
    let overview =
        analysis(&[uploads(200, |index| [2, 2, 2, if index == 7 { 400 } else { 3 }])]).overview();
    assert!(overview.findings.is_empty() && overview.verdict.contains("does not show a cause"));
    assert_eq!(overview.time_spent[0].place, "os.fdatasync on /d3");
    assert_eq!(
        (overview.time_spent[0].slow_ns, overview.time_spent[0].typical_ns),
        (400 * MS, Some(3 * MS))
    );
}

#[test]
fn background_work_is_blamed_only_when_requests_suffer_with_it() {
    let with_scanner =
        |traces: Vec<Trace>| causes(traces.into_iter().chain(scanner(50..100)).collect());
    assert_eq!(with_scanner(uploads(100, |_| [2; 4])), [""; 0]);
    let during = |index| if index >= 50 { 60 } else { 2 };
    assert_eq!(
        with_scanner(uploads(100, |index| [2, during(index), 2, 2])),
        ["background-work scanner.ScanCycle"]
    );
    assert_eq!(with_scanner(uploads(100, |_| [2, 60, 2, 2])), ["slow-drive /d1"]);
}

/// A sync that no request waits for, on one of three devices.
fn background_sync(id: u64, drive: u64, file: &str, times: [u64; 2]) -> Trace {
    let mut sketch = Sketch::new(id * 3 + drive, "os.fdatasync", Os, times);
    sketch.set(Attr::FilePath, format!("/node{drive}/{file}")).add(
        Some(1),
        "disk.write",
        Disk,
        times,
    );
    sketch.set(Attr::Device, format!("sd{drive}"));
    sketch.0
}

/// Each drive has so many syncs of a log. The second drive is slow, and busy for most of the time.
fn log_syncs(counts: [u64; 3]) -> Vec<Trace> {
    let sync = |drive, index| {
        let (start, took) = (10 + index * 100, if drive == 1 { 60 } else { 1 });
        background_sync(index + 1, drive, "ratis/log", [start, start + took])
    };
    (0..3).flat_map(|drive| (0..counts[drive as usize]).map(move |it| sync(drive, it))).collect()
}

#[test]
fn background_work_excuses_a_slow_drive_only_if_its_peers_have_less() {
    assert_eq!(causes(log_syncs([30, 30, 30])), ["slow-drive sd1"]);
    assert_eq!(causes(log_syncs([10, 30, 10])), [""; 0]);
}

#[test]
fn devices_with_other_work_do_not_excuse_a_slow_log() {
    // The root disks of some servers have one call each, as when a JVM loads a class.
    for (call, took) in [("os.read", 1), ("os.read", 100), ("os.fdatasync", 1)] {
        let strays = (3..7).map(|drive| {
            let mut stray = background_sync(100 + drive, drive, "lib/a.jar", [500, 500 + took]);
            stray.spans[0].name = call.into();
            stray
        });
        let traces = log_syncs([30, 30, 30]).into_iter().chain(strays);
        assert_eq!(causes(traces.collect()), ["slow-drive sd1"], "beside {call} of {took} ms");
    }
}

#[test]
fn a_log_is_compared_with_its_peers_also_when_a_data_directory_was_seen_on_its_device_first() {
    let block = background_sync(0, 1, "data/hdds/CID-1/1.block", [0, 1]);
    let traces = [block].into_iter().chain(log_syncs([30, 30, 30]));
    assert_eq!(causes(traces.collect()), ["slow-drive sd1"]);
}

#[test]
fn one_long_call_on_each_peer_does_not_excuse_a_drive_that_is_slow_throughout() {
    let stalls = [0, 2].map(|drive| background_sync(100, drive, "ratis/log", [3000, 3600]));
    let traces = log_syncs([30, 30, 30]).into_iter().chain(stalls);
    assert_eq!(causes(traces.collect()), ["slow-drive sd1"]);
}

#[test]
fn a_slow_device_with_a_log_and_a_data_directory_is_one_finding() {
    let block = |drive, index: u64| {
        let (start, took) = (75 + index * 100, if drive == 1 { 30 } else { 1 });
        background_sync(index + 100, drive, "data/hdds/CID-1/1.block", [start, start + took])
    };
    let blocks = || (0..3).flat_map(|drive| (0..30).map(move |index| block(drive, index)));
    assert_eq!(causes(blocks().collect()), ["slow-drive /node1/data"]);
    assert_eq!(causes(blocks().chain(log_syncs([30; 3])).collect()), ["slow-drive /node1/data"]);
}

#[test]
fn a_drive_that_is_slow_only_beside_another_process_is_not_blamed_even_for_short_waits() {
    let with_dd = |seconds: std::ops::Range<u64>| {
        let wait = |index| if index % 10 == 0 { 90 } else { 15 };
        let mut traces = uploads(400, |index| [1, 1, if index < 100 { 1 } else { wait(index) }, 1]);
        let mut device = Sketch::new(9_000, "s3.PutObject", S3, [0, 2]);
        device.sync(2, [0, 1]).add(Some(3), "disk.write", Disk, [0, 1]);
        device.set(Attr::Device, "sdc");
        traces.push(device.0);
        traces.extend(seconds.map(|second| {
            let times = [second * 1000, second * 1000 + 1000];
            let mut load = Sketch::new(10_000 + second, name::DRIVE_LOAD, Wait, times);
            load.set(Attr::Device, "sdc").add(Some(1), "wait.DriveUser", Wait, times);
            load.set(Attr::Owner, "dd")
                .set(Attr::OwnerKind, "process")
                .set(Attr::Bytes, 1u64 << 27);
            load.0
        }));
        causes(traces)
    };
    assert_eq!(with_dd(10..40), ["drive-contention /d2"]);
    assert_eq!(with_dd(10..25), ["slow-drive /d2"]);
}

#[test]
fn a_queue_behind_a_slow_client_comes_before_that_client() {
    let on_key = |id, method, times| {
        let mut sketch = Sketch::new(id, "s3.Any", S3, times);
        sketch.set(Attr::Bucket, "b").set(Attr::Key, "hot").set(Attr::Method, method);
        sketch
    };
    let queue =
        |method| (0..5).map(move |index| on_key(2000 + index, method, [10, 3010 + index]).0);
    let mut download = on_key(1000, "GET", [0, 3000]);
    download.set(Attr::ClientWait, 2900 * MS).set(Attr::ClientAddress, "10.0.0.9");
    let others = || uploads(20, |_| [1; 4]).into_iter();
    assert_eq!(
        causes(others().chain(queue("PUT")).chain([download.0]).collect()),
        ["lock b/hot", "slow-client 10.0.0.9"]
    );
    assert_eq!(causes(others().chain(queue("GET")).collect()), [""; 0]);
}

#[test]
fn requests_that_share_a_slow_lookup_blame_the_name_server_and_not_the_service() {
    let with_lookup_of = |name: &'static str| {
        let calls = (0..5).map(|index| {
            let mut sketch = Sketch::new(index + 1, "s3.GetObject", S3, [index, 1010]);
            sketch.add(Some(1), "http.POST", TraceType::Iam, [index, 1005]);
            sketch.set(Attr::ServerAddress, "auth").0.spans[1].kind = SpanKind::Client;
            if index == 0 {
                sketch.add(Some(1), "network.Lookup", TraceType::Network, [1, 1000]);
                sketch.set(Attr::Question, name).set(Attr::ServerAddress, "10.0.0.53");
            }
            sketch.0
        });
        causes(calls.collect())
    };
    assert_eq!(with_lookup_of("auth.svc.test"), ["dns 10.0.0.53"]);
    assert_eq!(with_lookup_of("author.test"), ["dependency auth"]);
}

#[test]
fn a_busy_host_is_blamed_only_if_it_holds_up_much_and_a_limit_or_a_queue_at_once() {
    let among = |others, part| {
        let held = (0..10).map(|index| {
            let mut sketch =
                Sketch::new(5000 + index, "s3.GetObject", S3, [index * 100, index * 100 + 200]);
            sketch.set(part, 150 * MS);
            sketch.0
        });
        causes(held.chain(uploads(others, |_| [9; 4])).collect())
    };
    assert_eq!(among(10, Attr::CpuWait), ["cpu unknown"]);
    assert_eq!(among(1000, Attr::CpuWait), [""; 0]);
    assert_eq!(among(1000, Attr::Throttled), ["cpu unknown"]);
    assert_eq!(among(1000, Attr::Queued), ["queue unknown"]);
}

#[test]
fn the_files_of_several_nodes_merge_by_trace_id() {
    let on = |host: &'static str, keeps: fn(usize) -> bool| {
        let mut traces = uploads(30, |_| [1, 1, 1, 50]);
        for trace in &mut traces {
            trace.resource = Arc::new(Attributes(vec![("host.name", host.into())]));
            trace.spans = (0..)
                .zip(trace.spans.clone())
                .filter(|(index, _)| keeps(*index))
                .map(|(_, span)| span)
                .collect();
        }
        traces
    };
    let near = on("near", |index| index < 5);
    let overview = analysis(&[on("far", |index| index >= 5), near.clone(), near]).overview();
    assert_eq!((overview.traces, overview.requests, overview.spans), (30, 30, 270));
    assert_eq!(
        (&*overview.findings[0].subject, overview.findings[0].evidence.requests),
        ("far:/d3", 30)
    );
}

/// Uploads through each of four hosts in turn, which wait for a call to each of the others.
fn cluster(transit: impl Fn([u64; 2]) -> u64) -> Vec<Trace> {
    let on_host = |host: u64, trace: Trace| {
        let mut resource = Attributes::default();
        resource.set("host.name", format!("n{host}"));
        Trace { resource: resource.into(), ..trace }
    };
    let mut traces = Vec::new();
    for (index, host) in (0..80).map(|index| (index, index % 4)) {
        let (start, others) = (index * 1000, (0..4).filter(|other| *other != host));
        let ends =
            others.map(|other| (other, start + 5 + transit([host.min(other), host.max(other)])));
        let last = ends.clone().map(|(_, end)| end).max().unwrap();
        let mut upload = Sketch::new(index + 1, "s3.PutObject", S3, [start, last + 1]);
        for (other, end) in ends {
            let call = upload.add(Some(1), "internal.Lock", TraceType::Internal, [start, end]);
            upload.0.spans[call as usize - 1].kind = SpanKind::Client;
            let mut half =
                Sketch::new(index + 1, "internal.Lock", TraceType::Internal, [start, start + 5]);
            half.set(Attr::ClockSkew, borehole_model::span::Value::Signed(-7));
            let served = &mut half.0.spans[0];
            (served.id, served.parent, served.kind) =
                ((10 + call).into(), Some(call.into()), SpanKind::Server);
            traces.push(on_host(other, half.0));
        }
        traces.push(on_host(host, upload.0));
    }
    traces
}

#[test]
fn a_host_is_blamed_for_its_links_a_link_for_itself_and_no_host_when_all_are_alike() {
    let slow_where =
        |is_slow: fn([u64; 2]) -> bool| causes(cluster(|ends| if is_slow(ends) { 50 } else { 1 }));
    assert_eq!(slow_where(|ends| ends.contains(&2)), ["network n2"]);
    assert_eq!(slow_where(|ends| ends == [1, 3]), ["network n1 - n3"]);
    assert_eq!(slow_where(|_| true), ["network all nodes"]);
}

#[test]
fn figures_and_searches_count_what_is_there() {
    let analysis = analysis(&[uploads(100, |index| [index, 0, 0, 0])]);
    let figures = &analysis.overview().operations[0].figures;
    assert_eq!([figures.p50_ns, figures.p99_ns, figures.max_ns], [50 * MS, 99 * MS, 100 * MS]);
    let matches = |typed: &str| typed.parse().map(|filter| analysis.select(&filter).len());
    let typed = [
        "",
        "KEY-4",
        "Op:put min:91ms",
        "bucket:=B",
        "drive:d0 \"key-99\"",
        "is:error",
        "http://x",
    ];
    assert_eq!(typed.map(matches), [100, 11, 10, 0, 1, 0, 0].map(Ok));
    assert!(matches("min:5").is_err());
}

#[test]
fn a_subscription_is_in_no_figure_of_the_requests_and_a_499_is_an_error() {
    let request = |id, name, status: u64, end| {
        let mut sketch = Sketch::new(id, name, S3, [0, end]);
        sketch.set(Attr::Bucket, "b").set(Attr::Status, status);
        sketch.0
    };
    let mut traces = uploads(10, |_| [1; 4]);
    traces.push(request(100, "s3.ListenBucketNotification", 200, 60_000));
    traces.push(request(101, "s3.ListenBucketNotification", 403, 1));
    traces.push(request(102, "s3.GetObject", 499, 3));
    let overview = analysis(&[traces]).overview();
    let figures = &overview.buckets[0].figures;
    assert_eq!((figures.count, figures.errors, figures.p99_ns), (12, 1, 3 * MS));
    assert_eq!(overview.slowest[0].name, "s3.GetObject");
    assert_eq!(overview.long_running[0].figures.total_ns, 60_000 * MS);
    assert!(overview.verdict.contains("no request stands out"), "{}", overview.verdict);
}

/// Made by the first release that could record. It must never be changed.
#[test]
fn a_recording_of_format_1_opens_whole() {
    let file = lines_of(FORMAT_1.into());
    let analysis = Analysis::new(load(vec![file]).unwrap());
    let (overview, file) = (analysis.overview(), &analysis.files[0]);
    assert_eq!((file.format, file.end.as_deref(), &file.damage), (Some(1), Some("stopped"), &None));
    insta::assert_snapshot!(report::render(&analysis, &overview));
}

fn any_span() -> impl Strategy<Value = String> {
    let number = || prop_oneof![0..5u64, 0..5_000 * MS, Just(u64::MAX), Just(i64::MAX as u64)];
    let names = [
        Attr::Count,
        Attr::Busy,
        Attr::Slowest,
        Attr::Bytes,
        Attr::ClientWait,
        Attr::RequestSize,
        Attr::Throttled,
        Attr::Unexplained,
        Attr::Retransmits,
    ];
    let texts = [
        Attr::Drive,
        Attr::Key,
        Attr::FilePath,
        Attr::Device,
        Attr::Incomplete,
        Attr::Method,
        Attr::Timing,
        Attr::Threshold,
    ];
    let numeric = (prop::sample::select(names.to_vec()), number()).prop_map(|(name, value)| {
        format!(r#"{{"key":"{name}","value":{{"intValue":"{value}"}}}}"#)
    });
    let textual =
        (prop::sample::select(texts.to_vec()), "stuck|PUT|ffffffffffffff|/é|/é/\\.minio\\.sys/x|")
            .prop_map(|(name, value)| {
                format!(r#"{{"key":"{name}","value":{{"stringValue":"{value}"}}}}"#)
            });
    let attributes = prop::collection::vec(prop_oneof![numeric, textual], 0..6);
    ([0..3u8, 0..6u8, 0..6u8, 0..3u8], [number(), number()], "S3|OS|Disk|Storage|Scanner|x", attributes).prop_map(
        |([trace, id, parent, code], [start, end], kind, mut attributes)| {
            attributes.push(format!(r#"{{"key":"borehole.type","value":{{"stringValue":"{kind}"}}}}"#));
            format!(
                r#"{{"traceId":"{trace:032x}","spanId":"{id:016x}","parentSpanId":"{parent:016x}","name":"os.open.List","kind":{code},"status":{{"code":{code}}},"startTimeUnixNano":{start},"endTimeUnixNano":"{end}","attributes":[{}]}}"#,
                attributes.join(",")
            )
        },
    )
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn loops_and_wild_numbers_still_give_paths_that_add_up(spans in prop::collection::vec(any_span(), 0..25)) {
        let line = format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{}]}}]}}]}}"#, spans.join(","));
        let analysis = Analysis::new(load(vec![lines_of(line.into())]).unwrap());
        let mut reader = analysis.store.reader();
        for unit in &analysis.units {
            let path = critical_path(&reader.tree(unit.trace), unit.node as usize);
            prop_assert_eq!(path.iter().map(|(_, own)| own).sum::<u64>(), unit.took);
        }
        let mut overview = analysis.overview();
        compare::compare(&compare::Before::of(&analysis), &analysis, &mut overview);
        prop_assert!(overview.timeline.len() <= 62 && report::render(&analysis, &overview).starts_with("Findings"));
        prop_assert!(html::render(&analysis, &overview).starts_with(html::START));
    }
}
