//! Who has used a disk, as the kernel program counts it.

use std::collections::{BTreeMap, BTreeSet};

use borehole_common::maps::Usage;

use super::Pid;
use crate::time::KernelTime;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum UserKind {
    Traced,
    Other,
    Kernel,
}

impl UserKind {
    pub fn name(self) -> &'static str {
        ["traced", "other", "kernel"][self as usize]
    }
}

/// The block requests that were queued on one disk in about a second.
pub struct DriveLoad {
    pub disk: String,
    pub times: [KernelTime; 2],
    /// The traced servers that have used it.
    pub servers: BTreeSet<Pid>,
    pub users: BTreeMap<(UserKind, String), Usage>,
}
