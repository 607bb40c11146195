//! Which servers the user has asked for.

use anyhow::{Error, Result};
use borehole_probe::discover::{Discovery, Selectors, cgroup_dir};

use crate::kubernetes::{Choice, Placement};

#[derive(Clone)]
pub struct ServerChoice {
    pub selectors: Selectors,
    pub pods: Choice,
}

impl ServerChoice {
    /// `domains` are those of `--s3-domain`.
    pub fn discovery(&self, domains: Vec<String>) -> Result<Discovery> {
        let mut discovery = Discovery::new(self.selectors.clone(), domains)?;
        if let Some(placement) = Placement::start(&self.pods).map_err(Error::msg)? {
            discovery.limit_to(Box::new(placement));
        }
        Ok(discovery)
    }

    /// What to tell the user when no server matches.
    pub fn nothing_found(&self) -> String {
        let selectors = &self.selectors;
        match selectors.cgroups.iter().find(|cgroup| cgroup_dir(cgroup).is_none()) {
        Some(cgroup) => format!("no server found: there is no cgroup {cgroup:?} (give its directory, or its path in /proc/PID/cgroup)"),
        None if !self.pods.takes_all() => "no server found in the chosen pods (check the --pod flags, and that borehole shares the host's PID namespace)".into(),
        None if selectors.is_empty() => "no server found (start MinIO or Ozone, or select another with --pid, --exe, --port or --cgroup)".into(),
        None => "no server found that matches the selectors (check them, and that borehole shares the host's PID namespace)".into(),
    }
    }
}
