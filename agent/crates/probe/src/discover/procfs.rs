//! Reads processes from `/proc`. A process can vanish at any moment, so absence is no error.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use borehole_model::event::Pid;
use procfs_core::{
    ExplicitSystemInfo, FromBufReadSI, FromRead,
    net::{TcpNetEntries, TcpNetEntry, TcpState},
    process::{MMapPath, MemoryMap, MemoryMaps, Stat, Status},
};
use rustix::{
    fs::{Mode, OFlags, openat},
    time::{ClockId, clock_gettime},
};

/// `USER_HZ` is 100 on both architectures.
const MILLISECONDS_PER_TICK: u64 = 10;
const AT_ENTRY: u64 = 9;
/// Only the byte order matters to the parser of socket tables.
const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 0,
    page_size: 0,
    is_little_endian: cfg!(target_endian = "little"),
};

/// Tells one run of a program from a later one under the same pid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessIdentity {
    started: u64,
    /// The kernel's note to a new program. It has addresses that differ with each exec.
    auxiliary_vector: Vec<u8>,
}

impl ProcessIdentity {
    /// Where the program's entry point was loaded.
    pub fn entry(&self) -> Option<u64> {
        let words = self.auxiliary_vector.as_chunks().0;
        let pair = words.chunks_exact(2).find(|pair| u64::from_ne_bytes(pair[0]) == AT_ENTRY)?;
        Some(u64::from_ne_bytes(pair[1]))
    }
}

#[derive(Clone, Copy)]
pub struct Process(pub Pid);

