//! The loaded kernel program: its probes, and the processes that it watches.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    os::fd::{AsFd, AsRawFd, RawFd},
    panic::resume_unwind,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aya::{
    Btf, Ebpf, EbpfLoader, Endianness,
    maps::{Array, HashMap, MapData, ProgramArray},
    programs::{BtfTracePoint, Program, ProgramError},
};
use borehole_common::{
    maps::{GoLayout, MAX_PROCESSES, PID_GROUPS, Process, TaskContext, TaskKey, Tokio, wants},
    policy::Policy,
    settings::Settings,
    tier::Tier,
};
use borehole_model::{event::Pid, syscalls, trace_type::Depth};
use bytemuck::Zeroable;

use super::{
    Plain, Reader, Switcher,
    btf::KernelTypes,
    coverage::{Coverage, Need, PAGE_FAULT, SocketSources, URING_SUBMISSION, tracepoint_of},
    fork_guard::ForkGuard,
    insn_patch::Recent,
    layout,
    links::Links,
    map_sizes::MapSizes,
    program_named, take_map, uprobe_multi,
    uprobes::Uprobes,
};
use crate::{
    binary::{Purpose, Sites},
    discover::Found,
    error::CaptureError,
    host,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/borehole.bpf.o");

/// Returns the compiled kernel program as words, so that it is aligned and can be edited.
pub(super) fn copy_of_object() -> Vec<u64> {
    let mut words = vec![0; OBJECT.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..OBJECT.len()].copy_from_slice(OBJECT);
    words
}

/// What decides the form in which the kernel program is loaded.
#[derive(Clone, Copy)]
struct Features {
    insn_patch: Option<Recent>,
    has_multi_links: bool,
    has_socket_tracepoints: bool,
    has_page_faults: bool,
    map_sizes: MapSizes,
}

impl Features {
    fn of_host(types: &KernelTypes) -> Self {
        let online = || std::thread::available_parallelism().map_or(1, usize::from);
        let possible_cpus = aya::util::nr_cpus().unwrap_or_else(|_| online());
        let insn_patch = Recent::find(types);
        Self {
            insn_patch,
            has_socket_tracepoints: insn_patch.is_some()
                && types.has_name("btf_trace_sock_recv_length"),
            has_page_faults: types.has_name(&format!("btf_trace_{PAGE_FAULT}")),
            has_multi_links: uprobe_multi::is_supported(),
            map_sizes: MapSizes::for_host(types, possible_cpus),
        }
    }
}

/// Loads the tracepoints' programs side by side, since the verifier takes most of the time to start.
fn verify(
    object: &mut Ebpf,
    submission: Option<&'static str>,
    features: Features,
    btf: &Btf,
) -> Vec<(String, Result<(), CaptureError>)> {
    std::thread::scope(|scope| {
        let mut loads = Vec::new();
        for (name, program) in object.programs_mut() {
            let Program::BtfTracePoint(program) = program else { continue };
            let tracepoint = match (name, submission) {
                (URING_SUBMISSION, Some(submission)) => submission,
                (_, None) if matches!(Need::of(name), Need::Uring(_)) => continue,
                (PAGE_FAULT, _) if !features.has_page_faults => continue,
                _ if Need::of(name) == Need::SocketTracepoints
                    && !features.has_socket_tracepoints =>
                {
                    continue;
                }
                _ => tracepoint_of(name),
            };
            let refused = move |error: ProgramError| {
                CaptureError::from_kernel(&format!("load {name}"), &error)
            };
            loads.push((name, scope.spawn(move || program.load(tracepoint, btf).map_err(refused))));
        }
        let ended = loads.into_iter().map(|(name, load)| (name.to_owned(), load.join()));
        ended.map(|(name, it)| (name, it.unwrap_or_else(|panic| resume_unwind(panic)))).collect()
    })
}

/// Returns the subjects that this kernel cannot trace, and the array that chains two programs.
fn load_tracepoints(
    program: &mut Ebpf,
    features: Features,
    types: &KernelTypes,
    btf: &Btf,
) -> Result<(BTreeSet<&'static str>, ProgramArray<MapData>), CaptureError> {
    let submission = layout::uring_submission(types);
    let uring = Need::of(URING_SUBMISSION).subject().filter(|_| submission.is_none());
    let mut untraced: BTreeSet<_> = uring.into_iter().collect();
    for (name, verdict) in verify(program, submission, features, btf) {
        match (verdict, Need::of(&name).subject()) {
            (Err(error), None) => return Err(error),
            (Err(error), Some(subject)) if untraced.insert(subject) => {
                log::warn!("{subject} cannot be traced: {error}")
            }
            _ => {}
        }
    }
    let refused = |error: &(dyn std::error::Error + 'static)| {
        CaptureError::from_kernel("chain two programs", error)
    };
    let mut continuation: ProgramArray<MapData> = take_map(program, "CONTINUATION");
    let continued = program_named::<BtfTracePoint>(program, "sys_exit_continued");
    let continued = continued.fd().map_err(|error| refused(&error))?;
    continuation.set(0, continued, 0).map_err(|error| refused(&error))?;
    Ok((untraced, continuation))
}

pub struct Probes {
    /// Absent on a kernel where the deep tier has to stay attached.
    pub switcher: Option<Switcher>,
    links: Arc<Mutex<Links>>,
    guard: Option<Arc<ForkGuard>>,
    /// The descriptors of the loaded programs, which `links` keeps open.
    programs: Vec<RawFd>,
    layouts: HashMap<MapData, Pid, Plain<GoLayout>>,
    tokio: HashMap<MapData, Pid, Plain<Tokio>>,
    coverage: Coverage,
    processes: HashMap<MapData, Pid, Plain<Process>>,
    groups: Array<MapData, u32>,
    tasks: HashMap<MapData, Plain<TaskKey>, Plain<TaskContext>>,
    spared: HashMap<MapData, u32, u8>,
    policy: Array<MapData, Plain<Policy>>,
    tier: Array<MapData, Plain<Tier>>,
    /// Whether the sockets of each watched process are read at the socket tracepoints.
    watched: BTreeMap<Pid, bool>,
    has_socket_tracepoints: bool,
    /// The kernel empties it once it is closed.
    _continuation: ProgramArray<MapData>,
    /// What this kernel does not let it trace.
    pub untraced: BTreeSet<&'static str>,
    /// Whether it has the instructions of recent kernels.
    pub is_fast: bool,
    /// Whether it has the tracepoint at which a fault on a mapped file begins.
    pub has_page_faults: bool,
}

impl Probes {
    /// Passes every program through the verifier and attaches the tracepoints that `coverage` needs.
    /// Nothing is reported until a process is watched, but for the pid of each new program if `searches`.
    pub fn load(coverage: Coverage, searches: bool) -> Result<(Self, Reader), CaptureError> {
        host::check_privileges()?;
        let bytes = host::read_btf()?;
        let unreadable = || CaptureError::OldKernel("its BTF cannot be parsed".into());
        let types = KernelTypes::parse(&bytes).ok_or_else(unreadable)?;
        // The loader parses the kernel's types too, and keeps them to itself.
        let (loader, btf) = std::thread::scope(|scope| {
            let parsing = scope.spawn(|| Btf::parse(&bytes, Endianness::default()).ok());
            (EbpfLoader::new(), parsing.join().ok().flatten())
        });
        let btf = btf.ok_or_else(unreadable)?;
        let settings = Settings {
            announces_every_exec: searches.into(),
            ..layout::settings(&types, host::pid_namespace()?)?
        };
        let mut loader = Some(loader);
        let mut load = |features| {
            Self::load_object(loader.take().unwrap_or_default(), features, settings, &types, &btf)
        };
        let features = Features::of_host(&types);
        let faster = features.insn_patch.and_then(|_| {
            let loaded = load(features);
            loaded.inspect_err(|error| log::debug!("the faster probes were refused: {error}")).ok()
        });
        let slower = Features { insn_patch: None, has_socket_tracepoints: false, ..features };
        let (mut probes, reader) = faster.map_or_else(|| load(slower), Ok)?;
        probes.cover(coverage)?;
        Ok((probes, reader))
    }

    fn load_object(
        loader: EbpfLoader,
        features: Features,
        mut settings: Settings,
        types: &KernelTypes,
        btf: &Btf,
    ) -> Result<(Self, Reader), CaptureError> {
        let mut words = copy_of_object();
        features.map_sizes.apply(bytemuck::cast_slice_mut(&mut words));
        if let Some(insn_patch) = features.insn_patch {
            insn_patch.fill_in(&mut words);
            settings.cast_type = insn_patch.cast_type;
        }
        let object = bytemuck::cast_slice(&words);
        let mut program = { loader }
            .btf(None)
            .override_global("SETTINGS", &Plain(settings), true)
            .override_global("CALL_SHAPES", &Plain(syscalls::shapes()), true)
            .load(object)
            .map_err(|error| CaptureError::from_kernel("create BPF maps", &error))?;
        let Features { has_multi_links, has_socket_tracepoints, .. } = features;
        let guard = (settings.offsets.memory_lock != 0).then(|| ForkGuard::load(&mut program, btf));
        let guard = guard.and_then(|loaded| {
            loaded
                .inspect_err(|error| log::debug!("no guard for fork(): {error}"))
                .ok()
                .map(Arc::new)
        });
        let uprobes = Uprobes::load(
            object,
            &mut program,
            has_multi_links,
            has_socket_tracepoints,
            guard.clone(),
        )?;
        let reader = Reader::new(&mut program, layout::preflush_mask(types))
            .map_err(|error| CaptureError::from_kernel("wait for events", &error))?;
        let (untraced, continuation) = load_tracepoints(&mut program, features, types, btf)?;
        let can_switch = has_socket_tracepoints && uprobes.detaches_quickly();
        let faults = Need::PageFaults.subject().filter(|_| !features.has_page_faults);
        let unattached = untraced.iter().copied().chain(faults).collect();
        let descriptor = |(_, it): (_, &Program)| Some(it.fd().ok()?.as_fd().as_raw_fd());
        let mut probes = Self {
            switcher: None,
            guard: guard.clone(),
            programs: program.programs().filter_map(descriptor).collect(),
            processes: take_map(&mut program, "PROCESSES"),
            groups: take_map(&mut program, "SELECTED_GROUPS"),
            layouts: take_map(&mut program, "GO_LAYOUTS"),
            tokio: take_map(&mut program, "TOKIO"),
            tasks: take_map(&mut program, "TASKS"),
            spared: take_map(&mut program, "NO_COPY_CONNS"),
            policy: take_map(&mut program, "POLICY"),
            tier: take_map(&mut program, "TIER"),
            _continuation: continuation,
            links: Arc::new(Mutex::new(Links::new(program, uprobes, unattached))),
            untraced,
            coverage: Coverage::default(),
            has_page_faults: features.has_page_faults,
            is_fast: settings.cast_type != 0,
            watched: BTreeMap::new(),
            has_socket_tracepoints,
        };
        let switcher = guard
            .filter(|_| can_switch)
            .map(|guard| Switcher::start(probes.links.clone(), guard))
            .transpose();
        probes.switcher =
            switcher.map_err(|error| CaptureError::from_kernel("start a thread", &error))?;
        probes.set_tier(Tier::CONTINUOUS)?;
        Ok((probes, reader))
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Attaches and detaches tracepoints. Each process must then be watched again.
    pub fn cover(&mut self, coverage: Coverage) -> Result<(), CaptureError> {
        self.coverage = coverage;
        self.links().cover(coverage, self.socket_sources())
    }

    fn socket_sources(&self) -> SocketSources {
        let has = |wanted| self.watched.values().any(|at_tracepoints| *at_tracepoints == wanted);
        SocketSources { system_calls: has(false), tracepoints: has(true) }
    }

    /// Whether this server's requests can be read without the probes on every system call.
    pub fn reads_at_socket_tracepoints(&self, found: &Found) -> bool {
        let closes = found.program.go().is_some_and(|go| go.probes.has(Purpose::Closes));
        self.has_socket_tracepoints
            && closes
            && found.program.runtime().is_some()
            && !found.has_openssl()
    }

    /// Whether a set of this purpose fits the way in which this server's sockets are read.
    pub fn suits(&self, found: &Found, purpose: Purpose) -> bool {
        let has_calls = || found.probes().any(|(.., set)| set.purpose == Purpose::TlsCalls);
        match purpose {
            Purpose::TlsCalls | Purpose::Closes => self.reads_at_socket_tracepoints(found),
            Purpose::Tls => !(self.reads_at_socket_tracepoints(found) && has_calls()),
            _ => true,
        }
    }

    pub fn set_tier(&mut self, tier: Tier) -> Result<(), CaptureError> {
        self.tier
            .set(0, Plain(tier), 0)
            .map_err(|error| CaptureError::from_kernel("switch the deep tier", &error))
    }

    pub fn set_policy(&mut self, policy: Policy) -> Result<(), CaptureError> {
        self.policy
            .set(0, Plain(policy), 0)
            .map_err(|error| CaptureError::from_kernel("set the sampling", &error))
    }

    /// Says whether a connection of an RPC server is to be copied whole.
    pub fn set_copied_whole(&mut self, connection: u32, is_whole: bool) {
        // A failure costs only a larger copy.
        let _ = if is_whole {
            self.spared.remove(&connection)
        } else {
            self.spared.insert(connection, 1, 0)
        };
    }

    /// The most instructions that the verifier had to look at for one program, where it says.
    pub fn verified_instructions(&self) -> Option<u32> {
        let links = self.links();
        let counts = links.program.programs().map(|(name, program)| {
            let count = program.info().ok()?.verified_instruction_count()?;
            log::debug!("{name}: {count} instructions verified");
            Some(count)
        });
        counts.max().flatten()
    }

    /// How often the kernel skipped a probe because it was already running on that CPU.
    pub fn skipped_runs(&self) -> u64 {
        let of = |descriptor: &RawFd| {
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
            info.lines()
                .find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        self.programs.iter().filter_map(of).sum()
    }

    /// Starts reporting a process.
    pub fn watch(&mut self, found: &Found, with_rpc: bool) -> Result<(), CaptureError> {
        let (server, files) = (&found.server, self.coverage.depth >= Depth::Files);
        let (go, at_tracepoints) =
            (found.program.runtime(), self.reads_at_socket_tracepoints(found));
        let flags = [
            (files, wants::FILES),
            (files && found.program.has_named_code(), wants::STACKS),
            (found.has_openssl(), wants::OPENSSL),
            (with_rpc, wants::RPC),
            (self.coverage.waits, wants::WAITS),
            (self.coverage.network, wants::NETWORK),
            (at_tracepoints, wants::SOCKET_TRACEPOINTS),
            (files && found.tokio_candidates().is_some(), wants::TOKIO),
            (server.has_grpc, wants::GRPC),
        ];
        let process = Process {
            wants: flags.into_iter().filter(|(holds, _)| *holds).map(|(_, flag)| flag).sum(),
            g_goid: go.map_or(0, |go| go.g_goid),
            g_m: go.map_or(0, |go| go.g_m),
            m_curg: go.map_or(0, |go| go.m_curg),
        };
        let full = |_| CaptureError::TooManyProcesses(MAX_PROCESSES);
        if let Some(mut layout) = found.program.go().map(|go| go.layout) {
            layout.tcp_connection_type =
                layout.tcp_connection_type.wrapping_add(found.program.load_bias);
            self.layouts.insert(server.pid, Plain(layout), 0).map_err(full)?;
        }
        if let Some(offsets) =
            found.tokio_candidates().filter(|_| !self.watched.contains_key(&server.pid))
        {
            let mut tokio = Tokio::zeroed();
            tokio.candidates.iter_mut().zip(offsets).for_each(|(it, offset)| it.offset = offset);
            self.tokio.insert(server.pid, Plain(tokio), 0).map_err(full)?;
        }
        self.processes.insert(server.pid, Plain(process), 0).map_err(full)?;
        self.watched.insert(server.pid, at_tracepoints);
        self.update_group(server.pid);
        // From this look the guard learns the server's program, before any uprobe goes into it.
        self.guard.iter().for_each(|guard| _ = guard.look());
        self.cover(self.coverage)
    }

    fn update_group(&mut self, pid: Pid) {
        let has_any = self.watched.keys().any(|other| other % PID_GROUPS == pid % PID_GROUPS);
        // The index is in range, and an array needs no memory for it.
        let _ = self.groups.set(pid % PID_GROUPS, u32::from(has_any), 0);
    }

    /// Puts a set of probes in a process's code, unless it has the set with this number.
    pub fn attach(
        &mut self,
        pid: Pid,
        number: usize,
        file: &File,
        set: &Sites,
    ) -> Result<(), CaptureError> {
        self.links().attach((pid, number), file, set)
    }

    /// Whether [`Self::attach`] would now fail with [`CaptureError::WouldBlockForks`].
    pub fn would_block_forks(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.check().is_err())
    }

    pub fn detach(&mut self, pid: Pid, number: usize) {
        self.links().detach(|owner, own| (owner, own) == (pid, number));
    }

    /// Watched processes that have exited or started another program.
    pub fn departed(&self) -> Vec<Pid> {
        self.watched.keys().copied().filter(|pid| self.processes.get(pid, 0).is_err()).collect()
    }

    /// Stops reporting a process, which then counts as departed.
    pub fn unwatch(&mut self, pid: Pid) {
        // This fails only when the kernel has already done it.
        let _ = self.processes.remove(&pid);
    }

    pub fn forget(&mut self, pid: Pid) {
        self.unwatch(pid);
        self.links().detach(|owner, _| owner == pid);
        let _ = (self.layouts.remove(&pid), self.tokio.remove(&pid));
        self.watched.remove(&pid);
        self.update_group(pid);
        // A tracepoint that stays attached costs only time.
        let _ = self.cover(self.coverage);
        let keys = self.tasks.keys().flatten().take(1 << 20);
        for key in keys.filter(|key| key.0.pid == u64::from(pid)).collect::<Vec<_>>() {
            let _ = self.tasks.remove(&key);
        }
    }
}
