//! A real Kubernetes API server with its etcd, on the loopback of the calling thread's network.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    hosts::{memory_dir::MemoryDir, tls},
    process::{Running, output, wait_for},
    tools,
};

pub const ADDRESS: &str = "127.0.0.1:6443";
/// Where pods are told to find it.
pub const SERVICE: &str = "10.10.0.1";
/// The token of a user `agent`, who may do nothing at first.
const AGENT_TOKEN: &str = "agent-token";

pub struct Kubernetes {
    _processes: [Running; 2],
    dir: MemoryDir,
}

impl Kubernetes {
    pub fn start() -> Result<Self> {
        let dir = MemoryDir::mount()?;
        tls::certify(dir.path())?;
        let users = format!("admin-token,admin,1,system:masters\n{AGENT_TOKEN},agent,2\n");
        fs::write(dir.path().join("tokens"), users)?;
        let etcd = Running::start(Command::new(tools::etcd()?).current_dir(dir.path()))?;
        let flags = "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.9.0.254 \
            --cert-dir=. --allow-privileged --kubelet-preferred-address-types=InternalIP --token-auth-file=tokens \
            --service-account-key-file=public.crt --service-account-signing-key-file=private.key \
            --service-account-issuer=test --authorization-mode=RBAC --service-cluster-ip-range=10.10.0.0/24";
        let mut command = Command::new(tools::kubernetes("kube-apiserver")?);
        let server =
            Running::start(command.args(flags.split_whitespace()).current_dir(dir.path()))?;
        let kubernetes = Self { _processes: [etcd, server], dir };
        wait_for("the API server", || {
            Ok(kubernetes.ask("GET", "/api/v1/namespaces/default", &Value::Null).ok())
        })?;
        Ok(kubernetes)
    }

    /// Gives a command to start a program through, so that it finds the user `agent` as its service account.
    pub fn as_pod(&self, dir: &Path) -> Result<Vec<String>> {
        let files = dir.join("secrets/kubernetes.io/serviceaccount");
        fs::create_dir_all(&files)?;
        fs::copy(self.authority(), files.join("ca.crt"))?;
        fs::write(files.join("token"), AGENT_TOKEN)?;
        let variables = "KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443";
        let script =
            format!(r#"mount --bind {} /var/run && {variables} exec "$0" "$@""#, dir.display());
        Ok(["unshare", "--mount", "sh", "-c", &script].map(String::from).into())
    }

    /// Lets the user `agent` do what `rule` says, in one namespace or in all.
    pub fn allow(&self, namespace: Option<&str>, rule: Value) -> Result<()> {
        let (kind, scope) = match namespace {
            Some(name) => ("Role", format!("namespaces/{name}/role")),
            None => ("ClusterRole", "clusterrole".into()),
        };
        let (path, metadata) =
            (format!("/apis/rbac.authorization.k8s.io/v1/{scope}"), json!({ "name": "borehole" }));
        self.ask("POST", &format!("{path}s"), &json!({ "metadata": metadata, "rules": [rule] }))?;
        let binding = json!({
            "metadata": metadata,
            "subjects": [{ "kind": "User", "name": "agent" }],
            "roleRef": { "kind": kind, "name": "borehole" },
        });
        self.ask("POST", &format!("{path}bindings"), &binding).map(drop)
    }

    /// Writes the administrator's `kubeconfig`, for the service's address.
    pub fn write_kubeconfig(&self, dir: &Path) -> Result<()> {
        fs::copy(self.authority(), dir.join("ca.crt"))?;
        let cluster =
            json!({ "server": format!("https://{SERVICE}"), "certificate-authority": "ca.crt" });
        let settings = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "admin", "user": { "token": "admin-token" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "current-context": "test",
        });
        Ok(fs::write(dir.join("kubeconfig"), settings.to_string())?)
    }

    fn authority(&self) -> PathBuf {
        self.dir.path().join("apiserver.crt")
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
            let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
            curl.args([
                "--header",
                &format!("Content-Type: application/{kind}"),
                "--data",
                &body.to_string(),
            ]);
        }
        output(curl.arg(format!("https://{ADDRESS}{path}")))
    }
}