fn numbered_entries(dir: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all_pids() -> BTreeSet<Pid> {
    numbered_entries("/proc").collect()
}

impl Process {
    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub fn text(self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// The process that this id belongs to, which is another when the id is a thread's.
    pub fn leader(self) -> Option<Pid> {
        Some(self.parsed::<Status>("status")?.tgid as Pid)
    }

    /// The parsers take only UTF-8, and a name in these files can be any bytes.
    pub fn parsed<T: FromRead>(self, name: &str) -> Option<T> {
        T::from_read(self.text(name).as_bytes()).ok()
    }

    /// When it started, or nothing once it has exited.
    pub fn started(self) -> Option<u64> {
        self.parsed::<Stat>("stat").filter(|stat| stat.state != 'Z').map(|stat| stat.starttime)
    }

    pub fn age(self) -> Option<Duration> {
        let now = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
        Some(now.saturating_sub(Duration::from_millis(self.started()? * MILLISECONDS_PER_TICK)))
    }

    /// Nothing for kernel threads, and while an exec is under way.
    pub fn identity(self) -> Option<ProcessIdentity> {
        let auxiliary_vector = fs::read(self.path("auxv")).ok()?;
        Some(ProcessIdentity { started: self.started()?, auxiliary_vector })
            .filter(|run| run.entry().is_some())
    }

    pub fn executable(self) -> Option<PathBuf> {
        let path = fs::read_link(self.path("exe")).ok()?;
        // An upgrade replaces the file under a running server.
        Some(
            path.to_str()
                .and_then(|path| path.strip_suffix(" (deleted)"))
                .map_or(path.clone(), PathBuf::from),
        )
    }

    pub fn arguments(self) -> Vec<String> {
        self.text("cmdline").split_terminator('\0').map(str::to_owned).collect()
    }

    /// One variable only: the others hold the server's secrets.
    pub fn variable(self, name: &str) -> Option<String> {
        let environment = self.text("environ");
        environment
            .split('\0')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
            .map(str::to_owned)
    }

    /// A JVM that has only just started will load the one beside its launcher.
    pub fn jvm_library(self) -> Option<fs::File> {
        self.libraries(|name| name.starts_with("libjvm.so")).pop().or_else(|| {
            let beside = self.executable()?.parent()?.parent()?.join("lib/server/libjvm.so");
            let path = self.path(&format!("root{}", beside.display()));
            // Opening anything else, such as a pipe, could wait for ever.
            fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file)?;
            fs::File::open(path).ok()
        })
    }

    /// The libraries with such a name that it has loaded, also those that have since been deleted.
    pub fn libraries(self, is_its_name: impl Fn(&str) -> bool) -> Vec<fs::File> {
        let mut inodes = BTreeSet::new();
        let open = |map: MemoryMap| {
            let MMapPath::Path(path) = &map.pathname else { return None };
            (is_its_name(path.file_name()?.to_str()?) && inodes.insert(map.inode)).then_some(())?;
            let (start, end) = map.address;
            fs::File::open(self.path(&format!("map_files/{start:x}-{end:x}"))).ok().or_else(|| {
                let file = fs::File::open(self.path(&format!("root{}", path.display()))).ok()?;
                (file.metadata().ok()?.ino() == map.inode).then_some(file)
            })
        };
        // A JVM has thousands of mappings, so only the likely ones are parsed.
        let maps = self.text("maps");
        let is_likely =
            |line: &&str| line.rsplit_once('/').is_some_and(|(_, name)| is_its_name(name));
        let likely: String = maps.split_inclusive('\n').filter(is_likely).collect();
        MemoryMaps::from_read(likely.as_bytes()).into_iter().flatten().filter_map(open).collect()
    }

    pub fn container_id(self) -> Option<String> {
        let cgroups = self.text("cgroup");
        cgroups
            .rsplit(|c: char| !c.is_ascii_hexdigit())
            .find(|word| word.len() == 64)
            .map(str::to_owned)
    }

    pub fn network_namespace(self) -> Option<PathBuf> {
        fs::read_link(self.path("ns/net")).ok()
    }

    /// The port and socket inode of every TCP listener in the process's network namespace.
    pub fn listeners(self) -> Vec<(u16, u64)> {
        // Listeners come first, so the thousands of connections behind them are never read.
        let tables = self.tcp_tables().map(|it| it.take_while(|it| it.state == TcpState::Listen));
        tables.flatten().map(|socket| (socket.local_address.port(), socket.inode)).collect()
    }

    /// The TCP sockets of its network namespace, for IPv4 and for IPv6. Each is read on demand.
    pub fn tcp_tables(self) -> impl Iterator<Item = impl Iterator<Item = TcpNetEntry>> {
        // The parser skips the first line of its input, as a heading.
        let parse = |line| TcpNetEntries::from_buf_read(format!("\n{line}").as_bytes(), &SYSTEM);
        let files = ["net/tcp", "net/tcp6"].map(|name| fs::File::open(self.path(name)));
        files.into_iter().flatten().map(move |file| {
            BufReader::new(file)
                .lines()
                .skip(1)
                .map_while(move |line| parse(line.ok()?).ok()?.0.pop())
        })
    }

    fn threads(self) -> impl Iterator<Item = u32> {
        numbered_entries(self.path("task"))
    }

    /// What `parse` makes of one short file of each thread. A JVM has hundreds of threads, so this
    /// takes as few system calls as it can.
    pub fn of_threads<T>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> impl Iterator<Item = Option<(u32, T)>> {
        let threads = fs::File::open(self.path("task")).ok();
        self.threads().map(move |thread| {
            let (path, mut bytes) = (format!("{thread}/{name}"), [0; 256]);
            let file = openat(threads.as_ref()?, path, OFlags::CLOEXEC, Mode::empty()).ok()?;
            let length = rustix::io::read(file, &mut bytes).ok()?;
            Some((thread, parse(str::from_utf8(&bytes[..length]).ok()?)?))
        })
    }

    /// The kilobytes of its libraries' code. They are far cheaper to read than its mappings.
    pub fn library_size(self) -> Option<u64> {
        self.parsed::<Status>("status")?.vmlib
    }

    pub fn socket_inodes(self) -> impl Iterator<Item = u64> {
        numbered_entries(self.path("fd")).filter_map(move |descriptor| {
            let target = fs::read_link(self.path(&format!("fd/{descriptor}"))).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        })
    }
}
