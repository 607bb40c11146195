//! The root's decision, its rules and keep-slow hold on every node.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    process::turn,
    servers::minio_cluster::{MinioCluster, NODES, Options},
    spans::Spans,
};

use crate::{
    nodes::{HOST, nodes_with, start_agents},
    uploads::{puts, stored_by},
};

/// The spans of a small load, and the keys that it wrote.
fn under(cluster: &MinioCluster, arguments: &str) -> Result<(Spans, Vec<String>)> {
    let (fleet, collector) = start_agents(cluster, arguments)?;
    let log = cluster.load(10, 2)?;
    fleet.stop()?;
    let spans = collector.spans();
    assert_eq!(spans.dangling(), 0, "{arguments}");
    Ok((spans, puts(&log).map(String::from).collect()))
}

#[test]
fn rules_types_and_keep_slow_cross_the_hop() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options { slow_drive: Some(1), ..Options::default() })?;

    let (spans, keys) = under(&cluster, "--sample-rate 0 --span-sampling PutObject:1,os.close:0")?;
    assert!(keys.iter().all(|key| stored_by(&spans, key) == NODES));
    assert!(
        spans.all.iter().all(|it| spans.root(it).name == "s3.PutObject" && it.name != "os.close")
    );
    assert_eq!(spans.all.iter().map(|it| &*it.state).collect::<BTreeSet<_>>(), ["ot=th:0"].into());

    // No node keeps the spans above these, and they still share the trace's id.
    let (spans, keys) = under(&cluster, "--sample-rate 0 --span-sampling os.renameat:1")?;
    for key in keys {
        let stores = spans
            .all
            .iter()
            .filter(|it| it.get("borehole.destination_path").ends_with(&format!("{key}/xl.meta")));
        let (traces, hosts): (BTreeSet<_>, BTreeSet<_>) =
            stores.map(|it| (&it.trace, it.get(HOST))).unzip();
        assert_eq!((traces.len(), hosts), (1, NODES.into()));
    }

    let (spans, keys) = under(&cluster, "--type s3,storage")?;
    assert!(keys.iter().all(|key| stored_by(&spans, key) == NODES));
    assert!(spans.all.iter().all(|it| it.is("S3") || it.is("Storage")));

    let (fleet, collector) =
        start_agents(&cluster, "--sample-rate 0 --keep-slow 1500ms --stuck-after off")?;
    let quick = cluster.load(4, 1)?;
    let drive = cluster.slow_drive.as_ref().unwrap();
    drive.set_delay(800);
    // It goes through node1, which has a healthy drive.
    let slow = cluster.put(0, "slow", 1000);
    drive.set_delay(0);
    slow?;
    fleet.stop()?;
    let spans = collector.spans();
    assert!(puts(&quick).all(|key| spans.request("s3.PutObject", key).is_none()));
    let upload = spans.request("s3.PutObject", "slow").unwrap();
    assert!(nodes_with(&spans, upload, "storage.RenameData").ends_with(&NODES[1..]));
    let culprit =
        spans.below(upload).filter(|it| it.is("Disk")).max_by_key(|it| it.milliseconds()).unwrap();
    assert_eq!(
        culprit.line(&[HOST, "system.device"]),
        format!("{} node2 {}", culprit.name, drive.device)
    );
    Ok(())
}
