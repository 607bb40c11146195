//! Changing a running agent.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use borehole_tests::{
    agent,
    backends::collector::Collector,
    clients::raw_client::RawClient,
    process::{Signal, bystander, free_port, wait_for},
    servers::minio::Minio,
    service::Service,
};

/// How many BPF programs, links and maps the agent holds.
fn bpf_objects(service: &Service) -> Result<usize> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", service.agent.0.pid()))?.flatten();
    Ok(descriptors
        .filter(|entry| {
            fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().contains("bpf"))
        })
        .count())
}

fn await_setting(service: &Service, name: &str, value: &str) -> Result<()> {
    wait_for(&format!("{name} to be {value}"), || {
        Ok(service.setting(name).is_ok_and(|shown| shown[0] == value).then_some(()))
    })
}

#[test]
fn an_idle_agent_is_turned_on_survives_a_crash_and_turns_itself_off() -> Result<()> {
    let (minio, collector) = (Minio::start()?, Collector::start()?);
    let mut service =
        Service::start(tempfile::tempdir()?, &format!("--pid {} --history off", minio.pid()), &[])?;
    wait_for("the server", || {
        Ok((service.status()?["servers"][0]["pid"] == minio.pid()).then_some(()))
    })?;
    assert_eq!((bpf_objects(&service)?, &service.status()?["probes_attached"]), (0, &false.into()));

    service.ask(&format!(
        "config set target:incident enable=on endpoint={} type=s3 headers=token=SECRET",
        collector.url
    ))?;
    minio.put("first", 1)?;
    assert_eq!(collector.await_request("s3.PutObject", "first")?.all.len(), 1);
    assert!(bpf_objects(&service)? > 0 && service.ask("status")?.contains("type s3, rate 1"));
    assert!(
        !(service.ask("config get")? + &service.ask("status --json")? + &service.agent.0.stderr())
            .contains("SECRET")
    );
    for file in ["control", "control.state"] {
        assert_eq!(
            fs::metadata(service.dir.path().join(file))?.permissions().mode() & 0o777,
            0o600
        );
    }

    service.crash_and_restart()?;
    service.agent.await_tracing(1)?;
    assert_eq!(service.setting("target:incident type")?, ["s3", "live change"]);
    service.ask("config set target:incident type=all --for 3s")?;
    minio.put("second", 500_000)?;
    assert!(
        collector
            .await_request("s3.PutObject", "second")?
            .all
            .iter()
            .any(|span| span.name == "disk.write")
    );
    await_setting(&service, "target:incident type", "s3")?;

    // What has just been answered is still delivered.
    minio.put("last", 1)?;
    service.ask("config reset target:incident")?;
    collector.await_request("s3.PutObject", "last")?;
    wait_for("the probes to go", || Ok((bpf_objects(&service)? == 0).then_some(())))?;
    service.agent.stop()?;
    assert!(!service.socket().exists());
    Ok(())
}

#[test]
fn a_hundred_changes_under_load_lose_no_request() -> Result<()> {
    let (minio, collectors) =
        (Minio::start()?, [Collector::start()?, Collector::start()?, Collector::start()?]);
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!("--pid {} --endpoint {}", minio.pid(), collectors[0].url),
        &[],
    )?;
    service.agent.await_tracing(1)?;
    let done = AtomicBool::new(false);
    let load = |client: usize| {
        let (mut connection, mut ids) = (RawClient::connect(&minio.address)?, Vec::new());
        while !done.load(Relaxed) && ids.len() < 20_000 {
            let reply = connection.put(&format!("/photos/{client}-{}", ids.len() % 10), "x")?;
            assert_eq!(reply.status, 200);
            ids.push(reply.header("x-amz-request-id").unwrap().to_owned());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        anyhow::Ok(ids)
    };
    let sent = std::thread::scope(|scope| {
        let clients = [0, 1, 2, 3].map(|client| scope.spawn(move || load(client)));
        let changed = (0..100).try_for_each(|change| {
            let round = change / 4 % 2;
            service
                .ask(&match change % 4 {
                    0 => format!("config set target endpoint={}", collectors[round].url),
                    1 => format!("config set target type={}", ["s3", "all"][round]),
                    2 => format!(
                        "config set target:other endpoint={} enable={} sample_rate=0.{change}",
                        collectors[2].url,
                        ["on", "off"][round]
                    ),
                    _ => format!(
                        "config set target keep_slow={change}s redact={}",
                        ["key", "off"][round]
                    ),
                })
                .map(drop)
        });
        done.store(true, Relaxed);
        changed.and(
            clients.map(|client| client.join().unwrap()).into_iter().collect::<Result<Vec<_>>>(),
        )
    })?;
    let mut sent = sent.concat();
    std::thread::sleep(std::time::Duration::from_millis(300));
    service.agent.stop()?;

    let received = [collectors[0].spans(), collectors[1].spans()];
    let mut seen: Vec<_> = received
        .iter()
        .flat_map(|spans| spans.of_type("S3"))
        .map(|span| span.get("aws.request_id").to_owned())
        .collect();
    sent.sort();
    seen.sort();
    assert!(sent.len() > 100 && seen == sent, "{} of {}", seen.len(), sent.len());
    Ok(())
}

