//! A real Apache Ozone, with each role in a JVM of its own.

use std::{
    collections::BTreeSet,
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    process::Command,
    sync::LazyLock,
    thread::scope,
};

use anyhow::{Result, anyhow, bail};
use borehole_tests::{
    agent,
    backends::collector::Collector,
    bench::accuracy,
    faults::slow_drive::SlowDrive,
    hosts::{memory_dir::MemoryDir, pid_namespace::PidNamespace},
    process::{Running, output, wait_for},
    recording::Recording,
    servers::ozone::{self, Layout, Ozone, Role},
    spans::{Span, budget_share},
};
use serde_json::Value;

type Scenario = fn(&Ozone, &SlowDrive) -> Result<()>;

const SCENARIOS: [Scenario; 4] = [
    |ozone, _| agrees_with_every_witness(ozone),
    |ozone, _| rules_and_redaction_apply(ozone),
    |ozone, _| names_long_pauses(ozone),
    names_a_slow_drive,
];

/// Starting a cluster takes a minute, so the first test runs every scenario on one. Each test then
/// reports its own, and one that fails does not hide the others.
fn outcome(scenario: usize) -> Result<()> {
    static OUTCOMES: LazyLock<Result<[Result<()>; 4]>> = LazyLock::new(run_scenarios);
    let own = OUTCOMES.as_ref().and_then(|all| all[scenario].as_ref());
    own.copied().map_err(|error| anyhow!("{error:?}"))
}

fn run_scenarios() -> Result<[Result<()>; 4]> {
    let _turn = crate::turn();
    ozone::prepare()?;
    let dir = MemoryDir::mount()?;
    let drives =
        [1, 2, 3].map(|node| SlowDrive::mount(&dir.path().join(format!("datanode{node}"))));
    let drives = drives.into_iter().collect::<Result<Vec<_>>>()?;
    let ozone = Ozone::start(dir.path(), Layout::plain(3, ""))?;
    ozone.await_bucket()?;
    Ok(SCENARIOS.map(|scenario| {
        let outcome = catch_unwind(AssertUnwindSafe(|| scenario(&ozone, &drives[1])));
        outcome.unwrap_or_else(|panic| bail!("it panicked: {:?}", panic.downcast_ref::<String>()))
    }))
}

#[test]
fn spans_agree_with_the_clients_the_audit_log_and_strace() -> Result<()> {
    outcome(0)
}

#[test]
fn span_rules_and_redaction_apply_to_every_role() -> Result<()> {
    outcome(1)
}

#[test]
fn the_managers_long_pauses_are_named() -> Result<()> {
    outcome(2)
}

#[test]
fn one_datanodes_slow_drive_is_named() -> Result<()> {
    outcome(3)
}

fn agrees_with_every_witness(ozone: &Ozone) -> Result<()> {
    let (score, spans) = accuracy::ozone::measure(ozone, 24, true)?;
    println!("{score}");
    assert_eq!((score.shortfalls(), spans.dangling()), (vec![], 0));
    let lineages: BTreeSet<_> = (spans.all.iter())
        .map(|span| format!("{}: {}", span.get("service.name"), spans.lineage(span)))
        .collect();
    for expected in [
        "HddsDatanodeService: web.Request",
        "S3gateway: s3.PutObject > om.CreateKey",
        "S3gateway: s3.PutObject > ratis.Watch",
        "S3gateway: s3.GetObject > datanode.ReadChunk",
        "OzoneManager: s3.PutObject > om.CommitKey > om.CommitKey > os.fdatasync",
        "StorageContainerManager: s3.PutObject > om.CreateKey > om.CreateKey > scm.AllocateScmBlock > scm.AllocateScmBlock",
        "HddsDatanodeService: s3.PutObject > datanode.WriteChunk > datanode.WriteChunk > ratis.AppendEntries",
        "HddsDatanodeService: s3.PutObject > datanode.WriteChunk > datanode.WriteChunk > os.fdatasync > disk.write",
        "HddsDatanodeService: s3.GetObject > datanode.ReadChunk > datanode.ReadChunk > os.readv",
    ] {
        assert!(lineages.contains(expected), "{expected} is not in {lineages:#?}");
    }
    assert_eq!(spans.named("ratis.Heartbeat").count(), 0);

    let commit =
        spans.named("om.CommitKey").find(|it| it.get("aws.s3.key") == "marked-000001").unwrap();
    assert_eq!(
        commit.line(&["ozone.volume", "aws.s3.bucket", "borehole.bytes"]),
        "om.CommitKey s3v photos 70001"
    );
    let mut chunks =
        spans.named("datanode.WriteChunk").filter(|it| it.get("borehole.bytes") == "70001");
    let ids = |span: &Span| {
        ["ozone.container.id", "ozone.block.id"].map(|name| span.get(name).parse::<u64>().unwrap())
    };
    assert_eq!(ids(chunks.next().unwrap()), ids(commit));
    let missing = spans
        .named("om.GetKeyInfo")
        .filter(|it| it.served && it.get("error.type") == "KEY_NOT_FOUND");
    assert_eq!(missing.map(|span| span.failed).collect::<Vec<_>>(), [false; 6]);

    let shared: Vec<_> = spans.named("os.fdatasync").filter(|it| !it.links.is_empty()).collect();
    assert!(shared.iter().any(|sync| sync.links.len() > 1));
    for sync in shared {
        let links_back = |link| {
            spans.linked(link).unwrap().links.contains(&[&sync.trace, &sync.id].map(String::clone))
        };
        assert!(sync.parent.is_empty() && sync.links.iter().all(links_back), "{sync:?}");
    }
    Ok(())
}

