//! The loaded kernel program: its probes, and the processes that it watches.

use std::{collections::BTreeMap, num::NonZeroU32, os::fd::AsRawFd};

use aya::{
    Btf, Ebpf, EbpfLoader, Endianness,
    maps::{Array, HashMap, MapData},
    programs::{
        BtfTracePoint, Program, UProbe,
        tp_btf::BtfTracePointLinkId,
        uprobe::{UProbeLinkId, UProbeScope},
    },
};
use borehole_common::{
    maps::{MAX_PROCESSES, Process, TaskContext, TaskKey, wants},
    policy::Policy,
};

use super::{
    CaptureError, Plain, Reader, btf::KernelTypes, event::Pid, host, layout, syscalls, take_map,
};
use crate::binary::GoRuntime;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/borehole.bpf.o");

const SPAWN_PROBE: &str = "goroutine_started";
/// Each program has its tracepoint's name. Ends are attached before their beginnings.
const TRACEPOINTS: [(&str, Depth); 7] = [
    ("sched_process_exit", Depth::Sockets),
    ("sched_process_exec", Depth::Sockets),
    ("block_rq_complete", Depth::Drives),
    ("block_bio_complete", Depth::Drives),
    ("block_bio_queue", Depth::Drives),
    ("sys_exit", Depth::Sockets),
    ("sys_enter", Depth::Sockets),
];

/// How far down to look. Each level includes those before it, and costs the server more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Sockets,
    Files,
    Drives,
}

pub struct Probes {
    program: Ebpf,
    depth: Depth,
    processes: HashMap<MapData, Pid, Plain<Process>>,
    tasks: HashMap<MapData, Plain<TaskKey>, Plain<TaskContext>>,
    policy: Array<MapData, Plain<Policy>>,
    attached: BTreeMap<&'static str, BtfTracePointLinkId>,
    watched: BTreeMap<Pid, Option<UProbeLinkId>>,
}

impl Probes {
    /// Passes every program through the verifier and attaches the tracepoints that `depth` needs.
    /// Nothing is reported until a process is watched.
    pub fn load(depth: Depth) -> Result<(Self, Reader), CaptureError> {
        host::check_privileges()?;
        let bytes = host::read_btf()?;
        let unreadable = || CaptureError::OldKernel("its BTF cannot be parsed".into());
        let types = KernelTypes::parse(&bytes).ok_or_else(unreadable)?;
        let settings = Plain(layout::settings(&types, host::pid_namespace()?)?);
        let btf = Btf::parse(&bytes, Endianness::default()).map_err(|_| unreadable())?;
        let mut program = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", &settings, true)
            .override_global("CALL_SHAPES", &Plain(syscalls::shapes()), true)
            .load(OBJECT)
            .map_err(|error| CaptureError::from_kernel("create BPF maps", &error))?;
        let reader = Reader::new(&mut program, layout::preflush_mask(&types));
        let mut probes = Self {
            processes: take_map(&mut program, "PROCESSES"),
            tasks: take_map(&mut program, "TASKS"),
            policy: take_map(&mut program, "POLICY"),
            attached: BTreeMap::new(),
            program,
            depth,
            watched: BTreeMap::new(),
        };
        let refused = |name, error| CaptureError::from_kernel(&format!("load {name}"), &error);
        probes.named::<UProbe>(SPAWN_PROBE).load().map_err(|error| refused(SPAWN_PROBE, error))?;
        for (name, _) in TRACEPOINTS {
            probes
                .named::<BtfTracePoint>(name)
                .load(name, &btf)
                .map_err(|error| refused(name, error))?;
        }
        probes.set_depth(depth)?;
        Ok((probes, reader))
    }

    pub fn depth(&self) -> Depth {
        self.depth
    }

    /// Attaches and detaches tracepoints. Each process must then be watched and followed again.
    pub fn set_depth(&mut self, depth: Depth) -> Result<(), CaptureError> {
        self.depth = depth;
        for (name, needed_from) in TRACEPOINTS {
            let link = match (self.attached.remove(name), depth >= needed_from) {
                (Some(link), true) => Ok(Some(link)),
                (Some(link), false) => {
                    self.named::<BtfTracePoint>(name).detach(link).map(|()| None)
                }
                (None, true) => self.named::<BtfTracePoint>(name).attach().map(Some),
                (None, false) => Ok(None),
            };
            let link =
                link.map_err(|error| CaptureError::from_kernel(&format!("attach {name}"), &error))?;
            self.attached.extend(link.map(|link| (name, link)));
        }
        Ok(())
    }

