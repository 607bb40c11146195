//! The tracers that are compared.

use std::{fmt, fs, process::Command, time::Duration};

use anyhow::Result;
use serde_json::Value;

use super::gauges;
use crate::{
    agent::{Agent, selector},
    backends::collector::Sink,
    fleet::Fleet,
    process::{Running, cpu_time, free_port},
    recording::PRODUCTION_SAMPLING,
    service::Service,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Tracer {
    None,
    /// `borehole run` as an operator would leave it on, with metrics and with a port for peers.
    Production,
    /// The same with `--deep-tier always`, which is also how it runs before Linux 6.10.
    ProductionAlwaysDeep,
    /// The same, with and without its history. With it, rows become Parquet every 5 s, so that a trial includes that.
    ProductionHistory(bool),
    /// `borehole record` at the same rate, which also collects statistics.
    Recorded,
    Borehole {
        types: &'static str,
        rate: f64,
    },
    /// The server's own.
    BuiltIn,
    Bpftrace,
}

pub enum Attached {
    Service(Box<Service>),
    Fleet(Fleet),
    Other(Vec<Running>),
}

impl Tracer {
    pub const FIVE_TYPES: &str = "s3,object,storage,os,disk";

    pub const fn five_types(rate: f64) -> Self {
        Self::Borehole { types: Self::FIVE_TYPES, rate }
    }

    pub(super) fn flags(self) -> Result<String> {
        let production = || {
            anyhow::Ok(format!("{PRODUCTION_SAMPLING} --metrics-listen 127.0.0.1:{}", free_port()?))
        };
        match self {
            Self::Production => production(),
            Self::ProductionHistory(true) => Ok(production()? + " --history-max-age 40s"),
            Self::ProductionHistory(false) => Ok(production()? + " --history off"),
            Self::Recorded => Ok(PRODUCTION_SAMPLING.into()),
            Self::ProductionAlwaysDeep => Ok(production()? + " --deep-tier always"),
            Self::Borehole { types, rate } => {
                Ok(format!("--type {types} --sample-rate {rate} --history off"))
            }
            Self::None | Self::BuiltIn | Self::Bpftrace => Ok(String::new()),
        }
    }

    pub fn is_borehole(self) -> bool {
        !matches!(self, Self::None | Self::BuiltIn | Self::Bpftrace)
    }

    /// For processes of one node. The built-in tracer is left to the caller.
    pub(super) fn start(self, pids: &[u32], sink: &Sink) -> Result<Attached> {
        match self {
            Self::None | Self::BuiltIn => return Ok(Attached::Other(Vec::new())),
            Self::Bpftrace => return Ok(Attached::Other(vec![super::bpftrace::start(pids)?])),
            Self::Recorded => {
                let agent =
                    Agent::start(&format!("record --pid {} -o - {}", pids[0], self.flags()?))?;
                return Ok(Attached::Other(vec![agent.0]));
            }
            _ => {}
        }
        let dir = tempfile::tempdir()?;
        let mut flags = format!("{} --endpoint {} {}", selector(pids), sink.url, self.flags()?);
        if !matches!(self, Self::Borehole { .. }) {
            fs::write(dir.path().join("secret"), "the secret of a cluster of one")?;
            flags += &format!(" --peer-secret secret --peer-listen 127.0.0.1:{}", free_port()?);
        }
        let mut service = Service::start(dir, &flags, &[])?;
        service.agent.await_tracing(pids.len())?;
        Ok(Attached::Service(service.into()))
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
            Self::Service(service) => vec![service.agent.0.pid()],
            Self::Fleet(fleet) => fleet.0.iter().map(|it| it.agent.0.pid()).collect(),
            Self::Other(processes) => processes.iter().map(Running::pid).collect(),
        }
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.pids().into_iter().map(cpu_time).sum()
    }

    /// The status of Borehole's deep tier, on the first node.
    pub fn deep_tier(&self) -> Result<Value> {
        match self {
            Self::Service(service) => Ok(service.status()?["deep_tier"].take()),
            Self::Fleet(fleet) => Ok(fleet.0[0].status()?["deep_tier"].take()),
            Self::Other(_) => Ok(Value::Null),
        }
    }

    /// Of its largest process.
    pub fn memory(&self) -> Result<u64> {
        self.pids().into_iter().try_fold(0, |most, pid| Ok(most.max(gauges::memory(pid)?)))
    }

    /// Returns what Borehole says that it lost.
    pub fn stop(self) -> Result<String> {
        let last_lines = match self {
            Self::Service(mut service) => {
                service.agent.stop()?.lines().last().unwrap_or_default().into()
            }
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
            Self::Production => "production shape".into(),
            Self::ProductionHistory(true) => "with the history".into(),
            Self::ProductionHistory(false) => "without the history".into(),
            Self::Recorded => "recorded at 1%".into(),
            Self::ProductionAlwaysDeep => "the same, always deep".into(),
            Self::Borehole { types: Self::FIVE_TYPES, rate } => format!("five types at {rate}"),
            Self::Borehole { types, rate } => format!("{types} at {rate}"),
            Self::BuiltIn => "the server's own".into(),
            Self::Bpftrace => "bpftrace".into(),
        })
    }
}
