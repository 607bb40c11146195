//! Runs the `borehole` command.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{
    backends::collector::Collector,
    process::{Running, Signal, await_idle, wrapped},
    spans::Spans,
};

/// `$BOREHOLE_BIN`, or the one that was built beside the running test or xtask.
pub fn binary() -> Result<PathBuf> {
    let own = env::current_exe()?;
    let beside =
        own.ancestors().skip(1).take(2).map(|dir| dir.join("borehole")).find(|path| path.is_file());
    let path = env::var_os("BOREHOLE_BIN").map(PathBuf::from).or(beside);
    path.ok_or_else(|| {
        anyhow::anyhow!("borehole is not built; run the tests with `cargo xtask test`")
    })
}

/// The command, with `arguments` split at spaces. It counts other processes' I/O only on a disk
/// that they name, since the machine's own disk is used by processes that are not the test's.
pub fn command(wrapper: &[String], arguments: &str) -> Result<Command> {
    let mut command = wrapped(wrapper, binary()?);
    command.args(arguments.split_whitespace()).env("BOREHOLE_DRIVE_USERS", "off");
    Ok(command)
}

/// The flag that selects these processes.
pub fn selector(pids: &[u32]) -> String {
    format!("--pid {}", pids.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}

pub struct Agent(pub Running);

impl Agent {
    /// Starts it, and waits until it traces a process.
    pub fn start(arguments: &str) -> Result<Self> {
        let mut agent = Self(Running::start(&mut command(&[], arguments)?)?);
        agent.await_tracing(1)?;
        Ok(agent)
    }

    /// Starts it for these processes, and waits until it traces them all.
    pub fn start_for(pids: &[u32], arguments: &str) -> Result<Self> {
        let mut agent = Self::start(&format!("{arguments} {}", selector(pids)))?;
        agent.await_tracing(pids.len()).map(|()| agent)
    }

    /// Starts `proxy` for one process, with a collector of its own.
    pub fn proxy(pid: u32, arguments: &str) -> Result<(Self, Collector)> {
        let collector = Collector::start()?;
        Ok((
            Self::start(&format!("proxy --pid {pid} --endpoint {} {arguments}", collector.url))?,
            collector,
        ))
    }

    /// Waits until it has said `count` times that it traces a process.
    pub fn await_tracing(&mut self, count: usize) -> Result<()> {
        self.0.wait_until("it traced a server", |agent| {
            agent.stderr().matches("tracing ").count() >= count
        })
    }

    /// The processes that it has said that it traces, as directories of the `/proc` that it sees.
    pub fn traced(&self) -> Vec<PathBuf> {
        let dir = |line: &str| {
            let pid = line.split_once("(pid ")?.1.strip_suffix(')')?;
            Some(format!("/proc/{}/root/proc/{pid}", self.0.pid()).into())
        };
        self.0.stderr().lines().filter(|line| line.contains("tracing ")).filter_map(dir).collect()
    }

    pub fn stop_after(&mut self, traffic: impl FnOnce() -> Result<()>) -> Result<String> {
        traffic()?;
        // A client can have its answer before the server's write has returned.
        await_idle(&self.traced());
        self.stop()
    }

    /// Interrupts it as a user would, and returns its log.
    pub fn stop(&mut self) -> Result<String> {
        self.0.signal(Signal::INT)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "borehole ended with {status}:\n{}", self.0.stderr());
        Ok(self.0.stderr())
    }
}

/// All the spans that Borehole exports for a process while `traffic` runs.
pub fn capture(pid: u32, arguments: &str, traffic: impl FnOnce() -> Result<()>) -> Result<Spans> {
    let (mut agent, collector) = Agent::proxy(pid, arguments)?;
    agent.stop_after(traffic)?;
    Ok(collector.spans())
}
