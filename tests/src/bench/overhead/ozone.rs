//! Small uploads to Ozone. Its gateway cannot turn its own tracing on while it runs, so a second
//! cluster has that on throughout. Each has one datanode and a network of its own.

use std::{
    fs::File,
    os::fd::AsFd,
    time::{Duration, SystemTime},
};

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
    network: File,
    _dir: MemoryDir,
}

pub struct TwoOzones {
    /// Without its own tracing, and with it.
    sites: [Site; 2],
    load: Load,
    sink: Sink,
    _jaeger: Jaeger,
}

impl Site {
    fn start(settings: &str) -> Result<Self> {
        let dir = MemoryDir::mount()?;
        let ozone = Ozone::start(dir.path(), Layout::plain(1, settings))?;
        ozone.await_bucket()?;
        Ok(Self { ozone, network: File::open("/proc/thread-self/ns/net")?, _dir: dir })
    }
}

/// Without security, Ozone checks the form of a signature and not its value.
fn headers() -> String {
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let scope = format!("user/{}/us-east-1/s3/aws4_request", &time[..8]);
    format!(
        "Authorization = 'AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host;x-amz-date, Signature=' .. string.format('%064x', key),
        ['x-amz-date'] = '{time}', ['x-amz-content-sha256'] = 'UNSIGNED-PAYLOAD'"
    )
}

impl TwoOzones {
    pub fn start() -> Result<Self> {
        ozone::prepare()?;
        let jaeger = Jaeger::start(None)?;
        let traced = Site::start(&format!(
            "ozone.tracing.enabled=true ozone.tracing.endpoint={}",
            jaeger.grpc_url
        ))?;
        let load = Workload::SMALL_PUT.against(traced.ozone.s3.endpoint.clone(), &headers())?;
        load.run(WARM_UP)?;
        let services = ureq::get(format!("{}/api/services", jaeger.query_url)).call()?;
        ensure!(
            services.into_body().read_to_string()?.contains("S3gateway"),
            "Ozone sent no spans"
        );
        ozone::prepare()?;
        let plain = Site::start("")?;
        load.run(WARM_UP)?;
        Ok(Self {
            sites: [plain, traced],
            load,
            sink: Sink::start_at("127.0.0.1")?,
            _jaeger: jaeger,
        })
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
        self.site(tracer).ozone.processes.iter().map(|(_, process)| process.pid()).collect()
    }

    fn run(&self, _: Tracer, length: Duration) -> Result<Outcome> {
        self.load.run(length)
    }
}
