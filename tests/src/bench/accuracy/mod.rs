//! Measures how right the traces are, against witnesses that know nothing of Borehole: the
//! client's log, the keys in paths, strace and MinIO's own trace. docs/accuracy.md has the method.

pub mod cluster;
mod keys;
pub mod other_servers;
pub mod ozone;
pub mod ozone_site;
mod score;
mod tally;
mod transfers;
mod witness;

use std::{process::Command, thread::sleep, time::Duration};

use anyhow::Result;
pub use score::Score;

use crate::{
    agent::Agent,
    hosts::tls::Http2Proxy,
    process::{Running, Signal},
    servers::minio::{Minio, Options},
};

pub const CLIENTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Plain,
    Tls,
    /// Over TLS, with all the clients' requests as streams of one connection.
    Http2,
}

/// Sends at least `requests` requests. strace slows the server severalfold, so the figures are
/// also worth having without it.
pub fn measure(requests: usize, with_strace: bool, transport: Transport) -> Result<Score> {
    let environment = vec![("MINIO_SCANNER_SPEED", "fastest".into())];
    let mut minio = Minio::start_with(&Options {
        environment,
        tls: transport != Transport::Plain,
        ..Options::default()
    })?;
    minio.boto3("mixed_load.py", &format!("prepare {requests} {CLIENTS}"))?;

    let (mut agent, collector) = Agent::proxy(minio.pid(), "")?;
    let proxy =
        (transport == Transport::Http2).then(|| Http2Proxy::start(&minio.address)).transpose()?;
    proxy.iter().for_each(|proxy| minio.endpoint = proxy.url.clone());
    let mut own_trace =
        Running::start(&mut minio.mc_command("admin trace --json --call storage,scanner local")?)?;
    own_trace.wait_until("MinIO traced its scanner", |trace| !trace.stdout().is_empty())?;
    let calls = tempfile::NamedTempFile::new()?;
    let mut strace = None;
    if with_strace {
        let mut command = Command::new("strace");
        command
            .args(witness::STRACE_FLAGS)
            .arg("-o")
            .arg(calls.path())
            .args(["-p", &minio.pid().to_string()]);
        strace
            .insert(Running::start(&mut command)?)
            .wait_until("strace attached", |strace| strace.stderr().contains("attached"))?;
    }
    // Work near the edges must be seen by all witnesses or by none, so the edges are left quiet.
    let quiet = Duration::from_secs(3);
    sleep(quiet);
    let log = minio.boto3("mixed_load.py", &format!("run {requests} {CLIENTS}"))?;
    sleep(quiet);
    if let Some(mut strace) = strace {
        strace.signal(Signal::INT)?;
        strace.wait()?;
    }
    let closing_line = agent.stop()?.lines().last().unwrap_or_default().to_owned();
    let calls = witness::strace_calls(&String::from_utf8_lossy(&std::fs::read(calls)?));
    let records = witness::own_records(&own_trace.stdout());
    Ok(Score::new(&log, &collector.spans(), with_strace.then_some(&calls), &records, closing_line))
}
