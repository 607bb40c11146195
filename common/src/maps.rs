//! Keys and values of the maps that the agent reads or writes.

use bytemuck::{Pod, Zeroable};

use crate::events::{Context, Task};

pub const MAX_PROCESSES: u32 = 1024;
pub const RING_BYTES: u32 = 16 << 20;

/// Bits of [`Process::wants`].
pub mod wants {
    pub const FILES: u32 = 1;
    pub const STACKS: u32 = 2;
}

/// Indexes of the loss counters.
pub mod loss {
    pub const RING_FULL: u32 = 0;
    pub const THREAD_TABLE_FULL: u32 = 1;
    pub const TASK_TABLE_FULL: u32 = 2;
    pub const COUNT: u32 = 3;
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
}

/// The system call that a thread is in.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Call {
    /// 0 between calls.
    pub start: u64,
    pub task: Task,
    pub context: Context,
    pub arguments: [u64; 4],
    /// The `struct sock` of the accepted TCP connection that the call uses, or 0.
    pub socket: u64,
    pub connection: u32,
    pub read_at: u32,
    pub write_at: u32,
    /// 1 when the call writes to the socket.
    pub sends: u16,
    /// 1 when the socket makes its caller wait, rather than fail with `EAGAIN`.
    pub blocks: u16,
    /// Bit `n` is set when operand `n` is a file.
    pub files: u32,
    pub wants: u32,
    pub pid: u32,
    pub number: u32,
    pub bios: u32,
    /// The file system of the call's descriptor, or 0.
    pub device: u32,
}
