//! Which processes the user asked for. A process is selected when any selector matches it.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
};

use borehole_model::{event::Pid, profile};

use super::procfs::Process;

const CGROUP_ROOTS: [&str; 3] =
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd"];

#[derive(Clone, Debug, Default)]
pub struct Selectors {
    pub pids: Vec<Pid>,
    pub executables: Vec<PathBuf>,
    pub ports: Vec<u16>,
    pub cgroups: Vec<PathBuf>,
}

impl Selectors {
    /// Whether it can pick a process whose pid was not given.
    pub fn searches(&self) -> bool {
        self.is_empty() || !self.only_pids()
    }

    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && self.only_pids()
    }

    /// Whether no process that starts later can match, given that there are pids.
    pub fn only_pids(&self) -> bool {
        self.executables.is_empty() && self.ports.is_empty() && self.cgroups.is_empty()
    }

    /// Those of `candidates` that match by program or port. Without selectors, those whose
    /// command line makes it worth reading their executable.
    pub fn matching(&self, candidates: &BTreeSet<Pid>) -> BTreeSet<Pid> {
        let mut listeners = HashMap::new();
        let mut matches = |process| match self.is_empty() {
            true => may_be_recognised(process),
            false => self.runs_executable(process) || self.listens(process, &mut listeners),
        };
        candidates.iter().copied().filter(|pid| matches(Process(*pid))).collect()
    }

    fn runs_executable(&self, process: Process) -> bool {
        self.executables.iter().any(|wanted| {
            let Some(running) = process.executable() else { return false };
            if wanted.components().count() > 1 {
                return running == *wanted
                    || fs::canonicalize(wanted).is_ok_and(|real| real == running);
            }
            // The name that it was started by may be a link to the file that runs.
            let started_as = process.arguments().into_iter().next().map(PathBuf::from);
            [Some(running), started_as].iter().flatten().any(|path| path.ends_with(wanted))
        })
    }

    fn listens(&self, process: Process, by_namespace: &mut HashMap<PathBuf, Vec<u64>>) -> bool {
        let Some(namespace) =
            (!self.ports.is_empty()).then(|| process.network_namespace()).flatten()
        else {
            return false;
        };
        let sockets = by_namespace.entry(namespace).or_insert_with(|| {
            let wanted =
                process.listeners().into_iter().filter(|(port, _)| self.ports.contains(port));
            wanted.map(|(_, inode)| inode).collect()
        });
        !sockets.is_empty() && process.socket_inodes().any(|inode| sockets.contains(&inode))
    }

    pub fn cgroup_members(&self) -> BTreeSet<Pid> {
        let mut dirs: Vec<_> =
            self.cgroups.iter().filter_map(|cgroup| cgroup_dir(cgroup)).collect();
        let mut members = BTreeSet::new();
        while let Some(dir) = dirs.pop() {
            let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            members.extend(listed.lines().filter_map(|line| line.parse::<Pid>().ok()));
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            dirs.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        members
    }
}

fn may_be_recognised(process: Process) -> bool {
    let arguments = process.arguments();
    profile::all().iter().any(|profile| profile.may_be(&arguments))
}

/// Takes a cgroup's directory, or its path as `/proc/PID/cgroup` shows it.
pub fn cgroup_dir(cgroup: &Path) -> Option<PathBuf> {
    let relative = cgroup.strip_prefix("/").unwrap_or(cgroup);
    let below_roots = CGROUP_ROOTS.iter().map(|root| Path::new(root).join(relative));
    std::iter::once(cgroup.to_owned())
        .chain(below_roots)
        .find(|dir| dir.join("cgroup.procs").exists())
}
