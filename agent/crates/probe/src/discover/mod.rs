//! Finds the processes to trace, now and as they start. Reading an executable can block on its
//! mount, so discovery has a thread of its own and capture never waits for it.

mod addressing;
mod blocked;
mod cache;
mod config_file;
mod libraries;
pub(crate) mod mounts;
pub(crate) mod procfs;
mod program;
mod selectors;
mod topology;
mod unread;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use addressing::ServerSettings;
pub use blocked::{Blocked, BlockedThreadScanner};
use borehole_model::{event::Pid, profile, server::Server, span::Resource};
use cache::AnalysisCache;
use libraries::{Libraries, Library, Loaded};
pub use mounts::{Mount, all_mounts, device_name, mount_of, mounts_of};
use procfs::{Process, ProcessIdentity};
pub use program::LoadedProgram;
pub use selectors::{Selectors, cgroup_dir};
pub use topology::DeviceTopology;
pub use unread::UnreadScanner;

use crate::{
    binary::{BinaryError, GoProgram, Missing, Purpose, Sites, tokio},
    host,
};

/// A new process may still exec or start listening, so it is looked at on every scan for this long.
const YOUTH: Duration = Duration::from_secs(10);
/// An older process seldom loads a library, so it is looked at only on full scans.
const STARTUP: Duration = Duration::from_secs(60);
pub const SCAN_PERIOD: Duration = Duration::from_millis(200);
const CALM_SCAN_PERIOD: Duration = Duration::from_secs(1);
const FULL_SCAN_PERIOD: Duration = Duration::from_secs(5);
const JVMS: [&str; 2] = ["java", "jsvc"];

#[derive(Debug, thiserror::Error)]
pub enum SelectorError {
    #[error(
        "no such process: pid {0}; find the server's with `pgrep -a 'minio|silo'`, or select it by --exe or --port"
    )]
    NoSuchPid(Pid),
    #[error("{thread} is a thread of process {process}; use --pid {process}")]
    Thread { thread: Pid, process: Pid },
    #[error(
        "pid {0} is a kernel thread, borehole itself, or hidden from this user; give a server's pid"
    )]
    NotTraceable(Pid),
}

pub struct Found {
    pub server: Arc<Server>,
    pub program: LoadedProgram,
    /// The very file that was analysed.
    pub executable: File,
    libraries: Vec<Library>,
    identity: ProcessIdentity,
    is_stale: Cell<bool>,
}

impl Found {
    /// Each set of probes that it can take, with its number and the file that it goes in.
    pub fn probes(&self) -> impl Iterator<Item = (usize, &File, &Sites)> {
        let own = self.program.go().into_iter().flat_map(|go| go.probes.sets.iter().enumerate());
        let of_libraries = self.libraries.iter();
        let of_libraries = of_libraries
            .filter_map(|it| Some((it.set_number(), &it.file, it.probes.sets.first()?)));
        own.map(|(number, set)| (number, &self.executable, set)).chain(of_libraries)
    }

    /// The probe sites that were looked for in its files, and not found.
    pub fn missing(&self) -> impl Iterator<Item = &Missing> {
        let own = self.program.go().map(|go| &go.probes);
        own.into_iter()
            .chain(self.libraries.iter().map(|it| &*it.probes))
            .flat_map(|it| &it.missing)
    }

    /// Whether it has OpenSSL or BoringSSL, in a form that can be probed.
    pub fn has_openssl(&self) -> bool {
        self.libraries.iter().any(|library| library.probes.has(Purpose::Tls))
    }

    /// Where its threads may keep the id of tokio's running task, if its tasks can be followed.
    pub fn tokio_candidates(&self) -> Option<tokio::Candidates> {
        self.libraries.iter().find_map(Library::tokio_candidates)
    }

    /// The library through which its TLS is read, or why it cannot be.
    pub fn tls(&self) -> Result<&'static str, &'static str> {
        let has = |purpose| self.probes().any(|(.., set)| set.purpose == purpose);
        match (self.program.go(), has(Purpose::Tls)) {
            (_, true) if has(Purpose::Rustls) => Ok("rustls or OpenSSL"),
            _ if has(Purpose::Rustls) => Ok("rustls"),
            (Some(_), true) => Ok("Go's crypto/tls"),
            (None, true) if self.server.speaks_rpc => Ok("netty's tcnative or OpenSSL"),
            (None, true) => Ok("OpenSSL"),
            (None, false) if self.server.speaks_rpc => {
                Err("it has not loaded netty's tcnative, and the JDK's own TLS cannot be probed")
            }
            (Some(go), _) if go.probes.lacks(Purpose::Tls) => {
                Err("its crypto/tls has an unknown layout; upgrade borehole")
            }
            _ if self.missing().any(|it| it.purpose == Purpose::Rustls) => Err(
                "its rustls can be probed only by its symbols, on x86-64; use a build that is not stripped",
            ),
            _ => Err(
                "it has no Go crypto/tls, no rustls 0.23, and no OpenSSL whose SSL_read and SSL_write can be probed",
            ),
        }
    }

