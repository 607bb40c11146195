//! A real Ozone with a node and an agent for each role, and its own tracing off.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    bench::accuracy,
    fleet::Fleet,
    hosts::{memory_dir::MemoryDir, network::SWITCH},
    process::{Signal, turn, wait_for},
    servers::ozone::{Ozone, Role},
    tools,
};

use crate::nodes::nodes_with;

#[test]
fn a_key_is_one_trace_from_the_gateway_or_a_client_to_every_follower() -> Result<()> {
    let _turn = turn();
    tools::jaeger()?;
    let dir = MemoryDir::mount()?;
    let ozone = Ozone::start_on_nodes(dir.path())?;
    for (first, objects, rate) in [(0, 60, 1.0), (1000, 200, 0.1)] {
        let (score, spans) = accuracy::cluster::of_ozone(&ozone, first, objects, rate)?;
        println!("{score}");
        assert_eq!((score.shortfalls(), spans.dangling()), (vec![], 0), "{score}");
        let lineages: BTreeSet<_> = spans.all.iter().map(|span| spans.lineage(span)).collect();
        for expected in [
            "om.CreateKey > om.CreateKey > scm.AllocateScmBlock > scm.AllocateScmBlock",
            "datanode.WriteChunk > datanode.WriteChunk > ratis.AppendEntries > datanode.WriteChunk > os.write",
        ] {
            assert!(lineages.contains(&format!("s3.PutObject > {expected}")), "{lineages:#?}");
        }
    }
    a_clients_key_is_one_trace(&ozone)
}

fn a_clients_key_is_one_trace(ozone: &Ozone) -> Result<()> {
    // Two blocks each.
    let mut freon = ozone.start_paused(Role::Freon, "ockg -n 4 -t 2 --size 17000000")?;
    let (network, mut members) = ozone.members()?;
    members.last_mut().unwrap().1 = freon.pid();
    let collector = Collector::start_at(SWITCH, 0)?;
    let _fleet = Fleet::start(network, &members, &format!("--endpoint {}", collector.url))?;
    freon.signal(Signal::CONT)?;
    assert!(freon.wait()?.success(), "{}", freon.stderr());
    let mut seen = Vec::new();
    let found = wait_for("four whole traces", || {
        let spans = collector.spans();
        let of_key = |key| {
            let hosts =
                ["om.CommitKey", "scm.AllocateScmBlock"].map(|it| nodes_with(&spans, key, it));
            let written = spans
                .below(key)
                .filter(|it| it.name == "os.write" && it.get("file.path").ends_with(".block"));
            let bytes: u64 =
                written.filter_map(|it| it.get("borehole.bytes").parse::<u64>().ok()).sum();
            format!("{} {bytes}", hosts.concat().join(" "))
        };
        seen = spans.named("client.WriteKey").map(of_key).collect();
        Ok((seen == ["gateway manager1 manager1 scm 51000000"; 4]).then_some(()))
    });
    assert!(found.is_ok(), "{seen:#?}");
    Ok(())
}
