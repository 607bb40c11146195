//! A peer that is down, slow, restarted or a stranger costs only the join.

use anyhow::Result;
use borehole_tests::{
    fleet::Fleet,
    process::{Signal, turn, wait_for},
    servers::{
        minio::Logged,
        minio_cluster::{MinioCluster, NODES, Options},
    },
    service::Service,
    spans::{Span, Spans},
};

use crate::{
    nodes::{HOST, start_agents},
    uploads::{puts, stored_by},
};

/// The load sends the key with this number through node4.
fn is_node4s(key: &str) -> bool {
    key["marked-".len()..].parse::<usize>().unwrap() % 4 == 3
}

fn lost(agent: &Service, counter: &str) -> Result<u64> {
    Ok(agent.status()?["losses"][counter].as_u64().unwrap_or(0))
}

fn await_problem(fleet: &Fleet, words: &str) -> Result<()> {
    fleet.0[..3].iter().try_for_each(|agent| {
        wait_for(words, || {
            Ok(agent
                .ask("status")?
                .contains(&format!("10.9.0.4:4319: not joined: {words}"))
                .then_some(()))
        })
    })
}

/// The renames that the other nodes have asked of node4 for these keys.
fn calls_to_node4<'a>(spans: &'a Spans, log: &'a [Logged]) -> Vec<&'a Span> {
    let uploads = puts(log)
        .filter(|key| !is_node4s(key))
        .filter_map(|key| spans.request("s3.PutObject", key));
    let is_it =
        |it: &&Span| it.name == "internal.RenameData" && it.get("server.address") == "node4";
    uploads.flat_map(|upload| spans.below(upload).filter(is_it)).collect()
}

#[test]
fn killing_an_agent_loses_only_its_nodes_spans_and_it_joins_again() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options::default())?;
    let (mut fleet, collector) = start_agents(&cluster, "")?;
    let during = std::thread::scope(|scope| {
        let killer = scope.spawn(|| {
            let has_begun = || collector.spans().of_type("S3").any(|it| it.get(HOST) == "node4");
            wait_for("the load", || Ok(has_begun().then_some(())))?;
            fleet.0[3].agent.0.signal(Signal::KILL)
        });
        let log = cluster.load(300, 16)?;
        killer.join().unwrap().map(|()| log)
    })?;
    let while_down = cluster.load(8, 2)?;
    wait_for("the last upload", || {
        Ok((calls_to_node4(&collector.spans(), &while_down).len() == 6).then_some(()))
    })?;
    assert!(lost(&fleet.0[0], "hop_unsent")? > 0);
    fleet.0[3].crash_and_restart()?;
    fleet.await_peers()?;
    let after = cluster.load(8, 2)?;
    let said = fleet.stop()?;
    let spans = collector.spans();
    // It may have told of spans that it did not live to send.
    for orphan in spans.all.iter().filter(|it| !it.parent.is_empty() && spans.parent(it).is_none())
    {
        assert!(["node4", "10.9.0.4"].contains(&orphan.get("client.address")), "{orphan:?}");
    }
    for key in puts(&during).chain(puts(&while_down)) {
        // The work that node4 asked of the others is there too, in traces of its own.
        let stores = spans
            .all
            .iter()
            .filter(|it| it.get("borehole.destination_path").ends_with(&format!("{key}/xl.meta")));
        assert_eq!(stores.filter(|it| it.get(HOST) != "node4").count(), 3, "{key}: {said}");
        assert!(is_node4s(key) || stored_by(&spans, key).starts_with(&NODES[..3]), "{key}: {said}");
    }
    assert!(calls_to_node4(&spans, &while_down).iter().all(|call| call.links.len() == 1));
    assert!(puts(&after).all(|key| stored_by(&spans, key) == NODES), "{said}");
    Ok(())
}

#[test]
fn a_stopped_agent_and_a_stranger_leave_links_between_the_halves() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options::default())?;
    let (mut fleet, collector) = start_agents(&cluster, "")?;
    let await_links = |log: &[Logged]| {
        wait_for("each link to lead to node4's half", || {
            let spans = collector.spans();
            let halves = calls_to_node4(&spans, log)
                .into_iter()
                .filter_map(|it| spans.linked(it.links.first()?));
            let has_work = |half: &&Span| spans.below(half).any(|it| it.name == "os.renameat");
            let halves: Vec<_> = halves.filter(has_work).map(|half| half.line(&[HOST])).collect();
            Ok((halves == ["internal.RenameData node4"; 6]).then_some(()))
        })
    };

    fleet.0[3].agent.0.signal(Signal::STOP)?;
    await_problem(&fleet, "it has not answered")?;
    let log = cluster.load(8, 2)?;
    wait_for("the uploads", || {
        Ok((calls_to_node4(&collector.spans(), &log).len() == 6).then_some(()))
    })?;
    fleet.0[3].agent.0.signal(Signal::CONT)?;
    await_links(&log)?;
    assert!(lost(&fleet.0[3], "hop_unjoined")? >= 6 && lost(&fleet.0[0], "hop_unsent")? >= 2);

    std::fs::write(cluster.network.secret(), "a secret that the others do not have")?;
    fleet.0[3].crash_and_restart()?;
    await_problem(&fleet, "it has another secret")?;
    fleet.0[3].agent.await_tracing(1)?;
    await_links(&cluster.load(8, 2)?)?;
    assert!(lost(&fleet.0[0], "peer_refused")? > 0);
    Ok(())
}