    /// Notes that one of its files is not as it was analysed, so that it has to be found again.
    pub fn mark_stale(&self) {
        self.is_stale.set(true);
    }

    /// Whether the pid still stands for the program that was found.
    pub fn is_current(&self) -> bool {
        !self.is_stale.get() && Process(self.server.pid).identity().as_ref() == Some(&self.identity)
    }
}

/// Knows which pod each process is in, and whether that pod is chosen.
pub trait PodFilter: Send {
    fn allows(&self, pid: Pid) -> bool;

    /// Gives a server the attributes of its pod, now and whenever they change.
    fn add(&mut self, server: Arc<Server>);

    fn forget(&mut self, pid: Pid);

    /// If any pod has changed, returns the servers that are no longer chosen.
    fn follow_changes(&mut self) -> Option<Vec<Pid>>;
}

pub struct Discovery {
    selectors: Selectors,
    pods: Option<Box<dyn PodFilter>>,
    domains: Vec<String>,
    /// The pids that were asked for, with their start times, so that a reused pid is not taken.
    named: BTreeMap<Pid, u64>,
    first_seen: HashMap<Pid, Instant>,
    last_full_scan: Option<Instant>,
    reported: BTreeSet<Pid>,
    /// Reported programs that may yet load a library: when each was examined if it was still
    /// starting, and how many it had then.
    may_load: BTreeMap<Pid, (Option<Instant>, Loaded)>,
    last_library_scan: Instant,
    libraries: Libraries,
    programs: AnalysisCache<Result<GoProgram, BinaryError>>,
}

impl Discovery {
    pub fn new(selectors: Selectors, domains: Vec<String>) -> Result<Self, SelectorError> {
        let check = |pid: Pid| match (Process(pid).leader(), Process(pid).started()) {
            (Some(process), _) if process != pid => {
                Err(SelectorError::Thread { thread: pid, process })
            }
            (_, None) => Err(SelectorError::NoSuchPid(pid)),
            _ if pid == std::process::id() || Process(pid).executable().is_none() => {
                Err(SelectorError::NotTraceable(pid))
            }
            (_, Some(started)) => Ok((pid, started)),
        };
        Ok(Self {
            named: selectors.pids.iter().copied().map(check).collect::<Result<_, _>>()?,
            pods: None,
            selectors,
            domains,
            first_seen: HashMap::new(),
            last_full_scan: None,
            reported: BTreeSet::new(),
            may_load: BTreeMap::new(),
            last_library_scan: Instant::now(),
            libraries: Libraries::new(),
            programs: AnalysisCache::new(GoProgram::read),
        })
    }

    pub fn limit_to(&mut self, pods: Box<dyn PodFilter>) {
        self.pods = Some(pods);
    }

    /// The selected processes that have not been reported yet, or have loaded a library since.
    pub fn scan(&mut self) -> Vec<Found> {
        let is_full = self.last_library_scan.elapsed() >= FULL_SCAN_PERIOD;
        if is_full {
            self.last_library_scan = Instant::now();
        }
        let has_loaded = |(pid, (since, loaded)): (&Pid, &mut (Option<Instant>, Loaded))| {
            let is_due = is_full || since.is_some_and(|it| it.elapsed() < YOUTH);
            (is_due && loaded.has_grown(Process(*pid))).then_some(*pid)
        };
        for pid in self.may_load.iter_mut().filter_map(has_loaded).collect::<Vec<_>>() {
            self.forget(pid);
        }
        let candidates =
            if self.selectors.searches() { self.candidates() } else { BTreeSet::new() };
        self.scan_among(&candidates)
    }

    /// The same, with a search of these processes only.
    pub fn scan_among(&mut self, candidates: &BTreeSet<Pid>) -> Vec<Found> {
        self.named.retain(|pid, started| Process(*pid).started().as_ref() == Some(started));
        let mut selected: BTreeSet<_> = self.named.keys().copied().collect();
        selected.extend(self.selectors.cgroup_members());
        if self.selectors.searches() {
            selected.extend(self.selectors.matching(candidates));
        }
        selected.remove(&std::process::id());
        let mut new = &selected - &self.reported;
        new.retain(|pid| self.pods.as_ref().is_none_or(|pods| pods.allows(*pid)));
        let found: Vec<_> = new.into_iter().filter_map(|pid| self.examine(Process(pid))).collect();
        if let Some(pods) = &mut self.pods {
            found.iter().for_each(|found| pods.add(found.server.clone()));
        }
        self.reported.extend(found.iter().map(|found| found.server.pid));
        found
    }

    /// The reported servers whose pods are no longer chosen. Each is to be let go, and then forgotten.
    pub fn dropped(&mut self) -> Vec<Pid> {
        let changed = self.pods.as_mut().and_then(|pods| pods.follow_changes());
        // A pod may also have come to be chosen.
        changed.inspect(|_| self.last_full_scan = None).unwrap_or_default()
    }

