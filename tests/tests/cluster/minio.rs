//! A real MinIO of four nodes, each with an agent.

use std::{collections::BTreeSet, time::UNIX_EPOCH};

use anyhow::Result;
use borehole_tests::{
    agent::Agent,
    backends::collector::Collector,
    bench::slots::Run,
    process::{Running, output, turn},
    servers::minio_cluster::{MinioCluster, NODES, Options},
    spans::Span,
    tools,
};
use serde_json::Value;

use crate::{
    nodes::{HOST, comes_out_whole, nodes_with, start_agents},
    uploads::{puts, stored_by},
};

#[test]
fn each_request_is_one_trace_in_jaeger_at_any_rate() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let cluster = MinioCluster::start(Options { slow_drive: Some(1), ..Options::default() })?;
    let spans = comes_out_whole(&cluster, 120, 1.0)?;
    let lineages: BTreeSet<_> = spans.all.iter().map(|span| spans.lineage(span)).collect();
    for expected in [
        "internal.Call > internal.Request > storage.CreateFile > os.fdatasync > disk.flush",
        "internal.RenameData > internal.RenameData > storage.RenameData > os.renameat",
        "wait.Lock > internal.Lock > internal.Lock",
    ] {
        let expected = format!("s3.PutObject > object.PutObject > {expected}");
        assert!(lineages.contains(&expected), "{expected} is not in {lineages:#?}");
    }
    comes_out_whole(&cluster, 300, 0.1).map(drop)
}

#[test]
fn the_calls_are_those_that_minio_itself_reports_and_a_listing_reaches_the_drives() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options::default())?;
    let (fleet, collector) = start_agents(&cluster, "")?;
    let mut own =
        Running::start(&mut cluster.mc_command(0, "admin trace --json --call internal local")?)?;
    let has_every_node =
        |text: &str| NODES.iter().all(|it| text.contains(&format!("\"client\":\"{it}")));
    own.wait_until("MinIO traced every node", |own| {
        cluster.load(4, 4).is_ok() && has_every_node(&own.stdout())
    })?;
    let log = cluster.load(20, 4)?;
    output(&mut cluster.mc_command(0, "ls --recursive local/photos")?)?;
    fleet.stop()?;
    let (spans, first_key) = (collector.spans(), puts(&log).min().unwrap());
    let during =
        log.iter().map(|it| it.start).min().unwrap()..log.iter().map(|it| it.end).max().unwrap();
    let compared = ["RenameData", "CreateFile", "Lock"];
    let reported = |line: &str| {
        let record: Value = serde_json::from_str(line).ok()?;
        let text = |name: &str| record[name].as_str().unwrap_or_default().replace(":9000", "");
        let time = humantime::parse_rfc3339(&text("time")).ok()?.duration_since(UNIX_EPOCH).ok()?;
        let name = text("api").replace("lockR.Lock", "").replace("storageR.", "");
        let name = compared.iter().find(|it| name.starts_with(*it))?;
        during.contains(&(time.as_nanos() as u64)).then(|| format!("{name} on {}", text("host")))
    };
    let traced = |served: &Span| {
        let name =
            served.line(&["rpc.method"]).replace("internal.Request ", "").replace("internal.", "");
        let is_compared =
            compared.contains(&&*name) && during.contains(&spans.parent(served)?.start);
        is_compared.then(|| format!("{name} on {}", served.get(HOST)))
    };
    let mut theirs: Vec<_> = own.stdout().lines().filter_map(reported).collect();
    let mut ours: Vec<_> = spans.all.iter().filter(|it| it.served).filter_map(traced).collect();
    theirs.sort();
    ours.sort();
    assert!(theirs.len() >= 20 * 3 * 2);
    assert_eq!(ours, theirs);
    let upload = spans.request("s3.PutObject", first_key).unwrap();
    let call = spans
        .below(upload)
        .find(|it| it.name == "internal.Lock" && it.get("server.address") == "node3")
        .unwrap();
    let served = spans.below(call).next().unwrap();
    let facts = ["borehole.type", "rpc.system.name", "client.address", HOST, "borehole.link"];
    assert_eq!(served.line(&facts), "internal.Lock Internal minio_grid node1 node3 peer");
    let listing = spans.all.iter().rfind(|it| it.name == "s3.ListObjectsV2").unwrap();
    assert!(nodes_with(&spans, listing, "storage.WalkDir").len() >= 2);
    assert!(!collector.has_seen("Bearer"));
    Ok(())
}

#[test]
fn one_agent_joins_the_nodes_on_its_machine_with_no_peers() -> Result<()> {
    let _turn = turn();
    let (cluster, collector) = (MinioCluster::start(Options::default())?, Collector::start()?);
    let pids: Vec<_> = cluster.servers.iter().map(|it| it.pid().to_string()).collect();
    let mut agents = Vec::new();
    for command in [format!("proxy --endpoint {}", collector.url), "watch".into()] {
        agents
            .push_mut(Agent::start(&format!("{command} --pid {}", pids.join(",")))?)
            .await_tracing(4)?;
    }
    let log = cluster.load(8, 2)?;
    agents[0].stop_after(|| Ok(()))?;
    agents[1].stop()?;
    let (spans, drawn) = (collector.spans(), agents[1].0.stdout());
    for key in puts(&log) {
        let below = spans.below(spans.request("s3.PutObject", key).unwrap());
        let renames = below.filter(|it| it.name == "storage.RenameData");
        assert_eq!(renames.map(|it| it.get("process.pid")).collect::<BTreeSet<_>>().len(), 4);
        assert_eq!(stored_by(&spans, key).len(), 1);
        let tree =
            drawn.split("\n\n").find(|it| it.starts_with(&format!("s3.PutObject  photos/{key}")));
        assert_eq!(tree.unwrap().matches("storage.RenameData").count(), 4, "{drawn}");
    }
    Ok(())
}

#[test]
fn busy_nodes_share_their_slots_so_that_sampled_traces_are_whole() -> Result<()> {
    let (_turn, run) = (turn(), Run { slots: 40, rate: 0.1, period: "500ms" });
    run.on_four_nodes()?.check(run.rate, 0.35)
}
