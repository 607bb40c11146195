//! Finds the processes to trace, now and as they start. Reading an executable can block on its
//! mount, so discovery has a thread of its own and capture never waits for it.

mod addressing;
mod blocked;
mod cache;
mod config_file;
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
pub use mounts::{Mount, all_mounts, device_name, mount_of, mounts_of};
use procfs::{Process, ProcessIdentity};
pub use program::LoadedProgram;
pub use selectors::{Selectors, cgroup_dir};
pub use topology::DeviceTopology;
pub use unread::UnreadScanner;

use crate::{
    binary::{BinaryError, GoProgram, Missing, Probes, Purpose, Sites, jvm_probes, openssl},
    host,
};

/// A new process may still exec or start listening, so it is looked at on every scan for this long.
const YOUTH: Duration = Duration::from_secs(10);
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
    /// The file that has OpenSSL, and where to probe it.
    pub openssl: Option<(File, Arc<Probes>)>,
    /// The same for a JVM's pauses.
    jvm: Option<(File, Arc<Probes>)>,
    identity: ProcessIdentity,
    is_stale: Cell<bool>,
}

impl Found {
    fn analysed_files(&self) -> impl Iterator<Item = (&File, &Probes)> {
        let own = self.program.go().map(|go| (&self.executable, &go.probes));
        let libraries = self.jvm.iter().chain(&self.openssl);
        own.into_iter().chain(libraries.map(|(file, probes)| (file, &**probes)))
    }

    /// Each set of probes that it can take, with the file that they go in.
    pub fn probes(&self) -> impl Iterator<Item = (&File, &Sites)> {
        self.analysed_files().flat_map(|(file, it)| it.sets.iter().map(move |set| (file, set)))
    }

    /// The probe sites that were looked for in its files, and not found.
    pub fn missing(&self) -> impl Iterator<Item = &Missing> {
        self.analysed_files().flat_map(|(_, probes)| &probes.missing)
    }

    /// The library through which its TLS is read, or why it cannot be.
    pub fn tls(&self) -> Result<&'static str, &'static str> {
        match (self.program.go(), self.probes().any(|(_, set)| set.purpose == Purpose::Tls)) {
            (Some(_), true) => Ok("Go's crypto/tls"),
            (None, true) => Ok("OpenSSL"),
            (Some(go), _) if go.probes.lacks(Purpose::Tls) => {
                Err("its crypto/tls has an unknown layout; upgrade borehole")
            }
            _ => Err(
                "it has neither Go's crypto/tls nor an OpenSSL whose SSL_read and SSL_write can be probed",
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
    /// Reported programs that may yet load OpenSSL, and since when.
    without_tls: BTreeMap<Pid, Instant>,
    last_library_scan: Instant,
    tls_libraries: AnalysisCache<Probes>,
    jvm_libraries: AnalysisCache<Probes>,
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
            without_tls: BTreeMap::new(),
            last_library_scan: Instant::now(),
            tls_libraries: AnalysisCache::new(openssl::probes),
            jvm_libraries: AnalysisCache::new(jvm_probes),
            programs: AnalysisCache::new(GoProgram::read),
        })
    }

    pub fn limit_to(&mut self, pods: Box<dyn PodFilter>) {
        self.pods = Some(pods);
    }

    /// The selected processes that have not been reported yet, or have loaded OpenSSL since.
    pub fn scan(&mut self) -> Vec<Found> {
        let is_full = self.last_library_scan.elapsed() >= FULL_SCAN_PERIOD;
        if is_full {
            self.last_library_scan = Instant::now();
        }
        let due = self.without_tls.iter().filter(|(_, since)| is_full || since.elapsed() < YOUTH);
        for pid in due.map(|(pid, _)| *pid).collect::<Vec<_>>() {
            if Process(pid).openssl_library().and_then(|file| self.openssl_in(file)).is_some() {
                self.forget(pid);
            }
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
        let lacking =
            found.iter().filter(|found| found.program.go().is_none() && found.openssl.is_none());
        self.without_tls.extend(lacking.map(|found| (found.server.pid, Instant::now())));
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
        self.without_tls.remove(&pid);
        self.pods.iter_mut().for_each(|pods| pods.forget(pid));
        self.first_seen.insert(pid, Instant::now());
    }

    /// How long the next scan can wait. The kernel tells of a program that starts, and of a server that ends.
    pub fn pause(&self) -> Duration {
        let mut ages =
            self.first_seen.values().chain(self.without_tls.values()).map(Instant::elapsed);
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

    fn openssl_in(&mut self, file: File) -> Option<(File, Arc<Probes>)> {
        let probes = self.tls_libraries.get(&file).filter(|probes| probes.has(Purpose::Tls))?;
        Some((file, probes))
    }

    fn jvm_in(&mut self, file: File) -> Option<(File, Arc<Probes>)> {
        self.jvm_libraries.get(&file).map(|probes| (file, probes))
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
        let files = go.is_none().then(|| [process.openssl_library(), executable.try_clone().ok()]);
        let openssl = files.into_iter().flatten().flatten().find_map(|file| self.openssl_in(file));
        let jvm = is_jvm.then(|| self.jvm_in(process.jvm_library()?)).flatten();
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
            symbols: Box::new(program.clone()),
            domains: settings.domains(&self.domains).into(),
            s3_port: settings.s3_port(),
        };
        server.resource.set(resource);
        let (server, is_stale) = (Arc::new(server), Cell::new(false));
        Some(Found { server, program, executable, openssl, jvm, identity, is_stale })
    }
}
