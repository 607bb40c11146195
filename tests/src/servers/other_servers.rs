//! SeaweedFS, Garage, Versity and Ceph's RADOS Gateway, each of them real. They listen on
//! fixed ports, so starting one gives the calling thread a network of its own.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{
    agent::Agent,
    clients::s3_client::S3Client,
    hosts::network::Network,
    process::{Running, isolate_network, output, wait_for},
    servers::{
        minio::{BUCKET, PASSWORD, USER},
        tokio_server,
    },
    tools,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    SeaweedFs,
    /// With a process for each of the master, the volume server, the filer and the gateway.
    SeaweedFsApart,
    /// The same, with a node for each.
    SeaweedFsOnNodes,
    Garage,
    RadosGateway,
    Versity,
    /// The project's own small server, with this release of tokio.
    Tokio(&'static str),
}

pub struct Server {
    /// The one that serves S3 comes last.
    processes: Vec<Running>,
    pub s3: S3Client,
    pub product: Product,
    /// Present when each process has a node of its own.
    pub network: Option<Network>,
    dir: TempDir,
}

impl Product {
    /// Those that come ready to run.
    pub const PACKAGED: [Self; 3] = [Self::SeaweedFsApart, Self::Garage, Self::RadosGateway];
    pub const BUILT: [Self; 3] = [
        Self::Versity,
        Self::Tokio(tokio_server::OLDER_TOKIO),
        Self::Tokio(tokio_server::NEWER_TOKIO),
    ];

    pub fn program(self) -> Result<PathBuf> {
        match self {
            Self::SeaweedFs | Self::SeaweedFsApart | Self::SeaweedFsOnNodes => tools::seaweedfs(),
            Self::Garage => tools::garage(),
            Self::Versity => tools::versity(),
            Self::Tokio(release) => tokio_server::build(release),
            Self::RadosGateway => {
                tools::on_path("radosgw").context("install radosgw, ceph-mon and ceph-osd")
            }
        }
    }

    /// Returns once a key has been written, to a bucket of the usual name.
    pub fn start(self) -> Result<Server> {
        self.start_in(&env::temp_dir())
    }

    pub fn start_in(self, parent: &Path) -> Result<Server> {
        self.run(&self.program()?, tempfile::tempdir_in(parent)?)
    }

    pub fn start_from_copy(self) -> Result<Server> {
        let dir = tempfile::tempdir()?;
        self.run(&tools::copy_program(&self.program()?, dir.path())?, dir)
    }

    fn run(self, program: &Path, dir: TempDir) -> Result<Server> {
        tools::python()?;
        isolate_network()?;
        let s3 = S3Client::new("http://127.0.0.1:8333");
        let mut server = Server { processes: Vec::new(), s3, product: self, network: None, dir };
        let program = program.to_str().context("an odd path")?;
        match self {
            Self::SeaweedFs => server.spawn(&format!(
                "{program} server -dir . -ip 127.0.0.1 -s3 -s3.iam=false -s3.port.iceberg 8181 \
                 -master.volumeSizeLimitMB 64 -volume.max 200"
            )),
            Self::Garage => server.start_garage(program),
            Self::SeaweedFsApart => server.start_seaweedfs_apart(program),
            Self::SeaweedFsOnNodes => {
                let network = Network::start(&["master", "volume", "filer", "gateway"])?;
                server.s3.endpoint = format!("http://{}:8333", network.nodes[3].address);
                server.network = Some(network);
                server.start_seaweedfs_apart(program)
            }
            Self::Versity => server.spawn(&format!("{program} --access {USER} --secret {PASSWORD} --port 127.0.0.1:8333 --quiet posix .")),
            Self::Tokio(_) => server.spawn(program),
            Self::RadosGateway => server.start_ceph(program),
        }?;
        server
            .s3
            .await_bucket(BUCKET)
            .with_context(|| server.processes.iter().map(Running::stderr).collect::<String>())?;
        Ok(server)
    }
}

impl Server {
    pub fn pid(&self) -> u32 {
        self.processes.last().map_or(0, Running::pid)
    }

    pub fn pids(&self) -> Vec<u32> {
        // Ceph's other daemons speak no protocol that Borehole reads.
        let all = self.processes.iter().map(Running::pid);
        all.filter(|pid| self.product != Product::RadosGateway || *pid == self.pid()).collect()
    }

    /// Starts one agent, and waits until it traces all of the server's processes.
    pub fn trace(&self, arguments: &str) -> Result<Agent> {
        Agent::start_for(&self.pids(), arguments)
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(&self.dir);
        command.envs([("GARAGE_CONFIG_FILE", "garage.toml"), ("CEPH_CONF", "ceph.conf")]);
        command
    }

