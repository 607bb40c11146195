//! What this host has to offer before anything can be traced.

use std::{fs, os::unix::fs::MetadataExt, sync::OnceLock};

use rustix::thread::{CapabilitySet, capabilities};

use crate::error::{BTF_PATH, CaptureError};

const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn check_privileges() -> Result<(), CaptureError> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let needed = [
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_PERFMON", CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN),
        ("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE),
    ];
    let missing = needed.iter().filter(|(_, any_of)| !held.intersects(*any_of));
    match missing.map(|(name, _)| *name).collect::<Vec<_>>() {
        missing if missing.is_empty() => Ok(()),
        missing => Err(CaptureError::Privilege(missing.join(", "))),
    }
}

pub fn read_btf() -> Result<Vec<u8>, CaptureError> {
    fs::read(BTF_PATH).map_err(CaptureError::NoBtf)
}

/// The inode of our PID namespace, or 0 for the initial one.
pub fn pid_namespace() -> Result<u32, CaptureError> {
    let own_pid = std::process::id().to_string();
    if !fs::read_link("/proc/self").is_ok_and(|seen| seen.as_os_str() == own_pid.as_str()) {
        return Err(CaptureError::ForeignProc);
    }
    Ok(match fs::metadata("/proc/self/ns/pid").map(|namespace| namespace.ino()) {
        Ok(INITIAL_PID_NAMESPACE) | Err(_) => 0,
        Ok(inode) => inode as u32,
    })
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

static NODE: OnceLock<String> = OnceLock::new();

/// In a pod, the kernel gives the pod's name instead of the host's.
pub fn set_name(node: &str) {
    NODE.get_or_init(|| node.into());
}

pub fn name() -> String {
    let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    NODE.get().cloned().unwrap_or_else(own)
}
