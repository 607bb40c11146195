//! The libraries of a process that take probes: in its executable, or shared. A process can load
//! a shared one at any time.

use std::{fs::File, os::unix::fs::MetadataExt, sync::Arc};

use borehole_model::profile::Role;

use super::{cache::AnalysisCache, procfs::Process};
use crate::binary::{Probes, Purpose, jvm_probes, openssl, rocksdb, rustls, tokio};

pub struct Library {
    pub file: File,
    pub probes: Arc<Probes>,
}

impl Library {
    /// Names its one set of probes, whatever else the process loads. No set of a program has so high a number.
    pub fn set_number(&self) -> usize {
        let inode = self.file.metadata().map_or(0, |it| it.ino() as usize);
        // An executable can have tokio, rustls and OpenSSL inside.
        let kind = match self.probes.sets.first().map(|set| set.purpose) {
            Some(Purpose::Tokio(_)) => 1,
            Some(Purpose::Rustls) => 2,
            _ => 0,
        };
        inode << 2 | kind | 1 << (usize::BITS - 1)
    }

    pub fn tokio_candidates(&self) -> Option<tokio::Candidates> {
        match self.probes.sets.first()?.purpose {
            Purpose::Tokio(candidates) => Some(candidates),
            _ => None,
        }
    }
}

/// netty's tcnative has BoringSSL inside. A JVM can hold several copies, under different names.
fn has_tls(name: &str) -> bool {
    name.starts_with("libssl.so") || name.starts_with("libssl-") || name.contains("netty_tcnative")
}

fn is_rocksdb(name: &str) -> bool {
    name.starts_with("librocksdbjni")
}

/// How many libraries that take probes a process had when it was examined.
pub struct Loaded {
    count: usize,
    /// The size of all its libraries at the last look.
    size: Option<u64>,
}

impl Loaded {
    pub fn of(process: Process) -> Self {
        let size = process.library_size();
        Self { count: process.libraries(|name| has_tls(name) || is_rocksdb(name)).len(), size }
    }

    /// Whether the process has loaded another, and so has to be examined again.
    pub fn has_grown(&mut self, process: Process) -> bool {
        if process.library_size() == self.size {
            return false;
        }
        let now = Self::of(process);
        self.size = now.size;
        now.count > self.count
    }
}

pub struct Libraries {
    tls: AnalysisCache<Probes>,
    jvms: AnalysisCache<Probes>,
    databases: AnalysisCache<Probes>,
    rust_crates: [AnalysisCache<Probes>; 2],
}

fn analysed(cache: &mut AnalysisCache<Probes>, file: File) -> Option<Library> {
    cache.get(&file).map(|probes| Library { file, probes })
}

impl Libraries {
    pub fn new() -> Self {
        let [tls, jvms, databases] =
            [openssl::probes, jvm_probes, rocksdb::probes].map(AnalysisCache::new);
        let rust_crates = [tokio::probes, rustls::probes].map(AnalysisCache::new);
        Self { tls, jvms, databases, rust_crates }
    }

    /// Its TLS libraries, or else its executable if that has one inside.
    pub fn of_native(&mut self, process: Process, executable: &File) -> Vec<Library> {
        let mut with_tls =
            |file| analysed(&mut self.tls, file).filter(|it| it.probes.has(Purpose::Tls));
        let found: Vec<_> =
            process.libraries(has_tls).into_iter().filter_map(&mut with_tls).collect();
        if found.is_empty() {
            return executable.try_clone().ok().and_then(with_tls).into_iter().collect();
        }
        found
    }

    /// Its executable, once if that has tokio inside, and once if it has rustls.
    pub fn of_rust(&mut self, executable: &File) -> Vec<Library> {
        let caches = self.rust_crates.iter_mut();
        let found = caches.filter_map(|cache| analysed(cache, executable.try_clone().ok()?));
        found.filter(|it| !it.probes.sets.is_empty() || !it.probes.missing.is_empty()).collect()
    }

    pub fn of_jvm(&mut self, process: Process, role: Option<&Role>) -> Vec<Library> {
        let stores_blocks = role.is_some_and(|role| role.stores_blocks);
        let databases = process.libraries(|name| stores_blocks && is_rocksdb(name));
        let databases = databases.into_iter().filter_map(|it| analysed(&mut self.databases, it));
        let jvm = process.jvm_library().and_then(|file| analysed(&mut self.jvms, file));
        jvm.into_iter().chain(databases).collect()
    }
}