fn rules_and_redaction_apply(ozone: &Ozone) -> Result<()> {
    let collector = Collector::start()?;
    let rules = "--sample-rate 0 --span-sampling CommitKey:1,WriteChunk:1,SendHeartbeat:1";
    let mut agent =
        ozone.trace(&format!("proxy --endpoint {} {rules} --redact all=drop", collector.url))?;
    ozone.s3.boto3("marked_load.py", "run 3 1")?;
    wait_for("a heartbeat, and the followers' chunks", || {
        let spans = collector.spans();
        let served = |name| spans.named(name).filter(|span| span.served).count();
        Ok((served("scm.SendHeartbeat") > 0 && served("datanode.WriteChunk") >= 9).then_some(()))
    })?;
    agent.stop()?;
    let spans = collector.spans();
    // A sync that serves several calls is kept with any of them.
    let is_shared =
        |root: &&Span| root.is("OS") && root.links.iter().any(|it| spans.linked(it).is_some());
    let roots = spans.all.iter().map(|span| spans.root(span)).filter(|root| !is_shared(root));
    let roots: BTreeSet<_> = roots.map(|root| &*root.name).collect();
    assert_eq!(roots, ["datanode.WriteChunk", "om.CommitKey", "scm.SendHeartbeat"].into());
    assert!(
        !["marked-", "photos", "ozone.volume", "borehole-user"]
            .iter()
            .any(|name| collector.has_seen(name))
    );
    Ok(())
}

