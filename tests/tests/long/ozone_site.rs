//! One real Ozone with Kerberos, TLS, three managers and erasure coding.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use borehole_tests::{
    agent::Agent,
    bench::accuracy,
    process::{Signal, free_port, turn, wait_for},
    recording::{PRODUCTION_SAMPLING, Recording},
    scenarios::run_all,
    servers::{
        kerberos::PRINCIPAL,
        minio::BUCKET,
        ozone::{Ozone, Role, SERVICE},
        ozone_site::{OzoneSite, STRIPED},
    },
    service::{Service, metric_sum},
    spans::Span,
};
use serde_json::Value;

/// Starting it takes two minutes, so one test has all the scenarios. The last two end servers.
#[test]
fn a_secure_ozone_is_traced_and_its_faults_are_named() -> Result<()> {
    let _turn = turn();
    run_all(
        &mut OzoneSite::start()?,
        &[
            ("witnesses", agrees_with_its_witnesses),
            ("metrics", counts_its_calls),
            ("parts and hsync", follows_parts_and_hsync),
            ("healthy", has_no_finding_when_healthy),
            ("a follower's drive", names_a_followers_drive),
            ("a stalled follower", names_a_stalled_follower),
            ("the leader's log", names_the_drive_of_the_leaders_log),
            ("handlers", names_a_saturated_queue),
            ("failover", names_a_failover),
            ("repair", follows_a_degraded_read_and_the_repair),
        ],
    )
}

fn agrees_with_its_witnesses(OzoneSite { ozone, .. }: &mut OzoneSite) -> Result<()> {
    let (score, spans, recording) = accuracy::ozone_site::measure(ozone, 100)?;
    println!("{score}");
    let text = recording.text()?;
    assert!([&*ozone.s3.secret, "Signature", "_TOKEN"].iter().all(|it| !text.contains(it)));
    let commits = spans.named("om.CommitKey").filter(|it| it.served);
    let commits: Vec<_> = commits.filter(|it| it.get("rpc.system.name") == "hadoop_rpc").collect();
    assert!(commits.iter().all(|it| it.get("user.id") == PRINCIPAL), "{:?}", commits[0]);
    assert!(commits.iter().all(|it| it.number("ozone.lock.held_ns") > 0), "{:?}", commits[0]);
    spans.assert_has(
        &[
            "s3.PutObject > om.CommitKey > om.CommitKey > ratis.AppendEntries > om.CommitKey > os.fdatasync",
            "s3.PutObject > datanode.WriteChunk > datanode.WriteChunk > ratis.AppendEntries > datanode.WriteChunk > os.write",
        ],
    );
    assert_eq!(score.shortfalls(), [""; 0]);
    Ok(())
}

fn counts_its_calls(OzoneSite { ozone, .. }: &mut OzoneSite) -> Result<()> {
    let port = free_port()?;
    let flags =
        format!("{} {PRODUCTION_SAMPLING} --metrics-listen 127.0.0.1:{port}", ozone.selector());
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(ozone.processes.len())?;
    ozone.s3.boto3("key_load.py", &format!("write {BUCKET} 2000 20 4"))?;
    let count = || metric_sum(port, "borehole_rpc_duration_seconds_count", "om.CommitKey");
    let _ = wait_for("20 commits", || Ok((count()? >= 20.0).then_some(())));
    assert_eq!(count()?, 20.0);
    Ok(())
}

