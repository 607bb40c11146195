//! Which tracepoints are attached for what is wanted, and which tier each belongs to.

use Need::{
    DriveUsers, Network, PageFaults, Reaching, SocketTracepoints, SystemCalls, Uring, Waits,
};
use Tier::{Base, Deep};
use borehole_model::trace_type::Depth;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Coverage {
    pub depth: Depth,
    pub waits: bool,
    pub network: bool,
    pub drive_users: bool,
    pub cpu_samples: bool,
}

/// Where the sockets of the watched processes are read.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SocketSources {
    pub system_calls: bool,
    pub tracepoints: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Reaching(Depth),
    SystemCalls,
    SocketTracepoints,
    /// A kernel that refuses the programs of one of these costs only that.
    Uring(Depth),
    Waits,
    Network,
    DriveUsers,
    PageFaults,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tier {
    Base,
    Deep,
}

pub(super) const URING_SUBMISSION: &str = "io_uring_submit_req";
/// Linux has it from 6.12 on.
pub(super) const PAGE_FAULT: &str = "mm_filemap_fault";
/// Ends are attached before their beginnings.
pub(super) const PROGRAMS: [(&str, Need, Tier); 21] = [
    ("io_uring_complete", Uring(Depth::Sockets), Base),
    ("io_uring_file_get", Uring(Depth::Drives), Base),
    (URING_SUBMISSION, Uring(Depth::Sockets), Base),
    ("sched_process_exit", Reaching(Depth::Sockets), Base),
    ("sched_process_exec", Reaching(Depth::Sockets), Base),
    ("sock_send_length", SocketTracepoints, Base),
    ("sock_recv_length", SocketTracepoints, Base),
    ("block_rq_complete", Reaching(Depth::Drives), Base),
    ("block_bio_complete", Reaching(Depth::Drives), Base),
    ("block_bio_queue_counted", DriveUsers, Base),
    ("tcp_retransmit_skb", Network, Base),
    ("block_rq_issue", Reaching(Depth::Drives), Deep),
    ("block_split", Reaching(Depth::Drives), Deep),
    ("block_bio_queue", Reaching(Depth::Drives), Deep),
    (PAGE_FAULT, PageFaults, Deep),
    ("sched_waking", Waits, Deep),
    ("sched_switch", Waits, Deep),
    ("inet_sock_set_state", Network, Deep),
    ("sys_exit_network", Network, Deep),
    ("sys_exit", SystemCalls, Deep),
    ("sys_enter", SystemCalls, Deep),
];

/// A program has its tracepoint's name, unless two share one.
pub(super) fn tracepoint_of(program: &str) -> &str {
    let suffixes = ["_continued", "_network", "_counted"];
    suffixes.into_iter().find_map(|suffix| program.strip_suffix(suffix)).unwrap_or(program)
}

impl Coverage {
    /// Whether it takes any probe of the deep tier.
    pub fn is_deep(self) -> bool {
        self.depth >= Depth::Files || self.waits || self.network
    }
}

impl Need {
    pub fn of(program: &str) -> Self {
        let found = PROGRAMS.into_iter().find(|(name, ..)| *name == program);
        found.map_or(SystemCalls, |(_, need, _)| need)
    }

    /// What goes untraced if its programs are refused. Nothing if tracing cannot go on without.
    pub fn subject(self) -> Option<&'static str> {
        match self {
            Reaching(_) | SystemCalls | SocketTracepoints => None,
            Uring(_) => Some("io_uring"),
            Waits => Some("the scheduler"),
            Network => Some("DNS and TCP"),
            DriveUsers => Some("the users of drives"),
            PageFaults => Some("page faults"),
        }
    }

    /// Whether some server's requests are read through it, which puts it in the base tier.
    pub fn reads(self, sockets: SocketSources) -> bool {
        self == SystemCalls && sockets.system_calls
    }

    pub fn is_part_of(self, coverage: Coverage, sockets: SocketSources) -> bool {
        match self {
            Reaching(depth) | Uring(depth) => coverage.depth >= depth,
            SystemCalls => coverage.depth >= Depth::Files || sockets.system_calls,
            SocketTracepoints => sockets.tracepoints,
            Waits => coverage.waits,
            Network => coverage.network,
            DriveUsers => coverage.drive_users,
            PageFaults => coverage.depth >= Depth::Files,
        }
    }
}
