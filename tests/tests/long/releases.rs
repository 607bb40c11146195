//! Older releases of MinIO and of Go than the default suite runs, and a cluster of the newest MinIO.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    agent::{self, capture},
    hosts::tls::Http2Proxy,
    process::{output, turn},
    servers::{
        minio::{Minio, Options},
        minio_cluster::{self, MinioCluster},
    },
    tools,
};

use crate::{
    go_checks::is_traced_whole,
    nodes::{comes_out_whole, start_agents},
};

#[test]
fn go_1_19_and_1_20_give_whole_traces_over_tls_and_http2() -> Result<()> {
    let _turn = turn();
    ["1.19.13", "1.20.14"].into_iter().try_for_each(is_traced_whole)
}

#[test]
fn a_minio_built_with_go_1_20_is_read_over_tls_and_doctor_names_what_it_lacks() -> Result<()> {
    let _turn = turn();
    let program = Some(tools::minio_release(tools::MINIO_WITH_GO_1_20)?);
    let minio = Minio::start_with(&Options { tls: true, program, ..Options::default() })?;
    let report = output(&mut agent::command(&[], &format!("doctor --pid {}", minio.pid()))?)?;
    let grid = report.lines().find(|line| line.contains("calls on the grid"));
    assert!(grid.is_some_and(|line| line.contains("grid.(*muxClient).roundtrip")), "{report}");

    let proxy = Http2Proxy::start(&minio.address)?;
    minio.local_file("file", 3_000_000)?;
    let spans = capture(minio.pid(), "", || {
        [("http1", minio.url()), ("http2", proxy.url.clone())].iter().try_for_each(|(key, url)| {
            let flags = "--http1.1 --fail --upload-file file";
            output(&mut minio.curl(flags, &format!("{url}/photos/{key}"))).map(drop)
        })
    })?;
    for (key, version) in [("http1", ""), ("http2", "2")] {
        let request = spans.request("s3.PutObject", key).unwrap();
        let facts = ["url.scheme", "network.protocol.version", "http.request.body.size"];
        assert_eq!(facts.map(|name| request.get(name)), ["https", version, "3000000"]);
        let syncs = spans.below(request).filter(|span| {
            spans.lineage(span)
                == "s3.PutObject > object.PutObject > storage.CreateFile > os.fdatasync"
        });
        assert_eq!(syncs.count(), 4, "one for each drive");
    }
    Ok(())
}

#[test]
fn calls_whose_time_is_a_date_are_joined_to_their_own_requests() -> Result<()> {
    let _turn = turn();
    let program = Some(tools::minio_release(tools::MINIO_WITH_DATED_CALLS)?);
    let cluster = MinioCluster::start(minio_cluster::Options { program, ..Default::default() })?;
    let (fleet, collector) = start_agents(&cluster, "")?;
    cluster.put(0, "hot", 3_000_000)?;
    // Reads of one object make the same calls, several of them within each second.
    for _ in 0..20 {
        output(&mut cluster.mc_command(0, "cat local/photos/hot")?)?;
    }
    fleet.stop()?;

    let spans = collector.spans();
    let requests = spans.of_type("S3").filter(|span| span.get("aws.s3.key") == "hot");
    let mut methods = Vec::new();
    for call in requests.flat_map(|request| spans.below(request)).filter(|span| span.is_call()) {
        let served: Vec<_> = spans.below(call).filter(|span| span.served).collect();
        assert_eq!(served.len(), 1, "{call:?}");
        // The nodes share a clock, so a call under the wrong parent would begin outside it.
        assert!((call.start..call.end).contains(&served[0].start), "{call:?} {served:?}");
        methods.push((served[0].get("rpc.method"), served[0].get("host.name")));
    }
    let hosts = |method| methods.iter().filter(move |it| it.0 == method).map(|it| it.1);
    let writers: BTreeSet<_> = hosts("CreateFile").chain(["node1"]).collect();
    assert!(writers.into_iter().eq(cluster.holders("hot")), "{methods:?}");
    assert!(hosts("ReadFileStream").count() >= 20, "{methods:?}");
    Ok(())
}

#[test]
fn the_newest_minio_gives_whole_traces_across_nodes_over_tls_and_through_a_proxy() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let program = Some(tools::newest_minio()?);
    let options =
        minio_cluster::Options { tls: true, program, relayed: Some(2), ..Default::default() };
    comes_out_whole(&MinioCluster::start(options)?, 120, 1.0).map(drop)
}
