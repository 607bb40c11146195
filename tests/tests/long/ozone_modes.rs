//! A real Ozone in its other modes: with its own tracing, streamed blocks, gRPC and Kerberos.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    backends::{collector::Collector, jaeger::Jaeger},
    process::{turn, wait_for},
    servers::ozone::{self, Layout, Ozone, Role},
    spans::{Span, Spans},
    tools,
};

#[test]
fn with_ozones_own_tracing_on_the_spans_land_under_its_spans_in_jaeger() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    ozone::prepare()?;
    let (jaeger, dir) = (Jaeger::start(None)?, tempfile::tempdir()?);
    let settings = format!("ozone.tracing.enabled=true ozone.tracing.endpoint={}", jaeger.grpc_url);
    let ozone = Ozone::start(dir.path(), Layout::plain(1, &settings))?;
    ozone.await_bucket()?;
    // Tracing is off in this file's terms, so Borehole only follows callers. Between slots
    // they would get no file calls.
    let site = dir.path().join("off.xml");
    borehole_tests::servers::java::write_settings(
        &site,
        &format!("ozone.tracing.endpoint={}", jaeger.grpc_url),
    )?;
    let control = dir.path().join("control");
    let _agent = ozone.trace(&format!(
        "run --deep-tier always --ozone-site {} --control {}",
        site.display(),
        control.display()
    ))?;
    ozone.s3.boto3("marked_load.py", "run 2 1")?;
    // An application with a trace of its own, on ofs://.
    let freon = "dfsg --path ofs://127.0.0.1/apps/files -n 1 -t 1 --size 12345 --prefix app";
    ozone.run(Role::Freon, freon)?;

    let is_ours = |span: &Span| !span.get("borehole.type").is_empty();
    for (service, size) in [("S3gateway", "70001"), ("freon", "12345")] {
        let is_whole = |spans: &Spans| {
            let is_write = |it: &&Span| {
                it.get("file.path").ends_with(".block")
                    && it.get("borehole.bytes") == size
                    && it.name == "os.write"
            };
            let write = spans.all.iter().find(is_write)?;
            let root = Some(spans.root(write)).filter(|it| !is_ours(it) && it.parent.is_empty())?;
            let below: BTreeSet<_> = spans
                .below(root)
                .filter(|it| is_ours(it) && it.served)
                .map(|it| &*it.name)
                .collect();
            let expected = [
                "scm.AllocateScmBlock",
                "datanode.WriteChunk",
                "datanode.PutBlock",
                "om.CommitKey",
            ];
            (root.get("service.name") == service
                && expected.iter().all(|name| below.contains(name)))
            .then_some(())
        };
        let found =
            wait_for(&format!("{service}'s trace"), || Ok(is_whole(&jaeger.spans(service)?)));
        let spans = jaeger.spans(service)?;
        assert!(
            found.is_ok(),
            "{:#?}",
            spans.all.iter().map(|it| spans.lineage(it)).collect::<BTreeSet<_>>()
        );
    }
    let spans = jaeger.spans("S3gateway")?;
    let upload = spans.request("s3.PutObject", "marked-000001").unwrap();
    let calls = spans.all.iter().filter(|it| {
        it.trace == upload.trace && it.is("RPC") && it.outgoing && it.name == "om.CreateKey"
    });
    assert_eq!(calls.map(|it| spans.parent(it).map(is_ours)).collect::<Vec<_>>(), [Some(false)]);
    Ok(())
}

