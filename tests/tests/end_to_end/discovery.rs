//! Finding servers. Searches by name or port run in a PID namespace of the test's own.

use std::{fs, path::Path};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    backends::collector::Collector,
    clients::raw_client::{RawClient, head},
    hosts::pid_namespace::PidNamespace,
    process::{Running, free_port, output},
    servers::minio::{Minio, Options},
    tools,
};

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

fn minio_in(namespace: &PidNamespace) -> Options {
    Options { wrapper: namespace.enter.clone(), ..Options::default() }
}

/// A process's pid in each PID namespace that it is in, outermost first.
fn pids(pid: u32) -> Result<Vec<String>> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok(words(status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap()))
}

/// Stores an object, and returns the path of a synced part and the pid that its trace gives.
fn traced_put(minio: &Minio, collector: &Collector, key: &str) -> Result<(String, String)> {
    minio.put(key, 500_000)?;
    let spans = collector.await_request("s3.PutObject", key)?;
    let sync = spans
        .below(spans.request("s3.PutObject", key).unwrap())
        .find(|span| span.name == "os.fdatasync")
        .unwrap();
    assert_eq!(
        spans.lineage(sync),
        "s3.PutObject > object.PutObject > storage.CreateFile > os.fdatasync"
    );
    Ok((sync.get("file.path").into(), sync.get("process.pid").into()))
}

#[test]
fn servers_are_found_when_they_start_and_restart() -> Result<()> {
    let (namespace, collector, dir) =
        (PidNamespace::new()?, Collector::start()?, tempfile::tempdir()?);
    let mut agent = Agent(Running::start(&mut agent::command(
        &namespace.enter,
        &format!("run --control {}/control --endpoint {}", dir.path().display(), collector.url),
    )?)?);
    agent.0.wait_until("it found nothing", |agent| agent.stderr().contains("no server found"))?;

    let first = Minio::start_with(&minio_in(&namespace))?;
    agent.await_tracing(1)?;
    assert_eq!(Some(traced_put(&first, &collector, "first")?.1), pids(first.pid())?.pop());
    drop(first);

    let mut second = Minio::start_with(&minio_in(&namespace))?;
    agent.await_tracing(2)?;
    traced_put(&second, &collector, "second")?;

    // This restart is an exec under the same pid.
    second.mc("admin service restart --json local")?;
    agent.await_tracing(3)?;
    second.await_ready()?;
    traced_put(&second, &collector, "third")?;
    assert_eq!(agent.stop()?.matches("tracing ").count(), 3);
    Ok(())
}

#[test]
fn a_server_in_its_own_pid_and_mount_namespaces_is_seen_as_it_sees_itself() -> Result<()> {
    let (namespace, collector, drives) =
        (PidNamespace::new()?, Collector::start()?, tempfile::tempdir()?);
    // Its drives and its executable exist only in its own mount namespace.
    let script = r#"mount -t tmpfs none /mnt && mkdir /mnt/drives && mount --bind "$0" /mnt/drives && cp "$1" /mnt/renamed && shift && exec /mnt/renamed "$@""#;
    let mut wrapper =
        [namespace.enter.clone(), words("unshare --pid --fork --mount-proc sh -c")].concat();
    wrapper.extend([script, drives.path().to_str().unwrap()].map(str::to_owned));
    let minio = Minio::start_with(&Options {
        wrapper,
        drives: Some("/mnt/drives".into()),
        ..Options::default()
    })?;
    let pids = pids(minio.pid())?;

    let mut nested = namespace.run("", &collector)?;
    nested.await_tracing(1)?;
    let (path, pid) = traced_put(&minio, &collector, "from-between")?;
    assert!(path.starts_with("/mnt/drives/d") && path.ends_with("/part.1"), "{path}");
    assert_eq!(pid, pids[pids.len() - 2]);

    let (_outside, collector) = Agent::proxy(minio.pid(), "")?;
    assert_eq!(traced_put(&minio, &collector, "from-outside")?.1, minio.pid().to_string());
    Ok(())
}

#[test]
fn each_selector_picks_its_server_and_no_other() -> Result<()> {
    let (namespace, dir, port) = (PidNamespace::new()?, tempfile::tempdir()?, free_port()?);
    let root = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
        .into_iter()
        .find(|root| Path::new(root).join("cgroup.procs").exists());
    let cgroup = tempfile::Builder::new().prefix("borehole-test").tempdir_in(root.unwrap())?.keep();
    let copy = dir.path().join("chosen");
    fs::copy(tools::minio()?, &copy)?;
    let script =
        format!(r#"echo 0 > {}/cgroup.procs && exec {} "$@""#, cgroup.display(), copy.display());
    let wrapper = [namespace.enter.clone(), words("sh -c"), vec![script]].concat();
    let chosen = Minio::start_with(&Options { wrapper, port: Some(port), ..Options::default() })?;
    let other = Minio::start_with(&minio_in(&namespace))?;

    let cgroup_name = cgroup.file_name().unwrap().display();
    for selector in [
        "--exe chosen".into(),
        format!("--exe {}", copy.display()),
        format!("--port {port}"),
        format!("--cgroup /{cgroup_name}"),
    ] {
        let collector = Collector::start()?;
        let mut agent = namespace.run(&selector, &collector)?;
        agent.await_tracing(1)?;
        other.put("other", 1)?;
        traced_put(&chosen, &collector, "chosen")?;
        assert_eq!(agent.stop()?.matches("tracing ").count(), 1, "{selector}");
        assert!(collector.spans().request("s3.PutObject", "other").is_none(), "{selector}");
    }
    let report = output(&mut agent::command(&namespace.enter, "doctor")?)?;
    assert_eq!(report.matches("S3, with Object, Storage, OS and Disk").count(), 2, "{report}");
    drop(chosen);
    borehole_tests::process::wait_for("the cgroup to empty", || Ok(fs::remove_dir(&cgroup).ok()))
}

#[test]
fn the_agent_flushes_and_ends_with_the_only_pid_that_it_was_given() -> Result<()> {
    let minio = Minio::start()?;
    let (mut agent, collector) = Agent::proxy(minio.pid(), "")?;
    let mut client = RawClient::connect(&minio.address)?;
    client
        .send(&head("PUT /photos/cut", "Expect: 100-continue\r\nContent-Length: 9\r\n"))?
        .read_head()?;
    drop(minio);
    assert!(agent.0.wait()?.success());
    assert_eq!(
        collector.spans().request("s3.PutObject", "cut").unwrap().get("borehole.incomplete"),
        "server_exited"
    );
    Ok(())
}
