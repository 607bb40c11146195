//! What `analyze` and the traces say of a cluster with one thing wrong.

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    process::{Running, Signal, turn, wait_for},
    recording::Recording,
    servers::minio_cluster::{MinioCluster, Options},
};
use serde_json::Value;

use crate::nodes::{HOST, nodes_with, start_agents};

/// Each finding's cause and subject, from a recording that each node has made for itself.
fn findings(cluster: &MinioCluster, objects: usize) -> Result<(Vec<String>, Value)> {
    let (mut agents, mut recordings) = (Vec::new(), Vec::new());
    for (node, pid) in cluster.members() {
        let recording = recordings.push_mut(Recording::reserve()?);
        let arguments =
            format!("record --pid {pid} -o {recording} {}", cluster.network.peer_flags());
        let agent = Running::start(&mut agent::command(&node.wrapper, &arguments)?)?;
        agents.push_mut(Agent(agent)).await_tracing(1)?;
    }
    // The first have to find the last.
    std::thread::sleep(std::time::Duration::from_secs(3));
    cluster.load(objects, 4)?;
    agents.iter().try_for_each(|agent| agent.0.signal(Signal::INT))?;
    agents.iter_mut().try_for_each(|agent| agent.0.wait().map(drop))?;
    let others: Vec<_> = recordings[1..].iter().map(Recording::to_string).collect();
    let found = recordings[0].analyze(&others.join(" "))?["findings"].take();
    let name = |it: &Value| format!("{} {}", it["cause"], it["subject"]).replace('"', "");
    Ok((found.as_array().into_iter().flatten().map(name).collect(), found))
}

#[test]
fn a_slow_link_is_told_from_a_slow_drive_and_each_is_named() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options {
        slow_drive: Some(1),
        relayed: Some(2),
        ..Options::default()
    })?;
    let drive = cluster.slow_drive.as_ref().unwrap();

    drive.set_delay(5);
    let (found, all) = findings(&cluster, 24)?;
    drive.set_delay(0);
    assert_eq!(found, [format!("slow-drive node2:{}", cluster.drive(1).display())], "{all:#}");
    drop(cluster);

    let cluster = MinioCluster::start(Options { relayed: Some(2), ..Options::default() })?;
    let (found, all) = findings(&cluster, 40)?;
    assert_eq!(found, [""; 0], "{all:#}");
    cluster.relay.set_delay(30);
    let (found, all) = findings(&cluster, 40)?;
    assert_eq!(found, ["network node3"], "{all:#}");
    assert!(all[0]["evidence"]["median_ns"].as_u64().unwrap() >= 60_000_000);
    Ok(())
}

#[test]
fn a_hang_on_another_node_and_the_wait_for_its_lock_are_seen() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options { slow_drive: Some(1), ..Options::default() })?;
    let (fleet, collector) = start_agents(&cluster, "--stuck-after 2s")?;
    let drive = cluster.slow_drive.as_ref().unwrap();
    drive.set_delay(600_000);
    let mut first = cluster.start_put(0, "contended", 1000)?;
    let is_stuck = |it: &&borehole_tests::spans::Span| it.get("borehole.incomplete") == "stuck";
    let report = wait_for("the report", || {
        let spans = collector.spans();
        let call = spans.of_type("OS").filter(is_stuck).find(|it| spans.root(it).is("S3"));
        Ok(call.map(|call| format!("{} on {}", spans.lineage(call), call.get(HOST))))
    });
    let mut second = cluster.start_put(2, "contended", 1000)?;
    // Longer than a callee waits without a word.
    std::thread::sleep(std::time::Duration::from_secs(6));
    drive.set_delay(0);
    let report = report?;
    assert!(
        report.starts_with("s3.PutObject > internal.RenameData > internal.RenameData > os."),
        "{report}"
    );
    assert!(report.ends_with("on node2"), "{report}");
    assert!(first.wait()?.success() && second.wait()?.success());
    fleet.stop()?;
    let spans = collector.spans();
    let upload = |node| {
        spans
            .of_type("S3")
            .find(|it| it.name == "s3.PutObject" && it.get(HOST) == node && !is_stuck(it))
            .unwrap()
    };
    let wait = |node| spans.below(upload(node)).find(|it| it.name == "wait.Lock").unwrap();
    assert!(wait("node3").milliseconds() > 5000 && wait("node3").end > wait("node1").end);
    // These ended long before their request did.
    assert_eq!(nodes_with(&spans, wait("node1"), "internal.Lock").len(), 4);
    Ok(())
}
