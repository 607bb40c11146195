//! The work in Ozone that an ordinary write or read of a key does not cause.

use std::{process::Command, thread::scope};

use anyhow::{Context, Result};
use borehole_tests::{
    agent::Agent,
    bench::accuracy::ozone::block_owners,
    faults::slow_drive::SlowDrive,
    hosts::memory_dir::MemoryDir,
    process::{Signal, output, turn, wait_for},
    recording::Recording,
    scenarios::run_all,
    servers::{
        minio::BUCKET,
        ozone::{self, Layout, Ozone, Role},
    },
    spans::Span,
};
use serde_json::Value;

const COPY: &str = "datanode.ReplicateContainer";
/// One pipeline, small containers, and quick repairs.
const SETTINGS: &str = "ozone.scm.datanode.pipeline.limit=1 ozone.scm.pipeline.creation.auto.factor.one=false
    ozone.scm.stale.node.interval=12s ozone.scm.dead.node.interval=45s hdds.scm.replication.thread.interval=2s
    hdds.scm.replication.under.replicated.interval=2s hdds.container.report.interval=3s
    ozone.scm.container.size=64MB";

/// The fields drop in order: the servers let go of their drives before those are unmounted.
struct Cluster {
    ozone: Ozone,
    drives: Vec<SlowDrive>,
    _dir: MemoryDir,
}

#[test]
fn new_containers_tables_locks_and_copies_have_their_parents() -> Result<()> {
    let _turn = turn();
    ozone::prepare()?;
    let dir = MemoryDir::mount()?;
    let mount = |number| SlowDrive::mount(&dir.path().join(Role::Datanode(number).name()));
    let drives = (1..=3).map(mount).collect::<Result<_>>()?;
    let ozone = Ozone::start(dir.path(), Layout::plain(3, SETTINGS))?;
    run_all(
        &mut Cluster { ozone, drives, _dir: dir },
        &[
            ("SCM's log", follows_the_first_container),
            ("locks", has_the_managers_lock_times),
            ("top", shows_calls_in_flight),
            ("tables", follows_reads_of_tables),
            ("replication", follows_the_copy_of_a_container),
        ],
    )
}

fn load(ozone: &Ozone, action: &str, first_keys_clients_size: &str) -> Result<()> {
    ozone.s3.boto3("key_load.py", &format!("{action} {BUCKET} {first_keys_clients_size}")).map(drop)
}

fn record(ozone: &Ozone, work: impl FnOnce() -> Result<()>) -> Result<Recording> {
    let recording = Recording::reserve()?;
    ozone.trace(&format!("record -o {recording}"))?.stop_after(work).map(|_| recording)
}

fn follows_the_first_container(Cluster { ozone, .. }: &mut Cluster) -> Result<()> {
    let spans = record(ozone, || ozone.await_bucket())?.spans()?;
    let of_scm = |it: &&Span| it.number("process.pid") == u64::from(ozone.pid(Role::Scm));
    let writes = spans.named("os.write").filter(of_scm);
    let logged = writes.filter(|it| it.get("file.path").contains("log_inprogress"));
    let parents: Vec<_> = logged.filter_map(|it| spans.parent(it)).map(|it| &*it.name).collect();
    assert!(
        !parents.is_empty() && parents.iter().all(|it| *it == "scm.AllocateScmBlock"),
        "{parents:?}"
    );
    Ok(())
}

fn has_the_managers_lock_times(Cluster { ozone, .. }: &mut Cluster) -> Result<()> {
    let spans = record(ozone, || load(ozone, "write,read", "0 200 16"))?.spans()?;
    let waited = |it: &&Span| it.number("ozone.lock.wait_ns");
    let longest =
        spans.of_type("RPC").filter(|it| it.served).max_by_key(waited).context("no call")?;
    let blocked = longest.number("borehole.time.blocked_ns");
    assert!(waited(&longest) > 0 && blocked >= waited(&longest), "{longest:?}");
    Ok(())
}