fn follows_parts_and_hsync(OzoneSite { ozone, .. }: &mut OzoneSite) -> Result<()> {
    let arguments = format!("hg --path ofs://{SERVICE}/apps/logs -t 1 -n 20 --bytes-per-write 1");
    let (mut freon, recording) =
        (ozone.start_paused(Role::Freon, &arguments)?, Recording::reserve()?);
    let pids = [ozone.pids(), vec![freon.pid()]].concat();
    let mut agent = Agent::start_for(&pids, &format!("record -o {recording}"))?;
    ozone.s3.boto3("key_load.py", &format!("upload-parts {BUCKET} 3000 2 1"))?;
    freon.signal(Signal::CONT)?;
    assert!(freon.wait()?.success(), "{}", freon.stderr());
    agent.stop()?;
    recording.spans()?.assert_has(&[
        "s3.UploadPart > datanode.WriteChunk > datanode.WriteChunk > os.write",
        "s3.UploadPart > om.CommitMultiPartUpload > om.CommitMultiPartUpload",
        "s3.CompleteMultipartUpload > om.CompleteMultiPartUpload > om.CompleteMultiPartUpload",
        "client.WriteKey > datanode.WriteChunk > datanode.WriteChunk > os.write",
        "client.WriteKey > om.CommitKey > om.CommitKey",
    ]);
    Ok(())
}

/// Records a steady load at rate 1 and in the production shape. `fault` comes in its middle.
fn record(
    site: &mut OzoneSite,
    fault: impl FnOnce(&mut OzoneSite) -> Result<()>,
) -> Result<[Recording; 2]> {
    let (pids, s3) = (site.ozone.pids(), site.ozone.s3.clone());
    Recording::at_both_rates(
        |arguments| Agent::start_for(&pids, arguments),
        || s3.with_steady_load(|| fault(site)),
    )
}

/// Checks that the first finding has this cause, and is about the process with this pid.
fn assert_first(recordings: &[Recording; 2], cause: &str, pid: u32) -> Result<()> {
    let findings = recordings.iter().map(|it| Ok(it.analyze("")?["findings"].take()));
    let findings = findings.collect::<Result<Vec<Value>>>()?;
    let is_right = |all: &Value| {
        println!("{}", all[0]["sentence"]);
        let subject = all[0]["subject"].as_str().unwrap_or_default();
        all[0]["cause"] == cause && subject.contains(&format!("[{pid}]"))
    };
    assert_eq!(findings.iter().map(is_right).collect::<Vec<_>>(), [true; 2], "{findings:#?}");
    Ok(())
}

fn has_no_finding_when_healthy(site: &mut OzoneSite) -> Result<()> {
    for recording in record(site, |_| Ok(()))? {
        assert_eq!(recording.analyze("")?["findings"], serde_json::json!([]));
    }
    Ok(())
}

fn follower(ozone: &Ozone) -> Result<Role> {
    let follows = |role: &Role| ozone.ratis_role(*role).as_deref() == Some("FOLLOWER");
    ozone.datanodes().find(follows).context("no datanode follows")
}

fn leader(ozone: &Ozone) -> Result<Role> {
    wait_for("a manager to lead", || Ok(ozone.leader(ozone.managers())))
}

fn names_a_slow_drive(site: &mut OzoneSite, role: Role) -> Result<()> {
    let recordings = record(site, |site| {
        site.drive(role)?.set_delay(150);
        sleep(Duration::from_secs(8));
        site.drive(role).map(|drive| drive.set_delay(0))
    })?;
    assert_first(&recordings, "slow-drive", site.ozone.pid(role))
}

fn names_a_followers_drive(site: &mut OzoneSite) -> Result<()> {
    names_a_slow_drive(site, follower(&site.ozone)?)
}

fn names_the_drive_of_the_leaders_log(site: &mut OzoneSite) -> Result<()> {
    names_a_slow_drive(site, leader(&site.ozone)?)
}

fn names_a_stalled_follower(site: &mut OzoneSite) -> Result<()> {
    let role = follower(&site.ozone)?;
    let recordings = record(site, |site| {
        site.ozone.process(role)?.pause()?;
        sleep(Duration::from_secs(3));
        site.ozone.process(role)?.signal(Signal::CONT)
    })?;
    assert_first(&recordings, "server-stall", site.ozone.pid(role))
}

