//! The Helm chart and the plain manifest, on two real nodes with MinIO in containers.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent,
    backends::collector::Collector,
    hosts::{image, kubelets::Cluster, network::SWITCH},
    process::{output, turn, wait_for},
    servers::minio::{ENVIRONMENT, PASSWORD, USER},
    spans::Spans,
    tools, workspace,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const AGENTS: &str = "app.kubernetes.io/name=borehole";
const IMAGE: &str = concat!("localhost/borehole:", env!("CARGO_PKG_VERSION"));
const NODES: [&str; 2] = ["node1", "node2"];

struct Site {
    cluster: Cluster,
    collector: Collector,
    /// Of the one MinIO that spans both nodes.
    pods: Vec<Value>,
    dir: TempDir,
}

impl Site {
    fn start() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let [minio, own] = ["minio.tar", "borehole.tar"].map(|name| dir.path().join(name));
        image::of_program("localhost/minio:1", &tools::minio()?, &["minio"], &minio)?;
        let own = match env::var_os("BOREHOLE_IMAGE") {
            Some(path) => PathBuf::from(path),
            None => {
                image::of_program(IMAGE, &agent::binary()?, &["borehole"], &own).map(|()| own)?
            }
        };
        let cluster = Cluster::start(&NODES, &[minio, own])?;
        cluster.kubectl("create namespace storage")?;
        let variables = ENVIRONMENT.map(|(name, value)| json!({ "name": name, "value": value }));
        for node in NODES {
            // Each is its node's first pod, so its address is known.
            let container = json!({
                "name": "server",
                "image": "localhost/minio:1",
                "args": ["server", "--certs-dir=/data/certs", "http://10.11.{1...2}.2:9000/data/d{1...2}"],
                "env": variables,
                "securityContext": { "runAsUser": 1000 },
                "volumeMounts": [{ "name": "data", "mountPath": "/data" }],
            });
            let volumes = json!([{ "name": "data", "emptyDir": {} }]);
            let pod = json!({
                "metadata": { "name": format!("minio-{node}"), "labels": { "app": "minio" } },
                "spec": { "nodeName": node, "containers": [container], "volumes": volumes },
            });
            let create = || cluster.api.ask("POST", "/api/v1/namespaces/storage/pods", &pod);
            wait_for("the namespace's service account", || Ok(create().ok()))?;
        }
        let pods = cluster.await_pods("app=minio", 2)?;
        let site = Self { cluster, collector: Collector::start_at(SWITCH, 4318)?, pods, dir };
        wait_for("MinIO's bucket", || Ok(site.mc("mb local/photos").ok()))?;
        site.mc("anonymous set public local/photos")?;
        Ok(site)
    }

    fn mc(&self, arguments: &str) -> Result<String> {
        let mut mc = Command::new(tools::mc()?);
        mc.env("MC_HOST_local", format!("http://{USER}:{PASSWORD}@10.11.1.2:9000"));
        output(mc.env("MC_CONFIG_DIR", self.dir.path()).args(arguments.split(' ')))
    }

    fn put(&self, key: &str) -> Result<()> {
        Ok(ureq::put(format!("http://10.11.1.2:9000/photos/{key}")).send("data").map(drop)?)
    }

    fn helm(&self, arguments: &str) -> Result<String> {
        self.cluster.client(&tools::helm()?, &format!("{arguments} --namespace borehole"))
    }

    /// Waits until every agent traces its MinIO at this rate, and is joined with the other.
    fn await_agents(&self, rate: f64) -> Result<Vec<Value>> {
        self.cluster
            .kubectl("-n borehole rollout status ds/borehole --timeout 100s")
            .or_else(|_| self.cluster.await_pods(AGENTS, 2).map(|_| String::new()))?;
        let agents = self.cluster.await_pods(AGENTS, 2)?;
        for agent in &agents {
            let name = agent["metadata"]["name"].as_str().unwrap();
            let ready = wait_for(name, || {
                let said = self
                    .cluster
                    .kubectl(&format!("-n borehole exec {name} -- borehole status --json"))?;
                let status: Value = serde_json::from_str(&said)?;
                let is_joined =
                    status["peers"][0].is_object() && status["peers"][0]["problem"].is_null();
                let has_rate = status["targets"][0]["sample_rate"] == rate;
                Ok((status["servers"][0]["traced"] == true && is_joined && has_rate).then_some(()))
            });
            let log = self.cluster.kubectl(&format!("-n borehole logs {name}"))?;
            assert!(ready.is_ok() && log.matches("tracing ").count() == 1, "{ready:?}\n{log}");
        }
        Ok(agents)
    }

    /// An upload is one trace, with each node's file calls, under the names that Kubernetes gave.
    fn check_upload(&self, key: &str) -> Result<()> {
        let writers = |spans: &Spans, key: &str| {
            let request = spans.request("s3.PutObject", key)?;
            let writes = spans.below(request).filter(|span| span.name == "os.write");
            let names = "host.name k8s.namespace.name k8s.pod.name k8s.pod.uid k8s.container.name container.id";
            let mut seen: Vec<_> = writes
                .map(|span| {
                    names.split(' ').map(|name| span.get(name).to_owned()).collect::<Vec<_>>()
                })
                .collect();
            seen.sort();
            seen.dedup();
            (seen.len() == 2).then_some(seen)
        };
        // An agent learns where a server is from the first call to it.
        (0..3).try_for_each(|_| self.put("first"))?;
        self.collector.await_request("s3.PutObject", "first")?;
        std::thread::sleep(std::time::Duration::from_secs(3));
        self.put(key)?;
        let seen = wait_for(key, || Ok(writers(&self.collector.spans(), key)))?;
        for (pod, seen) in self.pods.iter().zip(seen) {
            let text = |path| pod.pointer(path).and_then(Value::as_str).unwrap();
            let container =
                text("/status/containerStatuses/0/containerID").strip_prefix("containerd://");
            let [node, name, uid] = ["/spec/nodeName", "/metadata/name", "/metadata/uid"].map(text);
            assert_eq!(seen, [node, "storage", name, uid, "server", container.unwrap()]);
        }
        Ok(())
    }

    fn set_rate(&self, rate: f64) -> Result<()> {
        let settings =
            format!("[target]\nendpoint = {:?}\nsample_rate = {rate}\n", self.collector.url);
        let path = "/api/v1/namespaces/borehole/configmaps/borehole";
        self.cluster
            .api
            .ask("PATCH", path, &json!({ "data": { "borehole.toml": settings } }))
            .map(drop)
    }
}

