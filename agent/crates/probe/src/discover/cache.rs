//! Remembers what was read from each executable or library, so that a server that restarts is
//! traced at once. An entry is used only while the file still has the code that it describes.

use std::{fs::File, sync::Arc};

use hashlink::LruCache;

use crate::binary::{BinaryError, FileIdentity, GoProgram, Probes};

const MAX_ENTRIES: usize = 64;

/// What was read from one file.
pub trait Analysis {
    /// Whether `file` has the analysed bytes at every probe site.
    fn matches(&self, file: &File) -> bool;
}

impl Analysis for Probes {
    fn matches(&self, file: &File) -> bool {
        self.sets.iter().all(|set| set.matches(file))
    }
}

impl Analysis for Result<GoProgram, BinaryError> {
    fn matches(&self, file: &File) -> bool {
        self.iter().all(|program| program.probes.matches(file))
    }
}

pub struct AnalysisCache<T> {
    analyse: fn(&File) -> T,
    entries: LruCache<FileIdentity, Arc<T>>,
}

impl<T: Analysis> AnalysisCache<T> {
    pub fn new(analyse: fn(&File) -> T) -> Self {
        Self { analyse, entries: LruCache::new(MAX_ENTRIES) }
    }

    /// Returns nothing if the file cannot be read, or changes while it is read.
    pub fn get(&mut self, file: &File) -> Option<Arc<T>> {
        let identity = FileIdentity::of(file).ok()?;
        if let Some(known) = self.entries.get(&identity).filter(|known| known.matches(file)) {
            return Some(known.clone());
        }
        let analysis = Arc::new((self.analyse)(file));
        FileIdentity::of(file).ok().filter(|after| *after == identity)?;
        self.entries.insert(identity, analysis.clone());
        Some(analysis)
    }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::FileExt, time::UNIX_EPOCH};

    use super::*;
    use crate::binary::{fuzz::tls_library, openssl};

    fn overwrite(file: &File, bytes: &[u8]) {
        file.set_len(0).and_then(|()| file.write_all_at(bytes, 0)).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
    }

    fn offsets(probes: &Probes) -> Vec<u64> {
        probes.sets.iter().flat_map(|set| &set.sites).map(|site| site.file_offset).collect()
    }

    #[test]
    fn another_build_in_the_same_inode_is_analysed_afresh_even_with_the_same_identity() {
        let (file, mut cache) =
            (tempfile::tempfile().unwrap(), AnalysisCache::new(openssl::probes));
        overwrite(&file, &tls_library("-O0"));
        let (old, old_identity) = (cache.get(&file).unwrap(), FileIdentity::of(&file).unwrap());
        assert!(Arc::ptr_eq(&old, &cache.get(&file).unwrap()), "an unchanged file is read once");

        overwrite(&file, &tls_library("-O1"));
        let (right, identity) =
            (offsets(&openssl::probes(&file)), FileIdentity::of(&file).unwrap());
        assert!(!right.is_empty() && right != offsets(&old) && identity.overwrites(&old_identity));
        assert_eq!(offsets(&cache.get(&file).unwrap()), right);

        cache.entries.insert(identity, old);
        assert_eq!(offsets(&cache.get(&file).unwrap()), right);
    }

    #[test]
    fn a_file_that_changes_while_it_is_read_gives_nothing() {
        let mut cache = AnalysisCache::new(|file| {
            overwrite(file, b"another build");
            Probes::default()
        });
        assert!(cache.get(&tempfile::tempfile().unwrap()).is_none());
    }
}
