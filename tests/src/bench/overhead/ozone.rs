//! Small uploads to Ozone. Its gateway cannot turn its own tracing on while it runs, so a second
//! cluster has that on throughout. Each has one datanode and a network of its own.

use std::{fs::File, os::fd::AsFd, time::Duration};

use anyhow::{Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Attached, Load, Outcome, Subject, Tracer, Workload};
use crate::{
    backends::{collector::Sink, jaeger::Jaeger},
    hosts::memory_dir::MemoryDir,
    servers::ozone::{self, Layout, Ozone},
};

/// The JVMs compile for about this long.
const WARM_UP: Duration = Duration::from_secs(60);

struct Site {
    ozone: Ozone,
    load: Load,
    network: File,
    _dir: MemoryDir,
}

pub struct TwoOzones {
    /// Without its own tracing, and with it.
    sites: [Site; 2],
    sink: Sink,
    _jaeger: Jaeger,
}

impl Site {
    fn start(is_secure: bool, settings: &str) -> Result<Self> {
        let dir = MemoryDir::mount()?;
        let layout =
            if is_secure { Layout::secure(1, 1, settings) } else { Layout::plain(1, settings) };
        let ozone = Ozone::start(dir.path(), layout)?;
        ozone.await_bucket()?;
        let load = Workload::SMALL_PUT.signed_for(&ozone.s3)?;
        load.run(WARM_UP)?;
        Ok(Self { ozone, load, network: File::open("/proc/thread-self/ns/net")?, _dir: dir })
    }
}

impl TwoOzones {
    pub fn start(is_secure: bool) -> Result<Self> {
        ozone::prepare()?;
        let jaeger = Jaeger::start(None)?;
        let tracing =
            format!("ozone.tracing.enabled=true ozone.tracing.endpoint={}", jaeger.grpc_url);
        let traced = Site::start(is_secure, &tracing)?;
        let services = ureq::get(format!("{}/api/services", jaeger.query_url)).call()?;
        ensure!(
            services.into_body().read_to_string()?.contains("S3gateway"),
            "Ozone sent no spans"
        );
        ozone::prepare()?;
        let sites = [Site::start(is_secure, "")?, traced];
        Ok(Self { sites, sink: Sink::start_at("127.0.0.1")?, _jaeger: jaeger })
    }

    fn site(&self, tracer: Tracer) -> &Site {
        &self.sites[usize::from(tracer == Tracer::BuiltIn)]
    }
}

impl Subject for TwoOzones {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        move_into_link_name_space(
            self.site(tracer).network.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        tracer.start(&self.pids(tracer), &self.sink)
    }

    fn pids(&self, tracer: Tracer) -> Vec<u32> {
        self.site(tracer).ozone.pids()
    }

    fn run(&self, tracer: Tracer, length: Duration) -> Result<Outcome> {
        self.site(tracer).load.run(length)
    }
}
