//! End-to-end tests of traces across nodes. Each fills a small machine, so they take turns.

mod chart;
mod commands;
mod diagnosis;
mod faults;
mod kubernetes;
mod minio;
mod ozone;
mod pods;
mod sampling;

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    collector::Collector,
    fleet::Fleet,
    minio::Logged,
    minio_cluster::MinioCluster,
    network::SWITCH,
    spans::{Span, Spans},
};

const HOST: &str = "host.name";

fn start_agents(cluster: &MinioCluster, arguments: &str) -> Result<(Fleet, Collector)> {
    let collector = Collector::start_at(SWITCH, 0)?;
    let arguments = format!("--endpoint {} {arguments}", collector.url);
    Ok((Fleet::start(&cluster.network, &cluster.members(), &arguments)?, collector))
}

fn puts(log: &[Logged]) -> impl Iterator<Item = &str> {
    log.iter().filter(|it| it.operation == "PutObject").map(|it| &*it.key)
}

/// The nodes that have a span of this name below `above`.
fn nodes_with<'a>(spans: &'a Spans, above: &'a Span, name: &str) -> Vec<&'a str> {
    let named = spans.below(above).filter(|span| span.name == name);
    named.map(|span| span.get(HOST)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The nodes whose work on storing this key is in its upload's trace.
fn stored_by<'a>(spans: &'a Spans, key: &str) -> Vec<&'a str> {
    let upload = spans.request("s3.PutObject", key);
    upload.map_or(Vec::new(), |upload| nodes_with(spans, upload, "storage.RenameData"))
}
