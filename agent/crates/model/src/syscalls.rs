//! The system calls that are traced, and where each keeps its descriptors and paths.

use std::sync::LazyLock;

use borehole_common::settings::{
    CALL_NUMBERS, CallShape, FIRST_URING_NUMBER, NO_ARGUMENT as NONE, Operand, PAGE_FAULT_NUMBER,
    buffer::{self, FLAT, MESSAGE, MESSAGES, VECTOR},
    effect::{CLOSE, COPY, METADATA, READ, WRITE},
};
use bytemuck::Zeroable;

#[derive(Clone, Copy)]
pub struct SystemCall {
    pub span_name: &'static str,
    number: usize,
    shape: CallShape,
}

impl SystemCall {
    /// Whether a positive result is a count of bytes.
    pub fn moves_bytes(&self) -> bool {
        matches!(self.shape.effect, READ | WRITE | COPY)
    }

    pub fn writes(&self) -> bool {
        self.shape.effect == WRITE
    }

    /// Whether it waits for what was written to reach the drive.
    pub fn syncs(&self) -> bool {
        self.span_name.ends_with("sync")
    }

    /// Its kind, among the few that metrics tell apart.
    pub fn operation(&self) -> &'static str {
        match self.shape.effect {
            READ => "read",
            WRITE | COPY => "write",
            _ if self.number == PAGE_FAULT_NUMBER as usize => "read",
            _ if self.span_name.contains("sync") => "sync",
            _ => "metadata",
        }
    }

    pub fn opens(&self) -> bool {
        self.shape.opens != 0
    }

    pub fn closes(&self) -> bool {
        self.shape.effect == CLOSE
    }

    /// Which arguments are a descriptor and a path. With a path, the descriptor is its directory's.
    pub fn operand(&self) -> [Option<usize>; 2] {
        let Operand { descriptor, path } = self.shape.operands[0];
        [descriptor, path].map(|index| (index != NONE).then_some(index.into()))
    }

    pub fn takes_path(&self) -> bool {
        self.shape.operands[0].path != NONE
    }
}

const UNUSED: Operand = at(NONE, NONE);

const fn at(descriptor: u8, path: u8) -> Operand {
    Operand { descriptor, path }
}

const fn descriptor(index: u8) -> Operand {
    at(index, NONE)
}

const fn path(index: u8) -> Operand {
    at(NONE, index)
}

const fn two(effect: u8, first: Operand, second: Operand) -> CallShape {
    CallShape {
        operands: [first, second],
        effect,
        buffer: buffer::NONE,
        flags: NONE,
        opens: 0,
        is_positional: 0,
    }
}

const fn one(operand: Operand) -> CallShape {
    two(METADATA, operand, UNUSED)
}

const fn opening(operand: Operand) -> CallShape {
    CallShape { opens: 1, ..one(operand) }
}

const fn transfer(effect: u8, buffer: u8, flags: u8) -> CallShape {
    CallShape { buffer, flags, ..two(effect, descriptor(0), UNUSED) }
}

const fn positional(effect: u8, buffer: u8) -> CallShape {
    CallShape { is_positional: 1, ..transfer(effect, buffer, NONE) }
}

/// io_uring's operations, by opcode. Those on sockets have flags.
const OPERATIONS: [(&str, u32, CallShape); 17] = [
    ("readv", 1, transfer(READ, VECTOR, NONE)),
    ("writev", 2, transfer(WRITE, VECTOR, NONE)),
    ("fsync", 3, one(descriptor(0))),
    ("read", 4, transfer(READ, FLAT, NONE)),
    ("write", 5, transfer(WRITE, FLAT, NONE)),
    ("sync_file_range", 8, one(descriptor(0))),
    ("sendmsg", 9, transfer(WRITE, MESSAGE, 2)),
    ("recvmsg", 10, transfer(READ, MESSAGE, 3)),
    ("fallocate", 17, one(descriptor(0))),
    ("openat", 18, opening(descriptor(0))),
    ("close", 19, two(CLOSE, descriptor(0), UNUSED)),
    ("read", 22, transfer(READ, FLAT, NONE)),
    ("write", 23, transfer(WRITE, FLAT, NONE)),
    ("send", 26, transfer(WRITE, FLAT, 2)),
    ("recv", 27, transfer(READ, FLAT, 3)),
    ("openat2", 28, opening(descriptor(0))),
    ("send", 47, transfer(WRITE, FLAT, 2)),
];

/// Takes each call's number for this architecture from libc, and its name from the constant's.
macro_rules! calls {
    ($($shape:expr => $($constant:ident)+,)+) => {
        [$($((stringify!($constant), libc::$constant, $shape),)+)+]
    };
}

