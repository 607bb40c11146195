//! Incidents of a MinIO of four nodes.

use anyhow::Result;

use super::{Expected, Incident, Run, Shape, expect, run::Deployment};
use crate::{
    clients::workload::Workload,
    faults::cpu_limit::CpuLimit,
    hosts::network::{ALL_NODES, PEER_PORT},
    process::{Signal, output, wrapped},
    servers::minio_cluster::{MinioCluster, NODES, Options},
};

pub const ALL: &[Incident] = &[
    Incident::new("node-stopped", "minio/minio#19138", node_stopped).alone(),
    Incident::new("node-down", "minio/minio#10110", node_down).alone(),
    Incident::new("slow-link", "minio/minio#5846", slow_link).alone(),
    Incident::new("lossy-node", "https://blog.nkorb.gr/blog/ceph-qsfp/", lossy_node).alone(),
    Incident::new("node-cpu-limit", "OpenHands/OpenHands-Cloud#970", node_cpu_limit).alone(),
    Incident::new("slow-drive-on-a-node", "minio/minio#14174", slow_drive_on_a_node).alone(),
];

impl Deployment for MinioCluster {
    fn addresses(&self) -> Vec<String> {
        (0..NODES.len()).map(|node| self.url(node).replace("http://", "")).collect()
    }

    /// The recorders of each shape are peers of each other only.
    fn recorders(&self, shape: Shape) -> Vec<(Vec<String>, String)> {
        let (port, secret) = (PEER_PORT + shape as u16, self.network.secret());
        let peers = format!(
            "--peer-listen :{port} --peer {ALL_NODES}:{port} --peer-secret {}",
            secret.display()
        );
        let members = self.members().into_iter();
        members.map(|(node, pid)| (node.wrapper.clone(), format!("--pid {pid} {peers}"))).collect()
    }
}

/// A node, from 0, and a load that four nodes and eight recorders can carry on two cores.
pub fn draw_node(run: &mut Run) -> (usize, Vec<Workload>) {
    (run.draw("node", 1..=4) as usize - 1, run.everyday_load(15..=30))
}

fn node_stopped(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (node, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    let (server, stop) = (&cluster.servers[node], run.draw("stop_ms", 600..=1500));
    run.record(&cluster, &load, |window| {
        window.repeat(|| {
            server.signal(Signal::STOP)?;
            window.sleep(stop);
            server.signal(Signal::CONT).map(|()| window.sleep(300))
        })
    })?;
    expect("server-stall", &[NODES[node]])
}

fn node_down(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (node, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    // A recorder needs a server to start.
    run.starts_late = true;
    run.record(&cluster, &load, |window| {
        cluster.servers[node].signal(Signal::KILL).and_then(|()| window.wait())
    })?;
    expect("server-down", &[NODES[node]])
}

fn slow_link(run: &mut Run) -> Result<Vec<Expected>> {
    let ((node, load), delay) = (draw_node(run), run.draw("delay_ms", 15..=50));
    let cluster = MinioCluster::start(Options { relayed: Some(node), ..Options::default() })?;
    run.record(&cluster, &load, |window| {
        cluster.relay.set_delay(delay);
        window.wait()
    })?;
    expect("network", &[NODES[node]])
}

fn lossy_node(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (node, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    let percent = run.draw("percent_lost", 5..=12);
    let nft = |rules: &str| output(wrapped(&cluster.network.nodes[node].wrapper, "nft").arg(rules));
    run.record(&cluster, &load, |window| {
        nft(&format!(
            "add table ip loss {{ chain some {{ type filter hook input priority 0; numgen random mod 100 < {percent} drop; }}; }}"
        ))?;
        window.wait().and_then(|()| nft("delete table ip loss").map(drop))
    })?;
    expect("network", &[NODES[node]])
}

fn node_cpu_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (node, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    let percent = run.draw("percent_of_a_core", 2..=4);
    run.record(&cluster, &load, |window| {
        CpuLimit::set(cluster.servers[node].pid(), percent).and_then(|_limit| window.wait())
    })?;
    expect("cpu", &[NODES[node], "limit"])
}

fn slow_drive_on_a_node(run: &mut Run) -> Result<Vec<Expected>> {
    let ((node, load), seek) = (draw_node(run), run.draw("seek_ms", 20..=50));
    let cluster = MinioCluster::start(Options { slow_drive: Some(node), ..Options::default() })?;
    run.record(&cluster, &load, |window| {
        cluster.slow_drive.iter().for_each(|drive| drive.set_disk(seek, 0));
        window.wait()
    })?;
    expect("slow-drive", &[NODES[node]])
}
