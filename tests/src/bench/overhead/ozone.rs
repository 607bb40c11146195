//! Small uploads to an Ozone with one datanode, in a network of its own.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Attached, Isolated, Outcome, Subject, Tracer, Workload};
use crate::{
    backends::jaeger::Jaeger,
    hosts::memory_dir::MemoryDir,
    servers::ozone::{self, Layout, Ozone},
};

/// The JVMs compile for about this long.
const WARM_UP: Duration = Duration::from_secs(40);

pub type OneOzone = Isolated<(Ozone, MemoryDir)>;

impl OneOzone {
    pub fn start(is_secure: bool) -> Result<Self> {
        ozone::prepare()?;
        Self::start_here(is_secure, "")
    }

    fn start_here(is_secure: bool, settings: &str) -> Result<Self> {
        let dir = MemoryDir::mount()?;
        let layout =
            if is_secure { Layout::secure(1, 1, settings) } else { Layout::plain(1, settings) };
        let ozone = Ozone::start(dir.path(), layout)?;
        ozone.await_bucket()?;
        let mut load = Workload::SMALL_PUT.signed_for(&ozone.s3)?;
        // With more, two clusters on two cores have slow requests, which hold the deep tier on.
        load.connections = 4;
        load.run(WARM_UP)?;
        Self::new(ozone.pids(), (ozone, dir), load)
    }
}

/// The gateway cannot turn its own tracing on while it runs, so a second cluster has that on throughout.
pub struct TwoOzones {
    plain: OneOzone,
    with_own_tracing: OneOzone,
    _jaeger: Jaeger,
}

impl TwoOzones {
    pub fn start(is_secure: bool) -> Result<Self> {
        ozone::prepare()?;
        let jaeger = Jaeger::start(None)?;
        let tracing =
            format!("ozone.tracing.enabled=true ozone.tracing.endpoint={}", jaeger.grpc_url);
        let with_own_tracing = OneOzone::start_here(is_secure, &tracing)?;
        let services = ureq::get(format!("{}/api/services", jaeger.query_url)).call()?;
        ensure!(
            services.into_body().read_to_string()?.contains("S3gateway"),
            "Ozone sent no spans"
        );
        Ok(Self { plain: OneOzone::start(is_secure)?, with_own_tracing, _jaeger: jaeger })
    }

    fn cluster_for(&self, tracer: Tracer) -> &OneOzone {
        if tracer == Tracer::BuiltIn { &self.with_own_tracing } else { &self.plain }
    }
}

impl Subject for TwoOzones {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        self.cluster_for(tracer).attach(tracer)
    }

    fn pids(&self, tracer: Tracer) -> Vec<u32> {
        self.cluster_for(tracer).pids(tracer)
    }

    fn run(&self, tracer: Tracer, length: Duration) -> Result<Outcome> {
        self.cluster_for(tracer).run(tracer, length)
    }
}
