//! Which pod each server is in, and whether that pod is chosen.

use std::{collections::BTreeMap, fs, sync::Arc};

use borehole_model::{event::Pid, server::Server, span::Resource};
use borehole_probe::{discover::PodFilter, host};

use super::{Choice, Pods};

pub struct Placement {
    node: String,
    pods: Pods,
    takes_all: bool,
    /// Each server, with the attributes that it has without its pod.
    servers: BTreeMap<Pid, (Arc<Server>, Resource)>,
}

fn cgroups_of(pid: Pid) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default()
}

impl Placement {
    /// Returns nothing unless a node is named.
    pub fn start(choice: &Choice) -> Result<Option<Self>, String> {
        let Some(node) = choice.node.clone() else { return Ok(None) };
        host::set_name(&node);
        let pods = Pods::watch(&node, choice.clone())?;
        Ok(Some(Self { node, pods, takes_all: choice.takes_all(), servers: BTreeMap::new() }))
    }

    /// Returns whether its pod is chosen. A server that outlives its pod stays as it was.
    fn describe(&self, server: &Server, own: &Resource) -> Option<bool> {
        self.pods.read(&cgroups_of(server.pid), |pod| {
            let of_pod = pod.attributes(own.text("container.id"));
            server.resource.set(borehole_model::span::Attributes([&own.0[..], &of_pod.0].concat()));
            pod.is_chosen
        })
    }
}

impl PodFilter for Placement {
    fn allows(&self, pid: Pid) -> bool {
        self.takes_all || self.pods.read(&cgroups_of(pid), |pod| pod.is_chosen) == Some(true)
    }

    fn add(&mut self, server: Arc<Server>) {
        let mut own = Resource::clone(&server.resource.get());
        own.set("k8s.node.name", self.node.clone());
        server.resource.set(own.clone());
        self.describe(&server, &own);
        self.servers.insert(server.pid, (server, own));
    }

    fn forget(&mut self, pid: Pid) {
        self.servers.remove(&pid);
    }

    fn follow_changes(&mut self) -> Option<Vec<Pid>> {
        self.pods.has_changed().then_some(())?;
        let dropped =
            self.servers.values().filter(|(server, own)| self.describe(server, own) == Some(false));
        let dropped: Vec<_> = dropped.map(|(server, _)| server.pid).collect();
        dropped.iter().for_each(|pid| self.forget(*pid));
        Some(dropped)
    }
}
