//! SeaweedFS, Garage and Ceph's gateway.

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
fn seaweedfs_is_followed_through_its_volume_server() -> Result<()> {
    let spans = agrees_with_its_witnesses(Product::SeaweedFs, "seaweedfs")?;
    let whole =
        "s3.PutObject > http.POST > volume.Request > storage.WriteVolumeNeedle > os.pwrite64";
    assert!(spans.all.iter().any(|span| spans.lineage(span) == whole));
    Ok(())
}

#[test]
fn garage_gives_its_requests_and_its_file_calls_apart() -> Result<()> {
    let spans = agrees_with_its_witnesses(Product::Garage, "garage")?;
    assert!(spans.of_type("OS").any(|span| span.get("file.path").contains("/data/")));
    assert!(spans.of_type("OS").all(|span| span.parent.is_empty()));
    Ok(())
}

#[test]
fn a_tokio_server_without_a_profile_gets_no_wrong_parents() -> Result<()> {
    agrees_with_its_witnesses(Product::UnknownTokio, "unknown").map(drop)
}

#[test]
fn cephs_gateway_gives_its_requests() -> Result<()> {
    agrees_with_its_witnesses(Product::RadosGateway, "radosgw").map(drop)
}
