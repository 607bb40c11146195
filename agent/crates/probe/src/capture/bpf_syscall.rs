//! The `bpf` system call, for the commands that aya does not offer.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use aya_obj::generated::bpf_cmd;

/// # Safety
/// `attributes` must be those of `command`, which must return a descriptor, and what they point to must be alive.
pub unsafe fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads the attributes, and the new descriptor has no other owner.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<T>()) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