    /// Lets a pid be reported again: its process has exited or become another program.
    pub fn forget(&mut self, pid: Pid) {
        self.reported.remove(&pid);
        self.may_load.remove(&pid);
        self.pods.iter_mut().for_each(|pods| pods.forget(pid));
        self.first_seen.insert(pid, Instant::now());
    }

    /// How long the next scan can wait. The kernel tells of a program that starts, and of a server that ends.
    pub fn pause(&self) -> Duration {
        let examined = self.may_load.values().filter_map(|(since, _)| since.as_ref());
        let mut ages = self.first_seen.values().chain(examined).map(Instant::elapsed);
        let is_awaited = self.named.keys().any(|pid| !self.reported.contains(pid));
        match is_awaited || ages.any(|age| age < YOUTH) {
            true => SCAN_PERIOD,
            false if self.selectors.searches() => CALM_SCAN_PERIOD,
            false => FULL_SCAN_PERIOD,
        }
    }

    /// Whether only pids were asked for, and all of them are gone.
    pub fn is_exhausted(&self) -> bool {
        !self.selectors.searches() && self.named.is_empty()
    }

    fn candidates(&mut self) -> BTreeSet<Pid> {
        let (now, mut pids) = (Instant::now(), procfs::all_pids());
        self.first_seen.retain(|pid, _| pids.contains(pid));
        let full = self.last_full_scan.is_none_or(|last| now - last >= FULL_SCAN_PERIOD);
        if full {
            self.last_full_scan = Some(now);
        }
        pids.retain(|pid| {
            let young = now - *self.first_seen.entry(*pid).or_insert(now) < YOUTH;
            (young || full) && !self.reported.contains(pid)
        });
        pids
    }

    /// For a program that is not built with Go. Notes it for another look, if it may load more.
    fn libraries_of(
        &mut self,
        process: Process,
        executable: &File,
        server: &Server,
    ) -> Vec<Library> {
        // Counted first, so that one which is loaded meanwhile is not missed.
        let loaded = Loaded::of(process);
        let mut found = self.libraries.of_native(process, executable);
        if server.speaks_rpc {
            found.extend(self.libraries.of_jvm(process, server.role));
        }
        if server.speaks_rpc || found.is_empty() {
            let is_starting = process.age().is_none_or(|age| age < STARTUP);
            self.may_load.insert(process.0, (is_starting.then(Instant::now), loaded));
        }
        if !server.speaks_rpc {
            found.extend(self.libraries.of_rust(executable));
        }
        found
    }

    fn examine(&mut self, process: Process) -> Option<Found> {
        let identity = process.identity()?;
        let executable = File::open(process.path("exe")).ok()?;
        let program = self.programs.get(&executable)?;
        let go = (*program).as_ref().ok();
        let file_name = process.executable()?.file_name()?.to_string_lossy().into_owned();
        let (arguments, is_jvm) = (process.arguments(), JVMS.contains(&&*file_name));
        let by_role = || {
            let mut profiles = profile::all().iter().filter(|_| is_jvm);
            profiles.find_map(|profile| Some((profile, Some(profile.role_in(&arguments)?))))
        };
        let by_name = || profile::all().iter().find(|it| it.recognise.runs(&file_name, &arguments));
        let known =
            by_role().or_else(|| Some((go.and_then(|go| go.profile).or_else(by_name)?, None)));
        if self.selectors.is_empty() && known.is_none() {
            return None;
        }
        let (profile, role) = (known.map(|(profile, _)| profile), known.and_then(|(_, role)| role));
        let own_name = role.map(|role| &role.service_name).or(profile.map(|it| &it.service_name));
        let name = own_name.unwrap_or(&file_name).clone();
        let mut resource = Resource::default();
        resource.set("service.name", name.clone());
        resource.set("host.name", host::name());
        resource.set("process.pid", u64::from(process.0));
        resource.set("process.executable.name", file_name);
        resource.set_some("container.id", process.container_id());
        let settings = ServerSettings::of(process, profile);
        let load_bias = identity.entry()?.wrapping_sub(go.map_or(0, |go| go.entry));
        let program = LoadedProgram { analysis: program.clone(), load_bias };
        let server = Server {
            pid: process.0,
            name,
            resource: Default::default(),
            profile,
            role,
            speaks_rpc: is_jvm,
            has_goroutines: program.runtime().is_some(),
            shares_threads: profile.is_some_and(|it| it.shares_threads)
                || program.go_problem().is_some(),
            has_internode_calls: go.is_some_and(|go| go.layout.grid.is_known()),
            has_grpc: go.is_some_and(|go| go.probes.has(Purpose::Grpc)),
            symbols: Box::new(program.clone()),
            domains: settings.domains(&self.domains).into(),
            s3_port: settings.s3_port(),
        };
        server.resource.set(resource);
        let libraries = go.is_none().then(|| self.libraries_of(process, &executable, &server));
        let libraries = libraries.unwrap_or_default();
        let (server, is_stale) = (Arc::new(server), Cell::new(false));
        Some(Found { server, program, executable, libraries, identity, is_stale })
    }
}
