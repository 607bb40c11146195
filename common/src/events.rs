//! What the kernel program writes to the ring. Each record starts with a [`Header`].

use bytemuck::{Pod, Zeroable};

/// Values of [`Header::kind`].
pub mod kind {
    pub const SOCKET: u32 = 1;
    pub const FILE: u32 = 2;
    pub const SPAWN: u32 = 3;
    pub const BLOCK: u32 = 4;
    pub const FUNCTION: u32 = 5;
    /// A [`super::SocketEvent`] with some of what a thread's next file event wrote.
    pub const CONTENT: u32 = 6;
    // These three are a [`super::ScheduleEvent`].
    pub const GOROUTINE: u32 = 7;
    pub const THREAD: u32 = 8;
    pub const PAUSE: u32 = 9;
    pub const NETWORK: u32 = 10;
    pub const CPU_SAMPLE: u32 = 11;
    /// A [`super::SocketEvent`] with the start of a key that a thread looks up in its database.
    pub const DATABASE_KEY: u32 = 12;
}

/// Values of [`NetworkEvent::step`].
pub mod step {
    // A datagram follows the first two.
    pub const QUERY_SENT: u32 = 1;
    pub const ANSWER_READ: u32 = 2;
    pub const QUERIES_DROPPED: u32 = 3;
    /// The first value is the error's number.
    pub const CONNECT_ENDED: u32 = 4;
    /// The first value is 1 when the task that read the answer had also asked.
    pub const PEER_ANSWERED: u32 = 5;
    pub const ACCEPTED: u32 = 6;
    /// The first value is how many packets.
    pub const RETRANSMITTED: u32 = 7;
    /// The values are packets out of order, and ticks for which the peer's window was full.
    pub const FLOW_DISTURBED: u32 = 8;
}

/// Values of [`SocketEvent::action`].
pub mod action {
    pub const RECEIVED: u8 = 1;
    pub const SENT: u8 = 2;
    pub const END_OF_INPUT: u8 = 3;
    pub const FAILED: u8 = 4;
    pub const CLOSED: u8 = 5;
}

/// The deepest stack taken at a file call: the kernel's default limit.
pub const CALL_FRAMES: usize = 127;
/// The deepest stack taken where a goroutine starts.
pub const SPAWN_FRAMES: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub kind: u32,
    /// As the agent's PID namespace numbers it.
    pub pid: u32,
    /// Nanoseconds since boot, suspend included.
    pub time: u64,
    /// How many records the ring had refused before this one.
    pub ring_losses: u64,
}

/// A goroutine or a task of tokio, or a thread when `goid` is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Task {
    /// The address of the runtime's `g`, which later goroutines reuse; or the thread id.
    pub slot: u64,
    pub goid: u64,
}

impl Task {
    /// No address of a `g` has this bit.
    const OF_TOKIO: u64 = 1 << 63;
    /// Nothing says when a task of tokio ends, so a later one takes its slot.
    const TOKIO_SLOTS: u64 = 16_384;

    pub fn of_tokio(id: u64) -> Self {
        Self { slot: Self::OF_TOKIO | (id % Self::TOKIO_SLOTS), goid: id }
    }

    pub fn is_of_tokio(self) -> bool {
        self.slot & Self::OF_TOKIO != 0
    }
}

/// The connection that a task works for. The agent turns it into a request.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Context {
    /// The socket's inode number, or 0 for none.
    pub connection: u32,
    /// The TCP sequence number that the connection's reader had reached.
    pub read_to: u32,
    /// The HTTP/2 stream, or 0.
    pub stream: u64,
    /// When this line of goroutines was started; 0 in the task that the context was made for.
    pub branched: u64,
    /// The sampling of the work; see [`crate::policy`].
    pub sampling: u64,
}

impl Context {
    /// In place of a connection: the task serves a multiplexed call, whose sampling decision is its stream.
    pub const SERVES_CALL: u32 = u32::MAX;
    pub const NONE: Self = Self { connection: 0, read_to: 0, stream: 0, branched: 0, sampling: 0 };
}

