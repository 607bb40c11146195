//! Which traces each target gets.

use std::{collections::BTreeSet, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{Agent, capture},
    backends::{collector::Collector, jaeger::Jaeger},
    clients::raw_client::{RawClient, head},
    faults::slow_drive::SlowDrive,
    hosts::memory_dir::MemoryDir,
    process::{output, wait_for},
    servers::minio::{Minio, Options},
    service::Service,
    spans::{Span, Spans},
};

/// Within five standard deviations, which a right sampler misses once in two million runs.
fn assert_share(kept: usize, of: usize, rate: f64) {
    let (mean, deviation) = (of as f64 * rate, (of as f64 * rate * (1.0 - rate)).sqrt());
    assert!((kept as f64 - mean).abs() <= 5.0 * deviation, "{kept} of {of} at rate {rate}");
}

fn get_often(minio: &Minio, times: usize, headers: impl Fn(usize) -> String) -> Result<()> {
    let mut client = RawClient::connect(&minio.address)?;
    (0..times).try_for_each(|index| {
        client.ask("GET /photos/small", &headers(index)).map(|reply| assert_eq!(reply.status, 200))
    })
}

#[test]
fn two_targets_get_their_own_types_and_shares_while_a_third_hangs() -> Result<()> {
    let (minio, [few, all]) = (Minio::start()?, [Collector::start()?, Collector::start()?]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    minio.put("small", 10)?;
    let environment = [
        ("MINIO_TELEMETRY_TARGET_ENABLE", "on"),
        ("MINIO_TELEMETRY_TARGET_ENDPOINT", &few.url),
        ("MINIO_TELEMETRY_TARGET_TYPE", "s3,internal"),
        ("MINIO_TELEMETRY_TARGET_SAMPLE_RATE", "0.1"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "token=for-few"),
        ("OTEL_RESOURCE_ATTRIBUTES", "rack=r%201"),
        ("BOREHOLE_TARGET_ENDPOINT_debug", &all.url),
        ("BOREHOLE_TARGET_TYPE_debug", "s3,storage,os"),
        ("BOREHOLE_TARGET_ENDPOINT_dead", &format!("http://{}", silent.local_addr()?)),
    ];
    let mut service =
        Service::start(tempfile::tempdir()?, &format!("--pid {}", minio.pid()), &environment)?;
    service.agent.await_tracing(1)?;
    get_often(&minio, 2000, |_| String::new())?;
    wait_for("every request", || {
        Ok((all.spans().named("s3.GetObject").count() == 2000).then_some(()))
    })?;
    let dead = service.status()?["targets"][1].clone();
    assert!(
        dead["name"] == "dead"
            && dead["spans_delivered"] == 0
            && dead["spans_queued"].as_u64() > Some(2000),
        "{dead}"
    );
    service.agent.stop()?;

    assert!(
        few.log().posts[0].headers.contains("for-few")
            && !all.log().posts[0].headers.contains("for-few")
    );
    let (few, all) = (few.spans(), all.spans());
    let types = |spans: &Spans| {
        spans.all.iter().map(|span| span.get("borehole.type").to_owned()).collect::<BTreeSet<_>>()
    };
    assert_eq!(
        (types(&few), types(&all)),
        (["S3".into()].into(), ["OS".into(), "S3".into(), "Storage".into()].into())
    );
    assert_share(few.all.len(), 2000, 0.1);
    let traces =
        |spans: &Spans| spans.of_type("S3").map(|span| span.trace.clone()).collect::<BTreeSet<_>>();
    // Exactly those whose ids reach the threshold that the trace state names.
    assert_eq!(traces(&few), traces(&all).into_iter().filter(|id| &id[18..] >= "e666").collect());
    assert!(few.all.iter().all(|span| span.state == "ot=th:e666" && span.get("rack") == "r 1"));
    assert_eq!((few.dangling(), all.dangling()), (0, 0));
    Ok(())
}

#[test]
fn the_kernel_drops_what_is_not_sampled_and_what_is_sampled_is_whole() -> Result<()> {
    let (minio, collector) = (Minio::start()?, Collector::start()?);
    minio.put("small", 10)?;
    let arguments = format!(
        "--pid {} --endpoint {} --sample-rate 5% --span-sampling putobject:1",
        minio.pid(),
        collector.url
    );
    let mut service = Service::start(tempfile::tempdir()?, &arguments, &[])?;
    service.agent.await_tracing(1)?;
    get_often(&minio, 2000, |_| String::new())?;
    // A request in detail takes over 30 events.
    assert!(service.status()?["events"].as_u64().unwrap() < 2000 * 8);

    // Neither the interim response nor a body that looks like a request draws again.
    let (mut client, body) =
        (RawClient::connect(&minio.address)?, head("GET /photos/small", "").repeat(8000));
    for index in 0..30 {
        let headers = format!("Expect: 100-continue\r\nContent-Length: {}\r\n", body.len());
        client.send(&head(&format!("PUT /photos/{index}"), &headers))?.read_head()?;
        client.send(&body)?.read()?;
    }
    let spans = collector.through("s3.PutObject", "29", &mut service.agent)?;
    assert_share(spans.named("s3.GetObject").count(), 2000, 0.05);
    assert_eq!(spans.named("s3.PutObject").count(), 30);
    for request in spans.of_type("S3") {
        let count = |tail: &str| {
            spans.below(request).filter(|span| spans.lineage(span).ends_with(tail)).count()
        };
        match request.name.as_str() {
            "s3.PutObject" => {
                assert_eq!(count("object.PutObject > storage.CreateFile > os.fdatasync"), 4)
            }
            _ => assert!(count("object.GetObjectNInfo > storage.ReadXL > os.openat") >= 2),
        }
        assert_ne!(request.get("borehole.incomplete"), "summary");
    }
    Ok(())
}

#[test]
fn at_one_percent_every_slow_request_comes_with_its_slow_call_and_a_stuck_one_is_reported()
-> Result<()> {
    let drives = MemoryDir::mount()?;
    let slow_path = drives.path().join("d3");
    let slow = SlowDrive::mount(&slow_path)?;
    let minio =
        Minio::start_with(&Options { drives: Some(drives.path().into()), ..Options::default() })?;
    let (_agent, collector) =
        Agent::proxy(minio.pid(), "--sample-rate 0.01 --keep-slow 200ms --stuck-after 2s")?;
    let is_culprit = |span: &Span| {
        span.is("OS") && span.get("file.path").starts_with(slow_path.to_str().unwrap())
    };

    slow.set_delay(250);
    std::thread::scope(|scope| {
        let clients = [0, 1, 2, 3].map(|client| {
            let minio = &minio;
            scope.spawn(move || {
                (0..3).try_for_each(|index| minio.put(&format!("slow-{client}-{index}"), 1000))
            })
        });
        clients.into_iter().try_for_each(|client| client.join().unwrap())
    })?;
    for key in (0..12).map(|index| format!("slow-{}-{}", index / 3, index % 3)) {
        let is_final = |span: &&Span| {
            span.get("aws.s3.key") == key && span.get("http.response.status_code") == "200"
        };
        let spans = wait_for(&key, || {
            Ok(Some(collector.spans()).filter(|spans| spans.all.iter().any(|span| is_final(&span))))
        })?;
        let call = spans
            .below(spans.all.iter().find(is_final).unwrap())
            .filter(|span| is_culprit(span))
            .max_by_key(|span| span.milliseconds());
        assert!(
            call.is_some_and(
                |call| call.milliseconds() >= 200 && spans.lineage(call).contains("storage.")
            ),
            "{key}: {call:?}"
        );
    }

    slow.set_delay(6000);
    std::thread::scope(|scope| {
        let client = scope.spawn(|| minio.put("hangs", 500_000));
        let spans = collector.await_request("s3.PutObject", "hangs");
        slow.set_delay(0);
        let spans = spans?;
        let report = spans.request("s3.PutObject", "hangs").unwrap();
        assert!(
            report.get("borehole.incomplete") == "stuck" && spans.below(report).any(is_culprit),
            "{:#?}",
            spans.below(report).collect::<Vec<_>>()
        );
        client.join().unwrap()?;
        let ended = |span: &Span| {
            span.trace == report.trace && span.get("http.response.status_code") == "200"
        };
        wait_for("the request's own span", || {
            Ok(collector.spans().all.iter().any(ended).then_some(()))
        })
    })
}

#[test]
fn a_slow_listing_of_many_keys_comes_with_its_totals() -> Result<()> {
    let minio = Minio::start()?;
    let mut client = RawClient::connect(&minio.address)?;
    (0..1000).try_for_each(|index| client.put(&format!("/photos/many/{index}"), "x").map(drop))?;
    // Totals need the deep tier, and on a slow host a listing is load enough to switch that off.
    let flags = "--sample-rate 0.01 --keep-slow 10ms --deep-tier always";
    // Several, because one in a hundred is sampled and comes in detail instead.
    let spans = capture(minio.pid(), flags, || {
        (0..4).try_for_each(|_| {
            let mut client = RawClient::connect(&minio.address)?;
            client.send(&head("GET /photos?list-type=2&prefix=many/", "Connection: close\r\n"))?;
            Ok(std::io::copy(&mut client.0, &mut std::io::sink()).map(drop)?)
        })
    })?;
    let listings: Vec<_> = spans.named("s3.ListObjectsV2").collect();
    assert_eq!(listings.len(), 4);
    let listing =
        listings.into_iter().find(|span| span.get("borehole.incomplete") == "summary").unwrap();
    let calls = |name: &str| {
        spans.below(listing).filter(|span| span.name == name).map(Span::count).sum::<u64>()
    };
    // Each drive that is asked opens and closes each key's metadata; MinIO asks two to four.
    assert!(
        (2000..4100).contains(&calls("os.openat")) && calls("os.close") >= 2000,
        "{:#?}",
        spans.all
    );
    let drive = spans.below(listing).find(|span| span.name == "storage.Totals").unwrap();
    let source = output(
        Command::new("findmnt")
            .args(["--noheadings", "--output", "SOURCE", "--target"])
            .arg(&minio.drives),
    )?;
    assert!(
        drive.count() >= 6000
            && std::fs::canonicalize(source.trim())?.ends_with(drive.get("system.device")),
        "{drive:?}"
    );
    Ok(())
}

#[test]
fn at_rate_0_errors_are_kept_and_nothing_else() -> Result<()> {
    let minio = Minio::start_with(&Options {
        wrapper: vec!["unshare".into(), "--mount".into()],
        ..Options::default()
    })?;
    let (mut agent, collector) =
        Agent::proxy(minio.pid(), "--sample-rate 0 --keep-errors --deep-tier always")?;
    let mut client = RawClient::connect(&minio.address)?;
    minio.put("fine", 10)?;
    assert_eq!(
        [
            client.ask("GET /photos/missing", "")?.status,
            client.ask("GET /photos?inventory", "")?.status
        ],
        [404, 501]
    );
    RawClient::connect(&minio.address)?
        .send(&head("PUT /photos/abandoned", "Content-Length: 9\r\n"))?;
    collector.await_request("s3.PutObject", "abandoned")?;
    let dir = minio.drives.join("d2/photos");
    output(
        Command::new("nsenter")
            .args(["--mount", "--target", &minio.pid().to_string(), "mount", "--bind", "-o", "ro"])
            .args([&dir, &dir]),
    )?;
    minio.put("degraded", 10)?;
    let spans = collector.through("s3.PutObject", "degraded", &mut agent)?;

    let kept: Vec<_> =
        spans.of_type("S3").map(|span| span.line(&["aws.s3.key", "error.type"])).collect();
    assert_eq!(
        kept,
        [
            "s3.ListBucketInventoryConfigurations NotImplemented",
            "s3.PutObject abandoned client_disconnected",
            "s3.PutObject degraded"
        ]
    );
    let failed = spans
        .below(spans.request("s3.PutObject", "degraded").unwrap())
        .find(|span| span.failed)
        .unwrap();
    assert!(
        failed.get("error.type") == "EROFS"
            && failed.get("file.path").starts_with(dir.to_str().unwrap()),
        "{failed:?}"
    );
    Ok(())
}

#[test]
fn an_instrumented_application_sees_one_trace_down_to_fdatasync_in_jaeger() -> Result<()> {
    let (minio, jaeger, dir) = (Minio::start()?, Jaeger::start(None)?, tempfile::tempdir()?);
    // Tracing is off in Ozone's terms, which still follows callers, over gRPC.
    let property = format!("<name>ozone.tracing.endpoint</name><value>{}</value>", jaeger.grpc_url);
    std::fs::write(
        dir.path().join("site.xml"),
        format!("<configuration><property>{property}</property></configuration>"),
    )?;
    let mut service =
        Service::start(dir, &format!("--pid {} --ozone-site site.xml", minio.pid()), &[])?;
    service.agent.await_tracing(1)?;
    minio.put("by-a-plain-client", 1)?;
    minio.boto3("instrumented_app.py", &format!("by-the-app {}", jaeger.http_url))?;
    let spans = jaeger.await_request("s3.PutObject", "by-the-app")?;
    let whole =
        "save photo > PUT > s3.PutObject > object.PutObject > storage.CreateFile > os.fdatasync";
    assert_eq!(spans.all.iter().filter(|span| spans.lineage(span) == whole).count(), 4);
    assert_eq!(spans.all.iter().map(|span| &span.trace).collect::<BTreeSet<_>>().len(), 1);
    Ok(())
}

#[test]
fn callers_are_found_anywhere_in_a_head_and_followed_up_to_the_limit() -> Result<()> {
    let (minio, collector) = (Minio::start()?, Collector::start()?);
    minio.put("small", 10)?;
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!(
            "--pid {} --endpoint {} --sample-rate 0 --deep-tier always",
            minio.pid(),
            collector.url
        ),
        &[],
    )?;
    service.agent.await_tracing(1)?;
    let (ids, padding) = (
        |trace: usize| format!("{trace:032x}-00000000000000aa"),
        |bytes| format!("X-Pad: {}\r\n", "x".repeat(bytes)),
    );
    // Callers that do not want a trace must not use up the allowance of those that do.
    get_often(&minio, 1000, |index| format!("traceparent: 00-{}-00\r\n", ids(9000 + index)))?;
    let wanted = [
        format!("{}TraceParent: 00-{}-01\r\ntracestate: a=b\r\n", padding(1500), ids(1)),
        format!("{}traceparent:00-{}-01\r\n", padding(6000), ids(2)),
        format!("b3: {}-1\r\n", ids(3)),
        format!("X-B3-TraceId: {:032x}\r\nX-B3-SpanId: 00000000000000aa\r\nX-B3-Sampled: 1\r\n", 4),
    ];
    get_often(&minio, 1, |_| format!("traceparent: 00-{}-01\r\n", ids(5).replace('a', "g")))?;
    get_often(&minio, 4, |index| wanted[index].clone())?;
    let spans = wait_for("four callers", || {
        Ok(Some(collector.spans()).filter(|spans| spans.of_type("S3").count() >= 4))
    })?;
    let seen = |span: &Span| {
        (
            usize::from_str_radix(&span.trace, 16).unwrap(),
            span.parent.ends_with("0aa"),
            spans.below(span).any(|span| span.name == "os.read"),
        )
    };
    assert_eq!(
        spans.of_type("S3").map(seen).collect::<Vec<_>>(),
        [1, 2, 3, 4].map(|trace| (trace, true, true))
    );
    assert_eq!(spans.all[0].state, "a=b");

    service.ask("config set target caller_limit=5")?;
    // The four callers above drew on the same allowance, which refills at the new limit.
    std::thread::sleep(std::time::Duration::from_secs(1));
    get_often(&minio, 1000, |index| format!("traceparent: 00-{}-01\r\n", ids(100 + index)))?;
    let accounted = || {
        anyhow::Ok(
            collector.spans().of_type("S3").count() as u64
                + service.status()?["losses"]["caller_capped"].as_u64().unwrap(),
        )
    };
    wait_for("each caller to be followed or counted", || Ok((accounted()? == 1004).then_some(())))?;
    let spans = collector.spans();
    let flood: Vec<_> = spans.of_type("S3").skip(4).collect();
    let seconds = (flood[flood.len() - 1].start - flood[0].start) as f64 / 1e9;
    assert!(
        flood.len() >= 10 && flood.len() as f64 <= 11.0 + 5.0 * seconds,
        "{} in {seconds} s",
        flood.len()
    );
    Ok(())
}

