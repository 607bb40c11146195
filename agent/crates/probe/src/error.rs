//! Why capture cannot start, each on one line with its fix.

use std::{error::Error, io};

use aya::programs::ProgramError;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("missing privilege ({0}); run borehole as root, for instance with sudo")]
    Privilege(String),
    #[error(
        "the kernel denied permission to {0}; run as root outside any user namespace, in a \
         privileged container if in one, and check seccomp and kernel lockdown"
    )]
    Denied(String),
    #[error(
        "cannot read the kernel's BTF at {BTF_PATH} ({0}); use Linux 5.15 or later built with \
         CONFIG_DEBUG_INFO_BTF=y, and mount /sys"
    )]
    NoBtf(io::Error),
    #[error("this kernel is too old or lacks a feature: {0}; use Linux 5.15 or later")]
    OldKernel(String),
    #[error(
        "/proc shows another PID namespace than borehole's; mount a fresh one (unshare \
         --mount-proc), or share the host's PID namespace"
    )]
    ForeignProc,
    #[error("at most {0} processes can be traced; narrow the selectors")]
    TooManyProcesses(u32),
    #[error("its executable or a library has just been overwritten; try again")]
    CodeChanged,
    #[error(
        "a process hangs with its memory locked, perhaps on a dead mount, and changing a uprobe now \
         could stop every fork() on the host; borehole goes on by itself when that process does"
    )]
    WouldBlockForks,
}

impl CaptureError {
    /// Sorts a failure of `action` by its root cause. Details go to the debug log only.
    pub(crate) fn from_kernel(action: &str, error: &(dyn Error + 'static)) -> Self {
        log::debug!("{action}: {}", borehole_model::text::with_causes(error));
        if let Some(ProgramError::LoadError { verifier_log, .. }) = error.downcast_ref()
            && !verifier_log.to_string().is_empty()
        {
            let hint = "BOREHOLE_LOG=debug shows why";
            return Self::OldKernel(format!("its verifier refused to {action} ({hint})"));
        }
        let root =
            std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
        match root.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => Self::Denied(action.to_owned()),
            _ => {
                let cause = root.to_string();
                Self::OldKernel(format!("cannot {action} ({})", cause.lines().next().unwrap_or("")))
            }
        }
    }
}
