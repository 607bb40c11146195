//! A whole Kubernetes cluster on one machine: the real control plane, and on each node a real kubelet,
//! containerd and runc. Each node has a PID namespace, so a pod with `hostPID` sees that node alone.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    faults::relay::Relay,
    hosts::{
        image,
        kubernetes::{self, Kubernetes},
        network::{Network, Node, SWITCH, ip},
    },
    process::{Running, output, wait_for, wrapped},
    tools,
};

const PAUSE: &str = "localhost/pause:1";

/// A kubelet sets these tunables unless it finds them so. It is shown files, and the machine keeps its own.
const NODE: &str = r#"set -e
for tunable in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p .) && echo "${tunable#*=}" > "$file" && mount --bind "$file" "/proc/sys/${tunable%=*}"
done
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
mount --make-rshared /
echo 1 > /proc/sys/net/ipv4/ip_forward
containerd --config containerd.toml 2>containerd.log &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
for image in "$@"; do ctr --namespace k8s.io images import "$image"; done
"$0" --config kubelet.json --kubeconfig ../kubeconfig --node-ip "$ADDRESS"
"#;

pub struct Cluster {
    programs: Vec<Running>,
    pub api: Kubernetes,
    network: Network,
    _cgroups: Cgroups,
}

impl Cluster {
    /// Every node has these image archives loaded.
    pub fn start(names: &[&str], images: &[PathBuf]) -> Result<Self> {
        let network = Network::start(names)?;
        let (api, dir) = (Kubernetes::start()?, network.dir.path().to_owned());
        // With no kube-proxy, the API's service address is simply one of the switch's.
        ip(&[], &format!("address add {}/32 dev switch", kubernetes::SERVICE))?;
        Relay::default()
            .carry(&format!("{}:443", kubernetes::SERVICE), kubernetes::ADDRESS.into())?;
        fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        api.write_kubeconfig(&dir)?;
        let pause = dir.join("pause.tar");
        let busybox = tools::on_path("busybox").context("busybox is missing")?;
        image::of_program(PAUSE, &busybox, &["sleep", "1d"], &pause)?;

        let (cgroups, mut programs) = (Cgroups::make(names)?, Vec::new());
        let controllers = "--controllers=daemonset,endpointslice,garbagecollector,serviceaccount,root-ca-cert-publisher,nodelifecycle";
        for (name, flags) in [
            ("kube-controller-manager", &[controllers, "--root-ca-file=ca.crt"][..]),
            ("kube-scheduler", &[]),
        ] {
            let mut command = Command::new(tools::kubernetes(name)?);
            command.args(["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]);
            programs.push(Running::start(command.args(flags).current_dir(&dir))?);
        }
        let images = [images, &[pause]].concat();
        for (number, node) in (1..).zip(&network.nodes) {
            let pods = format!("10.11.{number}.0/24");
            ip(&[], &format!("route add {pods} via {}", node.address))?;
            ip(&node.wrapper, &format!("route add default via {SWITCH}"))?;
            let home = dir.join(format!("{}.d", node.name));
            write_settings(&home, &pods, &cgroups.of(&node.name))?;
            programs.push(start_node(node, &home, &images)?);
        }
        let mut cluster = Self { programs, api, network, _cgroups: cgroups };
        for (index, name) in names.iter().enumerate() {
            let api = &cluster.api;
            cluster.programs[2 + index].wait_until("the node was ready", |_| {
                let node = api.ask("GET", &format!("/api/v1/nodes/{name}"), &Value::Null);
                node.is_ok_and(|node| node.contains("KubeletReady") && !node.contains("NoSchedule"))
            })?;
        }
        Ok(cluster)
    }

    /// helm or kubectl as the administrator, with `arguments` split at spaces.
    pub fn client(&self, program: &Path, arguments: &str) -> Result<String> {
        let dir = self.network.dir.path();
        let mut command = Command::new(program);
        command.env("KUBECONFIG", dir.join("kubeconfig")).env("HOME", dir);
        output(command.args(arguments.split_whitespace()).current_dir(crate::workspace()))
    }

    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        self.client(&tools::kubernetes("kubectl")?, arguments)
    }

    /// Waits until there are `count` pods with this label, all ready.
    pub fn await_pods(&self, label: &str, count: usize) -> Result<Vec<Value>> {
        let path = format!("/api/v1/pods?labelSelector={label}");
        let ready = wait_for(label, || {
            let list: Value = serde_json::from_str(&self.api.ask("GET", &path, &Value::Null)?)?;
            let pods = list["items"].as_array().cloned().unwrap_or_default();
            let is_ready = |pod: &Value| {
                pod["status"]["containerStatuses"][0]["ready"] == true
                    && pod["metadata"]["deletionTimestamp"].is_null()
            };
            Ok((pods.len() == count && pods.iter().all(is_ready)).then_some(pods))
        });
        ready.with_context(|| self.kubectl("describe pods --all-namespaces").unwrap_or_default())
    }
}

fn write_settings(home: &Path, pods: &str, cgroup: &str) -> Result<()> {
    fs::create_dir_all(home.join("cni"))?;
    let addresses =
        json!({ "type": "host-local", "subnet": pods, "routes": [{ "dst": "0.0.0.0/0" }] });
    let links = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam": addresses }] });
    fs::write(home.join("cni/pods.conflist"), links.to_string())?;
    let containerd = format!(
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {:?} }}
        [plugins."io.containerd.internal.v1.opt"]
        path = "/run/opt""#,
        home.join("cni")
    );
    fs::write(home.join("containerd.toml"), containerd)?;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupRoot": cgroup,
        "evictionHard": { "memory.available": "1Mi" },
        "failCgroupV1": false,
        "failSwapOn": false,
        "makeIPTablesUtilChains": false,
        "nodeStatusUpdateFrequency": "1s",
        "oomScoreAdj": 0,
        "protectKernelDefaults": true,
        "resolvConf": "",
        "syncFrequency": "2s",
        "volumePluginDir": "/run/volume-plugins",
    });
    Ok(fs::write(home.join("kubelet.json"), kubelet.to_string())?)
}