fn runs(agents: &[Value]) -> Vec<&Value> {
    agents.iter().map(|pod| &pod["status"]["containerStatuses"][0]["containerID"]).collect()
}

#[test]
fn the_chart_traces_pods_across_nodes_privileged_or_not_and_follows_its_config_map() -> Result<()> {
    let _turn = turn();
    let site = Site::start()?;
    let values = format!(
        "--set image.repository=localhost/borehole,pods.labels[0]=app=minio,pods.namespaces[0]=storage \
        --set extraArgs[0]=--drive-users=off \
        --set settings.target.endpoint={},settings.target.sample_rate=1",
        site.collector.url
    );
    site.helm(&format!("install borehole deploy/chart --create-namespace {values}"))?;
    site.await_agents(1.0)?;
    site.check_upload("privileged")?;
    for (action, is_allowed) in
        [("watch pods -A", true), ("get secrets -n borehole", false), ("create pods", false)]
    {
        let question = format!("auth can-i {action} --as system:serviceaccount:borehole:borehole");
        assert_eq!(site.cluster.kubectl(&question).is_ok(), is_allowed, "{action}");
    }

    let secret = || site.cluster.kubectl("-n borehole get secret borehole -o jsonpath={.data}");
    let before = secret()?;
    site.helm(&format!(
        "upgrade borehole deploy/chart {values} --set privileged=false,metrics.enabled=false"
    ))?;
    let agents = site.await_agents(1.0)?;
    assert_eq!(agents[0]["spec"]["containers"][0]["securityContext"]["privileged"], Value::Null);
    assert_eq!(secret()?, before);
    site.check_upload("with-capabilities")?;
    let earlier =
        "-n borehole exec ds/borehole -- borehole requests --cluster --csv photos/privileged";
    assert_eq!(site.cluster.kubectl(earlier)?.lines().count(), 2, "the history has not survived");

    site.set_rate(0.0)?;
    site.await_agents(0.0)?;
    site.put("unseen")?;
    site.set_rate(1.0)?;
    assert_eq!(runs(&site.await_agents(1.0)?), runs(&agents), "they were restarted");
    site.check_upload("seen-again")?;
    assert!(site.collector.spans().request("s3.PutObject", "unseen").is_none());

    site.helm("uninstall borehole")?;
    site.cluster.await_pods(AGENTS, 0)?;
    site.cluster.kubectl("apply -f deploy/borehole.yaml")?;
    site.cluster.kubectl(&format!("-n borehole set image ds/borehole borehole={IMAGE}"))?;
    site.set_rate(1.0)?;
    site.cluster.kubectl(&format!(
        "-n borehole create secret generic borehole --from-literal=secret={PASSWORD}"
    ))?;
    site.await_agents(1.0)?;
    site.check_upload("plain-manifest")
}

