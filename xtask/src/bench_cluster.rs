//! `cargo xtask bench cluster`: how whole the traces of a cluster are, and what joining them costs.

use anyhow::{Result, ensure};
use borehole_tests::{
    bench::{
        accuracy::{self, CLIENTS},
        hop_cost::{self, Cost},
    },
    hosts::memory_dir::MemoryDir,
    servers::{
        minio_cluster::{MinioCluster, Options},
        ozone::{self, Ozone},
    },
    tools,
};

use crate::{bench, test};

const MIB: f64 = (1 << 20) as f64;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    All,
    Minio,
    Ozone,
    Cost,
}

pub fn run(part: Part, objects: usize) -> Result<()> {
    let (wanted, mut shortfalls) = (|some| part == Part::All || part == some, Vec::new());
    tools::jaeger()?;
    tools::otel_collector()?;
    if wanted(Part::Ozone) {
        test::install_java()?;
        ozone::fetch()?;
    }
    bench::prepare()?;
    let rates = [(1.0, objects), (0.1, 4 * objects)];
    for tls in [false, true].into_iter().filter(|_| wanted(Part::Minio)) {
        let cluster = MinioCluster::start(Options { tls, ..Options::default() })?;
        for (rate, objects) in rates {
            println!("== MinIO, 4 nodes, TLS {tls}, {CLIENTS} clients, rate {rate}");
            let (score, _) = accuracy::cluster::of_minio(&cluster, objects, rate)?;
            println!("{score}");
            shortfalls.extend(score.shortfalls());
        }
    }
    if wanted(Part::Ozone) {
        let dir = MemoryDir::mount()?;
        let ozone = Ozone::start_on_nodes(dir.path())?;
        for (first, (rate, objects)) in [0, objects].into_iter().zip(rates) {
            println!("== Ozone, 6 nodes, {CLIENTS} clients, rate {rate}");
            let (score, _) = accuracy::cluster::of_ozone(&ozone, first, objects, rate)?;
            println!("{score}");
            shortfalls.extend(score.shortfalls());
        }
    }
    if wanted(Part::Cost) {
        costs(objects)?;
    }
    ensure!(shortfalls.is_empty(), "missed: {}", shortfalls.join("; "));
    Ok(())
}

fn costs(objects: usize) -> Result<()> {
    let cluster = MinioCluster::start(Options::default())?;
    let settings = [(0.01, false), (0.01, true), (1.0, true)];
    let mut runs: [Vec<Cost>; 3] = Default::default();
    for (index, (rate, as_peers)) in settings.into_iter().enumerate().cycle().take(3 * ROUNDS) {
        runs[index].push(hop_cost::of_load(&cluster, objects, rate, as_peers)?);
    }
    let median = |index: usize, figure: fn(&Cost) -> f64| {
        let mut values: Vec<_> = runs[index].iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    let (calls, requests) = (median(2, |it| it.calls as f64), 2.0 * objects as f64);
    println!(
        "== MinIO, 4 nodes: {:.1} calls a request; medians of {ROUNDS} rounds",
        calls / requests
    );
    let unjoined = median(0, |it| it.servers.as_secs_f64());
    for (index, (rate, as_peers)) in settings.into_iter().enumerate() {
        let agents = median(index, |it| it.agents.as_secs_f64());
        println!(
            "rate {rate}, peers {as_peers}: agents {:.0} µs a call, {:.1}% of the servers' CPU; servers x{:.2}; \
             {:.1} peer bytes a call; held {:.2} MiB; resident {:.0} MiB; {:.1} spans and {:.0} OTLP bytes a request",
            agents * 1e6 / calls,
            agents * 100.0 / unjoined,
            median(index, |it| it.servers.as_secs_f64()) / unjoined,
            median(index, |it| it.peer_bytes as f64) / calls,
            median(index, |it| it.held_bytes as f64) / MIB,
            median(index, |it| it.resident_bytes as f64) / MIB,
            median(index, |it| it.spans as f64) / requests,
            median(index, |it| it.otlp_bytes as f64) / requests,
        );
    }
    let a_span = median(2, |it| it.collector.as_secs_f64() * 1e6 / it.spans as f64);
    println!("a Collector takes {a_span:.1} µs a span");
    drop(cluster);
    for peers in [3, 999] {
        let idle = hop_cost::of_peers(peers)?;
        println!(
            "{peers} idle peers: {} sockets, {:.1} MiB resident, {:.2}% of a core, {:.0} bytes a second",
            idle.connections,
            idle.resident_bytes as f64 / MIB,
            idle.cpu_share * 100.0,
            idle.bytes_a_second
        );
    }
    Ok(())
}