    pub fn set_policy(&mut self, policy: Policy) -> Result<(), CaptureError> {
        self.policy
            .set(0, Plain(policy), 0)
            .map_err(|error| CaptureError::from_kernel("set the sampling", &error))
    }

    fn named<P>(&mut self, name: &str) -> &mut P
    where
        for<'a> &'a mut P: TryFrom<&'a mut Program>,
    {
        let found = self.program.program_mut(name).and_then(|program| program.try_into().ok());
        found.unwrap_or_else(|| panic!("the kernel program {name} does not match the agent"))
    }

    /// The most instructions that the verifier had to look at for one program, where it says.
    pub fn verified_instructions(&self) -> Option<u32> {
        let counts = self.program.programs().map(|(name, program)| {
            let count = program.info().ok()?.verified_instruction_count()?;
            log::debug!("{name}: {count} instructions verified");
            Some(count)
        });
        counts.max().flatten()
    }

    /// How often the kernel skipped a probe because it was already running on that CPU.
    pub fn skipped_runs(&self) -> u64 {
        let of = |program: &Program| {
            let descriptor = std::os::fd::AsFd::as_fd(program.fd().ok()?).as_raw_fd();
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
            info.lines()
                .find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        self.program.programs().filter_map(|(_, program)| of(program)).sum()
    }

    /// Starts reporting a process. `stacks` says whether anything in them can be named.
    pub fn watch(
        &mut self,
        pid: Pid,
        go: Option<&GoRuntime>,
        stacks: bool,
    ) -> Result<(), CaptureError> {
        let files = self.depth >= Depth::Files;
        let process = Process {
            wants: if files { wants::FILES | if stacks { wants::STACKS } else { 0 } } else { 0 },
            g_goid: go.map_or(0, |go| go.g_goid),
            g_m: go.map_or(0, |go| go.g_m),
            m_curg: go.map_or(0, |go| go.m_curg),
        };
        let full = |_| CaptureError::TooManyProcesses(MAX_PROCESSES);
        self.processes.insert(pid, Plain(process), 0).map_err(full)?;
        self.watched.entry(pid).or_default();
        Ok(())
    }

    /// Follows the goroutines that a process starts, through a probe at `offset` in the
    /// very file that was analysed.
    pub fn follow_goroutines(
        &mut self,
        pid: Pid,
        executable: &std::fs::File,
        offset: u64,
    ) -> Result<(), CaptureError> {
        let Some(process) = NonZeroU32::new(pid).filter(|_| self.depth >= Depth::Files) else {
            self.unfollow(pid);
            return Ok(());
        };
        if let Some(Some(_)) = self.watched.get(&pid) {
            return Ok(());
        }
        let path = format!("/proc/self/fd/{}", executable.as_raw_fd());
        let link = self
            .named::<UProbe>(SPAWN_PROBE)
            .attach(offset, path, UProbeScope::OneProcess(process))
            .map_err(|error| CaptureError::from_kernel("attach a uprobe", &error))?;
        self.watched.insert(pid, Some(link));
        Ok(())
    }

    /// Watched processes that have exited or started another program.
    pub fn departed(&self) -> Vec<Pid> {
        self.watched.keys().copied().filter(|pid| self.processes.get(pid, 0).is_err()).collect()
    }

    fn unfollow(&mut self, pid: Pid) {
        if let Some(link) = self.watched.get_mut(&pid).and_then(Option::take) {
            let _ = self.named::<UProbe>(SPAWN_PROBE).detach(link);
        }
    }

    /// Stops reporting a process, which then counts as departed.
    pub fn unwatch(&mut self, pid: Pid) {
        // This fails only when the kernel has already done it.
        let _ = self.processes.remove(&pid);
    }

    pub fn forget(&mut self, pid: Pid) {
        self.unwatch(pid);
        self.unfollow(pid);
        self.watched.remove(&pid);
        let keys = self.tasks.keys().flatten().take(1 << 20);
        for key in keys.filter(|key| key.0.pid == u64::from(pid)).collect::<Vec<_>>() {
            let _ = self.tasks.remove(&key);
        }
    }
}