#[test]
fn past_its_cpu_budget_the_agent_keeps_fewer_whole_traces_says_how_many_and_recovers() -> Result<()>
{
    let (minio, collector) = (Minio::start()?, Collector::start()?);
    minio.put("small", 10)?;
    let arguments = format!("--pid {} --endpoint {} --max-cpu 3%", minio.pid(), collector.url);
    let mut service = Service::start(tempfile::tempdir()?, &arguments, &[])?;
    service.agent.await_tracing(1)?;
    let is_thinned = |span: &Span| !["", "ot=th:0"].contains(&&*span.state);
    wait_for("traces at a lower rate", || {
        get_often(&minio, 2000, |_| String::new())?;
        let is_held = service.status()?["rate_ceiling"].is_number();
        Ok((is_held && collector.spans().of_type("S3").any(is_thinned)).then_some(()))
    })?;
    wait_for("the full rate", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        Ok(service.status()?["rate_ceiling"].is_null().then_some(()))
    })?;
    minio.put("after", 10)?;
    let spans = collector.through("s3.PutObject", "after", &mut service.agent)?;
    assert_eq!(spans.request("s3.PutObject", "after").unwrap().state, "ot=th:0");
    for request in spans.of_type("S3").filter(|it| is_thinned(it)).take(20) {
        let threshold = format!("{:0<14}", &request.state["ot=th:".len()..]);
        assert!(request.trace[18..] >= *threshold, "{request:?}");
        let reads =
            spans.below(request).filter(|it| it.name == "os.read" && it.state == request.state);
        assert!(reads.count() >= 2 && request.get("borehole.incomplete").is_empty(), "{request:?}");
    }
    Ok(())
}
