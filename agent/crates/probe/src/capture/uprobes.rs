//! The probes in each process's own code.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::CString,
    fs::File,
    num::NonZeroU32,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Weak},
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
use borehole_model::event::Pid;

use super::{fork_guard::ForkGuard, program_named, uprobe_multi};
use crate::{
    binary::{FileIdentity, Sites},
    error::CaptureError,
};

/// The last one is of use only with the socket tracepoints.
const PROGRAMS: [&str; 11] = [
    "goroutine_started",
    "go_function",
    "tls_transferred",
    "tls_entered",
    "runtime_changed",
    "rocksdb_get",
    "tokio_spawned",
    "grpc_stream",
    "rustls_decrypt",
    "rustls_encrypt",
    "go_socket_used",
];
/// Each removal waits for a grace period. Side by side, they can share one.
const MAX_REMOVERS: usize = 32;

/// Dropping it removes its probes.
struct Link {
    _probes: Box<dyn Send>,
    /// What the file held when they went in. Fields drop in order, so this outlives them.
    build: Arc<FileIdentity>,
}

fn program_for(hook: u32) -> &'static str {
    PROGRAMS[match hook {
        hooks::GOROUTINE_STARTED => 0,
        hooks::GO_TLS_READ..=hooks::OPENSSL_WROTE | hooks::GO_TLS_WRITING => 2,
        hooks::OPENSSL_ENTERED | hooks::OPENSSL_GIVEN_SOCKET => 3,
        hooks::GOROUTINE_CHANGED..=hooks::PAUSE_ENDED => 4,
        hooks::ROCKSDB_GET => 5,
        hooks::TOKIO_SPAWNED => 6,
        hooks::GRPC_OPENED..=hooks::GRPC_RECEIVED => 7,
        hooks::RUSTLS_DECRYPTING | hooks::RUSTLS_DECRYPTED => 8,
        hooks::RUSTLS_ENCRYPTING => 9,
        hooks::GO_TLS_COPYING..=hooks::GO_SOCKET_CLOSING => 10,
        _ => 1,
    }]
}

pub struct Uprobes {
    /// The programs for links of many probes, if the kernel has those.
    uprobe_multi: Option<HashMap<&'static str, OwnedFd>>,
    /// By process, and by the number that the caller gives the set.
    attached: BTreeMap<(Pid, usize), Vec<Link>>,
    removals: Vec<JoinHandle<()>>,
    /// The build of each set that is attached, or still being removed.
    builds: Vec<Weak<FileIdentity>>,
    /// Absent if the kernel has refused it.
    guard: Option<Arc<ForkGuard>>,
}

impl Uprobes {
    /// `object` must still have all its maps.
    pub fn load(
        bytes: &[u8],
        object: &mut Ebpf,
        has_multi_links: bool,
        has_socket_tracepoints: bool,
        guard: Option<Arc<ForkGuard>>,
    ) -> Result<Self, CaptureError> {
        let names = &PROGRAMS[..PROGRAMS.len() - usize::from(!has_socket_tracepoints)];
        let uprobe_multi =
            has_multi_links.then(|| uprobe_multi::load(bytes, object, names)).flatten();
        for name in names.iter().filter(|_| uprobe_multi.is_none()) {
            let loaded = program_named::<UProbe>(object, name).load();
            loaded.map_err(|error| CaptureError::from_kernel(&format!("load {name}"), &error))?;
        }
        log::debug!("uprobes share links: {}", uprobe_multi.is_some());
        Ok(Self {
            uprobe_multi,
            attached: BTreeMap::new(),
            removals: Vec::new(),
            builds: Vec::new(),
            guard,
        })
    }

    /// Whether a set can be removed in about one of the kernel's grace periods.
    pub fn detaches_quickly(&self) -> bool {
        self.uprobe_multi.is_some()
    }

    /// The removals that are under way, for a caller that has to wait for them.
    pub fn take_removals(&mut self) -> Vec<JoinHandle<()>> {
        std::mem::take(&mut self.removals)
    }

    /// Fails if attaching the set with this key would now block the host.
    pub fn check_forks(&self, key: (Pid, usize)) -> Result<(), CaptureError> {
        let guard = self.guard.as_ref().filter(|_| !self.attached.contains_key(&key));
        guard.map_or(Ok(()), |guard| guard.check())
    }

