//! A real MinIO with four drives, and real clients for it.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    clients::s3_client::{S3Client, run_script},
    hosts::{memory_dir::MemoryDir, tls},
    process::{Running, free_port, output, wrapped},
    tools,
};

pub const USER: &str = "borehole-user";
pub const PASSWORD: &str = "borehole-password";
pub const BUCKET: &str = "photos";
pub const DOMAIN: &str = "s3.test";

/// Drives may be plain directories, and nothing may leave the machine.
pub const ENVIRONMENT: [(&str, &str); 5] = [
    ("MINIO_ROOT_USER", USER),
    ("MINIO_ROOT_PASSWORD", PASSWORD),
    ("MINIO_CI_CD", "1"),
    ("MINIO_UPDATE", "off"),
    ("MINIO_BROWSER", "off"),
];

pub struct Options {
    /// A command to start it through, such as `unshare`.
    pub wrapper: Vec<String>,
    pub host: &'static str,
    pub port: Option<u16>,
    /// The directory that holds `d1` to `d4`, as the server sees it.
    pub drives: Option<PathBuf>,
    /// In place of `d{1...4}`, such as `d1` for a single drive.
    pub drive_names: &'static str,
    /// Without `drives`: whether they are in memory, where they never stall.
    pub in_memory: bool,
    pub environment: Vec<(&'static str, String)>,
    /// Another release's program.
    pub program: Option<PathBuf>,
    /// More flags, or more pools.
    pub arguments: Vec<String>,
    pub tls: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wrapper: Vec::new(),
            host: "127.0.0.1",
            port: None,
            drives: None,
            drive_names: "d{1...4}",
            in_memory: false,
            environment: Vec::new(),
            program: None,
            arguments: Vec::new(),
            tls: false,
        }
    }
}

impl Options {
    pub fn with_console(address: &str) -> Self {
        Self {
            environment: vec![("MINIO_BROWSER", "on".into())],
            arguments: vec![format!("--console-address={address}")],
            ..Self::default()
        }
    }
}

pub struct Minio {
    pub process: Running,
    pub address: String,
    pub drives: PathBuf,
    pub dir: TempDir,
    /// Where boto3 and s5cmd send their requests, which can be a proxy.
    pub endpoint: String,
    scheme: &'static str,
    _memory: Option<MemoryDir>,
}

impl Minio {
    pub fn start() -> Result<Self> {
        Self::start_with(&Options::default())
    }

    /// Returns once it has a bucket that anyone may use.
    pub fn start_with(options: &Options) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("minio").tempdir()?;
        let memory = options.in_memory.then(MemoryDir::mount).transpose()?;
        let own = memory.as_ref().map_or(dir.path(), MemoryDir::path);
        let drives = options.drives.clone().unwrap_or_else(|| own.to_owned());
        let address = format!("{}:{}", options.host, options.port.map_or_else(free_port, Ok)?);
        if options.tls {
            tls::certify(&dir.path().join("certs"))?;
        }
        let mut command =
            wrapped(&options.wrapper, options.program.clone().map_or_else(tools::minio, Ok)?);
        command
            .args(["server", "--address", &address, "--certs-dir"])
            .arg(dir.path().join("certs"))
            .args(options.arguments.iter().filter(|argument| argument.starts_with("--")))
            .arg(drives.join(options.drive_names))
            .args(options.arguments.iter().filter(|argument| !argument.starts_with("--")));
        command.envs(ENVIRONMENT).env("MINIO_DOMAIN", DOMAIN);
        let process = Running::start(command.envs(options.environment.clone()))?;
        let scheme = if options.tls { "https" } else { "http" };
        let mut minio = Self {
            process,
            endpoint: format!("{scheme}://{address}"),
            address,
            drives,
            dir,
            scheme,
            _memory: memory,
        };
        minio.await_ready()?;
        minio.mc(&format!("mb --ignore-existing local/{BUCKET}"))?;
        minio.mc(&format!("anonymous set public local/{BUCKET}"))?;
        Ok(minio)
    }

    pub fn await_ready(&mut self) -> Result<()> {
        let mut health = self.curl("--fail", &format!("{}/minio/health/cluster", self.url()));
        self.process.wait_until("MinIO was ready", |_| output(&mut health).is_ok())
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// Makes a file for clients to upload by this name.
    pub fn local_file(&self, name: &str, bytes: usize) -> Result<()> {
        Ok(fs::write(self.dir.path().join(name), vec![b'x'; bytes])?)
    }

    /// A program with the credentials and the endpoint in its environment.
    pub fn client(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.dir).envs([
            (
                "MC_HOST_local",
                format!("{}://{USER}:{PASSWORD}@{}", self.scheme, self.address).as_str(),
            ),
            ("MC_CONFIG_DIR", "mc"),
        ]);
        command.envs(S3Client::new(&self.endpoint).environment());
        let trust = ["AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"]
            .map(|name| (name, "certs/public.crt"));
        command.envs(trust.into_iter().filter(|_| self.scheme == "https"));
        command
    }

    /// An unsigned request, with `flags` split at spaces.
    pub fn curl(&self, flags: &str, url: &str) -> Command {
        let mut command = self.client("curl".into());
        command
            .args(["--silent", "--show-error", "--noproxy", "*"])
            .args(flags.split_whitespace())
            .arg(url);
        command
    }

    /// mc, to which this server is `local`, with `arguments` split at spaces.
    pub fn mc_command(&self, arguments: &str) -> Result<Command> {
        let mut command = self.client(tools::mc()?);
        command.args(arguments.split_whitespace());
        Ok(command)
    }

    pub fn mc(&self, arguments: &str) -> Result<String> {
        output(&mut self.mc_command(arguments)?)
    }

    pub fn s5cmd(&self, arguments: &str) -> Result<String> {
        output(self.client(tools::s5cmd()?).args(arguments.split_whitespace()))
    }

    pub fn boto3(&self, script: &str, arguments: &str) -> Result<Vec<Logged>> {
        run_script(self.client(tools::python()?), script, arguments)
    }

    /// Stores an object with a plain, unsigned request.
    pub fn put(&self, key: &str, bytes: usize) -> Result<()> {
        ureq::put(format!("{}/{BUCKET}/{key}", self.url())).send(vec![b'x'; bytes])?;
        Ok(())
    }

    /// Stores one small object below `prefix`, and copies it on the drives, which is much faster.
    pub fn put_many(&self, prefix: &str, count: usize) -> Result<()> {
        self.put(&format!("{prefix}/0"), 10)?;
        for drive in ["d1", "d2", "d3", "d4"].iter().filter(|it| self.drives.join(it).exists()) {
            let dir = |index: usize| self.drives.join(format!("{drive}/{BUCKET}/{prefix}/{index}"));
            for index in 1..count {
                fs::create_dir(dir(index))?;
                fs::hard_link(dir(0).join("xl.meta"), dir(index).join("xl.meta"))?;
            }
        }
        Ok(())
    }
}

/// A request in a client's own log.
#[derive(Debug, serde::Deserialize)]
pub struct Logged {
    pub operation: String,
    pub bucket: String,
    pub key: String,
    pub prefix: String,
    pub status: u16,
    pub error: String,
    pub request_id: String,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    pub end: u64,
}
