//! MinIO under load: one server, or a cluster of four nodes.

use std::{fs, time::Duration};

use anyhow::Result;
use tempfile::TempDir;

use super::{Attached, Load, Outcome, Subject, Tracer, Workload};
use crate::{
    backends::collector::Sink,
    fleet::Fleet,
    hosts::network::SWITCH,
    process::{NetworkNamespace, Running, output},
    servers::{
        minio::{BUCKET, Minio, Options},
        minio_cluster::{self, MinioCluster},
    },
    tools,
};

const WARM_UP: Duration = Duration::from_secs(2);

pub struct Single {
    pub minio: Minio,
    pub load: Load,
    pub sink: Sink,
    is_large: bool,
    _program_dir: TempDir,
}

impl Single {
    pub fn start(workload: Workload) -> Result<Self> {
        Self::start_with(workload, Options { in_memory: true, ..Options::default() })
    }

    pub(super) fn start_with(workload: Workload, options: Options) -> Result<Self> {
        // Its default number of requests at once would refuse some of 10,000 connections.
        let environment = vec![("MINIO_API_REQUESTS_MAX", "20000".into())];
        let program_dir = tempfile::tempdir()?;
        let program = Some(tools::copy_program(&tools::minio()?, program_dir.path())?);
        let minio =
            Minio::start_with(&Options { tls: workload.tls, environment, program, ..options })?;
        minio.local_file("object", workload.bytes)?;
        let urls = format!("{}/{BUCKET}/[1-{}]", minio.url(), workload.keys());
        output(&mut minio.curl("--fail --upload-file object", &urls))?;
        let load = workload.against(minio.url())?;
        load.run(WARM_UP)?;
        Ok(Self {
            minio,
            load,
            sink: Sink::start_at("127.0.0.1")?,
            is_large: workload.is_large(),
            _program_dir: program_dir,
        })
    }

    pub fn object_url(&self) -> String {
        format!("{}/{BUCKET}/1", self.minio.url())
    }
}

impl Subject for Single {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        if tracer != Tracer::BuiltIn {
            return tracer.start(&self.pids(tracer), &self.sink);
        }
        let mut request = self.minio.curl("--head", &self.object_url());
        Attached::mc(|arguments| self.minio.mc_command(arguments), || output(&mut request).is_ok())
    }

    fn pids(&self, _: Tracer) -> Vec<u32> {
        vec![self.minio.pid()]
    }

    fn run(&self, _: Tracer, length: Duration) -> Result<Outcome> {
        let outcome = self.load.run(length)?;
        // MinIO keeps what was overwritten for minutes, which would fill the memory.
        for drive in (1..=4).filter(|_| self.is_large) {
            let trash = self.minio.drives.join(format!("d{drive}/.minio.sys/tmp/.trash"));
            fs::read_dir(trash)?.flatten().for_each(|it| _ = fs::remove_dir_all(it.path()));
        }
        Ok(outcome)
    }
}

/// Small uploads through the first node. Each node has an agent, and they are peers.
pub struct Cluster {
    cluster: MinioCluster,
    network: NetworkNamespace,
    load: Load,
    sink: Sink,
    _program_dir: TempDir,
}

impl Cluster {
    pub fn start(tls: bool) -> Result<Self> {
        let program_dir = tempfile::tempdir()?;
        let program = Some(tools::copy_program(&tools::minio()?, program_dir.path())?);
        let options = minio_cluster::Options { tls, program, ..Default::default() };
        let cluster = MinioCluster::start(options)?;
        cluster.make_public()?;
        let load = Workload::SMALL_PUT.against(cluster.url(0))?;
        load.run(WARM_UP)?;
        let (network, sink) = (NetworkNamespace::current()?, Sink::start_at(SWITCH)?);
        Ok(Self { cluster, network, load, sink, _program_dir: program_dir })
    }
}

impl Subject for Cluster {
    fn attach(&self, tracer: Tracer) -> Result<Attached> {
        self.network.enter()?;
        let cluster = &self.cluster;
        match tracer {
            _ if tracer.is_borehole() => {
                let flags = format!("--endpoint {} {}", self.sink.url, tracer.flags()?);
                let fleet = Fleet::start(&cluster.network, &cluster.members(), &flags)?;
                // So that each learns which peer has which callee.
                self.load.run(WARM_UP / 2)?;
                std::thread::sleep(WARM_UP);
                Ok(Attached::Fleet(fleet))
            }
            Tracer::BuiltIn => {
                Attached::mc(|it| cluster.mc_command(0, it), || cluster.put(0, "first", 1).is_ok())
            }
            _ => {
                // The first second after a tracer has gone costs a cluster more.
                self.load.run(WARM_UP)?;
                tracer.start(&self.pids(tracer), &self.sink)
            }
        }
    }

    fn pids(&self, _: Tracer) -> Vec<u32> {
        self.cluster.servers.iter().map(Running::pid).collect()
    }

    fn run(&self, _: Tracer, length: Duration) -> Result<Outcome> {
        self.network.enter()?;
        self.load.run(length)
    }
}
