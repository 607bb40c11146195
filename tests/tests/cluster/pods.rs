//! Pods from a real Kubernetes API server. There is no kubelet: the test makes each MinIO's cgroup,
//! and writes its pod's status.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    hosts::kubernetes::Kubernetes,
    process::{isolate_network, turn, wait_for},
    servers::minio::{Minio, Options},
    service::Service,
};
use serde_json::{Value, json};

const PODS: &str = "/api/v1/namespaces/default/pods";

/// A container's, which goes with its pod's.
struct Cgroup(PathBuf);

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.0.ancestors().take(2).for_each(|dir| _ = fs::remove_dir(dir));
    }
}

struct Pod {
    minio: Minio,
    uid: String,
    container: String,
    _cgroup: Cgroup,
}

impl Pod {
    fn start(kubernetes: &Kubernetes, name: &str, node: &str, app: &str) -> Result<Self> {
        let owner =
            json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "name": "pool", "uid": "1" });
        let pod = json!({
            "metadata": { "name": name, "labels": { "app": app }, "ownerReferences": [owner] },
            "spec": { "nodeName": node, "containers": [{ "name": "server", "image": "minio" }] },
        });
        let made: Value = serde_json::from_str(&kubernetes.ask("POST", PODS, &pod)?)?;
        let uid = made["metadata"]["uid"].as_str().unwrap().to_owned();
        let container = uid.replace('-', "").repeat(2);
        let roots = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].map(Path::new);
        let root = roots.into_iter().find(|root| root.join("cgroup.procs").exists()).unwrap();
        let cgroup = Cgroup(root.join(format!("pod{uid}/{container}")));
        fs::create_dir_all(&cgroup.0)?;
        let script = format!(r#"echo 0 > {}/cgroup.procs && exec "$0" "$@""#, cgroup.0.display());
        let wrapper = vec!["sh".into(), "-c".into(), script];
        let minio = Minio::start_with(&Options { wrapper, in_memory: true, ..Options::default() })?;
        Ok(Self { minio, uid, container, _cgroup: cgroup })
    }

    /// These attributes of an upload that is sent now.
    fn seen_as(&self, collector: &Collector, names: &str) -> Result<Vec<String>> {
        let key = collector.spans().all.len().to_string();
        self.minio.put(&key, 1)?;
        let spans = collector.await_request("s3.PutObject", &key)?;
        let span = spans.request("s3.PutObject", &key).unwrap();
        Ok(names.split(' ').map(|name| span.get(name).into()).collect())
    }
}

#[test]
fn only_this_nodes_chosen_pods_are_traced_and_they_stay_so_while_the_api_server_is_away()
-> Result<()> {
    let _turn = turn();
    isolate_network()?;
    let (kubernetes, account, collector) =
        (Kubernetes::start()?, tempfile::tempdir()?, Collector::start()?);
    let default = json!({ "metadata": { "name": "default" } });
    kubernetes.ask("POST", "/api/v1/namespaces/default/serviceaccounts", &default)?;
    let first = Pod::start(&kubernetes, "first", "node1", "minio")?;
    let second = Pod::start(&kubernetes, "second", "node1", "other")?;
    let elsewhere = Pod::start(&kubernetes, "elsewhere", "node2", "minio")?;
    let pids = [&first, &second, &elsewhere].map(|pod| pod.minio.pid().to_string()).join(",");
    let flags = format!(
        "--pid {pids} --endpoint {} --type s3 --k8s-node node1 --pod-namespace default --pod-label app=minio",
        collector.url
    );
    let pod = kubernetes.as_pod(account.path())?;
    let mut service = Service::start_in(&pod, tempfile::tempdir()?, &flags, &[])?;
    let said = |service: &mut Service, words: &str| {
        service.agent.0.wait_until(words, |it| it.stderr().contains(words))
    };
    said(&mut service, "may list and watch pods")?;
    kubernetes.allow(
        None,
        json!({ "apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"] }),
    )?;
    service.agent.await_tracing(1)?;
    let names = "host.name k8s.node.name k8s.namespace.name k8s.pod.name k8s.statefulset.name k8s.pod.uid container.id k8s.container.name";
    let expected = ["node1", "node1", "default", "first", "pool", &first.uid, &first.container, ""];
    assert_eq!(first.seen_as(&collector, names)?, expected);

    let started =
        json!({ "name": "server", "containerID": format!("containerd://{}", first.container) });
    let status = json!({ "status": { "containerStatuses": [started] } });
    kubernetes.ask("PATCH", &format!("{PODS}/first/status"), &status)?;
    let named =
        || Ok((first.seen_as(&collector, "k8s.container.name")? == ["server"]).then_some(()));
    wait_for("the container's name", named)?;

    for (name, app) in [("first", "other"), ("second", "minio")] {
        let labels = json!({ "metadata": { "labels": { "app": app } } });
        kubernetes.ask("PATCH", &format!("{PODS}/{name}"), &labels)?;
    }
    said(&mut service, &format!("let go of minio (pid {})", first.minio.pid()))?;
    service.agent.await_tracing(2)?;
    drop(kubernetes);
    service.agent.0.wait_until("it missed the API server", |it| {
        it.stderr().matches("cannot watch").count() > 1
    })?;
    [&first, &elsewhere].into_iter().try_for_each(|pod| pod.minio.put("unseen", 1))?;
    assert_eq!(second.seen_as(&collector, "k8s.pod.name")?, ["second"]);
    assert_eq!(service.agent.stop()?.matches("tracing minio").count(), 2);
    assert!(!collector.has_seen("unseen"));
    Ok(())
}
