//! Ozone's programs, and where they come from.

use anyhow::Result;

use crate::servers::java;

const VERSION: &str = "2.2.0";

/// Datanodes and managers are numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Scm,
    Datanode(u16),
    Manager(u16),
    Gateway,
    Recon,
    Freon,
    Shell,
    S3Shell,
}

impl Role {
    fn artifact_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Scm => ("hdds-server-scm", "hdds.scm.server.StorageContainerManagerStarter"),
            Self::Datanode(_) => ("ozone-datanode", "ozone.HddsDatanodeService"),
            Self::Manager(_) => ("ozone-manager", "ozone.om.OzoneManagerStarter"),
            Self::Gateway => ("ozone-s3gateway", "ozone.s3.Gateway"),
            Self::Recon => ("ozone-recon", "ozone.recon.ReconServer"),
            Self::Freon => ("ozone-freon", "ozone.freon.Freon"),
            Self::Shell => ("ozone-cli-shell", "ozone.shell.OzoneShell"),
            Self::S3Shell => ("ozone-cli-shell", "ozone.shell.s3.S3Shell"),
        }
    }

    pub fn main_class(self) -> String {
        format!("org.apache.hadoop.{}", self.artifact_and_class().1)
    }

    pub fn class_path(self) -> Result<String> {
        let named = |artifact| format!("org.apache.ozone:{artifact}:{VERSION}");
        java::class_path(&named(self.artifact_and_class().0), Some(&named("ozone-main")))
    }

    /// Such as `datanode2`.
    pub fn name(self) -> String {
        format!("{self:?}").replace(['(', ')'], "").to_lowercase()
    }
}
