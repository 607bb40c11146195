//! A real Apache Ozone with a JVM for each role. It listens on fixed ports of every interface.

mod layout;
mod role;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
pub use layout::{Layout, SERVICE};
use layout::{SECURE_ADDRESS, web_port};
pub use role::Role;
use serde_json::Value;

use crate::{
    agent::{self, Agent},
    clients::s3_client::S3Client,
    hosts::network::{Network, Node},
    process::{Running, isolate_network, output, wait_for},
    servers::{java, kerberos, minio::BUCKET},
};

/// Gets what `Ozone::start` and the clients need, while the network is still there.
pub fn fetch() -> Result<()> {
    crate::tools::python()?;
    [Role::Scm, Role::Datanode(1), Role::Manager(1), Role::Gateway, Role::Freon, Role::Shell]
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
    pub layout: Layout,
    dir: PathBuf,
    /// Present when each role has a node of its own.
    network: Option<Network>,
    /// Kerberos's key distribution center, for a secure cluster.
    realm: Option<Running>,
}

impl Ozone {
    pub fn unstarted(dir: &Path, layout: Layout) -> Self {
        let s3 = S3Client::new("http://127.0.0.1:9878");
        Self { processes: Vec::new(), s3, layout, dir: dir.into(), network: None, realm: None }
    }

    pub fn start(dir: &Path, layout: Layout) -> Result<Self> {
        let mut ozone = Self::unstarted(dir, layout);
        if ozone.layout.protection.is_none() {
            return ozone.launched();
        }
        output(Command::new("busybox").args([
            "ip",
            "address",
            "add",
            SECURE_ADDRESS,
            "dev",
            "lo",
        ]))?;
        ozone.realm = Some(kerberos::start(dir)?);
        let mut ozone = ozone.launched()?;
        let said = ozone.run(Role::S3Shell, "getsecret")?;
        let value =
            |name| said.lines().find_map(|line| line.strip_prefix(name)).context(said.clone());
        (ozone.s3.access_key, ozone.s3.secret) =
            (value("awsAccessKey=")?.into(), value("awsSecret=")?.into());
        Ok(ozone)
    }

    /// With three datanodes and a bucket, and a node for each role. The calling thread is the switch.
    pub fn start_on_nodes(dir: &Path) -> Result<Self> {
        fetch()?;
        let network =
            Network::start(&["gateway", "manager1", "scm", "datanode1", "datanode2", "datanode3"])?;
        let settings = "ozone.scm.names=scm ozone.scm.client.address=scm ozone.scm.block.client.address=scm ozone.om.address=manager1";
        let s3 = S3Client::new(&format!("http://{}:9878", network.nodes[0].address));
        let unstarted = Self::unstarted(dir, Layout::plain(3, settings));
        let ozone = Self { s3, network: Some(network), ..unstarted }.launched()?;
        ozone.await_bucket().map(|()| ozone)
    }

    /// A client runs on the gateway's.
    pub fn node(&self, role: Role) -> Option<&Node> {
        let nodes = &self.network.as_ref()?.nodes;
        nodes.iter().find(|node| node.name == role.name()).or(nodes.first())
    }

    /// Each node, with its server's pid.
    pub fn members(&self) -> Result<(&Network, Vec<(&Node, u32)>)> {
        let members =
            self.processes.iter().filter_map(|(role, it)| Some((self.node(*role)?, it.pid())));
        Ok((self.network.as_ref().context("its roles share a node")?, members.collect()))
    }

    fn launched(mut self) -> Result<Self> {
        self.run(Role::Scm, "--init")?;
        self.add(Role::Scm)?;
        for manager in self.managers() {
            self.run(manager, "--init")?;
        }
        for role in self.datanodes().chain(self.managers()).chain([Role::Gateway]) {
            self.add(role)?;
        }
        self.await_log(Role::Scm, "SCM exiting safe mode")?;
        wait_for("a manager to lead", || Ok(self.leader(self.managers())))?;
        self.await_log(Role::Gateway, "s3gateway listening at")?;
        Ok(self)
    }

    pub fn datanodes(&self) -> impl Iterator<Item = Role> + use<> {
        (1..=self.layout.datanodes).map(Role::Datanode)
    }