#[test]
fn spans_queued_for_a_dead_endpoint_follow_its_correction() -> Result<()> {
    let (minio, collector) = (Minio::start()?, Collector::start()?);
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!("--pid {} --endpoint http://127.0.0.1:{}", minio.pid(), free_port()?),
        &[],
    )?;
    service.agent.await_tracing(1)?;
    minio.put("queued", 1)?;
    wait_for("the failure", || Ok(service.ask("status")?.contains("failing: ").then_some(())))?;
    service.ask(&format!("config set target endpoint={}", collector.url))?;
    assert_eq!(collector.await_request("s3.PutObject", "queued")?.dangling(), 0);
    Ok(())
}

#[test]
fn a_bad_change_is_refused_whole() -> Result<()> {
    let process = bystander()?;
    let service = Service::start(tempfile::tempdir()?, &format!("--pid {}", process.pid()), &[])?;
    service.ask("config set target:brief endpoint=http://127.0.0.1:1 enable=off --for 1h")?;
    let before = service.ask("config get")?;
    for (change, words) in [
        ("target type=s3 sample_rate=2", "sample_rate \"2\""),
        ("target:new type=s3 colour=red", "unknown key \"colour\""),
        ("target type=s3 enable=on", "no endpoint"),
        ("target:brief enable=on", "once a temporary change ends"),
        ("target endpoint=https://localhost tls_ca=/missing.pem", "/missing.pem"),
        ("agent sample_rate=1", "belongs to a target"),
        ("sample_rate=1 type=s3", "target:NAME"),
        (&format!("target bucket={}", "b".repeat(100_000)), "64 KiB"),
    ] {
        let done = service.client(&format!("config set {change}"))?.output()?;
        let said = String::from_utf8(done.stderr)?;
        assert!(
            done.status.code() == Some(2) && said.lines().count() == 1 && said.contains(words),
            "{said}"
        );
    }
    assert_eq!(service.ask("config get")?, before);

    let second = service.client(&format!("run --pid {}", process.pid()))?.output()?;
    assert!(
        second.status.code() == Some(1)
            && String::from_utf8(second.stderr)?.contains("another agent")
    );
    let stranger = [
        "setpriv",
        "--reuid=65534",
        "--securebits=+no_setuid_fixup",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
    ];
    let asked = agent::command(&stranger.map(String::from), "status --control")?
        .arg(service.socket())
        .output()?;
    assert!(
        !asked.status.success() && asked.stdout.is_empty(),
        "even one who can open the socket is turned away"
    );
    Ok(())
}

#[test]
fn files_are_reloaded_when_swapped_or_on_sighup_and_a_broken_one_changes_nothing() -> Result<()> {
    let (process, dir) = (bystander()?, tempfile::tempdir()?);
    let root = dir.path().to_owned();
    // As the kubelet updates a ConfigMap: a new directory, and one rename of a link.
    let publish = |version: &str, text: &str| {
        fs::create_dir(root.join(version))?;
        fs::write(root.join(version).join("settings.toml"), text)?;
        symlink(version, root.join("..data_tmp"))?;
        fs::rename(root.join("..data_tmp"), root.join("..data"))
    };
    publish("..1", "[target]\nsample_rate = 0.1")?;
    symlink("..data/settings.toml", root.join("settings.toml"))?;
    let mut service = Service::start(
        dir,
        &format!("--pid {} --config settings.toml", process.pid()),
        &[("BOREHOLE_TARGET_SAMPLE_RATE", "0.9")],
    )?;
    assert_eq!(service.setting("target sample_rate")?, ["0.1", "settings.toml"]);

    publish("..2", "\u{feff}[Target]\r\nSample_Rate = 0.2\r\n")?;
    await_setting(&service, "target sample_rate", "0.2")?;
    publish("..3", "[target]\nsample_rate = 3")?;
    let problem = wait_for("the refusal", || {
        Ok(service.status()?["settings_problem"].as_str().map(str::to_owned))
    })?;
    assert!(
        problem.contains("sample_rate \"3\"") && service.setting("target sample_rate")?[0] == "0.2",
        "{problem}"
    );
    publish("..4", "")?;
    await_setting(&service, "target sample_rate", "0.9")?;

    service.agent.0.signal(Signal::HUP)?;
    service
        .agent
        .0
        .wait_until("it reloaded", |agent| agent.stderr().matches("reloaded").count() == 3)?;
    let counters: BTreeSet<_> =
        service.status()?["losses"].as_object().unwrap().keys().cloned().collect();
    let manual =
        fs::read_to_string(borehole_tests::workspace().join("docs/reference/counters.md"))?;
    assert!(
        counters.len() > 10 && counters.iter().all(|name| manual.contains(&format!("`{name}`"))),
        "{counters:?}"
    );
    Ok(())
}

#[test]
fn an_agent_in_a_pid_namespace_answers_a_client_outside_it() -> Result<()> {
    let wrapper = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"].map(String::from);
    assert_eq!(Service::start_in(&wrapper, tempfile::tempdir()?, "", &[])?.status()?["pid"], 1);
    Ok(())
}
