//! A drive that can be made slow, or to fail: XFS on a loop device whose backing file is served by FUSE.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use fuser::{
    BackgroundSession, FileAttr, FileType, Filesystem, ReplyAttr, ReplyData, ReplyEmpty, ReplyOpen,
    ReplyWrite, Request,
};
use tempfile::NamedTempFile;

use crate::{hosts::memory_dir::MemoryDir, process::output, tools};

const SIZE: u64 = 2 << 30;

#[derive(Default)]
struct Faults {
    delay: AtomicU64,
    fails: AtomicBool,
    seek_ms: AtomicU64,
    /// In bytes a second, or 0 for no limit.
    bandwidth: AtomicU64,
}

pub struct SlowDrive {
    /// Such as `loop0`.
    pub device: String,
    mount_point: PathBuf,
    faults: Arc<Faults>,
    _fuse: BackgroundSession,
    /// The file that FUSE serves.
    pub served: NamedTempFile,
    _memory: MemoryDir,
}

impl SlowDrive {
    pub fn mount(at: &Path) -> Result<Self> {
        Self::mount_with(at, 0)
    }

    /// Nothing is cached below its file system, so reads can be slow too.
    pub fn mount_uncached(at: &Path) -> Result<Self> {
        Self::mount_with(at, fuser::consts::FOPEN_DIRECT_IO)
    }

    fn mount_with(at: &Path, open_flags: u32) -> Result<Self> {
        let memory = MemoryDir::mount()?;
        let image = NamedTempFile::new_in(memory.path())?;
        image.as_file().set_len(SIZE)?;
        let mkfs = tools::on_path("mkfs.xfs").context("mkfs.xfs is missing; install xfsprogs")?;
        output(Command::new(mkfs).arg("-q").arg(image.path()))?;
        let (faults, served) = (Arc::<Faults>::default(), NamedTempFile::new()?);
        let fuse = fuser::spawn_mount2(
            Backing {
                file: image.into_file(),
                faults: faults.clone(),
                open_flags,
                head: 0,
                owed: Duration::ZERO,
            },
            served.path(),
            &[],
        )?;
        fs::create_dir_all(at)?;
        output(Command::new("mount").args(["-o", "loop"]).arg(served.path()).arg(at))?;
        let source =
            output(Command::new("findmnt").args(["--noheadings", "--output", "SOURCE"]).arg(at))?;
        let device = source.trim().trim_start_matches("/dev/").to_owned();
        Ok(Self {
            device,
            mount_point: at.to_owned(),
            faults,
            _fuse: fuse,
            served,
            _memory: memory,
        })
    }

    /// Makes each write and flush take this much longer.
    pub fn set_delay(&self, milliseconds: u64) {
        self.faults.delay.store(milliseconds, Relaxed);
    }

    /// Makes it work like a hard disk, one request at a time. A flush takes the time of a seek, and so
    /// does a read or a write that does not follow the one before.
    pub fn set_disk(&self, seek_ms: u64, megabytes_a_second: u64) {
        self.faults.seek_ms.store(seek_ms, Relaxed);
        self.faults.bandwidth.store(megabytes_a_second * 1_000_000, Relaxed);
    }

    /// Mounts it again, which empties the kernel's caches of it. Nothing may be using it.
    pub fn remount(&self) -> Result<()> {
        output(Command::new("umount").arg(&self.mount_point))?;
        let mut mount = Command::new("mount");
        output(mount.args(["-o", "loop"]).arg(self.served.path()).arg(&self.mount_point)).map(drop)
    }

    /// Makes each write fail from now on.
    pub fn fail(&self) {
        self.faults.fails.store(true, Relaxed);
    }
}

impl Drop for SlowDrive {
    fn drop(&mut self) {
        self.set_delay(0);
        self.set_disk(0, 0);
        // This frees the loop device too; FUSE goes last, when the fields are dropped.
        let _ = output(Command::new("umount").arg("--lazy").arg(&self.mount_point));
    }
}

/// A file system whose root is one file.
struct Backing {
    file: File,
    faults: Arc<Faults>,
    open_flags: u32,
    /// Where the last read or write ended.
    head: u64,
    /// Time for moving bytes that is still too short to sleep.
    owed: Duration,
}

impl Backing {
    /// Without an offset, it is a flush.
    fn work_as_disk(&mut self, offset: Option<u64>, bytes: u64) {
        if offset != Some(self.head) {
            self.owed += Duration::from_millis(self.faults.seek_ms.load(Relaxed));
        }
        let nanoseconds = (bytes * 1_000_000_000).checked_div(self.faults.bandwidth.load(Relaxed));
        self.owed += Duration::from_nanos(nanoseconds.unwrap_or(0));
        self.head = offset.map_or(self.head, |offset| offset + bytes);
        if self.owed >= Duration::from_millis(1) {
            std::thread::sleep(std::mem::take(&mut self.owed));
        }
    }

    fn stall(&self) {
        // In steps, so that lowering the delay frees a write that hangs.
        let start = Instant::now();
        let left =
            || Duration::from_millis(self.faults.delay.load(Relaxed)).checked_sub(start.elapsed());
        while let Some(left) = left() {
            std::thread::sleep(left.min(Duration::from_millis(50)));
        }
    }
}

impl Filesystem for Backing {
    fn open(&mut self, _: &Request, _: u64, _: i32, reply: ReplyOpen) {
        reply.opened(0, self.open_flags);
    }

    fn getattr(&mut self, _: &Request, ino: u64, _: Option<u64>, reply: ReplyAttr) {
        let attributes = FileAttr {
            ino,
            size: SIZE,
            blocks: SIZE / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(3600), &attributes);
    }

    fn read(
        &mut self,
        _: &Request,
        _: u64,
        _: u64,
        offset: i64,
        size: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyData,
    ) {
        self.work_as_disk(Some(offset as u64), size.into());
        let mut bytes = vec![0; size as usize];
        match self.file.read_at(&mut bytes, offset as u64) {
            Ok(length) => reply.data(&bytes[..length]),
            Err(_) => reply.error(libc::EIO),
        }
    }

    fn write(
        &mut self,
        _: &Request,
        _: u64,
        _: u64,
        offset: i64,
        data: &[u8],
        _: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyWrite,
    ) {
        self.stall();
        self.work_as_disk(Some(offset as u64), data.len() as u64);
        if self.faults.fails.load(Relaxed) {
            return reply.error(libc::EIO);
        }
        match self.file.write_all_at(data, offset as u64) {
            Ok(()) => reply.written(data.len() as u32),
            Err(_) => reply.error(libc::EIO),
        }
    }

    fn fsync(&mut self, _: &Request, _: u64, _: u64, _: bool, reply: ReplyEmpty) {
        self.stall();
        self.work_as_disk(None, 0);
        reply.ok();
    }
}
