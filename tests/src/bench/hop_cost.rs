//! What joining traces costs an agent: for each call that it serves, and for each peer that it has.
//! docs/cluster.md has the method.

use std::{fs, io::Write, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::{
    backends::{
        collector::{Collector, Post},
        otel_collector::OtelCollector,
    },
    fleet::Fleet,
    hosts::network::{Network, Node, PEER_PORT, SWITCH},
    process::{bystander, cpu_time, output, resident_bytes, wait_for, wrapped},
    servers::minio_cluster::MinioCluster,
    service::Service,
};

/// For all the nodes together.
#[derive(Default)]
pub struct Cost {
    pub agents: Duration,
    pub servers: Duration,
    pub peer_bytes: u64,
    pub calls: u64,
    pub spans: u64,
    pub otlp_bytes: u64,
    /// What a real Collector takes for those.
    pub collector: Duration,
    /// The most of one agent, at any look.
    pub held_bytes: u64,
    pub resident_bytes: u64,
}

/// By the kernel's count, in both directions of the connections that this node made.
fn peer_bytes(node: &Node) -> Result<u64> {
    let filter = format!("dport = :{PEER_PORT}");
    let listed =
        output(wrapped(&node.wrapper, "ss").args(["--tcp", "--info", "--no-header", &filter]))?;
    let count = |word: &str| {
        word.strip_prefix("bytes_sent:")
            .or(word.strip_prefix("bytes_received:"))?
            .parse::<u64>()
            .ok()
    };
    Ok(listed.split_whitespace().filter_map(count).sum())
}

/// Of writing and reading `objects`, with the agents as peers or each by itself.
pub fn of_load(cluster: &MinioCluster, objects: usize, rate: f64, as_peers: bool) -> Result<Cost> {
    let (collector, members) = (Collector::start_at(SWITCH, 0)?, cluster.members());
    let arguments = format!(
        "--endpoint {} --sample-rate {rate} --deep-tier always --history off",
        collector.url
    );
    let alone = |(node, pid): &(&Node, u32)| {
        let mut it = Service::start_in(
            &node.wrapper,
            tempfile::tempdir()?,
            &format!("--pid {pid} {arguments}"),
            &[],
        )?;
        it.agent.await_tracing(1).map(|()| it)
    };
    let fleet = match as_peers {
        true => Fleet::start(&cluster.network, &members, &arguments)?,
        false => Fleet(members.iter().map(alone).collect::<Result<_>>()?),
    };
    let agents: Vec<_> = fleet.0.iter().map(|it| it.agent.0.pid()).collect();
    let totals = || -> Result<(Duration, Duration, u64)> {
        Ok((
            agents.iter().map(|pid| cpu_time(*pid)).sum::<Result<_>>()?,
            members.iter().map(|(_, pid)| cpu_time(*pid)).sum::<Result<_>>()?,
            members.iter().map(|(node, _)| peer_bytes(node)).sum::<Result<_>>()?,
        ))
    };
    // So that each has learnt which peer has which callee.
    cluster.load(8, 4)?;
    sleep(Duration::from_secs(4));
    collector.log().posts.clear();
    let (before, mut cost) = (totals()?, Cost::default());
    std::thread::scope(|scope| {
        let load = scope.spawn(|| cluster.load(objects, 16));
        while !load.is_finished() {
            sleep(Duration::from_millis(500));
            cost.held_bytes =
                cost.held_bytes.max(fleet.0[0].status()?["held_bytes"].as_u64().unwrap_or(0));
        }
        load.join().ok().context("the load failed")?
    })?;
    sleep(Duration::from_secs(2));
    let after = totals()?;
    (cost.agents, cost.servers, cost.peer_bytes) =
        (after.0 - before.0, after.1 - before.1, after.2 - before.2);
    cost.resident_bytes = resident_bytes(agents[0])?;
    fleet.stop()?;
    let spans = collector.spans().all;
    (cost.spans, cost.calls) =
        (spans.len() as u64, spans.iter().filter(|it| it.is_call()).count() as u64);
    cost.otlp_bytes = collector.log().posts.iter().map(|post| post.sent_bytes as u64).sum();
    cost.collector = of_collector(&collector.log().posts)?;
    Ok(cost)
}

/// To take the requests in, encode them again and compress them, as a gateway does.
fn of_collector(posts: &[Post]) -> Result<Duration> {
    let nowhere = json!({ "path": "/dev/null", "format": "proto", "compression": "zstd" });
    let (collector, url) = OtelCollector::receiving(&[nowhere])?;
    let (before, client) = (cpu_time(collector.pid())?, ureq::agent());
    for post in posts {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&post.body)?;
        let request = client.post(format!("{url}/v1/traces")).header("content-encoding", "gzip");
        request.content_type("application/x-protobuf").send(gzip.finish()?)?;
    }
    Ok(cpu_time(collector.pid())? - before)
}

/// One agent's, over some idle seconds.
pub struct Idle {
    pub connections: usize,
    pub resident_bytes: u64,
    pub cpu_share: f64,
    pub bytes_a_second: f64,
}

/// Two agents know each other by `peers` addresses, so each has the connections of that many peers.
pub fn of_peers(peers: usize) -> Result<Idle> {
    const SECONDS: u64 = 20;
    let (network, process) = (Network::start(&["node"])?, bystander()?);
    let (node, other_port) = (&network.nodes[0], PEER_PORT + 1);
    let start = |own: u16, other: u16| {
        let addresses = (0..peers).map(|it| format!("127.0.{}.{}:{other}", it / 250, it % 250 + 1));
        let (addresses, secret) = (addresses.collect::<Vec<_>>().join(","), network.secret());
        let flags = format!(
            "--pid {} --peer-listen :{own} --peer {addresses} --peer-secret {}",
            process.pid(),
            secret.display()
        );
        Service::start_in(&node.wrapper, tempfile::tempdir()?, &flags, &[])
    };
    let agents = [start(PEER_PORT, other_port)?, start(other_port, PEER_PORT)?];
    for agent in &agents {
        wait_for("every link", || {
            Ok((agent.ask("status")?.matches(": joined").count() == peers).then_some(()))
        })?;
    }
    let pid = agents[0].agent.0.pid();
    let before = (cpu_time(pid)?, peer_bytes(node)?);
    sleep(Duration::from_secs(SECONDS));
    let is_socket = |it: &fs::DirEntry| {
        fs::read_link(it.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
    };
    Ok(Idle {
        cpu_share: (cpu_time(pid)? - before.0).as_secs_f64() / SECONDS as f64,
        // As much again goes over those that it made.
        bytes_a_second: 2.0 * (peer_bytes(node)? - before.1) as f64 / SECONDS as f64,
        connections: fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().filter(is_socket).count(),
        resident_bytes: resident_bytes(pid)?,
    })
}