fn names_a_saturated_queue(site: &mut OzoneSite) -> Result<()> {
    let flood = "om-echo -t 64 -n 2500 --ratis";
    let recordings = record(site, |site| site.ozone.run(Role::Freon, flood).map(drop))?;
    assert_first(&recordings, "queue", site.ozone.pid(leader(&site.ozone)?))
}

fn names_a_failover(site: &mut OzoneSite) -> Result<()> {
    let old = leader(&site.ozone)?;
    let recordings = record(site, |OzoneSite { ozone, .. }| {
        ozone.kill(old);
        ozone.s3.boto3("key_load.py", &format!("write {BUCKET} 4000 1 1")).map(drop)
    })?;
    let (spans, new) = (recordings[0].spans()?, site.ozone.pid(leader(&site.ozone)?));
    let won =
        spans.named("ratis.Election").filter(|it| it.get("rpc.response.status_code") == "ELECTED");
    assert_eq!(won.map(|it| it.number("process.pid")).collect::<Vec<_>>(), [u64::from(new)]);
    let is_refused = |it: &&Span| it.is_call() && it.get("error.type").contains("NotLeader");
    let refused = spans.all.iter().filter(is_refused).map(|it| spans.root(it));
    let is_retry = |it: &Span| {
        it.served
            && it.get("rpc.response.status_code") == "OK"
            && it.number("process.pid") == u64::from(new)
    };
    let retried: Vec<_> = refused.map(|it| it.is("S3") && spans.below(it).any(is_retry)).collect();
    assert!(!retried.is_empty() && !retried.contains(&false), "{retried:?}");
    assert_first(&recordings, "failover", new)
}

fn follows_a_degraded_read_and_the_repair(OzoneSite { ozone, .. }: &mut OzoneSite) -> Result<()> {
    let load = |ozone: &Ozone, action| {
        ozone.s3.boto3("key_load.py", &format!("{action} {STRIPED} 5000 1 1 4000000"))
    };
    load(ozone, "write")?;
    let holds = |role: &Role| {
        let owners = accuracy::ozone::block_owners(&ozone.home(*role)).unwrap_or_default();
        owners.values().any(|key| key == "marked-005000")
    };
    ozone.kill(ozone.datanodes().find(holds).context("no datanode has its data")?);
    let spare = Role::Datanode(ozone.layout.datanodes + 1);
    ozone.add(spare)?;
    let recording = Recording::reserve()?;
    let mut agent = ozone.trace(&format!("record -o {recording}"))?;
    (0..2).try_for_each(|_| load(ozone, "read").map(drop))?;
    wait_for("the repair", || {
        sleep(Duration::from_secs(1));
        let logs = ozone.processes.iter().map(|(_, process)| process.stderr());
        Ok(logs.collect::<String>().contains("DONE reconstructECContainersCommand").then_some(()))
    })?;
    agent.stop_after(|| Ok(()))?;

    let spans = recording.spans()?;
    let read = spans.named("s3.GetObject").last().context("the read has no span")?;
    let of_blocks = spans.below(read).filter(|it| it.get("file.path").ends_with(".block"));
    assert_eq!(of_blocks.map(|it| it.get("process.pid")).collect::<BTreeSet<_>>().len(), 3);
    spans.assert_has(&[
        "datanode.Reconstruction > datanode.ReadChunk > datanode.ReadChunk > os.readv",
    ]);
    // Java uses write or writev, by how many buffers a chunk has arrived in.
    let is_rebuilt = |it: &&Span| it.served && spans.root(it).name == "datanode.Reconstruction";
    let chunks: Vec<_> = spans.named("datanode.WriteChunk").filter(is_rebuilt).collect();
    assert!(!chunks.is_empty());
    for chunk in chunks {
        let writes = spans.below(chunk).filter(|it| it.name.starts_with("os.write"));
        let of_block = writes.filter(|it| it.get("file.path").ends_with(".block"));
        let written: u64 = of_block.map(|it| it.number("borehole.bytes")).sum();
        assert_eq!(written, chunk.number("borehole.bytes"), "{chunk:?}");
    }
    Ok(())
}
