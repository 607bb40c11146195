//! A real MinIO of four nodes, each with an agent.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    accuracy,
    minio_cluster::{MinioCluster, Options},
    process::turn,
    tools,
};

fn comes_out_whole(cluster: &MinioCluster, objects: usize, rate: f64) -> Result<BTreeSet<String>> {
    let (score, spans) = accuracy::cluster::of_minio(cluster, objects, rate)?;
    println!("{score}");
    assert_eq!((score.shortfalls(), spans.dangling()), (vec![], 0), "{score}");
    Ok(spans.all.iter().map(|span| spans.lineage(span)).collect())
}

#[test]
fn each_request_is_one_trace_in_jaeger_at_any_rate() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let cluster = MinioCluster::start(Options { slow_drive: Some(1), ..Options::default() })?;
    let lineages = comes_out_whole(&cluster, 120, 1.0)?;
    println!("{lineages:#?}");
    comes_out_whole(&cluster, 300, 0.1).map(drop)
}

#[test]
fn so_it_is_with_the_newest_release_over_tls_and_through_a_proxy() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let program = Some(tools::newest_minio()?);
    let cluster = MinioCluster::start(Options {
        tls: true,
        program,
        relayed: Some(2),
        ..Options::default()
    })?;
    comes_out_whole(&cluster, 120, 1.0).map(drop)
}
