//! The small server in tests/servers/go, built with a chosen release of Go.

use std::{
    fs,
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{
    hosts::tls,
    process::{Running, free_port, output, run_quietly, wrapped},
    tools, workspace,
};

/// The ends of the range that docs/servers.md claims.
pub const OLDEST_GO: &str = "1.18.10";
pub const NEWEST_GO: &str = "1.27.5";

fn source() -> PathBuf {
    workspace().join("tests/servers/go")
}

/// The stripped program. The installed Go downloads the release that builds it.
pub fn build(release: &str) -> Result<PathBuf> {
    let mut sources = Sha256::new();
    for file in ["main.go", "http2/http2.go"] {
        sources.update(fs::read(source().join(file))?);
    }
    let dir = tools::cached(&format!("go-server-{release}-{:.8x}", sources.finalize()), |dir| {
        let go = tools::on_path("go").context("install Go 1.21 or later")?;
        run_quietly(
            Command::new(go)
                .args(["build", "-ldflags=-s -w", "-buildvcs=false", "-o"])
                .arg(dir.join("server"))
                .envs([("GOTOOLCHAIN", &*format!("go{release}")), ("CGO_ENABLED", "0")])
                // Go 1.19's package index fails on a toolchain that is in the module cache.
                .env("GODEBUG", "goindex=0")
                .current_dir(source()),
        )
    })?;
    Ok(dir.join("server"))
}

/// The flag that gives Borehole this server's profile.
pub fn profile_flag() -> String {
    format!("--profile {}", source().join("profile.toml").display())
}

pub struct GoServer {
    pub process: Running,
    port: u16,
    dir: TempDir,
    webhook: Arc<tiny_http::Server>,
}

impl GoServer {
    /// `wrapper` is a command to start it through, such as `nsenter`.
    pub fn start(wrapper: &[String], program: &Path) -> Result<Self> {
        let (dir, port) = (tempfile::tempdir()?, free_port()?);
        tls::certify(dir.path())?;
        fs::write(dir.path().join("body"), [b'x'; 50_000])?;
        let webhook = Arc::new(tiny_http::Server::http("127.0.0.1:0").map_err(|it| anyhow!(it))?);
        let listener = webhook.clone();
        std::thread::spawn(move || {
            for request in listener.incoming_requests() {
                let _ = request.respond(tiny_http::Response::empty(204));
            }
        });
        let mut command = wrapped(wrapper, "env");
        command.arg("--chdir").arg(dir.path()).arg(program);
        command.args([format!("127.0.0.1:{port}"), format!("http://{}", webhook.server_addr())]);
        let mut process = Running::start(&mut command)?;
        process.wait_until("it listened", |_| TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        Ok(Self { process, port, dir, webhook })
    }

    /// Uploads the keys of a curl pattern such as `key-[1-8]` at once. `version` is `1.1` or `2`.
    /// Returns curl's log, with a line of `KEY STATUS VERSION BYTES` for each.
    pub fn upload(&self, version: &str, keys: &str) -> Result<Vec<String>> {
        let url = format!("https://127.0.0.1:{}/photos/", self.port);
        let mut curl = Command::new("curl");
        curl.args("--silent --insecure --noproxy * --parallel --upload-file body".split(' '));
        curl.args(["--write-out", "%{url} %{http_code} %{http_version} %{size_upload}\n"]);
        curl.args([format!("--http{version}"), format!("{url}{keys}")]);
        Ok(output(curl.current_dir(&self.dir))?.lines().map(|it| it.replace(&url, "")).collect())
    }
}

impl Drop for GoServer {
    fn drop(&mut self) {
        self.webhook.unblock();
    }
}
