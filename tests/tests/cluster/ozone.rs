//! A real Ozone with a node and an agent for each role, and its own tracing off.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{accuracy, memory_folder::MemoryFolder, ozone::Ozone, process::turn, tools};

#[test]
fn a_key_is_one_trace_from_the_gateway_or_a_client_to_every_follower() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let folder = MemoryFolder::mount()?;
    let ozone = Ozone::start_on_nodes(folder.path())?;
    for (first, objects, rate) in [(0, 60, 1.0), (1000, 200, 0.1)] {
        let (score, spans) = accuracy::cluster::of_ozone(&ozone, first, objects, rate)?;
        println!("{score}");
        let lineages: BTreeSet<_> = spans.all.iter().map(|span| spans.lineage(span)).collect();
        println!("{lineages:#?}");
        assert_eq!((score.shortfalls(), spans.dangling()), (vec![], 0), "{score}");
    }
    Ok(())
}
