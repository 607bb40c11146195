//! One Ozone with all that production has: Kerberos, TLS, three managers and erasure coding.

use anyhow::{Context, Result};

use crate::{
    faults::slow_drive::SlowDrive,
    hosts::memory_dir::MemoryDir,
    servers::ozone::{self, Layout, Ozone, Role},
};

/// The bucket whose keys are erasure-coded. Those of the usual bucket have three replicas.
pub const STRIPED: &str = "striped";
/// One pipeline, so that each datanode has one role in Ratis; few handlers; and quick repairs.
const SETTINGS: &str = "ozone.scm.datanode.pipeline.limit=1 ozone.scm.pipeline.creation.auto.factor.one=false
    ozone.om.handler.count.key=4 ozone.scm.ec.pipeline.minimum=1 ozone.scm.ec.pipeline.per.volume.factor=0.01
    ozone.scm.stale.node.interval=20s ozone.scm.dead.node.interval=40s hdds.scm.replication.thread.interval=3s
    hdds.scm.replication.under.replicated.interval=3s hdds.container.report.interval=5s
    ozone.fs.hsync.enabled=true ozone.hbase.enhancements.allowed=true ozone.client.hbase.enhancements.allowed=true
    fs.ofs.impl=org.apache.hadoop.fs.ozone.RootedOzoneFileSystem";

/// The fields drop in order: the servers let go of their drives before those are unmounted.
pub struct OzoneSite {
    pub ozone: Ozone,
    drives: Vec<(Role, SlowDrive)>,
    _dir: MemoryDir,
}

impl OzoneSite {
    /// Each datanode and each manager has a drive of its own.
    pub fn start() -> Result<Self> {
        ozone::prepare()?;
        let dir = MemoryDir::mount()?;
        let mount = |role: Role| Ok((role, SlowDrive::mount(&dir.path().join(role.name()))?));
        let roles = (1..=5).map(Role::Datanode).chain((1..=3).map(Role::Manager));
        let drives = roles.map(mount).collect::<Result<_>>()?;
        let ozone = Ozone::start(dir.path(), Layout::secure(5, 3, SETTINGS))?;
        ozone.await_bucket()?;
        let coding = "--layout OBJECT_STORE --type EC --replication rs-3-2-1024k";
        ozone.run(Role::Shell, &format!("bucket create {coding} /s3v/{STRIPED}"))?;
        ozone.s3.await_bucket(STRIPED)?;
        Ok(Self { ozone, drives, _dir: dir })
    }

    pub fn drive(&self, role: Role) -> Result<&SlowDrive> {
        let found = self.drives.iter().find(|(own, _)| *own == role);
        found.map(|(_, drive)| drive).with_context(|| format!("{role:?} has no drive"))
    }
}