    pub fn managers(&self) -> impl Iterator<Item = Role> + use<> {
        (1..=self.layout.managers).map(Role::Manager)
    }

    /// The role in Ratis, such as `FOLLOWER`, that a server has last logged.
    pub fn ratis_role(&self, role: Role) -> Option<String> {
        let log = self.process(role).ok()?.stderr();
        let change = log.rsplit_once("changes role from ")?.1;
        change.split_whitespace().nth(2).map(String::from)
    }

    pub fn leader(&self, mut among: impl Iterator<Item = Role>) -> Option<Role> {
        among.find(|role| self.ratis_role(*role).as_deref() == Some("LEADER"))
    }

    /// Returns once a key has been written, to a bucket of the usual name.
    pub fn await_bucket(&self) -> Result<()> {
        self.s3.await_bucket(BUCKET)
    }

    /// Runs a role to its end, and returns its output. Ozone's clients retry for ever, so the wait has a limit.
    pub fn run(&self, role: Role, arguments: &str) -> Result<String> {
        let mut process = Running::start(self.command(role)?.args(arguments.split(' ')))?;
        ensure!(process.wait().is_ok_and(|status| status.success()), "{}", process.stderr());
        Ok(process.stdout())
    }

    /// Starts a client, and stops it as soon as it is a JVM, so that an agent can be there first.
    pub fn start_paused(&self, role: Role, arguments: &str) -> Result<Running> {
        let mut client = Running::start(self.command(role)?.args(arguments.split(' ')))?;
        let name = format!("/proc/{}/comm", client.pid());
        client.wait_until("it was a JVM", |_| {
            fs::read_to_string(&name).is_ok_and(|it| it == "java\n")
        })?;
        client.pause().map(|()| client)
    }

    pub fn add(&mut self, role: Role) -> Result<()> {
        self.processes.push((role, Running::start(&mut self.command(role)?)?));
        Ok(())
    }

    pub fn kill(&mut self, role: Role) {
        self.processes.retain(|(own, _)| *own != role);
    }

    pub fn await_log(&mut self, role: Role, text: &str) -> Result<()> {
        let (_, process) =
            self.processes.iter_mut().find(|(own, _)| *own == role).context("no such role")?;
        process.wait_until(&format!("{role:?} said {text:?}"), |it| it.stderr().contains(text))
    }

    pub fn home(&self, role: Role) -> PathBuf {
        self.dir.join(role.name())
    }

    pub fn command(&self, role: Role) -> Result<Command> {
        self.command_in(self.node(role).map_or(&[], |node| &node.wrapper), role)
    }

    pub fn command_in(&self, wrapper: &[String], role: Role) -> Result<Command> {
        let (home, layout) = (self.home(role), &self.layout);
        java::write_settings(
            &home.join("ozone-site.xml"),
            &layout.ozone_settings(&self.dir, role),
        )?;
        java::write_settings(&home.join("core-site.xml"), &layout.hadoop_settings())?;
        let mut command = java::command(wrapper, &home, &role.class_path()?, &role.main_class())?;
        command.envs(self.realm.iter().flat_map(|_| kerberos::environment(&self.dir)));
        Ok(command)
    }

    pub fn process(&self, role: Role) -> Result<&Running> {
        let found = self.processes.iter().find(|(own, _)| *own == role);
        found.map(|(_, process)| process).with_context(|| format!("{role:?} is not running"))
    }

    pub fn pid(&self, role: Role) -> u32 {
        self.process(role).map_or(0, Running::pid)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(|(_, process)| process.pid()).collect()
    }

    /// The flag that selects all its servers.
    pub fn selector(&self) -> String {
        agent::selector(&self.pids())
    }

    /// Starts one agent, and waits until it traces them all.
    pub fn trace(&self, arguments: &str) -> Result<Agent> {
        Agent::start_for(&self.pids(), arguments)
    }

    /// A manager's audit log, which has a line for each call.
    pub fn audit_log(&self, manager: Role) -> Result<String> {
        Ok(fs::read_to_string(self.home(manager).join("audit.log"))?)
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
