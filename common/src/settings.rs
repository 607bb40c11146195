//! Read-only globals that the agent fills in before loading. They hold everything that
//! differs between kernels and architectures, so one compiled program serves all.

use bytemuck::{Pod, Zeroable};

/// Byte offsets into kernel structs, each named `struct_member`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Offsets {
    pub task_files: u32,
    pub task_fs: u32,
    pub task_signal: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_id: u32,
    pub task_process_id: u32,
    pub task_state: u32,
    pub task_flags: u32,
    pub task_name: u32,
    pub task_memory: u32,
    pub task_minor_faults: u32,
    pub task_major_faults: u32,
    /// It is 0 on other architectures than x86-64.
    pub task_thread_pointer: u32,
    /// The root of the tree of the `vm_area_struct`s that map a file, and where each has its node.
    pub mapping_areas: u32,
    pub area_in_mapping: u32,
    pub area_flags: u32,
    pub area_file: u32,
    pub area_memory: u32,
    /// The count in `mmap_lock`, which is 0 while the lock is free. The offset is 0 in a kernel without one.
    pub memory_lock: u32,
    pub memory_executable: u32,
    /// Both are 0 in a kernel without limits on CPU time.
    pub task_run_queue: u32,
    pub run_queue_throttle_count: u32,
    pub signal_live: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_nr: u32,
    pub upid_ns: u32,
    pub pid_namespace_inum: u32,
    pub files_fdt: u32,
    pub fdtable_max_fds: u32,
    pub fdtable_fd: u32,
    pub file_inode: u32,
    pub file_flags: u32,
    pub file_path: u32,
    pub file_position: u32,
    pub file_private_data: u32,
    pub fs_root: u32,
    pub fs_pwd: u32,
    pub path_mnt: u32,
    pub path_dentry: u32,
    pub inode_mode: u32,
    pub inode_ino: u32,
    pub inode_sb: u32,
    pub super_block_magic: u32,
    pub super_block_dev: u32,
    pub dentry_parent: u32,
    pub dentry_name: u32,
    pub vfsmount_root: u32,
    pub mount_mnt: u32,
    pub mount_parent: u32,
    pub mount_mountpoint: u32,
    pub socket_sk: u32,
    pub sock_family: u32,
    pub sock_flags: u32,
    pub sock_protocol: u32,
    pub sock_max_ack_backlog: u32,
    pub sock_num: u32,
    pub sock_dport: u32,
    pub sock_daddr: u32,
    /// 0 in a kernel without IPv6.
    pub sock_v6_daddr: u32,
    pub sock_saddr: u32,
    pub sock_v6_saddr: u32,
    pub sock_error: u32,
    pub sock_socket: u32,
    pub socket_file: u32,
    /// These three are 0 in a kernel that lacks them. The first holds the time of the handshake's
    /// end, in microseconds, until the first read.
    pub tcp_established: u32,
    pub tcp_out_of_order: u32,
    pub tcp_window_full: u32,
    pub tcp_retransmitted: u32,
    pub tcp_copied_seq: u32,
    pub tcp_write_seq: u32,
    pub tcp_rcv_nxt: u32,
    /// The tick in which the last packet with data arrived.
    pub tcp_lrcvtime: u32,
    /// When any packet last arrived or left, in microseconds.
    pub tcp_mstamp: u32,
    pub bio_next: u32,
    pub bio_bdev: u32,
    pub bio_opf: u32,
    pub bio_status: u32,
    pub bio_size: u32,
    pub bio_private: u32,
    pub block_device_disk: u32,
    pub gendisk_name: u32,
    pub gendisk_queue: u32,
    pub request_bio: u32,
    pub request_flags: u32,
    pub uring: UringOffsets,
}

/// Byte offsets into `struct io_kiocb`, which starts with each operation's own struct.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct UringOffsets {
    pub request_file: u32,
    pub request_opcode: u32,
    pub request_flags: u32,
    pub request_descriptor: u32,
    pub request_result: u32,
    pub rw_address: u32,
    pub message_buffer: u32,
    pub message_flags: u32,
    pub open_slot: u32,
    pub close_descriptor: u32,
}

/// Byte offsets into `struct pt_regs`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Registers {
    pub arguments: [u32; 4],
    /// Where the first is once the call has returned.
    pub first_argument_kept: u32,
    pub call_number: u32,
    pub instruction: u32,
    pub stack_pointer: u32,
    pub frame_pointer: u32,
    /// Where Go keeps the running goroutine.
    pub goroutine: u32,
    /// Where Go passes the first words of arguments and results. C's result is in the first too.
    pub go_arguments: [u32; 7],
    /// How many words Go passes in registers.
    pub go_argument_count: u32,
    pub c_arguments: [u32; 5],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settings {
    pub offsets: Offsets,
    pub registers: Registers,
    /// The mask of `RQF_FLUSH_SEQ`.
    pub flush_sequence: u32,
    /// The length of one of the kernel's ticks (jiffies).
    pub tick_nanoseconds: u32,
    /// The numbers of `accept` and `accept4`, and of `connect`.
    pub accept_numbers: [u32; 2],
    pub connect_number: u32,
    pub close_number: u32,
    /// The numbers of `clone`, `clone3` and `fork`.
    pub fork_numbers: [u32; 3],
    /// The inode of the agent's PID namespace, or 0 for the initial one.
    pub pid_namespace: u32,
    /// 1 when the agent looks for servers that it was not given the pids of.
    pub announces_every_exec: u32,
    /// 1 when a program that has functions may make tail calls.
    pub has_tail_calls: u32,
    /// The BTF id of a struct that starts with a plain 64-bit number. 0 unless the agent has
    /// replaced [`CAST_HELPER`] and [`LOOP_MARK`].
    pub cast_type: u32,
}

/// The number of no helper. The agent turns each call of it into one of `bpf_rdonly_cast`.
pub const CAST_HELPER: u32 = 0x7fca_57ed;
/// The agent turns each jump that compares with this number into a `may_goto`.
pub const LOOP_MARK: u32 = 0x7f10_0b5a;

/// System calls have numbers below this, which stands for a page fault.
pub const PAGE_FAULT_NUMBER: u32 = 767;
/// From here on, each stands for an opcode of io_uring.
pub const FIRST_URING_NUMBER: u32 = 768;
pub const CALL_NUMBERS: usize = 1024;
/// Stands for an argument that a call does not have.
pub const NO_ARGUMENT: u8 = 0xff;

/// Values of [`CallShape::effect`].
pub mod effect {
    pub const IGNORED: u8 = 0;
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;
    /// Moves bytes from the first operand to the second.
    pub const COPY: u8 = 3;
    pub const CLOSE: u8 = 4;
    pub const METADATA: u8 = 5;
}

/// Values of [`CallShape::buffer`]: what the second argument points to.
pub mod buffer {
    pub const NONE: u8 = 0;
    pub const FLAT: u8 = 1;
    pub const VECTOR: u8 = 2;
    pub const MESSAGE: u8 = 3;
    /// Many messages: the result counts those, not bytes.
    pub const MESSAGES: u8 = 4;
}

/// Which arguments name a file or socket: a descriptor, a path, or a path below a descriptor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Operand {
    pub descriptor: u8,
    pub path: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CallShape {
    pub operands: [Operand; 2],
    pub effect: u8,
    pub buffer: u8,
    /// The argument that holds `MSG_*` flags.
    pub flags: u8,
    /// 1 when the result is a new descriptor.
    pub opens: u8,
    /// 1 when the fourth argument is the position in the file.
    pub is_positional: u8,
}