fn start_node(node: &Node, home: &Path, images: &[PathBuf]) -> Result<Running> {
    let mut command = wrapped(&node.wrapper, "unshare");
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", NODE]);
    command.arg(tools::kubernetes("kubelet")?).args(images).env("ADDRESS", &node.address);
    Running::start(command.current_dir(home))
}

/// A cgroup for each node's pods, in every hierarchy.
struct Cgroups(String);

impl Cgroups {
    fn dirs(&self) -> Vec<PathBuf> {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let hierarchy = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, dir, "cgroup" | "cgroup2", ..] => Some(Path::new(dir).join(&self.0)),
            _ => None,
        };
        mounts.lines().filter_map(hierarchy).collect()
    }

    fn make(nodes: &[&str]) -> Result<Self> {
        let cgroups = Self(format!("borehole-test-{}", std::process::id()));
        for dir in cgroups.dirs() {
            nodes.iter().try_for_each(|node| fs::create_dir_all(dir.join(node)))?;
            // Version 2 passes controllers down only when asked to.
            let offered = fs::read_to_string(dir.join("cgroup.controllers")).unwrap_or_default();
            for name in offered.split_whitespace() {
                fs::write(dir.join("cgroup.subtree_control"), format!("+{name}"))?;
            }
        }
        Ok(cgroups)
    }

    fn of(&self, node: &str) -> String {
        format!("/{}/{node}", self.0)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let mut find = Command::new("find");
        find.args(self.dirs()).args(["-depth", "-type", "d", "-delete"]);
        let is_gone = || self.dirs().iter().all(|dir| !dir.exists());
        let _ = wait_for("the pods to end", || {
            Ok((output(&mut find).is_ok() || is_gone()).then_some(()))
        });
    }
}
