//! A real Apache Ozone, with each role in a JVM of its own.

use std::{
    collections::BTreeSet,
    fs,
    process::Command,
    thread::{scope, sleep},
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    accuracy,
    agent::{self, Agent},
    collector::Collector,
    jaeger::Jaeger,
    kerberos,
    memory_folder::MemoryFolder,
    ozone::{self, Ozone, Role},
    process::{Running, output, wait_for},
    recording::Recording,
    slow_drive::SlowDrive,
    spans::{Span, Spans, budget_share},
    tools,
};

fn trace(ozone: &Ozone, arguments: &str) -> Result<Agent> {
    let mut agent = Agent::start(&format!("{arguments} {}", ozone.selector()))?;
    agent.await_tracing(ozone.processes.len())?;
    Ok(agent)
}

fn named<'a>(spans: &'a Spans, name: &'a str) -> impl Iterator<Item = &'a Span> {
    spans.all.iter().filter(move |span| span.name == name)
}

/// One cluster serves all of these, since starting it takes a minute.
#[test]
fn three_datanodes_are_traced_rightly_sampled_and_diagnosed() -> Result<()> {
    let _turn = crate::turn();
    ozone::prepare()?;
    let folder = MemoryFolder::mount()?;
    let drives =
        [1, 2, 3].map(|node| SlowDrive::mount(&folder.path().join(format!("datanode{node}"))));
    let drives = drives.into_iter().collect::<Result<Vec<_>>>()?;
    let ozone = Ozone::start(folder.path(), 3, "")?;
    ozone.await_bucket()?;
    agrees_with_every_witness(&ozone)?;
    rules_and_redaction_apply(&ozone)?;
    names_long_pauses(&ozone)?;
    names_a_slow_drive(&ozone, &drives[1])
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
    assert_eq!(named(&spans, "ratis.Heartbeat").count(), 0);

    let commit =
        named(&spans, "om.CommitKey").find(|it| it.get("aws.s3.key") == "marked-000001").unwrap();
    assert_eq!(
        commit.line(&["ozone.volume", "aws.s3.bucket", "borehole.bytes"]),
        "om.CommitKey s3v photos 70001"
    );
    let mut chunks =
        named(&spans, "datanode.WriteChunk").filter(|it| it.get("borehole.bytes") == "70001");
    let ids = |span: &Span| {
        ["ozone.container.id", "ozone.block.id"].map(|name| span.get(name).parse::<u64>().unwrap())
    };
    assert_eq!(ids(chunks.next().unwrap()), ids(commit));
    let missing = named(&spans, "om.GetKeyInfo")
        .filter(|it| it.served && it.get("error.type") == "KEY_NOT_FOUND");
    assert_eq!(missing.map(|span| span.failed).collect::<Vec<_>>(), [false; 6]);

    let shared: Vec<_> = named(&spans, "os.fdatasync").filter(|it| !it.links.is_empty()).collect();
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
        trace(ozone, &format!("proxy --endpoint {} {rules} --redact all=drop", collector.url))?;
    ozone.s3.boto3("marked_load.py", "run 3 1")?;
    wait_for("a heartbeat, and the followers' chunks", || {
        let spans = collector.spans();
        let served = |name| named(&spans, name).filter(|span| span.served).count();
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
    let (recording, manager) = (Recording::reserve()?, ozone.pid(Role::Manager).to_string());
    let [log, commands] =
        ["safepoints.log", "commands"].map(|it| ozone.home(Role::Manager).join(it));
    let collections = "GC.run\n".repeat(20);
    fs::write(
        &commands,
        format!("VM.log output={} what=safepoint\n{collections}VM.log disable", log.display()),
    )?;
    trace(ozone, &format!("record -o {recording}"))?.stop_after(|| {
        scope(|scope| {
            let collector = scope.spawn(|| {
                sleep(Duration::from_secs(2));
                output(Command::new("jcmd").args([&manager, "-f"]).arg(&commands))
            });
            while !collector.is_finished() {
                ozone.s3.boto3("marked_load.py", "run 16 4")?;
            }
            collector.join().unwrap().map(drop)
        })
    })?;
    let (findings, spans) = (recording.analyze("")?["findings"].take(), recording.spans()?);
    let subject = findings[0]["subject"].as_str().unwrap_or_default();
    assert!(
        findings[0]["cause"] == "runtime-pause" && subject.ends_with(&format!("[{manager}]")),
        "{findings:#}"
    );
    let slow = spans.of_type("S3").filter(|it| it.milliseconds() >= 500);
    assert!(budget_share(slow, &["service"]) > 0.0);

    let total = |line: &str| line.split("Total: ").nth(1)?.split(' ').next()?.parse::<u64>().ok();
    let logged: u64 = fs::read_to_string(log)?.lines().filter_map(total).sum();
    let pauses: Vec<_> = named(&spans, "wait.Pause")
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
    let commits: Vec<_> = named(&spans, "om.CommitKey").filter(|it| it.served).collect();
    assert!(budget_share(commits.iter().copied(), &["blocked"]) > 0.0);
    assert!(commits.iter().any(|it| it.number("borehole.time.queue_ns") > 0));
    let mut sleeps = named(&spans, "wait.Blocked").filter(|it| it.get("process.pid") == manager);
    assert!(sleeps.any(|it| it.get("thread.name").starts_with("IPC Server")
        && !it.get("borehole.waker").is_empty()));
    Ok(())
}

fn names_a_slow_drive(ozone: &Ozone, drive: &SlowDrive) -> Result<()> {
    let recording = Recording::reserve()?;
    let mut agent = trace(ozone, &format!("record -o {recording}"))?;
    // Or the earlier keys' writeback would be held up too, for minutes.
    output(Command::new("sync").arg("--file-system").arg(ozone.home(Role::Datanode(2))))?;
    drive.set_delay(30);
    agent.stop_after(|| ozone.s3.boto3("marked_load.py", "run 7 1").map(drop))?;
    drive.set_delay(0);
    let findings = recording.analyze("")?["findings"].take();
    // The drive holds both the log, which goes by its device, and the data folder.
    let (node, data) = (ozone.pid(Role::Datanode(2)), ozone.home(Role::Datanode(2)).join("data"));
    let names = [&drive.device, data.to_str().unwrap()].map(|name| format!("[{node}]:{name}"));
    let subject = findings[0]["subject"].as_str().unwrap_or_default();
    assert!(
        findings[0]["cause"] == "slow-drive" && names.iter().any(|name| subject.ends_with(name)),
        "{findings:#}"
    );
    Ok(())
}

#[test]
fn with_ozones_own_tracing_on_the_spans_land_under_its_spans_in_jaeger() -> Result<()> {
    let _turn = crate::turn();
    tools::jaeger()?;
    ozone::prepare()?;
    let (jaeger, folder) = (Jaeger::start(None)?, tempfile::tempdir()?);
    let settings = format!("ozone.tracing.enabled=true ozone.tracing.endpoint={}", jaeger.grpc_url);
    let ozone = Ozone::start(folder.path(), 1, &settings)?;
    ozone.await_bucket()?;
    // Tracing is off in this file's terms, so Borehole only follows callers.
    let site = folder.path().join("off.xml");
    borehole_tests::java::write_settings(
        &site,
        &format!("ozone.tracing.endpoint={}", jaeger.grpc_url),
    )?;
    let control = folder.path().join("control");
    let _agent = trace(
        &ozone,
        &format!("run --ozone-site {} --control {}", site.display(), control.display()),
    )?;
    ozone.s3.boto3("marked_load.py", "run 2 1")?;
    // An application with a trace of its own, on ofs://.
    let freon = "dfsg --path ofs://127.0.0.1/apps/files -n 1 -t 1 --size 12345 --prefix app";
    ozone.run(Role::Freon, freon)?;

    let is_ours = |span: &Span| !span.get("borehole.type").is_empty();
    for (service, size) in [("S3gateway", "70001"), ("freon", "12345")] {
        let is_whole = |spans: &Spans| {
            let is_write = |it: &&Span| {
                it.get("file.path").ends_with(".block")
                    && it.get("borehole.bytes") == size
                    && it.name == "os.write"
            };
            let write = spans.all.iter().find(is_write)?;
            let root = Some(spans.root(write)).filter(|it| !is_ours(it) && it.parent.is_empty())?;
            let below: BTreeSet<_> = spans
                .below(root)
                .filter(|it| is_ours(it) && it.served)
                .map(|it| &*it.name)
                .collect();
            let expected = [
                "scm.AllocateScmBlock",
                "datanode.WriteChunk",
                "datanode.PutBlock",
                "om.CommitKey",
            ];
            (root.get("service.name") == service
                && expected.iter().all(|name| below.contains(name)))
            .then_some(())
        };
        let found =
            wait_for(&format!("{service}'s trace"), || Ok(is_whole(&jaeger.spans(service)?)));
        let spans = jaeger.spans(service)?;
        assert!(
            found.is_ok(),
            "{:#?}",
            spans.all.iter().map(|it| spans.lineage(it)).collect::<BTreeSet<_>>()
        );
    }
    let spans = jaeger.spans("S3gateway")?;
    let upload = spans.request("s3.PutObject", "marked-000001").unwrap();
    let calls = spans.all.iter().filter(|it| {
        it.trace == upload.trace && it.is("RPC") && it.outgoing && it.name == "om.CreateKey"
    });
    assert_eq!(calls.map(|it| spans.parent(it).map(is_ours)).collect::<Vec<_>>(), [Some(false)]);
    Ok(())
}

#[test]
fn streamed_blocks_and_a_manager_over_grpc_are_followed_too() -> Result<()> {
    let _turn = crate::turn();
    ozone::prepare()?;
    let (folder, collector) = (tempfile::tempdir()?, Collector::start()?);
    let settings = "hdds.container.ratis.datastream.enabled=true
        ozone.om.transport.class=org.apache.hadoop.ozone.om.protocolPB.GrpcOmTransportFactory";
    let ozone = Ozone::start(folder.path(), 1, settings)?;
    ozone.await_bucket()?;
    let mut agent = trace(&ozone, &format!("proxy --endpoint {}", collector.url))?;
    agent.stop_after(|| ozone.s3.boto3("marked_load.py", "run 10 2").map(drop))?;

    let spans = collector.spans();
    let commits = named(&spans, "om.CommitKey").filter(|it| it.served);
    let commits = commits.map(|it| it.line(&["rpc.system.name", "rpc.response.status_code"]));
    assert_eq!(commits.collect::<Vec<_>>(), ["om.CommitKey grpc OK"; 10]);
    let (served, made): (Vec<_>, Vec<_>) =
        named(&spans, "datanode.StreamWrite").partition(|it| it.served);
    let mut keys: Vec<_> = made.iter().map(|call| spans.root(call).line(&["aws.s3.key"])).collect();
    keys.sort();
    assert_eq!(keys, [7, 9, 9].map(|key| format!("s3.PutObject marked-00000{key}")));
    let written = |call: &&Span| {
        assert_eq!(
            call.line(&["rpc.response.status_code", "borehole.incomplete"]),
            "datanode.StreamWrite SUCCESS"
        );
        let writes = spans
            .below(call)
            .filter(|it| it.name == "os.write" && it.get("file.path").ends_with(".block"));
        writes.map(|it| it.get("borehole.bytes").parse::<u64>().unwrap()).sum::<u64>()
    };
    assert_eq!(
        served.iter().map(written).collect::<BTreeSet<_>>(),
        [9_000_007, 16 << 20, 21_000_009 - (16 << 20)].into()
    );
    Ok(())
}

#[test]
fn encrypted_calls_give_time_and_bytes_by_peer_and_the_file_calls_still_come() -> Result<()> {
    const SIZE: u64 = 3_000_000;
    let _turn = crate::turn();
    ozone::prepare()?;
    let folder = tempfile::tempdir()?;
    let _realm = kerberos::start(folder.path())?;
    let (ozone, collector) = (Ozone::start_secure(folder.path())?, Collector::start()?);
    let freon = format!("ockg -n 1 -t 1 --size {SIZE}");
    // The first key also makes a container, with so many writes that the block's would be folded in.
    ozone.run(Role::Freon, &freon)?;
    let mut agent = trace(&ozone, &format!("proxy --endpoint {}", collector.url))?;
    let log = agent.stop_after(|| ozone.run(Role::Freon, &freon))?;

    let spans = collector.spans();
    let calls: BTreeSet<_> =
        spans.of_type("RPC").map(|it| it.line(&["borehole.incomplete"])).collect();
    assert_eq!(calls, ["rpc.Encrypted encrypted".to_owned()].into(), "{log}");
    let sum = |port: &str, system: &str, name: &str| {
        let is_there = |it: &&Span| {
            it.served && it.get("server.port") == port && it.get("rpc.system.name") == system
        };
        spans
            .of_type("RPC")
            .filter(is_there)
            .map(|it| it.get(name).parse().unwrap_or(0))
            .sum::<u64>()
    };
    let received = sum("20011", "", "borehole.request_bytes");
    assert!((SIZE..SIZE + SIZE / 20).contains(&received), "{received}");
    for name in ["borehole.request_bytes", "borehole.response_bytes", "borehole.busy_ns"] {
        assert!(sum("9862", "hadoop_rpc", name) > 0, "{name}");
    }
    let write =
        named(&spans, "os.write").find(|it| it.get("file.path").ends_with(".block")).unwrap();
    assert_eq!(
        write.get("borehole.bytes"),
        std::fs::metadata(write.get("file.path"))?.len().to_string()
    );
    assert!(spans.all.iter().any(|it| spans.lineage(it) == "os.fdatasync > disk.write"));
    assert!(!log.contains("tls_connection"), "{log}");
    Ok(())
}

#[test]
fn clients_and_recon_are_found_without_a_selector() -> Result<()> {
    let _turn = crate::turn();
    let roles = [(Role::Freon, "ockg -n 1"), (Role::Shell, "volume list"), (Role::Recon, "")];
    roles.iter().try_for_each(|(role, _)| role.class_path().map(drop))?;
    ozone::prepare()?;
    let folder = tempfile::tempdir()?;
    let ozone = Ozone::unstarted(folder.path(), 1, "");
    let mut namespace = Running::start(
        Command::new("unshare").args("--pid --fork --kill-child --mount-proc sleep 600".split(' ')),
    )?;
    namespace.wait_until("it had a PID namespace", |it| {
        std::fs::read_to_string(format!("/proc/{}/comm", it.pid()))
            .is_ok_and(|name| name == "sleep\n")
    })?;
    let inside = format!("nsenter --pid --mount --wd=. --target {}", namespace.pid());
    let inside: Vec<_> = inside.split(' ').map(String::from).collect();
    let mut agent = Running::start(&mut agent::command(&inside, "watch --type rpc")?)?;
    agent.wait_until("it looked for servers", |it| it.stderr().contains("no server found"))?;
    for ((role, arguments), name) in roles.into_iter().zip(["freon", "shell", "Recon"]) {
        let _process =
            Running::start(ozone.command_in(&inside, role)?.args(arguments.split_whitespace()))?;
        agent.wait_until(name, |it| it.stderr().contains(&format!("tracing {name} (pid")))?;
    }
    Ok(())
}
