//! A real Apache Ozone with a JVM for each role. It listens on fixed ports of every interface.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    agent::Agent,
    clients::s3_client::S3Client,
    hosts::network::{Network, Node},
    process::{Running, isolate_network, output},
    servers::{java, kerberos, minio::BUCKET},
};

const VERSION: &str = "2.2.0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Scm,
    Datanode(u16),
    Manager,
    Gateway,
    Recon,
    Freon,
    Shell,
}

impl Role {
    fn artifact_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Scm => ("hdds-server-scm", "hdds.scm.server.StorageContainerManagerStarter"),
            Self::Datanode(_) => ("ozone-datanode", "ozone.HddsDatanodeService"),
            Self::Manager => ("ozone-manager", "ozone.om.OzoneManagerStarter"),
            Self::Gateway => ("ozone-s3gateway", "ozone.s3.Gateway"),
            Self::Recon => ("ozone-recon", "ozone.recon.ReconServer"),
            Self::Freon => ("ozone-freon", "ozone.freon.Freon"),
            Self::Shell => ("ozone-cli-shell", "ozone.shell.OzoneShell"),
        }
    }

    pub fn class_path(self) -> Result<String> {
        let named = |artifact| format!("org.apache.ozone:{artifact}:{VERSION}");
        java::class_path(&named(self.artifact_and_class().0), Some(&named("ozone-main")))
    }
}

/// Gets what `Ozone::start` and freon need, while the network is still there.
pub fn fetch() -> Result<()> {
    crate::tools::python()?;
    [Role::Scm, Role::Datanode(1), Role::Manager, Role::Gateway, Role::Freon]
        .into_iter()
        .try_for_each(|role| role.class_path().map(drop))
}

/// Comes before starting one. It gives the calling thread a network of its own.
pub fn prepare() -> Result<()> {
    fetch()?;
    isolate_network()
}

pub struct Ozone {
    pub processes: Vec<(Role, Running)>,
    pub s3: S3Client,
    pub datanodes: u16,
    settings: String,
    environment: Vec<(&'static str, String)>,
    dir: PathBuf,
    /// Present when each role has a node of its own.
    network: Option<Network>,
}

fn web_port(datanode: u16) -> u16 {
    20_000 + 10 * datanode + 9
}

impl Ozone {
    /// `settings` are more `name=value` words.
    pub fn unstarted(dir: &Path, datanodes: u16, settings: &str) -> Self {
        let s3 = S3Client::new("http://127.0.0.1:9878");
        Self {
            processes: Vec::new(),
            s3,
            datanodes,
            settings: settings.into(),
            environment: Vec::new(),
            dir: dir.into(),
            network: None,
        }
    }

    pub fn start(dir: &Path, datanodes: u16, settings: &str) -> Result<Self> {
        Self::unstarted(dir, datanodes, settings).launched()
    }

    /// With three datanodes and a bucket, and a node for each role. The calling thread is the switch.
    pub fn start_on_nodes(dir: &Path) -> Result<Self> {
        fetch()?;
        let network =
            Network::start(&["gateway", "manager", "scm", "datanode1", "datanode2", "datanode3"])?;
        let settings = "ozone.scm.names=scm ozone.scm.client.address=scm ozone.scm.block.client.address=scm ozone.om.address=manager";
        let s3 = S3Client::new(&format!("http://{}:9878", network.nodes[0].address));
        let ozone =
            Self { s3, network: Some(network), ..Self::unstarted(dir, 3, settings) }.launched()?;
        ozone.await_bucket().map(|()| ozone)
    }

    /// A client runs on the gateway's.
    pub fn node(&self, role: Role) -> Option<&Node> {
        let nodes = &self.network.as_ref()?.nodes;
        nodes.iter().find(|node| self.home(role).ends_with(&node.name)).or(nodes.first())
    }

