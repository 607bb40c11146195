//! Which pod each server is in, and whether that pod is chosen.

use std::{collections::BTreeMap, sync::Arc};

use super::{Server, procfs::Process};
use crate::{
    capture::{event::Pid, host},
    kubernetes::{Choice, Pods},
    span::Attributes,
};

pub struct Placement {
    node: String,
    pods: Pods,
    takes_all: bool,
    /// Each with the attributes that it has without its pod.
    servers: BTreeMap<Pid, (Arc<Server>, Attributes)>,
}

impl Placement {
    /// Nothing unless a node is named.
    pub fn start(choice: &Choice) -> Result<Option<Self>, String> {
        let Some(node) = choice.node.clone() else { return Ok(None) };
        host::set_name(&node);
        let pods = Pods::watch(&node, choice.clone())?;
        Ok(Some(Self { node, pods, takes_all: choice.takes_all(), servers: BTreeMap::new() }))
    }

    pub fn allows(&self, pid: Pid) -> bool {
        self.takes_all
            || self.pods.read(&Process(pid).text("cgroup"), |pod| pod.is_chosen) == Some(true)
    }

    pub fn add(&mut self, server: Arc<Server>) {
        let mut own = Attributes::clone(&server.resource.get());
        own.set("k8s.node.name", self.node.clone());
        server.resource.set(own.clone());
        self.describe(&server, &own);
        self.servers.insert(server.pid, (server, own));
    }

    pub fn forget(&mut self, pid: Pid) {
        self.servers.remove(&pid);
    }

    /// Returns whether its pod is chosen. A server that outlives its pod stays as it was.
    fn describe(&self, server: &Server, own: &Attributes) -> Option<bool> {
        self.pods.read(&Process(server.pid).text("cgroup"), |pod| {
            let of_pod = pod.attributes(own.text("container.id"));
            server.resource.set(Attributes([&own.0[..], &of_pod.0].concat()));
            pod.is_chosen
        })
    }

    /// If any pod has changed, brings the servers up to date, and gives those that are no longer chosen.
    pub fn follow_changes(&mut self) -> Option<Vec<Pid>> {
        self.pods.has_changed().then_some(())?;
        let dropped =
            self.servers.values().filter(|(server, own)| self.describe(server, own) == Some(false));
        let dropped: Vec<_> = dropped.map(|(server, _)| server.pid).collect();
        dropped.iter().for_each(|pid| self.forget(*pid));
        Some(dropped)
    }
}
