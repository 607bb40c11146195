//! The tracers that are compared.

use std::{fmt, process::Command, time::Duration};

use anyhow::Result;

use super::gauges;
use crate::{
    agent::Agent,
    backends::collector::Sink,
    fleet::Fleet,
    process::{Running, bystander, cpu_time, free_port},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Tracer {
    None,
    /// Borehole on another process, which leaves what the kernel takes to run any probe at all.
    Elsewhere,
    Borehole {
        types: &'static str,
        rate: f64,
    },
    /// The five types at 0.01, and metrics of every request.
    WithMetrics,
    /// The server's own.
    BuiltIn,
    Bpftrace,
}

pub enum Attached {
    /// With the process that it traces, if that is its own.
    Agent(Agent, Option<Box<Running>>),
    Fleet(Fleet),
    Other(Vec<Running>),
}

impl Tracer {
    pub const FIVE_TYPES: &str = "s3,object,storage,os,disk";

    pub const fn five_types(rate: f64) -> Self {
        Self::Borehole { types: Self::FIVE_TYPES, rate }
    }

    pub(super) fn flags(self) -> String {
        match self {
            Self::Borehole { types, rate } => format!("--type {types} --sample-rate {rate}"),
            Self::WithMetrics => Self::five_types(0.01).flags(),
            _ => Self::five_types(1.0).flags(),
        }
    }

    /// For processes of one node. The built-in tracer is left to the caller.
    pub(super) fn start(self, pids: &[u32], sink: &Sink) -> Result<Attached> {
        let agent = |pids: &[u32]| {
            let list = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            let mut flags = format!("proxy --pid {list} --endpoint {} {}", sink.url, self.flags());
            if self == Self::WithMetrics {
                flags += &format!(" --metrics-listen 127.0.0.1:{}", free_port()?);
            }
            Agent::start(&flags).and_then(|mut it| it.await_tracing(pids.len()).map(|()| it))
        };
        Ok(match self {
            Self::None | Self::BuiltIn => Attached::Other(Vec::new()),
            Self::Elsewhere => {
                let other = bystander()?;
                Attached::Agent(agent(&[other.pid()])?, Some(other.into()))
            }
            Self::Borehole { .. } | Self::WithMetrics => Attached::Agent(agent(pids)?, None),
            Self::Bpftrace => Attached::Other(vec![super::bpftrace::start(pids)?]),
        })
    }
}

impl Attached {
    /// `mc admin trace`, for the types that it has of the five. `request` gives it something to print.
    pub(super) fn mc(
        command: impl FnOnce(&str) -> Result<Command>,
        mut request: impl FnMut() -> bool,
    ) -> Result<Self> {
        let mut mc = Running::start(&mut command("admin trace --call s3,storage,os local")?)?;
        mc.wait_until("it traced", |mc| request() && !mc.stdout().is_empty())?;
        Ok(Self::Other(vec![mc]))
    }

    pub fn pids(&self) -> Vec<u32> {
        match self {
            Self::Agent(agent, _) => vec![agent.0.pid()],
            Self::Fleet(fleet) => fleet.0.iter().map(|it| it.agent.0.pid()).collect(),
            Self::Other(processes) => processes.iter().map(Running::pid).collect(),
        }
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.pids().into_iter().map(cpu_time).sum()
    }

    /// Of its largest process.
    pub fn memory(&self) -> Result<u64> {
        self.pids().into_iter().try_fold(0, |most, pid| Ok(most.max(gauges::memory(pid)?)))
    }

    /// Returns what Borehole says that it lost.
    pub fn stop(self) -> Result<String> {
        let last_lines = match self {
            Self::Agent(mut agent, _) => agent.stop()?.lines().last().unwrap_or_default().into(),
            Self::Fleet(fleet) => fleet.stop()?,
            Self::Other(_) => String::new(),
        };
        let losses = last_lines.split(" | ").filter_map(|line| Some(line.split_once("lost: ")?.1));
        Ok(losses.filter(|it| *it != "nothing").collect::<Vec<_>>().join(" | "))
    }
}

impl fmt::Display for Tracer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&match self {
            Self::None => "no tracer".into(),
            Self::Elsewhere => "on another process".into(),
            Self::Borehole { types: Self::FIVE_TYPES, rate } => format!("five types at {rate}"),
            Self::Borehole { types, rate } => format!("{types} at {rate}"),
            Self::WithMetrics => "0.01 with metrics".into(),
            Self::BuiltIn => "the server's own".into(),
            Self::Bpftrace => "bpftrace".into(),
        })
    }
}