    /// Each node, with its server's pid.
    pub fn members(&self) -> Result<(&Network, Vec<(&Node, u32)>)> {
        let members =
            self.processes.iter().filter_map(|(role, it)| Some((self.node(*role)?, it.pid())));
        Ok((self.network.as_ref().context("its roles share a node")?, members.collect()))
    }

    /// With one datanode, SASL privacy and TLS. `dir` has to hold a Kerberos realm.
    pub fn start_secure(dir: &Path) -> Result<Self> {
        // Its certificates leave out 127.0.0.1.
        const ADDRESS: &str = "10.9.0.1";
        output(Command::new("busybox").args(["ip", "address", "add", ADDRESS, "dev", "lo"]))?;
        let mut settings = format!(
            "ozone.security.enabled=true hadoop.security.authentication=kerberos hadoop.rpc.protection=privacy
            hdds.grpc.tls.enabled=true hadoop.security.auth_to_local=RULE:[2:$1] hdds.datanode.hostname={ADDRESS}
            ozone.scm.names={ADDRESS} ozone.scm.client.address={ADDRESS} ozone.om.address={ADDRESS}
            ozone.scm.block.client.address={ADDRESS}"
        );
        for role in ["hdds.scm", "hdds.datanode", "ozone.om", "ozone.s3g"] {
            let (principal, dir) = (kerberos::PRINCIPAL, dir.display());
            settings += &format!(
                " {role}.kerberos.principal={principal} {role}.kerberos.keytab.file={dir}/keytab"
            );
        }
        Self { environment: kerberos::environment(dir), ..Self::unstarted(dir, 1, &settings) }
            .launched()
    }

    fn launched(self) -> Result<Self> {
        let (datanodes, mut ozone) = (self.datanodes, self);
        ozone.run(Role::Scm, "--init")?;
        ozone.add(Role::Scm)?;
        (1..=datanodes).try_for_each(|number| ozone.add(Role::Datanode(number)))?;
        ozone.run(Role::Manager, "--init")?;
        ozone.add(Role::Manager)?;
        ozone.add(Role::Gateway)?;
        ozone.await_log(Role::Scm, "safe mode exit duration")?;
        ozone.await_log(Role::Manager, "LeaderStateImpl is ready")?;
        ozone.await_log(Role::Gateway, "s3gateway listening at")?;
        Ok(ozone)
    }

    /// Returns once a key has been written, to a bucket of the usual name.
    pub fn await_bucket(&self) -> Result<()> {
        self.s3.await_bucket(BUCKET)
    }

    /// Runs a role to its end. Ozone's clients retry for ever, so the wait has a limit.
    pub fn run(&self, role: Role, arguments: &str) -> Result<()> {
        let mut process = Running::start(self.command(role)?.args(arguments.split(' ')))?;
        ensure!(process.wait().is_ok_and(|status| status.success()), "{}", process.stderr());
        Ok(())
    }

    fn add(&mut self, role: Role) -> Result<()> {
        self.processes.push((role, Running::start(&mut self.command(role)?)?));
        Ok(())
    }

    fn await_log(&mut self, role: Role, text: &str) -> Result<()> {
        let (_, process) =
            self.processes.iter_mut().find(|(own, _)| *own == role).context("no such role")?;
        process.wait_until(&format!("{role:?} said {text:?}"), |it| it.stderr().contains(text))
    }

    pub fn home(&self, role: Role) -> PathBuf {
        self.dir.join(format!("{role:?}").replace(['(', ')'], "").to_lowercase())
    }

    pub fn command(&self, role: Role) -> Result<Command> {
        self.command_in(self.node(role).map_or(&[], |node| &node.wrapper), role)
    }

