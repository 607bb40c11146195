//! The typed events that the kernel program and the scanners report.

mod decode;
mod drive_load;
pub mod network;
pub mod schedule;

use std::net::SocketAddr;

pub use borehole_common::events::{Context, Task};
use borehole_common::{events as raw, policy};
pub use decode::{KernelConstants, block, decode, text_in};
pub use drive_load::{DriveLoad, UserKind};
use network::NetworkStep;
use schedule::Schedule;

use crate::{
    syscalls::SystemCall,
    time::{KernelTime, Moment},
};

/// A process id in the agent's PID namespace.
pub type Pid = u32;

pub struct Event<'a> {
    pub pid: Pid,
    pub time: KernelTime,
    /// How many events the kernel had dropped before this one.
    pub lost_before: u64,
    pub body: Body<'a>,
}

pub enum Body<'a> {
    Socket(SocketCall<'a>),
    File(FileCall<'a>),
    Content(Content<'a>),
    /// The start of a key that a thread looks up.
    DatabaseKey(Content<'a>),
    Spawn(Spawn<'a>),
    Block(BlockRequest),
    Function(FunctionCall<'a>),
    Schedule(Schedule<'a>),
    /// The runtime has had the whole process stopped since then.
    Pause(KernelTime),
    Network(NetworkStep<'a>),
    CpuSample(CpuSample<'a>),
}

/// A timer has found a task of the process running.
pub struct CpuSample<'a> {
    pub task: Task,
    /// The id of the goroutine that started it, or 0.
    pub parent_goid: u64,
    pub stack: Stack<'a>,
}

/// Lets the pure stages know the time. All events before `now` have been delivered.
pub struct Tick {
    pub now: Moment,
    pub lost_before: u64,
    pub in_flight: Vec<UnfinishedCall>,
}

pub struct UnfinishedCall {
    pub pid: Pid,
    pub task: Task,
    pub context: Context,
    pub start: KernelTime,
    pub span_name: &'static str,
    pub arguments: [u64; 4],
    /// Known for a call that has lasted a while: on a descriptor, or while waits are traced.
    pub path: Option<String>,
}

/// A file call in which a scan has found a thread asleep.
pub struct BlockedCall {
    pub pid: Pid,
    pub span_name: &'static str,
    pub path: Option<String>,
    pub kernel_function: Option<String>,
    /// The first and the last scan that found it. The call has lasted at least that long.
    pub since: KernelTime,
    pub seen: KernelTime,
    pub has_returned: bool,
}

/// The kernel's sampling of a piece of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SamplingDecision(pub u64);

impl SamplingDecision {
    pub fn random(self) -> u64 {
        self.0 & policy::RANDOM
    }

    /// Another sampling decision, for one of the many requests that share this one.
    pub fn derived(self, number: u64) -> Self {
        let mixed = std::hash::BuildHasher::hash_one(
            &foldhash::quality::FixedState::with_seed(self.0),
            number,
        );
        Self(mixed & policy::RANDOM | policy::DETAILED)
    }

    pub fn in_detail(self) -> Self {
        Self(self.0 | policy::DETAILED)
    }

    /// Whether the work started between two slots of the deep tier, where no rate can keep it whole.
    pub fn is_outside_slot(self) -> bool {
        self.0 & policy::OUTSIDE_SLOT != 0
    }

    /// Whether every call was reported, rather than only those that stood out.
    pub fn is_detailed(self) -> bool {
        self.0 & policy::DETAILED != 0
    }
}

/// The sum of calls of one kind, or on one device, that were not reported singly.
#[derive(Clone)]
pub struct Total {
    pub of: TotalOf,
    pub count: u64,
    pub nanoseconds: u64,
    pub bytes: u64,
}

#[derive(Clone)]
pub enum TotalOf {
    Call(&'static str),
    Device(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketAction {
    Received,
    Sent,
    EndOfInput,
    Failed,
    Closed,
}

#[derive(Clone, Copy)]
pub struct SocketCall<'a> {
    pub task: Task,
    pub sampling: SamplingDecision,
    pub connection: u32,
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub action: SocketAction,
    /// The process made the connection, rather than accepted it.
    pub dialled: bool,
    /// False for the later pieces of a large call.
    pub starts_call: bool,
    /// The connection has TLS. The bytes and their places are those of its plain text.
    pub encrypted: bool,
    /// Since when the process had been waiting for the peer to send, or to take, these bytes.
    pub waiting_since: Option<KernelTime>,
    /// When the bytes of a read had arrived in the socket, if they lay there for 10 ms or more.
    pub arrived: Option<KernelTime>,
    /// TCP sequence numbers just before these bytes.
    pub read_at: u32,
    pub write_at: u32,
    pub length: u32,
    /// The first of those `length` bytes.
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub thread: u32,
    pub start: KernelTime,
}

pub struct FileCall<'a> {
    pub id: CallId,
    pub task: Task,
    pub context: Context,
    pub call: &'static SystemCall,
    pub result: i64,
    /// Where in its file a read or write began. Known only of a server that speaks RPC.
    pub position: u64,
    pub path: Option<String>,
    /// Where a rename, link or copy leads.
    pub destination: Option<String>,
    pub path_cut: bool,
    pub block_requests: u32,
    pub stack: Stack<'a>,
}

/// Some of what a thread's next file call has written.
pub struct Content<'a> {
    pub thread: u32,
    pub starts_call: bool,
    pub data: &'a [u8],
}

pub struct Spawn<'a> {
    pub parent: Task,
    pub child: Task,
    pub context: Context,
    pub stack: Stack<'a>,
}

pub struct FunctionCall<'a> {
    pub task: Task,
    pub context: Context,
    pub stack: Stack<'a>,
    pub uprobe: UprobeEvent<'a>,
}

/// Which probe a task has passed. `set` is the index of its set among the program's.
#[derive(Clone, Copy)]
pub enum UprobeEvent<'a> {
    Entered {
        set: u32,
        argument: &'a [u8],
    },
    Returned {
        set: u32,
    },
    RequestSent {
        method: &'a [u8],
        host: &'a [u8],
    },
    /// The connection is 0 if it was not found.
    RequestConnected {
        connection: u32,
        local_port: u16,
        peer: SocketAddr,
    },
    RequestAnswered {
        status: Option<u16>,
    },
    /// The task has begun to serve the stream in its context.
    StreamStarted,
    CallQueued(GridCall<'a>),
    /// The task has taken over the wait for a stream that another has queued.
    CallAwaited(GridCall<'a>),
    CallAnswered {
        size: u64,
        error: Option<&'a [u8]>,
    },
    /// The task's context is now that of the call's handler.
    CallReceived(GridCall<'a>),
    CallServed,
    GrpcOpened(GrpcStream<'a>),
    /// `code` is a gRPC status.
    GrpcClosed {
        address: u64,
        code: u64,
    },
    /// The task's context is now that of the stream's handler.
    GrpcReceived(GrpcStream<'a>),
}

#[derive(Clone, Copy)]
pub struct GrpcStream<'a> {
    /// Of grpc-go's record of it, or 0 if it could not be opened.
    pub address: u64,
    pub id: u64,
    pub method: &'a [u8],
    /// Their ports are 0 unless it is on a TCP connection.
    pub client: SocketAddr,
    pub server: SocketAddr,
}

#[derive(Clone, Copy)]
pub struct GridCall<'a> {
    /// Of its caller, of its callee, and its own.
    pub ids: [u64; 3],
    pub handler: u8,
    pub size: u64,
    /// The URL of the other end.
    pub other: &'a [u8],
}

pub struct BlockRequest {
    /// Its start is 0 if the request failed while no probe saw who queued it.
    pub call: CallId,
    pub queued: KernelTime,
    /// When the driver was given it. A stacked device has no such moment.
    pub issued: Option<KernelTime>,
    pub span_name: &'static str,
    pub bytes: u32,
    pub failed: bool,
    pub device: String,
}

/// Return addresses, innermost first.
#[derive(Clone, Copy)]
pub struct Stack<'a>(pub &'a [[u8; 8]]);

impl Stack<'_> {
    pub fn outermost_first(self) -> impl Iterator<Item = u64> {
        self.0.iter().rev().map(|address| u64::from_ne_bytes(*address))
    }

    /// Whether the outer frames are missing.
    pub fn is_cut(self) -> bool {
        self.0.len() >= raw::CALL_FRAMES
    }
}

/// A connection with bytes that its server has not read.
#[derive(Clone, Copy)]
pub struct UnreadSocket {
    pub pid: Pid,
    /// The socket's inode, or 0 while it is in the accept queue.
    pub connection: u32,
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub bytes: u32,
    /// The first and the last scan that found these bytes.
    pub since: KernelTime,
    pub seen: KernelTime,
}
