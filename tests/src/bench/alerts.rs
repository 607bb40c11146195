//! A MinIO of four nodes under load, whose agents page through a real Alertmanager, a real Prometheus and a webhook.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    backends::{alertmanager::Alertmanager, prometheus::Prometheus, webhook::Webhook},
    clients::workload::{Clients, Workload},
    fleet::Fleet,
    hosts::network::SWITCH,
    process::{Signal, wait_for},
    servers::minio_cluster::{MinioCluster, NODES, Options},
    tools,
};

/// The node that has the faults, from 0.
pub const SICK_NODE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    SlowDrive,
    HungDrive,
    StoppedNode,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::SlowDrive, Self::HungDrive, Self::StoppedNode];
}

/// The fields drop in order.
pub struct Site {
    _clients: Vec<Clients>,
    pub prometheus: Prometheus,
    pub fleet: Fleet,
    alertmanager: Alertmanager,
    webhook: Webhook,
    pub cluster: MinioCluster,
}

/// From a fault's start to its alert, and from the repair to the alert's end.
pub struct Delays {
    pub labels: String,
    pub to_fire: Duration,
    pub to_resolve: Duration,
}

/// Small reads and writes, some larger ones, listings, and probes for keys that are not there.
fn mixed_load() -> [Workload; 6] {
    let listing = Workload {
        target: "/photos?list-type=2&prefix=small%2F".into(),
        ..Workload::new("GET", "", 0)
    };
    [
        Workload::new("GET", "small/", 20_000).at(4, 15),
        Workload::new("GET", "large/", 2 << 20).at(1, 1).from(1, "backup/2.0"),
        Workload::new("PUT", "new/", 8000).at(4, 10),
        Workload {
            keys: 20,
            ..Workload::new("PUT", "parts/", 1 << 20).at(1, 1).from(1, "backup/2.0")
        },
        Workload::new("HEAD", "absent/", 0).at(1, 2),
        listing.at(1, 1),
    ]
}

impl Site {
    /// Gives the calling thread a network of its own.
    pub fn start() -> Result<Self> {
        tools::prometheus()?;
        let cluster =
            MinioCluster::start(Options { slow_drive: Some(SICK_NODE), ..Options::default() })?;
        let (alertmanager, webhook) = (Alertmanager::start(SWITCH)?, Webhook::start(SWITCH)?);
        let addresses: Vec<_> =
            (0..NODES.len()).map(|node| cluster.url(node).replace("http://", "")).collect();
        let load = mixed_load();
        load[..2].iter().try_for_each(|downloads| downloads.store(&addresses[0]))?;
        let flags = format!(
            "--metrics-listen :9464 --alertmanager http://{} --webhook {} --alert-label via=agent",
            alertmanager.address, webhook.url
        );
        let fleet = Fleet::start(&cluster.network, &cluster.members(), &flags)?;
        let ports: Vec<_> =
            cluster.network.nodes.iter().map(|node| format!("{}:9464", node.address)).collect();
        let prometheus = Prometheus::start(&ports, &[&alertmanager.address])?;
        let mut random = fastrand::Rng::with_seed(1);
        let clients = load.iter().map(|workload| workload.start(&addresses, &mut random)).collect();
        Ok(Self { _clients: clients, prometheus, fleet, alertmanager, webhook, cluster })
    }

    pub fn set(&self, fault: Fault, is_on: bool) -> Result<()> {
        let drive = self.cluster.slow_drive.as_ref().context("there is no slow drive")?;
        match (fault, is_on) {
            (Fault::StoppedNode, _) => {
                return self.cluster.servers[SICK_NODE].signal(if is_on {
                    Signal::STOP
                } else {
                    Signal::CONT
                });
            }
            (_, false) => drive.set_delay(0),
            (Fault::SlowDrive, true) => drive.set_delay(25),
            (Fault::HungDrive, true) => drive.set_delay(600_000),
        }
        Ok(())
    }

    /// Each firing alert's way, name, cause, subject and severity.
    pub fn alerts(&self) -> Result<BTreeSet<String>> {
        let line = |alert: &Value| {
            let label = |name| alert["labels"][name].as_str().unwrap_or("prometheus");
            ["via", "alertname", "cause", "subject", "severity"].map(label).join(" ")
        };
        Ok(self.alertmanager.alerts()?.iter().map(line).collect())
    }

    /// What the agents have logged of their findings.
    pub fn log(&self) -> String {
        let log = self.fleet.0[0].agent.0.stderr();
        log.lines().filter(|line| line.contains("finding")).collect::<Vec<_>>().join("\n")
    }

    pub fn webhook_messages(&self) -> usize {
        self.webhook.bodies().len()
    }

    /// Fails unless each way tells of one fault, names it, and tells of its end. `meanwhile` runs while it fires.
    pub fn page(&self, fault: Fault, meanwhile: impl FnOnce() -> Result<()>) -> Result<Delays> {
        let (mut seen, earlier_messages) = (BTreeSet::new(), self.webhook_messages());
        let mut wait_until = |what, count| {
            let since = Instant::now();
            let waited = wait_for(what, || {
                std::thread::sleep(Duration::from_millis(200));
                let alerts = self.alerts()?;
                seen.extend(alerts.clone());
                Ok((if count == 0 { alerts.is_empty() } else { alerts.len() >= count })
                    .then_some(()))
            });
            waited.map(|()| since.elapsed()).with_context(|| self.log())
        };
        self.set(fault, true)?;
        let fired = wait_until("the alerts", 2).and_then(|delay| meanwhile().map(|()| delay));
        self.set(fault, false)?;
        let (to_fire, to_resolve) = (fired?, wait_until("the alerts' end", 0)?);

        let drive = format!("{}:{}", NODES[SICK_NODE], self.cluster.drive(SICK_NODE).display());
        let (cause, subject) = match fault {
            Fault::SlowDrive => ("slow-drive", &*drive),
            Fault::HungDrive => ("hang", &*drive),
            Fault::StoppedNode => ("server-stall", NODES[SICK_NODE]),
        };
        let names_it = |(alert, way): (&String, &str)| {
            alert.starts_with(&format!("{way} BoreholeFinding {cause} {subject} "))
        };
        let is_right = seen.len() == 2 && seen.iter().zip(["agent", "prometheus"]).all(names_it);
        ensure!(is_right, "{fault:?} has raised {seen:#?}\n{}", self.log());
        let messages = wait_for("every agent's messages", || {
            let messages = self.webhook.bodies().split_off(earlier_messages);
            Ok((messages.iter().filter(|it| it["status"] == "resolved").count() >= NODES.len())
                .then_some(messages))
        })?;
        let key = format!("{cause}/{subject}");
        let is_right =
            messages.len() == 2 * NODES.len() && messages.iter().all(|it| it["key"] == key);
        ensure!(is_right, "the webhook has got {messages:#?}");
        Ok(Delays { labels: seen.pop_first().unwrap_or_default(), to_fire, to_resolve })
    }
}