    pub fn command_in(&self, wrapper: &[String], role: Role) -> Result<Command> {
        let (home, copies) = (self.home(role), self.datanodes);
        let mut settings = format!(
            "ozone.scm.names=127.0.0.1 ozone.scm.client.address=127.0.0.1 ozone.om.address=127.0.0.1
            ozone.scm.block.client.address=127.0.0.1 ozone.metadata.dirs={0}/meta ozone.http.basedir={0}/http
            ozone.scm.datanode.id.dir={0}/meta hdds.datanode.dir={0}/data ozone.recon.db.dir={0}/meta
            ozone.replication={copies} ozone.server.default.replication={copies}
            ozone.server.default.replication.type=RATIS hdds.scm.safemode.min.datanode={copies}
            ozone.scm.block.size=16MB ozone.scm.container.size=256MB ozone.scm.pipeline.owner.container.count=1
            hdds.datanode.volume.min.free.space=100MB hdds.datanode.volume.min.free.space.percent=0
            ozone.scm.datanode.ratis.volume.free-space.min=10MB ozone.scm.pipeline.creation.interval=3s
            hdds.heartbeat.interval=2s hdds.scm.wait.time.after.safemode.exit=1s
            ozone.om.handler.count.key=16 ozone.scm.handler.count.key=16 {1}",
            home.display(),
            self.settings
        );
        if let Role::Datanode(number) = role {
            let ports = [
                "container.ipc",
                "container.ratis.ipc",
                "container.ratis.admin",
                "container.ratis.server",
                "container.ratis.datastream",
                "datanode.replication",
                "datanode.client",
            ];
            for (port, name) in (20_000 + 10 * number..).zip(ports) {
                settings += &format!(" hdds.{name}.port={port}");
            }
            settings += &format!(" hdds.datanode.http-address=127.0.0.1:{}", web_port(number));
        }
        java::write_settings(&home.join("ozone-site.xml"), &settings)?;
        java::write_settings(&home.join("core-site.xml"), &self.settings)?;
        let class = format!("org.apache.hadoop.{}", role.artifact_and_class().1);
        let mut command = java::command(wrapper, &home, &role.class_path()?, &class)?;
        command.envs(self.environment.clone());
        Ok(command)
    }

    pub fn pid(&self, role: Role) -> u32 {
        self.processes.iter().find(|(own, _)| *own == role).map_or(0, |(_, it)| it.pid())
    }

    /// The flag that selects all its servers.
    pub fn selector(&self) -> String {
        let pids: Vec<_> = self.processes.iter().map(|(_, it)| it.pid().to_string()).collect();
        format!("--pid {}", pids.join(","))
    }

    /// Starts one agent, and waits until it traces them all.
    pub fn trace(&self, arguments: &str) -> Result<Agent> {
        let mut agent = Agent::start(&format!("{arguments} {}", self.selector()))?;
        agent.await_tracing(self.processes.len())?;
        Ok(agent)
    }

    /// The Ozone Manager's audit log, which has a line for each call.
    pub fn audit_log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.home(Role::Manager).join("audit.log"))?)
    }

    /// How often a datanode says that it has been asked for each of these commands.
    pub fn counters<const N: usize>(&self, datanode: u16, commands: [&str; N]) -> Result<[u64; N]> {
        let url = format!(
            "http://127.0.0.1:{}/jmx?qry=Hadoop:service=HddsDatanode,*",
            web_port(datanode)
        );
        let answer: Value =
            serde_json::from_reader(ureq::get(&url).call()?.into_body().into_reader())?;
        let sum = |bean: &str, name: &str| {
            let is_wanted = |it: &&Value| it["name"].as_str().is_some_and(|own| own.contains(bean));
            let beans = answer["beans"].as_array().into_iter().flatten().filter(is_wanted);
            beans.filter_map(|it| it[name].as_u64()).sum::<u64>()
        };
        // A leader asks itself for a chunk that a slow follower still needs.
        let own = |name| {
            if name == "ReadChunk" { sum("CSMMetrics", "NumReadStateMachineMissCount") } else { 0 }
        };
        Ok(commands.map(|name| {
            sum("StorageContainerMetrics", &format!("num{name}")).saturating_sub(own(name))
        }))
    }
}
