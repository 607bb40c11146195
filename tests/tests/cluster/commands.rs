//! `--cluster`: one command, run on one node, for all of them.

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    backends::collector::Collector,
    fleet::Fleet,
    hosts::network::{ALL_NODES, SWITCH},
    process::{Running, Signal, bystander, free_port, turn, wait_for},
    recording::Recording,
    servers::minio_cluster::{MinioCluster, NODES, Options},
};

use crate::uploads::{puts, stored_by};

/// Its exit code and what it said.
fn refusal(command: &mut std::process::Command) -> Result<(Option<i32>, String)> {
    let done = command.output()?;
    Ok((done.status.code(), String::from_utf8(done.stderr)?))
}

#[test]
fn record_proxy_and_config_reach_every_node() -> Result<()> {
    let _turn = turn();
    let cluster = MinioCluster::start(Options::default())?;
    let fleet = Fleet::start(&cluster.network, &cluster.members(), "--history off")?;
    let (on_node1, control) = (&cluster.network.nodes[0].wrapper, fleet.0[0].socket());
    let start = |arguments: &str| -> Result<Agent> {
        let mut agent = Agent(Running::start(&mut agent::command(on_node1, arguments)?)?);
        agent.await_tracing(4).map(|()| agent)
    };
    let config = |arguments: &str| {
        agent::command(
            on_node1,
            &format!("config {arguments} --cluster --control {}", control.display()),
        )
    };

    let recording = Recording::reserve()?;
    let mut record =
        start(&format!("record --cluster --control {} -o {recording}", control.display()))?;
    let log = cluster.load(12, 4)?;
    let said = record.stop_after(|| Ok(()))?;
    let spans = recording.spans()?;
    assert!(puts(&log).all(|key| stored_by(&spans, key) == NODES), "{said}");
    assert!(said.replace(',', "").contains(&format!(" {} spans", spans.all.len())), "{said}");
    assert_eq!(recording.analyze("")?["findings"], serde_json::json!([]));
    for agent in &fleet.0 {
        wait_for("the probes to go", || {
            Ok((agent.status()?["probes_attached"] == false).then_some(()))
        })?;
    }

    // What an agent hides, it hides from these commands too.
    assert_eq!(refusal(&mut config("set agent redact=user=drop")?)?.0, Some(0));
    let (collector, secret) = (Collector::start_at(SWITCH, 0)?, cluster.network.secret());
    let peers = format!("--peer {ALL_NODES} --peer-secret {}", secret.display());
    let mut proxy =
        start(&format!("proxy --cluster {peers} --type s3,storage --endpoint {}", collector.url))?;
    let log = cluster.load(12, 4)?;
    proxy.stop_after(|| Ok(()))?;
    let spans = collector.spans();
    assert!(puts(&log).all(|key| stored_by(&spans, key) == NODES));
    assert!(
        spans.all.iter().all(|it| it.is("S3") || it.is("Storage"))
            && !collector.has_seen("borehole-user")
    );

    // A dead collector must not keep it past its duration and its flush.
    let dead = format!("--endpoint http://{SWITCH}:{}", free_port()?);
    let mut proxy = start(&format!("proxy --cluster {peers} --type s3 --duration 5s {dead}"))?;
    cluster.put(0, "undeliverable", 1)?;
    assert!(proxy.0.wait()?.success());
    assert!(
        proxy.0.stderr().contains("0 spans delivered; lost: export_failed="),
        "{}",
        proxy.0.stderr()
    );

    assert_eq!(
        refusal(&mut config("set target sample_rate=0.25")?)?,
        (Some(0), "borehole: changed 4 agents\n".into())
    );
    let (code, said) = refusal(&mut config("set target sample_rate=lots")?)?;
    assert!(code == Some(2) && said.contains("nothing was changed: invalid sample_rate"), "{said}");
    for agent in &fleet.0 {
        assert_eq!(agent.setting("target sample_rate")?[0], "0.25");
    }
    fleet.0[3].agent.0.signal(Signal::KILL)?;
    let (code, said) = refusal(&mut config("reset target")?)?;
    assert!(
        code == Some(1) && said.contains("10.9.0.4:4319") && said.contains("only 3 of 4"),
        "{said}"
    );
    assert_eq!(fleet.0[2].setting("target sample_rate")?[0], "1");
    Ok(())
}

#[test]
fn a_mistake_in_the_peer_flags_is_named_with_its_fix() -> Result<()> {
    let (dir, process) = (tempfile::tempdir()?, bystander()?);
    std::fs::write(dir.path().join("short"), "hunter2\n")?;
    let watch = format!("watch --pid {}", process.pid());
    for (arguments, code, words) in [
        (format!("{watch} --peer 127.0.0.1"), 2, "peers need --peer-secret"),
        (format!("{watch} --peer 127.0.0.1 --peer-secret short"), 2, "fewer than 16 characters"),
        (format!("{watch} --peer 127.0.0.1 --peer-secret none"), 2, "cannot read none"),
        (
            format!("{watch} --peer http://a:1 --peer-secret short"),
            2,
            "give HOST, HOST:PORT or k8s:",
        ),
        (format!("{watch} --peer-listen :0"), 2, "such as :4319"),
        (format!("record --cluster --pid {} -o -", process.pid()), 2, "leave out the selectors"),
        ("config set target type=s3 --peer 127.0.0.1".into(), 2, "add --cluster"),
        ("record --cluster --control none -o out".into(), 1, "or name the agents with --peer"),
    ] {
        let (exit, said) = refusal(agent::command(&[], &arguments)?.current_dir(&dir))?;
        assert!(
            exit == Some(code) && said.contains(words) && !said.contains("hunter2"),
            "{arguments}: {said}"
        );
    }
    assert!(!dir.path().join("out").exists());
    Ok(())
}
