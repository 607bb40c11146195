//! A cgroup of its own for one process, for one controller, in version 1 or 2.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

pub struct Cgroup {
    dir: PathBuf,
    /// The cgroup that the process goes back to.
    home: PathBuf,
    pid: u32,
    is_version_1: bool,
}

impl Cgroup {
    /// `controller` is its name in version 1.
    pub fn enter(pid: u32, controller: &str) -> Result<Self> {
        let (groups, root) =
            (fs::read_to_string(format!("/proc/{pid}/cgroup"))?, Path::new("/sys/fs/cgroup"));
        let own = |wanted: &str| {
            groups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|it| it == wanted).then_some(path)
            })
        };
        let (home, parent) = match own(controller) {
            Some(path) => (root.join(controller).join(path), root.join(controller).join(path)),
            // In the second version, only the root can have both processes and limited children.
            None => (root.join(own("").context("it is in no cgroup")?), root.into()),
        };
        let dir = parent.join(format!("borehole-test-{pid}"));
        let made = Self { dir, home, pid, is_version_1: own(controller).is_some() };
        fs::create_dir(&made.dir)?;
        fs::write(made.dir.join("cgroup.procs"), pid.to_string())?;
        Ok(made)
    }

    /// Takes a file and its value for version 1, and the same for version 2.
    pub fn set(&self, old: [&str; 2], new: [&str; 2]) -> Result<()> {
        let [file, value] = if self.is_version_1 { old } else { new };
        fs::write(self.dir.join(file), value).with_context(|| format!("cannot set {file}"))
    }

    /// The first of these counters that a file has, with its place among them.
    pub fn counter(&self, file: &str, names: [&str; 2]) -> Result<(usize, u64)> {
        let text = fs::read_to_string(self.dir.join(file))?;
        let found = text.lines().find_map(|line| {
            let (name, value) = line.split_once(' ')?;
            Some((names.iter().position(|it| *it == name)?, value.parse().ok()?))
        });
        found.with_context(|| format!("{file} has none of {names:?}"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.home.join("cgroup.procs"), self.pid.to_string());
        let _ = fs::remove_dir(&self.dir);
    }
}