    fn spawn(&mut self, line: &str) -> Result<()> {
        self.processes.push(Running::start(&mut self.command(line))?);
        Ok(())
    }

    fn run(&self, line: &str) -> Result<String> {
        output(&mut self.command(line))
    }

    fn start_seaweedfs_apart(&mut self, weed: &str) -> Result<()> {
        let node = |index: usize| self.network.as_ref().map(|network| &network.nodes[index]);
        let [master, volume, filer] =
            [0, 1, 2].map(|index| node(index).map_or("127.0.0.1", |node| &node.address));
        let roles = [
            format!("master -ip {master} -peers none -mdir . -volumeSizeLimitMB 64"),
            format!("volume -ip {volume} -master {master}:9333 -dir . -max 200"),
            format!("filer -ip {filer} -master {master}:9333 -defaultStoreDir ."),
            format!("s3 -filer {filer}:8888 -iam=false"),
        ];
        let wrapper = |index| node(index).map(|node| node.wrapper.join(" ")).unwrap_or_default();
        let lines = [0, 1, 2, 3].map(|index| format!("{} {weed} {}", wrapper(index), roles[index]));
        lines.iter().try_for_each(|line| self.spawn(line))
    }

    fn start_garage(&mut self, garage: &str) -> Result<()> {
        let secret = "5".repeat(64);
        // Uncompressed, so that a witness can read whose a block is.
        let settings = format!(
            "metadata_dir = 'meta'\ndata_dir = 'data'\nreplication_factor = 1\ncompression_level = 'none'\n\
             rpc_bind_addr = '127.0.0.1:3901'\nrpc_public_addr = '127.0.0.1:3901'\nrpc_secret = '{secret}'\n\
             [s3_api]\ns3_region = 'us-east-1'\napi_bind_addr = '127.0.0.1:8333'\n"
        );
        fs::write(self.dir.path().join("garage.toml"), settings)?;
        self.spawn(&format!("{garage} server"))?;
        wait_for("Garage to answer", || Ok(self.run(&format!("{garage} status")).ok()))?;
        let node = self.run(&format!("{garage} node id --quiet"))?;
        (self.s3.access_key, self.s3.secret) = (format!("GK{}", &secret[..24]), secret);
        let key = &self.s3.access_key;
        for step in [
            format!("layout assign --zone here --capacity 10G {}", &node[..16]),
            "layout apply --version 1".into(),
            format!("key import --yes {key} {}", self.s3.secret),
            format!("key allow --create-bucket {key}"),
        ] {
            self.run(&format!("{garage} {step}"))?;
        }
        Ok(())
    }

    /// A monitor, one OSD that keeps its data in memory, and the gateway.
    fn start_ceph(&mut self, gateway: &str) -> Result<()> {
        const CLUSTER: &str = "00000000-0000-4000-8000-000000000001";
        let dir = self.dir.path().display();
        let settings = format!(
            "[global]\nfsid = {CLUSTER}\nmon host = 127.0.0.1\npublic addr = 127.0.0.1\nrun dir = {dir}\n\
             auth cluster required = none\nauth service required = none\nauth client required = none\n\
             log file = {dir}/$name.log\nmon cluster log file = /dev/null\nadmin socket =\ncrash dir = {dir}\n\
             mon data = {dir}/mon\nosd data = {dir}/osd\nrgw data = {dir}\nmon data avail crit = 1\n\
             osd objectstore = memstore\nmemstore device bytes = 8G\nosd crush chooseleaf type = 0\n\
             osd pool default size = 1\nosd pool default pg num = 4\nosd pool default pg autoscale mode = off\n\
             ms mon client mode = crc\nrgw frontends = beast endpoint=127.0.0.1:8333\n"
        );
        fs::write(self.dir.path().join("ceph.conf"), settings)?;
        fs::create_dir(self.dir.path().join("osd"))?;
        self.run("ceph-mon --id a --mkfs")?;
        self.spawn("ceph-mon --id a --foreground")?;
        self.run("ceph --connect-timeout 100 osd create")?;
        self.run("ceph-osd --id 0 --mkfs")?;
        self.spawn("ceph-osd --id 0 --foreground")?;
        let S3Client { access_key, secret, .. } = &self.s3;
        self.run(&format!("timeout 100 radosgw-admin user create --uid u --display-name u --access-key {access_key} --secret {secret}"))?;
        self.spawn(&format!("{gateway} --foreground"))
    }
}
