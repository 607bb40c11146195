//! Calls `statfs` in a child process. A dead mount never answers, and a thread that waited for it
//! would keep the agent from exiting. Each mount has one call in flight at most.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{self, BufRead, BufReader, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{ChildStdin, Command, Stdio},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_model::stats::Space;

/// The hidden command of the agent's own program that runs [`serve`].
pub const COMMAND: &str = "statfs-helper";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The child's side. It reads `ID PATH` and a NUL, and prints a line with the id and four numbers,
/// or with the id alone if the call fails. It returns when its input ends.
pub fn serve() {
    for question in io::stdin().lock().split(0).map_while(Result::ok) {
        std::thread::spawn(move || {
            let (id, path) = question.split_at(memchr::memchr(b' ', &question)?);
            let numbers = rustix::fs::statvfs(OsStr::from_bytes(&path[1..])).map(|it| {
                let [free, total] =
                    [it.f_bavail, it.f_blocks].map(|n| n.saturating_mul(it.f_frsize));
                format!("{free} {total} {} {}", it.f_favail, it.f_files)
            });
            let id = String::from_utf8_lossy(id);
            writeln!(io::stdout(), "{id} {}", numbers.unwrap_or_default()).ok()
        });
    }
}

#[derive(Default)]
struct State {
    /// When the call that is in flight began.
    asked: Option<Instant>,
    answer: Option<Space>,
}

/// The calls for one mount.
#[derive(Default)]
pub(super) struct Question(Arc<Mutex<State>>);

impl Question {
    /// The last answer.
    pub fn answer(&self) -> Option<Space> {
        lock(&self.0).answer
    }

    /// It is zero until a call has taken a second.
    pub fn unanswered_for(&self) -> Duration {
        let waited = lock(&self.0).asked.map(|asked| asked.elapsed());
        waited.filter(|waited| waited.as_secs() > 0).unwrap_or_default()
    }
}

type InFlight = Arc<Mutex<HashMap<u64, Arc<Mutex<State>>>>>;

/// The agent's side. The child starts with the first question, and exits when this is dropped.
#[derive(Default)]
pub(super) struct StatfsHelper {
    /// It holds nothing inside once the child has failed.
    input: Option<Option<ChildStdin>>,
    in_flight: InFlight,
    last_id: u64,
}

impl StatfsHelper {
    /// Does nothing while the last call for this mount is in flight.
    pub fn ask(&mut self, question: &mut Question, path: &Path) {
        let started = || {
            let child = start(self.in_flight.clone());
            child.inspect_err(|error| log::warn!("free space cannot be read: {error}")).ok()
        };
        let Some(input) = self.input.get_or_insert_with(started) else { return };
        if lock(&question.0).asked.is_some() {
            return;
        }
        self.last_id += 1;
        lock(&question.0).asked = Some(Instant::now());
        lock(&self.in_flight).insert(self.last_id, question.0.clone());
        let line =
            [format!("{} ", self.last_id).as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat();
        if input.write_all(&line).is_err() {
            self.input = Some(None);
            give_up(&self.in_flight);
        }
    }
}

/// The child has gone, which says nothing about the mounts.
fn give_up(in_flight: &InFlight) {
    lock(in_flight).drain().for_each(|(_, state)| *lock(&state) = State::default());
}

fn start(in_flight: InFlight) -> io::Result<ChildStdin> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("borehole").arg(COMMAND).env_clear().current_dir("/");
    // In a group of its own, it does not get the terminal's Ctrl-C.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn()?;
    let (input, output) =
        child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    std::thread::spawn(move || {
        for line in BufReader::new(output).lines().map_while(Result::ok) {
            let numbers: Vec<u64> = line.split(' ').map_while(|it| it.parse().ok()).collect();
            let answer = match numbers[..] {
                [_, free_bytes, total_bytes, free_inodes, total_inodes] => {
                    Some(Space { free_bytes, total_bytes, free_inodes, total_inodes })
                }
                _ => None,
            };
            if let Some(state) = numbers.first().and_then(|id| lock(&in_flight).remove(id)) {
                *lock(&state) = State { asked: None, answer };
            }
        }
        give_up(&in_flight);
        child.wait()
    });
    Ok(input)
}
