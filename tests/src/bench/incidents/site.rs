//! A single MinIO whose drives each have a file system of their own.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;

use super::run::{Deployment, Run, Shape};
use crate::{
    faults::slow_drive::SlowDrive,
    hosts::memory_dir::MemoryDir,
    process::output,
    servers::minio::{Minio, Options},
};

/// The fields drop in order: the server lets go of the disks before they are unmounted.
pub struct Site {
    pub minio: Minio,
    /// It is empty if the drives are in memory.
    pub disks: Vec<SlowDrive>,
    options: Options,
    dir: MemoryDir,
}

impl Site {
    pub fn in_memory() -> Result<Self> {
        Self::in_memory_with(Options::default())
    }

    pub fn in_memory_with(options: Options) -> Result<Self> {
        let dir = MemoryDir::mount()?;
        for drive in (1..=4).map(|number| dir.path().join(format!("d{number}"))) {
            fs::create_dir(&drive)?;
            output(
                Command::new("mount").args(["-t", "tmpfs", "-o", "size=2g", "none"]).arg(drive),
            )?;
        }
        Self::start(dir, Vec::new(), options)
    }

    /// With 1 or 4 drives, each on XFS and a device that is quick until it is told otherwise.
    pub fn on_disks(count: usize) -> Result<Self> {
        Self::on_disks_with(count, Options::default())
    }

    pub fn on_disks_with(count: usize, options: Options) -> Result<Self> {
        let dir = MemoryDir::mount()?;
        let mount = |number| SlowDrive::mount_uncached(&dir.path().join(format!("d{number}")));
        let disks = (1..=count).map(mount).collect::<Result<_>>()?;
        let drive_names = if count == 1 { "d1" } else { options.drive_names };
        Self::start(dir, disks, Options { drive_names, ..options })
    }

    fn start(dir: MemoryDir, disks: Vec<SlowDrive>, options: Options) -> Result<Self> {
        let options = Options { drives: Some(dir.path().into()), ..options };
        Ok(Self { minio: Minio::start_with(&options)?, disks, options, dir })
    }

    /// Starts the server again, with nothing of its disks in the kernel's caches.
    pub fn restart_cold(self) -> Result<Self> {
        let Self { minio, disks, options, dir } = self;
        drop(minio);
        disks.iter().try_for_each(SlowDrive::remount)?;
        Self::start(dir, disks, options)
    }

    pub fn set_disks(&self, seek_ms: u64, megabytes_a_second: u64) {
        self.disks.iter().for_each(|disk| disk.set_disk(seek_ms, megabytes_a_second));
    }

    /// From 0.
    pub fn drive(&self, index: usize) -> PathBuf {
        self.dir.path().join(format!("d{}", index + 1))
    }

    /// One of four drives: its index, and its directory.
    pub fn draw_drive(&self, run: &mut Run) -> (usize, String) {
        let index = run.draw("drive", 1..=4) as usize - 1;
        (index, self.drive(index).to_string_lossy().into())
    }
}

impl Deployment for Minio {
    fn addresses(&self) -> Vec<String> {
        vec![self.address.clone()]
    }

    fn recorders(&self, _: Shape) -> Vec<(Vec<String>, String)> {
        vec![(Vec::new(), format!("--pid {}", self.pid()))]
    }
}

impl Deployment for Site {
    fn addresses(&self) -> Vec<String> {
        self.minio.addresses()
    }

    fn recorders(&self, _: Shape) -> Vec<(Vec<String>, String)> {
        let devices: Vec<_> = self.disks.iter().map(|disk| &*disk.device).collect();
        let users = if devices.is_empty() { "off".into() } else { devices.join(",") };
        vec![(Vec::new(), format!("--pid {} --drive-users {users}", self.minio.pid()))]
    }
}

/// Runs a command whose words are separated by spaces.
pub fn shell(line: &str) -> Result<()> {
    let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
    output(Command::new(program).args(arguments.split(' '))).map(drop)
}

pub fn with_environment(pairs: &[(&'static str, &str)]) -> Options {
    let environment = pairs.iter().map(|(name, value)| (*name, value.to_string())).collect();
    Options { environment, ..Options::default() }
}
