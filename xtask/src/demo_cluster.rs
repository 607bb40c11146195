//! `cargo xtask demo cluster`: four MinIO nodes, one slow drive, and the trace that finds it.

use anyhow::{Result, ensure};
use borehole_tests::{
    agent::{self, Agent},
    fleet::Fleet,
    process::{Running, output},
    recording::Recording,
    servers::minio_cluster::{self, MinioCluster, NODES, Options},
};

use crate::{root, test};

const SLOW_NODE: usize = 2;

pub fn run() -> Result<()> {
    test::install_missing(&[
        ("busybox", "busybox-static"),
        ("ip", "iproute2"),
        ("mkfs.xfs", "xfsprogs"),
    ])?;
    test::install_python()?;
    minio_cluster::fetch()?;
    root::continue_with_release()?;
    eprintln!("Starting MinIO on {}, each in a network namespace", NODES.join(", "));
    let cluster =
        MinioCluster::start(Options { slow_drive: Some(SLOW_NODE), ..Options::default() })?;
    eprintln!("each$ borehole run {}", cluster.network.peer_flags());
    let fleet = Fleet::start(&cluster.network, &cluster.members(), "")?;

    eprintln!("node1$ borehole record --cluster -o cluster.jsonl.gz");
    let recording = Recording::reserve()?;
    let arguments =
        format!("record --cluster --control {} -o {recording}", fleet.0[0].socket().display());
    let mut record =
        Agent(Running::start(&mut agent::command(&cluster.network.nodes[0].wrapper, &arguments)?)?);
    record.await_tracing(NODES.len())?;
    eprintln!("One drive is now slow. Two clients write and read 24 objects, through other nodes.");
    cluster.slow_drive.iter().for_each(|drive| drive.set_delay(3));
    record.stop_after(|| cluster.load_through(0..SLOW_NODE, 24, 2).map(drop))?;

    eprintln!("node1$ borehole analyze --report cluster.jsonl.gz");
    let report = output(&mut agent::command(&[], &format!("analyze --report {recording}"))?)?;
    println!("\n{report}");
    let slow = format!("{}:{}", NODES[SLOW_NODE], cluster.drive(SLOW_NODE).display());
    ensure!(recording.analyze("")?["findings"][0]["subject"] == slow, "{slow} was not named");
    Ok(())
}