/// The manager's call stands still, since SCM is stopped.
fn shows_calls_in_flight(Cluster { ozone, .. }: &mut Cluster) -> Result<()> {
    let mut top = Agent::start_for(&[ozone.pid(Role::Manager(1))], "top --json --interval 1s")?;
    let rows = |table: &str| {
        let frames = top.0.stdout();
        let frames = frames.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        frames.flat_map(|frame| frame[table].as_array().cloned()).flatten().collect::<Vec<_>>()
    };
    let await_row = |table, operation: &str| {
        let find = || rows(table).into_iter().find(|row| row["operation"] == operation);
        wait_for(operation, || Ok(find()))
    };
    ozone.process(Role::Scm)?.pause()?;
    let waiting = scope(|scope| {
        let upload = scope.spawn(|| load(ozone, "write", "300 1 1"));
        let waiting = await_row("requests", "om.CreateKey");
        ozone.process(Role::Scm)?.signal(Signal::CONT)?;
        upload.join().unwrap().and(waiting)
    })?;
    assert_eq!(waiting["key"], "marked-000300");
    assert_eq!(await_row("operations", "om.CommitKey")?["count"], 1);
    top.stop().map(drop)
}

/// A datanode that starts again moves its database's log into tables, and has none of them cached.
fn follows_reads_of_tables(Cluster { ozone, .. }: &mut Cluster) -> Result<()> {
    for datanode in ozone.datanodes() {
        ozone.kill(datanode);
        ozone.add(datanode)?;
    }
    wait_for("a read", || Ok(load(ozone, "read", "0 1 1").ok()))?;
    let spans = record(ozone, || load(ozone, "read", "1 199 1"))?.spans()?;
    let mut owners = Vec::new();
    for datanode in ozone.datanodes() {
        owners.extend(block_owners(&ozone.home(datanode))?);
    }
    let reads = spans.of_type("OS").filter(|it| it.get("file.path").ends_with(".sst"));
    let reads: Vec<_> =
        reads.filter_map(|read| Some((spans.parent(read)?, spans.root(read)))).collect();
    assert!(!reads.is_empty());
    for (call, request) in reads {
        let file = format!("/{}.block", call.get("ozone.block.id"));
        let key = owners.iter().find(|(path, _)| path.ends_with(&file)).map(|(_, key)| &**key);
        assert_eq!((&*call.name, key), ("datanode.GetBlock", Some(request.get("aws.s3.key"))));
    }
    Ok(())
}

/// The copies are read from drives that work like hard disks, which clients also write to.
fn follows_the_copy_of_a_container(Cluster { ozone, drives, .. }: &mut Cluster) -> Result<()> {
    const LARGE_KEYS: usize = 40;
    load(ozone, "write", &format!("1000 {LARGE_KEYS} 2 4000000"))?;
    let spare = Role::Datanode(4);
    ozone.add(spare)?;
    ozone.kill(Role::Datanode(3));
    for datanode in [1, 2].map(Role::Datanode) {
        let evict = "-name *.block -exec dd of={} oflag=nocache conv=notrunc,fdatasync count=0 status=none ;";
        output(Command::new("find").arg(ozone.home(datanode)).args(evict.split(' ')))?;
    }
    drives[..2].iter().for_each(|drive| drive.set_disk(1, 8));
    wait_for("a new pipeline", || Ok(load(ozone, "write", "2000 1 1").ok()))?;
    let is_large = |key: &String| key.starts_with("marked-001");
    let copied = || block_owners(&ozone.home(spare).join("data")).unwrap_or_default();
    let is_copied = || copied().into_values().filter(is_large).count() >= LARGE_KEYS;
    let await_copies = || wait_for("the copies", || Ok(is_copied().then_some(())));
    let recording = record(ozone, || ozone.s3.with_steady_load(await_copies))?;

    let (findings, spans) = (recording.analyze("")?["findings"].take(), recording.spans()?);
    assert_eq!(
        [&findings[0]["cause"], &findings[0]["subject"]],
        ["background-work", COPY],
        "{findings:#}"
    );
    let mut written = 0;
    for copy in spans.named(COPY) {
        let container = format!("/{}/", copy.get("ozone.container.id"));
        let of_blocks =
            |it: &&Span| it.parent == copy.id && it.get("file.path").ends_with(".block");
        for call in spans.below(copy).filter(of_blocks) {
            assert!(call.get("file.path").contains(&container), "{call:?} is under {copy:?}");
            written += if call.name == "os.write" { call.number("borehole.bytes") } else { 0 };
        }
    }
    println!("{written} bytes of blocks were written under the copies");
    assert!(written > 0);
    Ok(())
}
