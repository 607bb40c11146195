//! The shape of a cluster, and the settings that it takes on one small machine.

use std::path::Path;

use super::Role;
use crate::servers::kerberos;

/// The address of a secure cluster, whose certificates leave out 127.0.0.1.
pub const SECURE_ADDRESS: &str = "10.9.0.1";
/// The name by which clients know a group of managers.
pub const SERVICE: &str = "managers";

#[derive(Clone, Default)]
pub struct Layout {
    pub datanodes: u16,
    pub managers: u16,
    /// With Kerberos, tokens and TLS on gRPC. It is the value of `hadoop.rpc.protection`.
    pub protection: Option<&'static str>,
    /// More `name=value` words.
    pub settings: String,
}

pub fn web_port(datanode: u16) -> u16 {
    20_000 + 10 * datanode + 9
}

impl Layout {
    pub fn plain(datanodes: u16, settings: &str) -> Self {
        Self { datanodes, managers: 1, protection: None, settings: settings.into() }
    }

    /// As secure as most clusters in production are.
    pub fn secure(datanodes: u16, managers: u16, settings: &str) -> Self {
        Self { managers, protection: Some("authentication"), ..Self::plain(datanodes, settings) }
    }

    fn address(&self) -> &'static str {
        if self.protection.is_some() { SECURE_ADDRESS } else { "127.0.0.1" }
    }

    /// Those of `core-site.xml`.
    pub(super) fn hadoop_settings(&self) -> String {
        let security = self.protection.map(|protection| {
            format!(
                "hadoop.security.authentication=kerberos hadoop.rpc.protection={protection}
                hadoop.security.auth_to_local=RULE:[2:$1]"
            )
        });
        format!("{} {}", security.unwrap_or_default(), self.settings)
    }

    /// Those of one role's `ozone-site.xml`. `dir` has the roles' homes, and any Kerberos realm.
    pub(super) fn ozone_settings(&self, dir: &Path, role: Role) -> String {
        let (home, address, copies) =
            (dir.join(role.name()), self.address(), self.datanodes.min(3));
        let common = format!(
            "ozone.scm.names={address} ozone.scm.client.address={address}
            ozone.scm.block.client.address={address} ozone.metadata.dirs={0}/meta ozone.http.basedir={0}/http
            ozone.scm.datanode.id.dir={0}/meta hdds.datanode.dir={0}/data ozone.recon.db.dir={0}/meta
            ozone.server.default.replication={copies} ozone.server.default.replication.type=RATIS
            hdds.scm.safemode.min.datanode={1} ozone.scm.block.size=16MB ozone.scm.container.size=256MB
            ozone.scm.pipeline.owner.container.count=1 hdds.datanode.volume.min.free.space=100MB
            hdds.datanode.volume.min.free.space.percent=0 ozone.scm.datanode.ratis.volume.free-space.min=10MB
            ozone.scm.pipeline.creation.interval=3s hdds.heartbeat.interval=2s
            hdds.scm.wait.time.after.safemode.exit=1s ozone.om.handler.count.key=16 ozone.scm.handler.count.key=16",
            home.display(),
            self.datanodes,
        );
        // A client's own choice would override that of an erasure-coded bucket.
        let of_clients =
            if copies < 3 { format!("ozone.replication={copies}") } else { String::new() };
        let parts = [self.managers(role), datanode_ports(role), self.security(dir)];
        format!("{common} {of_clients} {} {}", parts.join(" "), self.hadoop_settings())
    }

    fn managers(&self, role: Role) -> String {
        let address = self.address();
        if self.managers == 1 {
            return format!("ozone.om.address={address}");
        }
        let ids: Vec<_> = (1..=self.managers).map(|number| format!("om{number}")).collect();
        let mut settings = format!(
            "ozone.om.service.ids={SERVICE} ozone.om.nodes.{SERVICE}={} ozone.om.s3.grpc.server_enabled=false",
            ids.join(",")
        );
        for (port, id) in (21_000..).step_by(10).zip(ids) {
            let [ratis, web] = [port + 1, port + 2];
            settings += &format!(
                " ozone.om.address.{SERVICE}.{id}={address}:{port} ozone.om.ratis.port.{SERVICE}.{id}={ratis}
                ozone.om.http-address.{SERVICE}.{id}={address}:{web}"
            );
        }
        if let Role::Manager(number) = role {
            settings += &format!(" ozone.om.node.id=om{number}");
        }
        settings
    }

    fn security(&self, dir: &Path) -> String {
        if self.protection.is_none() {
            return String::new();
        }
        let (principal, dir) = (kerberos::PRINCIPAL, dir.display());
        let logins = ["hdds.scm", "hdds.datanode", "ozone.om", "ozone.s3g"].map(|role| {
            format!(
                "{role}.kerberos.principal={principal} {role}.kerberos.keytab.file={dir}/keytab"
            )
        });
        format!(
            "ozone.security.enabled=true hdds.grpc.tls.enabled=true hdds.block.token.enabled=true
            hdds.container.token.enabled=true hdds.datanode.hostname={SECURE_ADDRESS} {}",
            logins.join(" ")
        )
    }
}

fn datanode_ports(role: Role) -> String {
    const PORTS: [&str; 7] = [
        "container.ipc",
        "container.ratis.ipc",
        "container.ratis.admin",
        "container.ratis.server",
        "container.ratis.datastream",
        "datanode.replication",
        "datanode.client",
    ];
    let Role::Datanode(number) = role else { return String::new() };
    let ports = (20_000 + 10 * number..).zip(PORTS);
    let ports: String = ports.map(|(port, name)| format!("hdds.{name}.port={port} ")).collect();
    format!("{ports}hdds.datanode.http-address=127.0.0.1:{}", web_port(number))
}