fn names_long_pauses(ozone: &Ozone) -> Result<()> {
    let (recording, manager) = (Recording::reserve()?, ozone.pid(Role::Manager(1)).to_string());
    let [log, commands] =
        ["safepoints.log", "commands"].map(|it| ozone.home(Role::Manager(1)).join(it));
    let collections = "GC.run\n".repeat(60);
    fs::write(
        &commands,
        format!("VM.log output={} what=safepoint\n{collections}VM.log disable", log.display()),
    )?;
    ozone.trace(&format!("record -o {recording}"))?.stop_after(|| {
        // The load has to be under way before the first pause, and has no gap until the last.
        let flag = recording.dir.path().join("running");
        scope(|scope| {
            let load = scope.spawn(|| {
                ozone.s3.boto3("marked_load.py", &format!("repeat {} 16 4", flag.display()))
            });
            wait_for("the load", || Ok((flag.exists() || load.is_finished()).then_some(())))?;
            let collected = output(Command::new("jcmd").args([&manager, "-f"]).arg(&commands));
            let _ = fs::remove_file(&flag);
            load.join().unwrap().and(collected).map(drop)
        })
    })?;
    let (findings, spans) = (recording.analyze("")?["findings"].take(), recording.spans()?);
    let subject = findings[0]["subject"].as_str().unwrap_or_default();
    assert!(
        findings[0]["cause"] == "runtime-pause" && subject.ends_with(&format!("[{manager}]")),
        "{findings:#}"
    );

    let total = |line: &str| line.split("Total: ").nth(1)?.split(' ').next()?.parse::<u64>().ok();
    let logged: u64 = fs::read_to_string(log)?.lines().filter_map(total).sum();
    let pauses: Vec<_> = spans
        .named("wait.Pause")
        .filter(|it| it.parent.is_empty() && it.get("process.pid") == manager)
        .collect();
    let seen: u64 = pauses.iter().map(|it| it.end - it.start).sum();
    println!("paused for {seen} ns, and by the JVM's log for {logged}");
    assert!(seen.abs_diff(logged) < logged / 10, "{seen} of {logged}");

    // How long the gateway waits for a CPU depends on the machine, but what a pause held up does not.
    let (mut held, mut as_service) = (0, 0);
    for request in spans.of_type("S3") {
        let calls = spans.below(request).filter(|it| it.is_call() && it.name.starts_with("om."));
        let in_pauses = |call: &Span| -> u64 {
            pauses
                .iter()
                .map(|it| it.end.min(call.end).saturating_sub(it.start.max(call.start)))
                .sum()
        };
        let own: u64 = calls.map(in_pauses).sum();
        held += own;
        as_service += own.min(request.number("borehole.time.service_ns"));
    }
    println!("requests were held for {held} ns, of which {as_service} is the service's");
    assert!(held > seen && as_service * 10 >= held * 9, "{as_service} of {held}");

    // A handler waits for Ratis to commit, on a thread of its own.
    let commits: Vec<_> = spans.named("om.CommitKey").filter(|it| it.served).collect();
    let blocked = commits.iter().filter(|it| it.number("borehole.time.blocked_ns") > 0).count();
    let share = budget_share(commits.iter().copied(), &["blocked"]);
    assert!(blocked * 2 > commits.len(), "{blocked} of {}, for {share}", commits.len());
    assert!(commits.iter().any(|it| it.number("borehole.time.queue_ns") > 0));
    let mut sleeps = spans.named("wait.Blocked").filter(|it| it.get("process.pid") == manager);
    assert!(sleeps.any(|it| it.get("thread.name").starts_with("IPC Server")
        && !it.get("borehole.waker").is_empty()));
    Ok(())
}

fn names_a_slow_drive(ozone: &Ozone, drive: &SlowDrive) -> Result<()> {
    // Or the earlier keys' writeback would hold up the healthy drives, and the slow one for minutes.
    let homes = ozone.datanodes().map(|role| ozone.home(role));
    output(Command::new("sync").arg("--file-system").args(homes))?;
    let recording = Recording::reserve()?;
    let mut agent = ozone.trace(&format!("record -o {recording}"))?;
    drive.set_delay(30);
    agent.stop_after(|| ozone.s3.boto3("marked_load.py", "run 7 1").map(drop))?;
    drive.set_delay(0);
    let overview = recording.analyze("")?;
    // The drive holds both the log, which goes by its device, and the data directory.
    let (node, data) = (ozone.pid(Role::Datanode(2)), ozone.home(Role::Datanode(2)).join("data"));
    let names = [&drive.device, data.to_str().unwrap()].map(|name| format!("[{node}]:{name}"));
    let is_it = |finding: &&Value| {
        let subject = finding["subject"].as_str().unwrap();
        finding["cause"] == "slow-drive" && names.iter().any(|name| subject.ends_with(name))
    };
    let findings = overview["findings"].as_array().unwrap();
    assert!(
        findings.first().is_some_and(|it| is_it(&it)) && findings.iter().filter(is_it).count() == 1,
        "{:#} with the drives {:#}",
        overview["findings"],
        overview["drives"]
    );
    Ok(())
}

#[test]
fn clients_and_recon_are_found_without_a_selector() -> Result<()> {
    let _turn = crate::turn();
    let roles = [(Role::Freon, "ockg -n 1"), (Role::Shell, "volume list"), (Role::Recon, "")];
    roles.iter().try_for_each(|(role, _)| role.class_path().map(drop))?;
    ozone::prepare()?;
    let dir = tempfile::tempdir()?;
    let ozone = Ozone::unstarted(dir.path(), Layout::plain(1, ""));
    let namespace = PidNamespace::new()?;
    let inside = &[namespace.enter.clone(), vec!["--wd=.".into()]].concat();
    let mut agent = Running::start(&mut agent::command(inside, "watch --type rpc")?)?;
    agent.wait_until("it looked for servers", |it| it.stderr().contains("no server found"))?;
    for ((role, arguments), name) in roles.into_iter().zip(["freon", "shell", "Recon"]) {
        let _process =
            Running::start(ozone.command_in(inside, role)?.args(arguments.split_whitespace()))?;
        agent.wait_until(name, |it| it.stderr().contains(&format!("tracing {name} (pid")))?;
    }
    Ok(())
}
