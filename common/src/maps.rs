//! Keys and values of the maps that the agent reads or writes.

use bytemuck::{Pod, Zeroable};

use crate::events::{BlockEvent, Context, Task};

pub const MAX_PROCESSES: u32 = 1024;

/// What the task iterator writes for a thread that sleeps while its process's memory is locked.
pub mod locked_memory {
    /// A change of a uprobe would wait for it only if its process forked meanwhile.
    pub const MAY_BLOCK: u8 = 0;
    /// A change of a uprobe would wait for it now.
    pub const BLOCKS: u8 = 1;
}
/// Pids fall into this many groups, by their remainder.
pub const PID_GROUPS: u32 = 4096;
pub const RING_BYTES: u32 = 16 << 20;
/// The agent is woken when the ring holds more than this.
pub const WAKE_BYTES: u32 = RING_BYTES / 16;

/// Bits of [`Process::wants`].
pub mod wants {
    pub const FILES: u32 = 1;
    pub const STACKS: u32 = 2;
    pub const OPENSSL: u32 = 4;
    /// Connections that it makes, framed traffic whole, every file call, and what writes begin with.
    pub const RPC: u32 = 8;
    /// Its goroutines' changes of state are probed.
    pub const WAITS: u32 = 16;
    /// Its sockets are read at the socket tracepoints, and not at its system calls.
    pub const SOCKET_TRACEPOINTS: u32 = 32;
    /// What TCP knows of its connections, such as lost packets.
    pub const NETWORK: u32 = 64;
    /// Its tasks of tokio are followed.
    pub const TOKIO: u32 = 128;
    /// It has gRPC, and any HTTP request may come from another of its product's processes.
    pub const GRPC: u32 = 256;
}

/// x86-64's `struct pt_regs` begins with the registers that a call keeps.
pub const CALLEE_SAVED_REGISTERS: usize = 6;

/// Indexes of the loss counters.
pub mod loss {
    pub const RING_FULL: u32 = 0;
    pub const THREAD_TABLE_FULL: u32 = 1;
    pub const TASK_TABLE_FULL: u32 = 2;
    pub const TLS_UNPLACED: u32 = 3;
    pub const URING_UNREAD: u32 = 4;
    pub const RING_CROWDED: u32 = 5;
    pub const SERIES_TABLE_FULL: u32 = 6;
    pub const USER_TABLE_FULL: u32 = 7;
    pub const BLOCK_TABLE_FULL: u32 = 8;
    pub const BLOCK_REQUEST_TOO_LARGE: u32 = 9;
    pub const COUNT: u32 = 10;
}

/// A selected process. The offsets are 0 unless it is a Go program.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    pub wants: u32,
    pub g_goid: u32,
    pub g_m: u32,
    pub m_curg: u32,
}

/// Offsets in the structs of a Go program's standard library, each named `struct_field`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GoLayout {
    /// The address of the descriptor of `*net.TCPConn`.
    pub tcp_connection_type: u64,
    /// In `net.netFD`.
    pub descriptor: u32,
    pub server_connection: u32,
    pub writer_state: u32,
    pub state_stream: u32,
    pub stream_id: u32,
    pub client_connection: u32,
    pub request_method: u32,
    pub request_url: u32,
    pub url_host: u32,
    pub response_status: u32,
    /// In `runtime.g`: where a goroutine that is not running will go on, and its frame there.
    pub g_address: u32,
    pub g_frame: u32,
    /// It is 0 before Go 1.21.
    pub g_parent_goid: u32,
    pub padding: u32,
    pub grid: GridLayout,
    pub grpc: GrpcLayout,
}

impl GoLayout {
    /// Whether its calls can be joined to their spans in other processes.
    pub fn has_hops(&self) -> bool {
        self.grid.message_handler | self.grpc.stream_client != 0
    }
}

/// The same for grpc-go. All are 0 without it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GrpcLayout {
    /// 1 when a stream starts with a pointer to the part that has its id and method, and not with that part.
    pub embeds_pointer: u32,
    pub stream_id: u32,
    pub stream_method: u32,
    pub stream_client: u32,
    pub client_connection: u32,
    pub server_connection: u32,
    pub status_message: u32,
    pub message_code: u32,
}

