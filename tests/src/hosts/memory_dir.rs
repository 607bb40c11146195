//! A temporary directory in memory. The machine's own disk can stall for half a second at any time,
//! so a drive that has to be healthy cannot be on it.

use std::{path::Path, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::process::output;

pub struct MemoryDir(TempDir);

impl MemoryDir {
    pub fn mount() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        output(Command::new("mount").args(["-t", "tmpfs", "none"]).arg(dir.path()))?;
        Ok(Self(dir))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for MemoryDir {
    fn drop(&mut self) {
        let _ = output(Command::new("umount").arg("--lazy").arg(self.path()));
    }
}
