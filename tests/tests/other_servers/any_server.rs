//! SeaweedFS, Garage and Ceph's gateway.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{bench::accuracy, servers::other_servers::Product, spans::Spans};

fn agrees_with_its_witnesses(product: Product, service: &str) -> Result<Spans> {
    let _turn = crate::turn();
    let (score, spans) = accuracy::other_servers::measure(&product.start()?, 40)?;
    println!("{score}");
    assert_eq!(score.shortfalls(), [""; 0]);
    assert!(spans.all.iter().all(|span| span.get("service.name") == service));
    Ok(spans)
}

#[test]
fn a_request_is_one_trace_through_the_processes_of_seaweedfs() -> Result<()> {
    let spans = agrees_with_its_witnesses(Product::SeaweedFsApart, "seaweedfs")?;
    let lineages: BTreeSet<_> = spans.all.iter().map(|span| spans.lineage(span)).collect();
    for expected in [
        "s3.PutObject > http.POST > volume.Request > storage.WriteVolumeNeedle > os.pwrite64",
        "s3.PutObject > grpc.CreateEntry > grpc.CreateEntry > os.write",
    ] {
        assert!(lineages.contains(expected), "{expected} is not in {lineages:#?}");
    }
    Ok(())
}

#[test]
fn garages_file_calls_are_under_the_request_whose_task_made_them() -> Result<()> {
    let spans = agrees_with_its_witnesses(Product::Garage, "garage")?;
    let mut placed = spans.all.iter().filter(|span| span.is("OS") && !span.parent.is_empty());
    assert!(placed.clone().any(|span| span.get("file.path").ends_with("data.mdb")));
    assert!(placed.all(|span| span.get("borehole.link") == "task"));
    Ok(())
}

#[test]
fn cephs_gateway_gives_its_requests() -> Result<()> {
    agrees_with_its_witnesses(Product::RadosGateway, "radosgw").map(drop)
}
