//! Keeps the history off the servers' drives, where it would add to their load and fail with them.

use std::{collections::BTreeSet, os::unix::fs::MetadataExt, path::Path};

use borehole_probe::discover::{all_mounts, device_name};
use rustix::fs::{major, minor};

/// Why the history may not be in this directory. It may share a file system with the servers only
/// if the host has no other.
pub fn objection(dir: &Path, server_devices: &BTreeSet<String>) -> Option<String> {
    let device = dir.metadata().ok()?.dev();
    let own = device_name(&format!("{}:{}", major(device), minor(device)))?;
    server_devices.contains(&own).then_some(())?;
    let is_spare = |name: String| !name.starts_with("loop") && !server_devices.contains(&name);
    let other = all_mounts(std::process::id()).into_iter().find(|mount| {
        let is_for_booting =
            ["/boot", "/efi"].iter().any(|it| Path::new(&mount.point).starts_with(it));
        !mount.is_read_only && !is_for_booting && device_name(&mount.device).is_some_and(is_spare)
    })?;
    Some(format!(
        "{dir:?} is on {own}, where a traced server stores its data; give --history-dir a directory on another file system, such as that of {:?}",
        other.point
    ))
}
