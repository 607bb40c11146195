//! Servers under load in a network of their own.

use std::time::Duration;

use anyhow::Result;

use super::{Attached, Load, Outcome, Subject, Tracer};
use crate::{backends::collector::Sink, process::NetworkNamespace};

pub struct Isolated<Servers> {
    _servers: Servers,
    pids: Vec<u32>,
    load: Load,
    sink: Sink,
    network: NetworkNamespace,
}

impl<Servers> Isolated<Servers> {
    /// The calling thread must be in the servers' network.
    pub(super) fn new(pids: Vec<u32>, servers: Servers, load: Load) -> Result<Self> {
        let (sink, network) = (Sink::start_at("127.0.0.1")?, NetworkNamespace::current()?);
        Ok(Self { _servers: servers, pids, load, sink, network })
    }
}

impl<Servers: Sync> Subject for Isolated<Servers> {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        self.network.enter()?;
        tracer.start(&self.pids, &self.sink)
    }

    fn pids(&self, _: Tracer) -> Vec<u32> {
        self.pids.clone()
    }

    fn run(&self, _: Tracer, length: Duration) -> Result<Outcome> {
        self.network.enter()?;
        self.load.run(length)
    }
}