fn listed() -> Vec<(&'static str, libc::c_long, CallShape)> {
    let mut listed = Vec::from(calls! {
        transfer(READ, FLAT, NONE) => SYS_read,
        positional(READ, FLAT) => SYS_pread64,
        transfer(READ, VECTOR, NONE) => SYS_readv,
        positional(READ, VECTOR) => SYS_preadv SYS_preadv2,
        transfer(READ, FLAT, 3) => SYS_recvfrom,
        transfer(READ, MESSAGE, 2) => SYS_recvmsg,
        transfer(READ, MESSAGES, 3) => SYS_recvmmsg,
        transfer(WRITE, FLAT, NONE) => SYS_write SYS_sendto,
        positional(WRITE, FLAT) => SYS_pwrite64,
        transfer(WRITE, VECTOR, NONE) => SYS_writev,
        positional(WRITE, VECTOR) => SYS_pwritev SYS_pwritev2,
        transfer(WRITE, MESSAGE, NONE) => SYS_sendmsg,
        transfer(WRITE, MESSAGES, NONE) => SYS_sendmmsg,
        two(COPY, descriptor(0), descriptor(2)) => SYS_splice SYS_copy_file_range,
        two(CLOSE, descriptor(0), UNUSED) => SYS_close,
        one(descriptor(0)) => SYS_fstat SYS_fstatfs SYS_fsync SYS_fdatasync SYS_sync_file_range
            SYS_syncfs SYS_getdents64 SYS_fallocate SYS_ftruncate SYS_flock
            SYS_fgetxattr SYS_fsetxattr SYS_flistxattr SYS_fremovexattr,
        one(path(0)) => SYS_statfs SYS_truncate SYS_getxattr SYS_lgetxattr SYS_setxattr
            SYS_lsetxattr SYS_listxattr SYS_llistxattr SYS_removexattr SYS_lremovexattr,
        opening(at(0, 1)) => SYS_openat SYS_openat2,
        one(at(0, 1)) => SYS_newfstatat SYS_statx SYS_faccessat
            SYS_faccessat2 SYS_unlinkat SYS_mkdirat SYS_readlinkat,
        one(at(1, 2)) => SYS_symlinkat,
        two(METADATA, at(0, 1), at(2, 3)) => SYS_renameat2 SYS_linkat,
    });
    #[cfg(target_arch = "x86_64")]
    listed.extend(calls! {
        two(COPY, descriptor(1), descriptor(0)) => SYS_sendfile,
        one(descriptor(0)) => SYS_getdents SYS_fadvise64,
        opening(path(0)) => SYS_open SYS_creat,
        one(path(0)) => SYS_stat SYS_lstat SYS_access SYS_unlink SYS_mkdir
            SYS_rmdir SYS_readlink,
        one(path(1)) => SYS_symlink,
        two(METADATA, path(0), path(1)) => SYS_rename SYS_link,
        two(METADATA, at(0, 1), at(2, 3)) => SYS_renameat,
    });
    // libc lacks these for some arm64 targets.
    #[cfg(target_arch = "aarch64")]
    listed.extend([
        ("SYS_sendfile", 71, two(COPY, descriptor(1), descriptor(0))),
        ("SYS_fadvise64", 223, one(descriptor(0))),
        ("SYS_renameat", 38, two(METADATA, at(0, 1), at(2, 3))),
    ]);
    listed
}

static BY_NUMBER: LazyLock<Vec<Option<SystemCall>>> = LazyLock::new(|| {
    let mut table = vec![None; CALL_NUMBERS];
    let calls = listed()
        .into_iter()
        .map(|(constant, number, shape)| (constant.replace("SYS_", "os."), number as u32, shape));
    let operations = OPERATIONS.map(|(name, opcode, shape)| {
        (format!("os.uring_{name}"), FIRST_URING_NUMBER + opcode, shape)
    });
    let fault = ("os.page_fault".into(), PAGE_FAULT_NUMBER, one(descriptor(0)));
    for (name, number, shape) in calls.chain(operations).chain([fault]) {
        let number = number as usize;
        table[number] = Some(SystemCall { span_name: name.leak(), number, shape });
    }
    table
});

pub fn by_number(number: u32) -> Option<&'static SystemCall> {
    BY_NUMBER.get(number as usize)?.as_ref()
}

/// The table that the kernel program looks calls up in.
pub fn shapes() -> [CallShape; CALL_NUMBERS] {
    let mut shapes = [CallShape::zeroed(); CALL_NUMBERS];
    for call in BY_NUMBER.iter().flatten() {
        shapes[call.number] = call.shape;
    }
    shapes
}