fn render(arguments: &str) -> Result<String> {
    let arguments = format!(
        "template borehole deploy/chart --namespace borehole --kube-version 1.34 {arguments}"
    );
    output(Command::new(tools::helm()?).args(arguments.split_whitespace()).current_dir(workspace()))
}

#[test]
fn the_plain_manifest_is_the_chart_with_its_defaults() -> Result<()> {
    let meant = |text: String| {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.map(|line| format!("{line}\n")).collect::<String>()
    };
    let manifest = meant(fs::read_to_string(workspace().join("deploy/borehole.yaml"))?);
    let (namespace, rest) = manifest.split_at(manifest.find("---").unwrap());
    assert!(namespace.contains("kind: Namespace"));
    assert_eq!(rest, meant(render("--set peers.existingSecret=borehole")?));
    assert!(
        rest.contains(IMAGE.trim_start_matches("localhost/")),
        "the chart's version is not the program's"
    );
    Ok(())
}

/// The rig's network cannot enforce a policy, so this reads the rendered object.
#[test]
fn the_network_policy_admits_only_the_agents_and_the_named_namespaces() -> Result<()> {
    let rules = |values: &str| {
        let policy = render(&format!("--show-only templates/network-policy.yaml {values}"))?;
        let words = policy.split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow::Ok(words.split_once("spec: ").unwrap().1.to_owned())
    };
    let agents = r#"podSelector: matchLabels: app.kubernetes.io/name: borehole app.kubernetes.io/instance: "borehole""#;
    let start = format!("{agents} policyTypes: [Ingress] ingress:");
    let peers = format!("- from: - {agents} ports: - port: 4319");
    let namespace =
        |name| format!("- namespaceSelector: matchLabels: kubernetes.io/metadata.name: {name:?}");
    let [monitoring, first, second] = ["monitoring", "first", "second"].map(namespace);
    assert_eq!(rules("")?, format!("{start} {peers} - from: {monitoring} ports: - port: 9464"));
    assert_eq!(
        rules("--set metrics.allowFrom={first,second},metrics.port=1,peers.enabled=false")?,
        format!("{start} - from: {first} {second} ports: - port: 1")
    );
    assert_eq!(rules("--set-json metrics.allowFrom=[]")?, format!("{start} {peers}"));
    assert_eq!(rules("--set metrics.enabled=false,peers.enabled=false")?, format!("{start} []"));
    assert!(!render("--set networkPolicy.enabled=false")?.contains("NetworkPolicy"));
    Ok(())
}

#[test]
fn a_misspelt_value_is_refused_by_name() {
    assert!(render("--set privilegd=false").unwrap_err().to_string().contains("privilegd"));
}

#[test]
fn the_public_workflow_is_valid() -> Result<()> {
    let mut lint = Command::new(tools::actionlint()?);
    output(lint.arg(".github/workflows/ci.yaml").current_dir(workspace())).map(drop)
}
