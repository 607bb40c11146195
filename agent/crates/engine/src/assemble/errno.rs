//! Names of the errors that file calls and connects return.

macro_rules! named {
    ($($name:ident)+) => { &[$((libc::$name, stringify!($name)),)+] };
}

/// Answers to a question, such as whether a file exists. They do not make a span fail.
const ROUTINE: &[(i32, &str)] = named!(
    EAGAIN ECANCELED EEXIST EINTR EINVAL EISDIR ENODATA ENOENT ENOSYS ENOTDIR ENOTEMPTY EOPNOTSUPP
    ERANGE
);

const FAULTS: &[(i32, &str)] = named!(
    EACCES EBADF EBADMSG EBUSY ECONNABORTED ECONNRESET EDQUOT EFAULT EFBIG EIO ELOOP EMFILE EMLINK
    ENAMETOOLONG ENFILE ENODEV ENOLCK ENOMEM ENOSPC ENOTCONN ENXIO EOVERFLOW EPERM EPIPE EREMOTEIO
    EROFS ESPIPE ESTALE ETIMEDOUT ETXTBSY EUCLEAN EXDEV ECONNREFUSED EHOSTUNREACH ENETUNREACH
);

#[derive(Clone, Copy)]
pub struct Failure {
    pub name: &'static str,
    pub is_fault: bool,
}

pub fn failure(result: i64) -> Option<Failure> {
    let find = |table: &[(i32, &'static str)], is_fault| {
        let (_, name) = table.iter().find(|(number, _)| i64::from(-number) == result)?;
        Some(Failure { name, is_fault })
    };
    let other = Failure { name: "_OTHER", is_fault: true };
    (result < 0).then(|| find(ROUTINE, false).or_else(|| find(FAULTS, true)).unwrap_or(other))
}

/// A bit for each routine error number, for the kernel program.
pub fn routine_errors() -> u64 {
    ROUTINE.iter().filter_map(|(number, _)| 1u64.checked_shl(*number as u32)).sum()
}
