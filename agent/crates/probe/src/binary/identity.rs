//! Tells one build of a program or a library from another, without reading all of it.

use std::{
    fs::File,
    hash::{DefaultHasher, Hasher},
    io,
    os::unix::fs::{FileExt, MetadataExt},
};

/// The start of an ELF file has the size of each segment, and usually the build ID.
const HEADER_BYTES: usize = 4096;

/// The inode and the modification time are not enough: reproducible images give every release the
/// same time, and inodes are reused or overwritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
    /// The `ctime`, which no program can set back. Read-only images fix it too.
    changed: (i64, i64),
    size: u64,
    header_hash: u64,
}

impl FileIdentity {
    pub fn of(file: &File) -> io::Result<Self> {
        let (metadata, mut header) = (file.metadata()?, [0; HEADER_BYTES]);
        let (length, mut hasher) = (file.read_at(&mut header, 0)?, DefaultHasher::new());
        hasher.write(&header[..length]);
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            size: metadata.size(),
            header_hash: hasher.finish(),
        })
    }

    /// Whether this is another build in the same inode. A `chmod` or a new link changes only the
    /// `ctime`, so that does not count.
    pub fn overwrites(&self, earlier: &Self) -> bool {
        (self.device, self.inode) == (earlier.device, earlier.inode)
            && (self.size, self.header_hash) != (earlier.size, earlier.header_hash)
    }
}