#[test]
fn streamed_blocks_and_a_manager_over_grpc_are_followed_too() -> Result<()> {
    let _turn = turn();
    ozone::prepare()?;
    let (dir, collector) = (tempfile::tempdir()?, Collector::start()?);
    let settings = "hdds.container.ratis.datastream.enabled=true
        ozone.om.transport.class=org.apache.hadoop.ozone.om.protocolPB.GrpcOmTransportFactory";
    let ozone = Ozone::start(dir.path(), Layout::plain(1, settings))?;
    ozone.await_bucket()?;
    let mut agent = ozone.trace(&format!("proxy --endpoint {}", collector.url))?;
    agent.stop_after(|| ozone.s3.boto3("marked_load.py", "run 10 2").map(drop))?;

    let spans = collector.spans();
    let commits = spans.named("om.CommitKey").filter(|it| it.served);
    let commits = commits.map(|it| it.line(&["rpc.system.name", "rpc.response.status_code"]));
    assert_eq!(commits.collect::<Vec<_>>(), ["om.CommitKey grpc OK"; 10]);
    let (served, made): (Vec<_>, Vec<_>) =
        spans.named("datanode.StreamWrite").partition(|it| it.served);
    let mut keys: Vec<_> = made.iter().map(|call| spans.root(call).line(&["aws.s3.key"])).collect();
    keys.sort();
    assert_eq!(keys, [7, 9, 9].map(|key| format!("s3.PutObject marked-00000{key}")));
    let written = |call: &&Span| {
        assert_eq!(
            call.line(&["rpc.response.status_code", "borehole.incomplete"]),
            "datanode.StreamWrite SUCCESS"
        );
        let writes = spans
            .below(call)
            .filter(|it| it.name == "os.write" && it.get("file.path").ends_with(".block"));
        writes.map(|it| it.get("borehole.bytes").parse::<u64>().unwrap()).sum::<u64>()
    };
    assert_eq!(
        served.iter().map(written).collect::<BTreeSet<_>>(),
        [9_000_007, 16 << 20, 21_000_009 - (16 << 20)].into()
    );
    Ok(())
}

#[test]
fn encrypted_calls_give_time_and_bytes_by_peer_and_the_file_calls_still_come() -> Result<()> {
    const SIZE: u64 = 3_000_000;
    let _turn = turn();
    ozone::prepare()?;
    let dir = tempfile::tempdir()?;
    let jdk = Layout::plain(1, "hdds.grpc.tls.provider=JDK");
    let ozone = Ozone::start(dir.path(), Layout { protection: Some("privacy"), ..jdk })?;
    let collector = Collector::start()?;
    let freon = format!("ockg -n 1 -t 1 --size {SIZE}");
    // The first key also makes a container, with so many writes that the block's would be folded in.
    ozone.run(Role::Freon, &freon)?;
    let mut agent = ozone.trace(&format!("proxy --endpoint {}", collector.url))?;
    let log = agent.stop_after(|| ozone.run(Role::Freon, &freon).map(drop))?;

    let spans = collector.spans();
    let calls: BTreeSet<_> =
        spans.of_type("RPC").map(|it| it.line(&["borehole.incomplete"])).collect();
    // Ratis keeps to tcnative, whatever the provider.
    let expected = ["datanode.PutBlock", "datanode.WriteChunk", "rpc.Encrypted encrypted"];
    assert_eq!(calls, expected.map(String::from).into(), "{log}");
    let sum = |port: &str, system: &str, name: &str| {
        let is_there = |it: &&Span| {
            it.served && it.get("server.port") == port && it.get("rpc.system.name") == system
        };
        spans
            .of_type("RPC")
            .filter(is_there)
            .map(|it| it.get(name).parse().unwrap_or(0))
            .sum::<u64>()
    };
    let received = sum("20011", "grpc", "borehole.request_bytes");
    assert!((SIZE..SIZE + SIZE / 20).contains(&received), "{received}");
    for name in ["borehole.request_bytes", "borehole.response_bytes", "borehole.busy_ns"] {
        assert!(sum("9862", "hadoop_rpc", name) > 0, "{name}");
    }
    let write = spans.named("os.write").find(|it| it.get("file.path").ends_with(".block")).unwrap();
    assert_eq!(
        write.get("borehole.bytes"),
        std::fs::metadata(write.get("file.path"))?.len().to_string()
    );
    assert!(spans.all.iter().any(|it| spans.lineage(it) == "os.fdatasync > disk.write"));
    assert!(!log.contains("tls_connection"), "{log}");
    Ok(())
}
