//! Which tracepoints are attached for what is wanted.

use Need::{DriveUsers, Network, Reaching, Waits};
use borehole_model::trace_type::Depth;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Coverage {
    pub depth: Depth,
    pub waits: bool,
    pub network: bool,
    pub drive_users: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Reaching(Depth),
    /// A kernel that refuses the programs of one of these costs only that.
    Uring(Depth),
    Waits,
    Network,
    DriveUsers,
}

pub(super) const URING_SUBMISSION: &str = "io_uring_submit_req";
/// Ends are attached before their beginnings.
pub(super) const PROGRAMS: [(&str, Need); 18] = [
    ("io_uring_complete", Need::Uring(Depth::Sockets)),
    ("io_uring_file_get", Need::Uring(Depth::Drives)),
    (URING_SUBMISSION, Need::Uring(Depth::Sockets)),
    ("sched_process_exit", Reaching(Depth::Sockets)),
    ("sched_process_exec", Reaching(Depth::Sockets)),
    ("block_rq_complete", Reaching(Depth::Drives)),
    ("block_bio_complete", Reaching(Depth::Drives)),
    ("block_rq_issue", Reaching(Depth::Drives)),
    ("block_split", Reaching(Depth::Drives)),
    ("block_bio_queue", Reaching(Depth::Drives)),
    ("block_bio_queue_counted", DriveUsers),
    ("sched_waking", Waits),
    ("sched_switch", Waits),
    ("inet_sock_set_state", Network),
    ("tcp_retransmit_skb", Network),
    ("sys_exit_network", Network),
    ("sys_exit", Reaching(Depth::Sockets)),
    ("sys_enter", Reaching(Depth::Sockets)),
];

/// A program has its tracepoint's name, unless two share one.
pub(super) fn tracepoint_of(program: &str) -> &str {
    let suffixes = ["_continued", "_network", "_counted"];
    suffixes.into_iter().find_map(|suffix| program.strip_suffix(suffix)).unwrap_or(program)
}

impl Need {
    pub fn of(program: &str) -> Self {
        let found = PROGRAMS.into_iter().find(|(name, _)| *name == program);
        found.map_or(Reaching(Depth::Sockets), |(_, need)| need)
    }

    /// What goes untraced if its programs are refused. Nothing if tracing cannot go on without.
    pub fn subject(self) -> Option<&'static str> {
        match self {
            Reaching(_) => None,
            Self::Uring(_) => Some("io_uring"),
            Waits => Some("the scheduler"),
            Network => Some("DNS and TCP"),
            DriveUsers => Some("the users of drives"),
        }
    }

    pub fn is_part_of(self, coverage: Coverage) -> bool {
        match self {
            Reaching(depth) | Self::Uring(depth) => coverage.depth >= depth,
            Waits => coverage.waits,
            Network => coverage.network,
            DriveUsers => coverage.drive_users,
        }
    }
}
