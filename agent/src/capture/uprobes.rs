//! The probes in each process's own code.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CString,
    fs::File,
    num::NonZeroU32,
    os::fd::{AsRawFd, OwnedFd},
    thread::JoinHandle,
};

use aya::{
    Ebpf,
    programs::{
        UProbe,
        uprobe::{UProbeAttachPoint, UProbeScope},
    },
};
use borehole_common::hooks;

use super::{CaptureError, event::Pid, multi, program_named};
use crate::binary::Sites;

const PROGRAMS: [&str; 5] =
    ["goroutine_started", "go_function", "tls_returned", "tls_entered", "runtime_changed"];
/// Each removal waits for a grace period. Side by side, they can share one.
const MOST_REMOVERS: usize = 32;

/// Dropping it removes its probes.
type Link = Box<dyn Send>;

fn program_for(hook: u32) -> &'static str {
    PROGRAMS[match hook {
        hooks::GOROUTINE_STARTED => 0,
        hooks::GO_TLS_READ..=hooks::OPENSSL_WROTE => 2,
        hooks::GO_TLS_WRITING | hooks::OPENSSL_ENTERED | hooks::OPENSSL_GIVEN_SOCKET => 3,
        hooks::GOROUTINE_CHANGED..=hooks::PAUSE_ENDED => 4,
        _ => 1,
    }]
}

pub struct Uprobes {
    /// The programs for links of many probes, if the kernel has those.
    multi: Option<HashMap<&'static str, OwnedFd>>,
    /// By process, and by the number that the caller gives the set.
    attached: BTreeMap<(Pid, usize), Vec<Link>>,
    removals: Vec<JoinHandle<()>>,
}

impl Uprobes {
    /// `object` must still have all its maps.
    pub fn load(
        bytes: &[u8],
        object: &mut Ebpf,
        has_multi_links: bool,
    ) -> Result<Self, CaptureError> {
        let multi = has_multi_links.then(|| multi::load(bytes, object, &PROGRAMS)).flatten();
        for name in PROGRAMS.into_iter().filter(|_| multi.is_none()) {
            let loaded = program_named::<UProbe>(object, name).load();
            loaded.map_err(|error| CaptureError::from_kernel(&format!("load {name}"), &error))?;
        }
        log::debug!("uprobes share links: {}", multi.is_some());
        Ok(Self { multi, attached: BTreeMap::new(), removals: Vec::new() })
    }

    /// Attaches all of a set or none of it, in the very file that was analysed.
    pub fn attach(
        &mut self,
        object: &mut Ebpf,
        (pid, number): (Pid, usize),
        file: &File,
        set: &Sites,
    ) -> Result<(), CaptureError> {
        let Some(process) =
            NonZeroU32::new(pid).filter(|_| !self.attached.contains_key(&(pid, number)))
        else {
            return Ok(());
        };
        let refused = |error: &(dyn std::error::Error + 'static)| {
            CaptureError::from_kernel("attach a uprobe", error)
        };
        let (path, mut links) = (format!("/proc/self/fd/{}", file.as_raw_fd()), Vec::<Link>::new());
        for name in PROGRAMS {
            let sites = set.sites.iter().filter(|site| program_for(site.hook) == name);
            let points: Vec<_> = sites
                .map(|site| (site.file_offset, u64::from(site.detail) << 32 | u64::from(site.hook)))
                .collect();
            if let Some(programs) = self.multi.as_ref().filter(|_| !points.is_empty()) {
                let link = multi::attach(
                    &programs[name],
                    &CString::new(&*path).unwrap_or_default(),
                    pid as i32,
                    &points,
                );
                links.push(Box::new(link.map_err(|error| refused(&error))?));
                continue;
            }
            for (offset, cookie) in points {
                let (probe, point) = (
                    program_named::<UProbe>(object, name),
                    UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) },
                );
                let link = probe
                    .attach(point, &path, UProbeScope::OneProcess(process))
                    .and_then(|link| probe.take_link(link));
                links.push(Box::new(link.map_err(|error| refused(&error))?));
            }
        }
        self.attached.insert((pid, number), links);
        Ok(())
    }

    /// Starts to remove the sets that `picks` picks, and does not wait for that.
    pub fn detach(&mut self, picks: impl Fn(Pid, usize) -> bool) {
        let sets = self.attached.extract_if(.., |(pid, number), _| picks(*pid, *number));
        let mut links: Vec<_> = sets.flat_map(|(_, links)| links).collect();
        self.removals.retain(|removal| !removal.is_finished());
        let each = links.len().div_ceil(MOST_REMOVERS);
        while !links.is_empty() {
            let share = links.split_off(links.len().saturating_sub(each));
            // If no thread can be had, the links are dropped here.
            self.removals.extend(
                std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(share)).ok(),
            );
        }
    }
}

impl Drop for Uprobes {
    fn drop(&mut self) {
        self.detach(|_, _| true);
        // Exit would remove the rest in turn. Single probes go in turn anyway, and must not delay the flush.
        self.removals
            .drain(..)
            .filter(|_| self.multi.is_some())
            .for_each(|removal| _ = removal.join());
    }
}
