//! Small downloads from Garage, SeaweedFS or Versity.

use std::time::Duration;

use anyhow::Result;

use super::{Attached, Load, Outcome, Subject, Tracer, Workload};
use crate::{
    backends::collector::Sink,
    process::{NetworkNamespace, wait_for},
    servers::other_servers::{Product, Server},
};

const WARM_UP: Duration = Duration::from_secs(2);

pub struct OtherServer {
    server: Server,
    load: Load,
    sink: Sink,
    network: NetworkNamespace,
}

impl OtherServer {
    pub fn start(product: Product) -> Result<Self> {
        let server = product.start_from_copy()?;
        let uploads = Workload::SMALL_PUT.signed_for(&server.s3)?;
        // A SeaweedFS that has just started fails some.
        wait_for("the uploads to succeed", || Ok(uploads.run(WARM_UP).ok()))?;
        let mut load = Workload::SMALL_GET.signed_for(&server.s3)?;
        if product == Product::Garage {
            // Each of its answers waits 40 ms for a delayed ACK, so it takes more to keep it busy.
            load.connections *= 8;
        }
        load.run(WARM_UP)?;
        let (sink, network) = (Sink::start_at("127.0.0.1")?, NetworkNamespace::current()?);
        Ok(Self { server, load, sink, network })
    }
}

impl Subject for OtherServer {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        self.network.enter()?;
        tracer.start(&self.server.pids(), &self.sink)
    }

    fn pids(&self, _: Tracer) -> Vec<u32> {
        self.server.pids()
    }

    fn run(&self, _: Tracer, length: Duration) -> Result<Outcome> {
        self.network.enter()?;
        self.load.run(length)
    }
}