    /// Returns the build that `file` holds, if it is safe to put `set` there now.
    fn check(&mut self, file: &File, set: &Sites) -> Result<Arc<FileIdentity>, CaptureError> {
        let build = FileIdentity::of(file).ok().filter(|_| set.matches(file));
        let build = Arc::new(build.ok_or(CaptureError::CodeChanged)?);
        // The kernel keeps one copy of a probed instruction for each inode and offset. While an
        // earlier build's probe is there, a new one at that offset would run the old instruction.
        self.builds.retain(|earlier| earlier.strong_count() > 0);
        if self.builds.iter().filter_map(Weak::upgrade).any(|earlier| build.overwrites(&earlier)) {
            let is_outdated = |links: &[Link]| links.iter().any(|it| build.overwrites(&it.build));
            let outdated = self.attached.iter().filter(|(_, links)| is_outdated(links));
            let outdated: Vec<_> = outdated.map(|(key, _)| *key).collect();
            self.detach(|pid, number| outdated.contains(&(pid, number)));
            return Err(CaptureError::CodeChanged);
        }
        self.builds.push(Arc::downgrade(&build));
        Ok(build)
    }

    /// Attaches all of a set or none of it. It refuses a file whose code has changed since the
    /// set was found in it.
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
        let build = self.check(file, set)?;
        let held = |probes: Box<dyn Send>| Link { _probes: probes, build: build.clone() };
        let refused = |error: &(dyn std::error::Error + 'static)| {
            CaptureError::from_kernel("attach a uprobe", error)
        };
        let (path, mut links) = (format!("/proc/self/fd/{}", file.as_raw_fd()), Vec::<Link>::new());
        for name in PROGRAMS {
            let sites = set.sites.iter().filter(|site| program_for(site.hook) == name);
            let points: Vec<_> = sites
                .map(|site| (site.file_offset, u64::from(site.detail) << 32 | u64::from(site.hook)))
                .collect();
            if let Some(programs) = self.uprobe_multi.as_ref().filter(|_| !points.is_empty()) {
                let link = uprobe_multi::attach(
                    &programs[name],
                    &CString::new(&*path).unwrap_or_default(),
                    pid as i32,
                    &points,
                );
                links.push(held(Box::new(link.map_err(|error| refused(&error))?)));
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
                links.push(held(Box::new(link.map_err(|error| refused(&error))?)));
            }
        }
        self.attached.insert((pid, number), links);
        Ok(())
    }

    /// Starts to remove the sets that `picks` picks, and does not wait for that.
    pub fn detach(&mut self, picks: impl Fn(Pid, usize) -> bool) {
        let sets = self.attached.extract_if(.., |(pid, number), _| picks(*pid, *number));
        let mut links: Vec<_> = sets.flat_map(|(_, links)| links).collect();
        if let Some(guard) = self.guard.as_ref().filter(|it| !links.is_empty() && it.is_blocked()) {
            return guard.clone().hold_back(links);
        }
        self.removals.retain(|removal| !removal.is_finished());
        let each = links.len().div_ceil(MAX_REMOVERS);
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
            .filter(|_| self.uprobe_multi.is_some())
            .for_each(|removal| _ = removal.join());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::binary::{fuzz::tls_library, openssl};

    #[test]
    fn a_new_build_takes_neither_the_old_sites_nor_any_probe_until_the_old_probes_are_gone() {
        let (attached, removals, builds) = Default::default();
        let mut uprobes = Uprobes { uprobe_multi: None, attached, removals, builds, guard: None };
        let file = tempfile::tempfile().unwrap();
        let install = |optimisation| {
            file.write_all_at(&tls_library(optimisation), 0).unwrap();
            openssl::probes(&file).sets.remove(0)
        };
        let old = install("-O0");
        let build = uprobes.check(&file, &old).unwrap();
        uprobes.attached.insert((1, 0), vec![Link { _probes: Box::new(()), build }]);
        assert!(uprobes.check(&file, &old).is_ok(), "a second process can run the same build");

        let new = install("-O1");
        assert!(matches!(uprobes.check(&file, &new), Err(CaptureError::CodeChanged)));
        uprobes.removals.drain(..).for_each(|removal| removal.join().unwrap());
        assert!(uprobes.check(&file, &new).is_ok());
        assert!(matches!(uprobes.check(&file, &old), Err(CaptureError::CodeChanged)));
    }
}
