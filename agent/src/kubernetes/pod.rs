//! What the agent keeps of a pod, and how it knows the pod's processes.

use borehole_model::span::Resource;
use serde::Deserialize;

use super::choice::{Choice, Marks};

const OWNERS: [(&str, &str); 4] = [
    ("StatefulSet", "k8s.statefulset.name"),
    ("DaemonSet", "k8s.daemonset.name"),
    ("ReplicaSet", "k8s.replicaset.name"),
    ("Job", "k8s.job.name"),
];
/// A static pod runs under this id, and not under that of its copy in the API server.
const STATIC_ID: &str = "kubernetes.io/config.mirror";

/// As the API server sends it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
    name: String,
    namespace: String,
    labels: Marks,
    annotations: Marks,
    owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
struct Owner {
    kind: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    /// Such as `containerd://ID`, once it has started.
    #[serde(default, rename = "containerID")]
    id: String,
}

pub struct Pod {
    pub is_chosen: bool,
    /// How the kubelet names its cgroup: by itself, and through systemd.
    cgroups: [String; 2],
    attributes: Resource,
    containers: Vec<Container>,
}

impl Pod {
    pub fn new(Object { metadata, status }: Object, choice: &Choice) -> Self {
        let is_chosen = choice.takes(&metadata.namespace, &metadata.labels, &metadata.annotations);
        let id = metadata.annotations.get(STATIC_ID).unwrap_or(&metadata.uid);
        let cgroups = [format!("/pod{id}/"), format!("-pod{}.slice", id.replace('-', "_"))];
        let mut attributes = Resource::default();
        attributes.set("k8s.namespace.name", metadata.namespace);
        attributes.set("k8s.pod.name", metadata.name);
        attributes.set("k8s.pod.uid", metadata.uid);
        for (kind, attribute) in OWNERS {
            let owner = metadata.owner_references.iter().find(|owner| owner.kind == kind);
            attributes.set_some(attribute, owner.map(|owner| owner.name.clone()));
        }
        let containers =
            status.container_statuses.into_iter().chain(status.init_container_statuses);
        Self { is_chosen, cgroups, attributes, containers: containers.collect() }
    }

    /// Takes a process's `/proc/PID/cgroup`. That names the pod before its status names the container.
    pub fn holds(&self, cgroups: &str) -> bool {
        self.cgroups.iter().any(|own| cgroups.contains(own))
    }

    pub fn attributes(&self, container_id: Option<&str>) -> Resource {
        let is_it = |it: &&Container| {
            it.id.split_once("://").is_some_and(|(_, id)| Some(id) == container_id)
        };
        let mut all = self.attributes.clone();
        all.set_some(
            "k8s.container.name",
            self.containers.iter().find(is_it).map(|it| it.name.clone()),
        );
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_known_by_the_cgroup_of_either_driver() {
        let pod = |json| Pod::new(serde_json::from_str(json).unwrap(), &Choice::default());
        let usual = pod(r#"{"metadata": {"uid": "a-1"}}"#);
        let fixed = pod(
            r#"{"metadata": {"uid": "a-1", "annotations": {"kubernetes.io/config.mirror": "ff"}}}"#,
        );
        let cgroups = [
            "0::/kubepods/burstable/poda-1/0123",
            "0::/../../kubepods-burstable-poda_1.slice/cri-containerd-0123.scope",
            "0::/kubepods/poda-12/0123",
            "0::/kubepods/podff/0123",
        ];
        assert_eq!(cgroups.map(|it| usual.holds(it)), [true, true, false, false]);
        assert_eq!(cgroups.map(|it| fixed.holds(it)), [false, false, false, true]);
    }
}
