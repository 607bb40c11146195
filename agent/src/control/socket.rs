//! Both ends of the control socket.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{FileTypeExt, OpenOptionsExt, PermissionsExt},
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};

use super::{Answer, Request, capture};
use crate::tap::RemoteCapture;

pub const DEFAULT_PATH: &str = "/run/borehole/control.sock";
const MAX_REQUEST_SIZE: u64 = 64 << 10;
const MAX_ANSWER_SIZE: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("another agent is using {0}; stop it, or give this one its own --control PATH")]
    InUse(PathBuf),
    #[error(
        "cannot listen at {path} ({cause}); give --control a short path, in a writable directory, that is not another file's"
    )]
    Listen { path: PathBuf, cause: io::Error },
    #[error("no agent is listening at {0}; start `borehole run`, or give its --control PATH")]
    NoAgent(PathBuf),
    #[error("only the agent's user may open {0}; use sudo")]
    Denied(PathBuf),
    #[error("the agent gave no answer ({0}); see its log, and check that it is the same version")]
    Silent(io::Error),
}

pub(super) fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())
}

fn receive<T: DeserializeOwned>(
    stream: &UnixStream,
    limit: u64,
    timeout: Duration,
) -> io::Result<T> {
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    let mut line = String::new();
    BufReader::new(stream.take(limit)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub(super) fn connect(path: &Path) -> Result<UnixStream, ControlError> {
    UnixStream::connect(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => ControlError::Denied(path.into()),
        _ => ControlError::NoAgent(path.into()),
    })
}

pub fn ask(path: &Path, request: &Request) -> Result<Answer, ControlError> {
    let stream = connect(path)?;
    // A request that is too long is refused before all of it has been written.
    let _ = send(&stream, request);
    receive(&stream, MAX_ANSWER_SIZE, Duration::from_secs(30)).map_err(ControlError::Silent)
}

/// rustix's form fails for a client outside the agent's PID namespace, whose pid is given as 0.
fn user_of(stream: &UnixStream) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let (into, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `size` bytes, to `peer`.
    let result = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut size)
    };
    (result == 0).then_some(peer.uid)
}

/// Owns the socket's path until it is dropped.
pub struct Listener {
    path: PathBuf,
    socket: UnixListener,
    _lock: File,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self, ControlError> {
        let failed = |cause| ControlError::Listen { path: path.into(), cause };
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        let mut options = File::options();
        let lock = options
            .create(true)
            .append(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path.with_added_extension("lock"))
            .map_err(failed)?;
        lock.try_lock().map_err(|_| ControlError::InUse(path.into()))?;
        // With the lock held, a socket there is one that a killed agent left.
        if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
            fs::remove_file(path).map_err(failed)?;
        }
        let socket = UnixListener::bind(path).map_err(failed)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600)).map_err(failed)?;
        Ok(Self { path: path.into(), socket, _lock: lock })
    }

    /// Answers requests one at a time, on a new thread. A capture goes to `open`, and gets its own threads.
    pub fn serve(
        &self,
        answer: impl Fn(Request) -> Answer + Send + 'static,
        open: impl Fn(RemoteCapture) + Send + 'static,
    ) -> io::Result<()> {
        let socket = self.socket.try_clone()?;
        // Someone could have connected between the bind and the change of mode.
        let is_own =
            |stream: &UnixStream| user_of(stream) == Some(rustix::process::geteuid().as_raw());
        std::thread::spawn(move || {
            for stream in socket.incoming().flatten().filter(is_own) {
                let unreadable = |_| {
                    Answer::Refused(
                        "the request is larger than 64 KiB, or from another version of borehole"
                            .into(),
                    )
                };
                let _ = match receive(&stream, MAX_REQUEST_SIZE, Duration::from_secs(2)) {
                    Ok(Request::Capture(opening)) => capture::serve(stream, opening, &open),
                    request => send(&stream, &request.map_or_else(unreadable, &answer)),
                };
            }
        });
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
