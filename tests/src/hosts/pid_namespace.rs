//! A PID namespace, in which an agent can search for servers and find only the test's own.

use std::process::Command;

use anyhow::Result;

use crate::{
    agent::{self, Agent},
    backends::collector::Collector,
    process::Running,
};

pub struct PidNamespace {
    _init: Running,
    /// Runs a command inside.
    pub enter: Vec<String>,
}

impl PidNamespace {
    pub fn new() -> Result<Self> {
        let unshare =
            ["--pid", "--fork", "--mount-proc", "sh", "-c", "echo ready; exec sleep 3600"];
        let mut init = Running::start(Command::new("unshare").args(unshare))?;
        init.wait_until("the namespace was ready", |init| !init.stdout().is_empty())?;
        let enter = format!("nsenter --pid --mount --target {}", init.pid());
        Ok(Self { enter: enter.split(' ').map(String::from).collect(), _init: init })
    }

    pub fn run(&self, selectors: &str, collector: &Collector) -> Result<Agent> {
        let arguments = format!("proxy {selectors} --endpoint {}", collector.url);
        Ok(Agent(Running::start(&mut agent::command(&self.enter, &arguments)?)?))
    }
}
