//! A real Kubernetes API server with its etcd, on the loopback of the calling thread's network.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use serde_json::Value;

use crate::{
    memory_folder::MemoryFolder,
    process::{Running, output, wait_for},
    tls, tools,
};

const ADDRESS: &str = "https://127.0.0.1:6443";
/// The token of a user `agent`, who may do nothing at first.
pub const AGENT_TOKEN: &str = "agent-token";

pub struct Kubernetes {
    _processes: [Running; 2],
    folder: MemoryFolder,
}

impl Kubernetes {
    pub fn start() -> Result<Self> {
        let folder = MemoryFolder::mount()?;
        tls::certify(folder.path())?;
        let users = format!("admin-token,admin,1,system:masters\n{AGENT_TOKEN},agent,2\n");
        fs::write(folder.path().join("tokens"), users)?;
        let etcd = Running::start(Command::new(tools::etcd()?).current_dir(folder.path()))?;
        let flags = "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.9.0.254 \
            --cert-dir=. --token-auth-file=tokens \
            --service-account-key-file=public.crt --service-account-signing-key-file=private.key \
            --service-account-issuer=test --authorization-mode=RBAC --service-cluster-ip-range=10.10.0.0/24";
        let mut command = Command::new(tools::kube_apiserver()?);
        let server =
            Running::start(command.args(flags.split_whitespace()).current_dir(folder.path()))?;
        let kubernetes = Self { _processes: [etcd, server], folder };
        wait_for("the API server", || {
            Ok(kubernetes.ask("GET", "/api/v1/namespaces/default", &Value::Null).ok())
        })?;
        Ok(kubernetes)
    }

    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("apiserver.crt")
    }

    /// As the administrator.
    pub fn ask(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--request",
            method,
            "--cacert",
        ]);
        curl.arg(self.authority()).args(["--header", "Authorization: Bearer admin-token"]);
        if !body.is_null() {
            curl.args(["--header", "Content-Type: application/json", "--data", &body.to_string()]);
        }
        output(curl.arg(format!("{ADDRESS}{path}")))
    }
}
