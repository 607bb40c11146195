//! What a file descriptor of the current process stands for.

use borehole_common::events::Endpoints;

use crate::{memory::kernel, processes::current_task_struct, settings::member};

const TYPE_MASK: u16 = 0o170_000;
const SOCKET: u16 = 0o140_000;
const REGULAR: u16 = 0o100_000;
const BLOCK_DEVICE: u16 = 0o060_000;
const DIRECTORY: u16 = 0o040_000;
const ANONYMOUS_INODE_MAGIC: u64 = 0x0904_1934;
const O_NONBLOCK: u32 = 0o4000;
const IPPROTO_TCP: u16 = 6;
const IPPROTO_UDP: u16 = 17;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

pub enum Descriptor {
    File {
        device: u32,
    },
    /// A TCP connection.
    Connection {
        socket: u64,
        inode: u32,
        blocks: bool,
        /// The process made it, rather than accepted it.
        dialled: bool,
    },
    Other,
}

/// The descriptor's `struct file`, or 0.
#[inline(always)]
fn look_up(descriptor: u64) -> u64 {
    let files: u64 = kernel(member!(current_task_struct(), task_files));
    let table: u64 = kernel(member!(files, files_fdt));
    if descriptor as u32 >= kernel::<u32>(member!(table, fdtable_max_fds)) {
        return 0;
    }
    kernel(kernel::<u64>(member!(table, fdtable_fd)) + u64::from(descriptor as u32) * 8)
}

#[inline(never)]
pub fn file_of(descriptor: u64) -> u64 {
    look_up(descriptor)
}

#[inline(always)]
pub fn is_socket(descriptor: u64) -> bool {
    is_socket_file(look_up(descriptor))
}

#[inline(always)]
fn is_socket_file(file: u64) -> bool {
    file != 0
        && kernel::<u16>(member!(kernel::<u64>(member!(file, file_inode)), inode_mode)) & TYPE_MASK
            == SOCKET
}

#[inline(always)]
pub fn classify(descriptor: u64) -> Descriptor {
    classify_file(file_of(descriptor))
}

#[inline(always)]
pub fn classify_file(file: u64) -> Descriptor {
    if file == 0 {
        return Descriptor::Other;
    }
    let inode: u64 = kernel(member!(file, file_inode));
    match kernel::<u16>(member!(inode, inode_mode)) & TYPE_MASK {
        REGULAR | DIRECTORY | BLOCK_DEVICE => {
            // Some kernels call an eventfd or an epoll a regular file.
            let super_block: u64 = kernel(member!(inode, inode_sb));
            match kernel(member!(super_block, super_block_magic)) {
                ANONYMOUS_INODE_MAGIC => Descriptor::Other,
                _ => Descriptor::File { device: kernel(member!(super_block, super_block_dev)) },
            }
        }
        SOCKET => {
            let socket =
                kernel(member!(kernel::<u64>(member!(file, file_private_data)), socket_sk));
            if !is_tcp(socket) {
                return Descriptor::Other;
            }
            Descriptor::Connection {
                socket,
                dialled: is_dialled(socket),
                inode: kernel::<u64>(member!(inode, inode_ino)) as u32,
                blocks: kernel::<u32>(member!(file, file_flags)) & O_NONBLOCK == 0,
            }
        }
        _ => Descriptor::Other,
    }
}

#[inline(always)]
fn speaks(socket: u64, protocol: u16) -> bool {
    matches!(kernel(member!(socket, sock_family)), AF_INET | AF_INET6)
        && kernel::<u16>(member!(socket, sock_protocol)) == protocol
}

#[inline(always)]
pub fn is_tcp(socket: u64) -> bool {
    speaks(socket, IPPROTO_TCP)
}

#[inline(always)]
pub fn is_udp(socket: u64) -> bool {
    speaks(socket, IPPROTO_UDP)
}

/// An accepted socket inherits its listener's backlog and a dialled one has none, which tells them
/// apart even when they were opened before the agent started.
#[inline(always)]
pub fn is_dialled(socket: u64) -> bool {
    kernel::<u32>(member!(socket, sock_max_ack_backlog)) == 0
}

/// The descriptor's `struct sock`, of any protocol.
#[inline(always)]
pub fn socket_of(descriptor: u64) -> Option<u64> {
    let file = look_up(descriptor);
    is_socket_file(file)
        .then(|| kernel(member!(kernel::<u64>(member!(file, file_private_data)), socket_sk)))
}

/// 0 once the process has closed it.
#[inline(always)]
pub fn inode_of(socket: u64) -> u32 {
    let file: u64 = kernel(member!(kernel::<u64>(member!(socket, sock_socket)), socket_file));
    kernel::<u64>(member!(kernel::<u64>(member!(file, file_inode)), inode_ino)) as u32
}

#[inline(always)]
pub fn endpoints(socket: u64, into: &mut Endpoints) {
    into.local_port = kernel(member!(socket, sock_num));
    into.peer_port = kernel(member!(socket, sock_dport));
    let mapped = |address| [0, 0, 0xffff_u32.to_be(), kernel(address)];
    (into.peer_address, into.local_address) = match kernel(member!(socket, sock_family)) {
        AF_INET6 => {
            (kernel(member!(socket, sock_v6_daddr)), kernel(member!(socket, sock_v6_saddr)))
        }
        _ => (mapped(member!(socket, sock_daddr)), mapped(member!(socket, sock_saddr))),
    };
}
