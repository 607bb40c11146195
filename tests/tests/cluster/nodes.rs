//! Agents on the nodes of a cluster, and which nodes a trace reached.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    bench::accuracy,
    fleet::Fleet,
    hosts::network::SWITCH,
    servers::minio_cluster::MinioCluster,
    spans::{Span, Spans},
};

pub const HOST: &str = "host.name";

pub fn start_agents(cluster: &MinioCluster, arguments: &str) -> Result<(Fleet, Collector)> {
    let collector = Collector::start_at(SWITCH, 0)?;
    let arguments = format!("--endpoint {} {arguments}", collector.url);
    Ok((Fleet::start(&cluster.network, &cluster.members(), &arguments)?, collector))
}

pub fn comes_out_whole(cluster: &MinioCluster, objects: usize, rate: f64) -> Result<Spans> {
    let (score, spans) = accuracy::cluster::of_minio(cluster, objects, rate)?;
    println!("{score}");
    assert_eq!((score.shortfalls(), spans.dangling()), (vec![], 0), "{score}");
    Ok(spans)
}

/// The nodes that have a span of this name below `above`.
pub fn nodes_with<'a>(spans: &'a Spans, above: &'a Span, name: &str) -> Vec<&'a str> {
    let named = spans.below(above).filter(|span| span.name == name);
    named.map(|span| span.get(HOST)).collect::<BTreeSet<_>>().into_iter().collect()
}
