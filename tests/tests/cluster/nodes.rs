//! Agents on the nodes of a cluster, and which nodes a trace reached.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    fleet::Fleet,
    hosts::network::SWITCH,
    servers::{minio::Logged, minio_cluster::MinioCluster},
    spans::{Span, Spans},
};

pub const HOST: &str = "host.name";

pub fn start_agents(cluster: &MinioCluster, arguments: &str) -> Result<(Fleet, Collector)> {
    let collector = Collector::start_at(SWITCH, 0)?;
    let arguments = format!("--endpoint {} {arguments}", collector.url);
    Ok((Fleet::start(&cluster.network, &cluster.members(), &arguments)?, collector))
}

pub fn puts(log: &[Logged]) -> impl Iterator<Item = &str> {
    log.iter().filter(|it| it.operation == "PutObject").map(|it| &*it.key)
}

/// The nodes that have a span of this name below `above`.
pub fn nodes_with<'a>(spans: &'a Spans, above: &'a Span, name: &str) -> Vec<&'a str> {
    let named = spans.below(above).filter(|span| span.name == name);
    named.map(|span| span.get(HOST)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The nodes whose work on storing this key is in its upload's trace.
pub fn stored_by<'a>(spans: &'a Spans, key: &str) -> Vec<&'a str> {
    let upload = spans.request("s3.PutObject", key);
    upload.map_or(Vec::new(), |upload| nodes_with(spans, upload, "storage.RenameData"))
}