impl GrpcLayout {
    pub fn is_known(&self) -> bool {
        self.stream_client != 0
    }
}

pub const TOKIO_CANDIDATES: usize = 4;

/// The search for the thread-local in which a process keeps the id of its running task.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tokio {
    /// Its offset from the thread pointer, or 0 until a candidate has passed.
    pub trusted: i64,
    /// The ids that have been seen to be given out until then.
    pub first_id: u64,
    pub last_id: u64,
    pub candidates: [TokioCandidate; TOKIO_CANDIDATES],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TokioCandidate {
    pub offset: i32,
    /// How many of those ids it has held, and the last of them.
    pub matches: u32,
    pub last_id: u64,
}

/// The same for the library that multiplexes a cluster's calls. All are 0 without one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GridLayout {
    /// Bit `n` is set when handler `n` serves a subscription.
    pub endless_handlers: u64,
    pub call_id: u32,
    pub call_connection: u32,
    pub connection_id: u32,
    pub connection_remote_id: u32,
    pub connection_remote: u32,
    pub message_handler: u32,
}

impl GridLayout {
    pub fn is_known(&self) -> bool {
        self.message_handler != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TaskKey {
    pub pid: u64,
    pub slot: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TaskContext {
    pub goid: u64,
    pub context: Context,
    /// Since when a goroutine has been asleep, ready, and running. Each is 0 until it is reached.
    pub since: [u64; 3],
    /// [`crate::tier::Tier::switched`] when this was last written.
    pub switched: u64,
}

/// Where in the kernel a thread last slept, if that was in a file call or could not be interrupted.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct KernelSleep {
    pub since: u64,
    pub call_start: u64,
    pub frames: [u64; 10],
    /// The path that the call was given, with its NUL; empty if it had none, or a longer one.
    pub path: [u8; 256],
}

/// A disk's name, with zeroes after it.
pub type DiskName = [u8; 32];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DriveUser {
    pub disk: DiskName,
    /// The name of the process.
    pub name: [u8; 16],
    /// One of [`user_kind`].
    pub kind: u64,
}

pub mod user_kind {
    pub const TRACED: u64 = 0;
    pub const OTHER: u64 = 1;
    pub const KERNEL: u64 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Usage {
    pub requests: u64,
    pub bytes: u64,
}

/// The system call that a thread is in, or an io_uring operation.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Call {
    /// 0 between calls.
    pub start: u64,
    pub task: Task,
    pub context: Context,
    pub arguments: [u64; 4],
    /// The `struct sock` of the TCP connection that the call uses, or 0.
    pub socket: u64,
    /// The `struct file` of an operation, whose descriptor may be gone; or 0.
    pub file: u64,
    pub position: u64,
    /// When the bytes that the call reads had arrived, if they lay unread for long; or 0.
    pub arrived: u64,
    /// These two are known at its exit. In a register, an older verifier would walk each later
    /// loop once for every range that they have been compared into.
    pub end: u64,
    pub result: i64,
    /// The operation that the thread is carrying out: its start, and its key.
    pub issuing_start: u64,
    pub issuing: u32,
    /// The call's own key.
    pub thread: u32,
    pub connection: u32,
    pub read_at: u32,
    pub write_at: u32,
    /// 1 when the call writes to the socket.
    pub sends: u8,
    pub dialled: u8,
    /// 1 when the socket makes its caller wait, rather than fail with `EAGAIN`.
    pub blocks: u8,
    /// 1 when this is no system call, but a TLS library's read or write.
    pub is_plain_text: u8,
    /// Bit `n` is set when operand `n` is a file.
    pub files: u32,
    pub wants: u32,
    pub pid: u32,
    pub number: u32,
    pub bios: u32,
    /// The file system of the call's descriptor, or 0.
    pub device: u32,
    /// How many calls it stands for in its drive's histogram.
    pub weight: u64,
}

/// A bio that has not completed.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queued {
    pub event: BlockEvent,
    pub sampling: u64,
    /// When the driver was given the request that this bio is the first of, or 0.
    pub request_issued: u64,
    /// For a part that the kernel split off, the address of the bio that was queued; otherwise 0.
    pub split_from: u64,
    /// How many parts of a queued bio have not completed. The bio itself counts as one.
    pub parts_left: u64,
}
