//! An agent that is stopped or killed, and a server that is.

use std::{
    io::Write, process::Command, sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::trial::{Account, Gap, Trial, number_of};
use crate::{
    bench::overhead::gauges,
    process::{Running, Signal, free_port, wait_for, wrapped},
    servers::minio::{Minio, Options},
    tools,
};

/// Requests that were under way when a fault began, or ended.
const IN_FLIGHT: u64 = 8;
const REUSED_PID: u32 = 5000;

/// Returns the number of the first request that was sent to the stopped agent's server.
fn stop_for(trial: &Trial, requests: u64) -> Result<u64> {
    let first = trial.load.mark();
    trial.service.agent.0.signal(Signal::STOP)?;
    wait_for("more requests", || Ok((trial.load.mark() > first + requests).then_some(())))?;
    trial.service.agent.0.signal(Signal::CONT).map(|()| first)
}

pub fn agent_stopped() -> Result<Account> {
    let trial = Trial::start()?;
    trial.load.during(|| stop_for(&trial, 300))?;
    trial.reckon(Gap::None)
}

pub fn ring_overrun() -> Result<Account> {
    let trial = Trial::start()?;
    let numbers = trial.load.during(|| {
        let first = stop_for(&trial, 4000)?;
        wait_for("the count", || {
            Ok((trial.service.status()?["losses"]["ring_full"] != 0).then_some(()))
        })?;
        sleep(Duration::from_secs(1));
        Ok(first..trial.load.mark())
    })?;
    trial.reckon(Gap::RingFull(numbers))
}

pub fn agent_killed() -> Result<Account> {
    let mut trial = Trial::start()?;
    let numbers = trial.load.clone().during(|| {
        let first = trial.load.mark();
        let last_safe =
            |trial: &Trial| trial.collectors[0].spans().all.iter().filter_map(number_of).max();
        wait_for("spans", || Ok(last_safe(&trial).filter(|last| *last > first + 200)))?;
        let objects = gauges::kernel_objects(trial.service.agent.0.pid())?;
        ensure!(
            objects.len() > 10 && objects.iter().copied().all(gauges::exists),
            "it holds {objects:?}"
        );
        trial.service.crash_and_restart()?;
        trial.service.agent.await_tracing(2)?;
        let numbers = first..trial.load.mark() + IN_FLIGHT;
        trial.watch_memory();
        wait_for("the kernel to let go", || {
            Ok((!objects.iter().copied().any(gauges::exists)).then_some(()))
        })?;
        Ok(numbers)
    })?;
    trial.reckon(Gap::NoAgent(numbers))
}

/// Its pid, port and descriptors go first to a server that nobody asked to trace, and then to a new MinIO.
pub fn server_killed() -> Result<Account> {
    let init = "--pid --fork --mount-proc --kill-child sh -c"
        .split(' ')
        .chain(["echo ready; exec sleep infinity"]);
    let mut namespace = Running::start(Command::new("unshare").args(init))?;
    namespace.wait_until("the namespace was there", |it| it.stdout().contains("ready"))?;
    let inside = format!("nsenter --pid --mount --wd=. --target {}", namespace.pid());
    let inside: Vec<_> = inside.split(' ').map(String::from).collect();
    let with_pid = format!(
        r#"until echo {} > /proc/sys/kernel/ns_last_pid; (read pid _ < /proc/self/stat; [ $pid = {REUSED_PID} ] || exit 99; exec "$0" "$@"); [ $? != 99 ]; do :; done"#,
        REUSED_PID - 1
    );
    let wrapper = [&inside[..], &["sh".into(), "-c".into(), with_pid]].concat();
    let options =
        Options { wrapper: wrapper.clone(), port: Some(free_port()?), ..Options::default() };
    let mut trial = Trial::start_with(&options, &inside, 1.0)?.listening()?;
    let load = trial.load.clone();

    let mut upload = load.open("PUT /photos/cut", "Content-Length: 9000000\r\n", u64::MAX)?;
    upload.write_all(&[0; 3 << 20])?;
    load.during(|| {
        load.expects_failures.store(true, Relaxed);
        trial.minio.process.signal(Signal::KILL)?;
        trial.minio.process.wait().map(drop)
    })?;
    load.expects_failures.store(false, Relaxed);

    let mut other = wrapped(&wrapper, tools::python()?);
    let port = options.port.unwrap_or_default().to_string();
    let mut other = Running::start(
        other.args(["-m", "http.server", "-b", "127.0.0.1", &port]).current_dir(&trial.minio.dir),
    )?;
    for _ in 0..20 {
        let get =
            || ureq::get(format!("http://{}/", load.address)).header("user-agent", "other").call();
        other.wait_until("it answered", |_| get().is_ok())?;
    }
    other.signal(Signal::KILL)?;
    other.wait()?;
    trial.minio = Minio::start_with(&options)?;
    trial.service.agent.await_tracing(2)?;
    load.during(|| Ok(()))?;

    let account = trial.reckon(Gap::None)?;
    let (spans, pid) = (&account.spans, REUSED_PID.to_string());
    ensure!(
        spans
            .all
            .iter()
            .all(|it| it.get("user_agent.original") != "other" && it.get("process.pid") == pid)
    );
    let cut =
        spans.request("s3.PutObject", "cut").context("the upload that was cut has no span")?;
    ensure!(
        !cut.get("borehole.incomplete").is_empty(),
        "{}",
        cut.line(&["http.response.status_code"])
    );
    Ok(account)
}