/// Followed by the bytes that were copied, which may be fewer than `length`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SocketEvent {
    pub header: Header,
    pub task: Task,
    /// The sampling of the request that the connection is on.
    pub sampling: u64,
    /// Since when the process has been waiting for the peer to let this call through, or 0.
    pub waiting_since: u64,
    /// When the bytes of a read had arrived in the socket, if they lay there for long; or 0.
    pub arrived: u64,
    pub connection: u32,
    pub action: u8,
    /// 1 when the process made the connection, rather than accepted it.
    pub dialled: u8,
    /// 1 when this record continues the call of the one before it.
    pub continued: u8,
    /// 1 when the connection has TLS, and the bytes and their places are those of its plain text.
    pub encrypted: u8,
    /// The TCP sequence number of each direction, just before these bytes.
    pub read_at: u32,
    pub write_at: u32,
    /// The bytes of the stream that this record accounts for.
    pub length: u32,
    pub endpoints: Endpoints,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Endpoints {
    pub local_port: u16,
    /// In network byte order.
    pub peer_port: [u8; 2],
    /// In network byte order. IPv4 is mapped into IPv6.
    pub peer_address: [u32; 4],
    pub local_address: [u32; 4],
}

/// Followed by two paths and a stack, of the lengths given here.
/// A path is a run of NUL-terminated pieces, the last piece first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FileEvent {
    pub header: Header,
    pub task: Task,
    pub context: Context,
    pub start: u64,
    pub result: i64,
    /// Where in its file a read or write began, in a process that speaks RPC.
    pub position: u64,
    pub thread: u32,
    pub number: u32,
    /// How many block requests the call queued, if all of them are reported.
    pub bios: u32,
    /// Bit `n` is set when path `n` could not be followed to the root.
    pub cut_paths: u32,
    pub path_lengths: [u32; 2],
    pub stack_length: u64,
}

/// Followed by a stack.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SpawnEvent {
    pub header: Header,
    pub parent: Task,
    pub child: Task,
    pub context: Context,
}

/// A probe in a Go function was passed. What the fields hold depends on its [`crate::hooks`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FunctionEvent {
    pub header: Header,
    pub task: Task,
    pub context: Context,
    pub cookie: u64,
    /// A request's method after a byte with its length, a response's status, or a connection. For
    /// a call, its size after a byte with its handler, or with whether it failed.
    pub value: u64,
    /// Of a call's caller, of its callee, and of the call. For gRPC, a stream's address and its id.
    pub ids: [u64; 3],
    pub endpoints: Endpoints,
    pub padding: u32,
    pub text_length: u64,
    /// A string argument, the other end's host, or an error.
    pub text: [u8; 128],
    pub stack_length: u64,
    pub stack: [[u8; 8]; SPAWN_FRAMES],
}

/// A finished block request. `thread` and `call_start` name the call that queued it. They are 0
/// for a request that failed on a server's disk while no probe saw who queued it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BlockEvent {
    pub header: Header,
    pub call_start: u64,
    pub queued: u64,
    /// When the driver was given it, or 0.
    pub issued: u64,
    pub thread: u32,
    /// The bio's `bi_opf`.
    pub operation: u32,
    pub bytes: u32,
    /// A `blk_status_t`; 0 is success.
    pub status: u32,
    pub device: [u8; 32],
}

/// A task has slept, then waited for a CPU, and then run until the header's time. Any of the three
/// can be empty. A long sleep is followed by a goroutine's stack, or by [`SleeperNames`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScheduleEvent {
    pub header: Header,
    pub task: Task,
    pub context: Context,
    pub asleep_since: u64,
    pub ready_since: u64,
    pub running_since: u64,
    /// The start of the file call that a thread slept in, or 0.
    pub call_start: u64,
    pub thread: u32,
    /// 1 when its cgroup had used up its share of the CPUs.
    pub is_throttled: u32,
    pub tail_length: u64,
}

/// A timer has found a task running.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuSampleEvent {
    pub header: Header,
    pub task: Task,
    /// The id of the goroutine that started it, or 0.
    pub parent_goid: u64,
    pub stack_length: u64,
    pub stack: [[u8; 8]; SPAWN_FRAMES],
}

/// Each is text that ends with a NUL.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SleeperNames {
    pub thread: [u8; 16],
    /// Empty unless it is a thread of the same process.
    pub waker: [u8; 16],
    /// Innermost first, with spaces between them.
    pub kernel_functions: [u8; 512],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct NetworkEvent {
    pub header: Header,
    pub task: Task,
    pub context: Context,
    pub start: u64,
    pub values: [u64; 2],
    pub tail_length: u64,
    /// The socket's inode number; for DNS, its descriptor.
    pub connection: u32,
    pub step: u32,
    pub endpoints: Endpoints,
    pub padding: u32,
}
