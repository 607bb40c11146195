//! Finds, in `/proc`, the threads that sleep in a file call. No probe has seen those that began
//! first. It has its own thread, since even `/proc` can wait for a process that hangs.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use borehole_model::{event::Pid, syscalls};

use super::procfs::Process;

const MAX_THREADS: usize = 16_384;
const MAX_PATH_LENGTH: usize = 4096;

#[derive(Clone)]
pub struct Blocked {
    pub pid: Pid,
    pub name: &'static str,
    pub arguments: [u64; 4],
    pub path: Option<String>,
    pub kernel_function: Option<String>,
    /// When it was first seen, and when last.
    pub since: Instant,
    pub seen: Instant,
    /// It was there at the first look, so it may be older than the probes.
    pub is_inherited: bool,
}

/// What the last look found.
#[derive(Default)]
struct Memory {
    pids: Vec<Pid>,
    /// By thread and registers: when each call was first seen, and whether that was at the first look.
    calls: HashMap<(u32, String), (Instant, bool)>,
}

#[derive(Default)]
pub struct BlockedThreadScanner(Arc<Mutex<(Vec<Pid>, Vec<Blocked>)>>);

impl BlockedThreadScanner {
    pub fn start(period: Duration) -> Self {
        let blocked_threads = Self::default();
        let shared = Arc::downgrade(&blocked_threads.0);
        std::thread::spawn(move || {
            let mut before = Memory::default();
            while let Some(shared) = shared.upgrade() {
                let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
                let pids = lock().0.clone();
                let found = look(&pids, &mut before);
                // A call's end is known only as closely as the looks follow each other.
                let looks = if pids.is_empty() {
                    10
                } else if found.is_empty() {
                    1
                } else {
                    4
                };
                lock().1 = found;
                std::thread::sleep(period / looks);
            }
        });
        blocked_threads
    }

    /// Sets the processes to look at, and gives what has stood still between the last two looks.
    pub fn exchange(&self, pids: Vec<Pid>) -> Vec<Blocked> {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        shared.0 = pids;
        shared.1.clone()
    }
}

fn look(pids: &[Pid], before: &mut Memory) -> Vec<Blocked> {
    let (earlier, mut found) = (std::mem::take(before), Vec::new());
    before.pids = pids.into();
    let calls = pids.iter().flat_map(|pid| {
        let calls = Process(*pid).of_threads("syscall", |it| Some((parse(it)?, it.to_owned())));
        calls.map(|call| Some((Process(*pid), call?)))
    });
    for (process, (thread, ((call, arguments), line))) in calls.take(MAX_THREADS).flatten() {
        let text = |name| process.text(&format!("task/{thread}/{name}"));
        // A thread that has run since may have made the same call again.
        let switches: String =
            text("status").lines().filter(|it| it.starts_with("voluntary_ctxt")).collect();
        let key = (thread, line + &switches);
        let known = earlier.calls.get(&key).copied();
        before
            .calls
            .insert(key, known.unwrap_or((Instant::now(), !earlier.pids.contains(&process.0))));
        let Some((since, is_inherited)) = known else { continue };
        let path = path_of(process, call, arguments);
        // Sockets, pipes and terminals are meant to wait.
        if path.as_ref().is_none_or(|path| path.starts_with('/') && !path.starts_with("/dev/")) {
            let kernel_function = Some(text("wchan")).filter(|name| name.len() > 1);
            found.push(Blocked {
                pid: process.0,
                name: call.span_name,
                arguments,
                path,
                kernel_function,
                since,
                seen: Instant::now(),
                is_inherited,
            });
        }
    }
    found
}

fn parse(line: &str) -> Option<(&'static syscalls::SystemCall, [u64; 4])> {
    let mut words = line.split(' ');
    let call = syscalls::by_number(words.next()?.parse().ok()?)?;
    let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    Some((call, [next()?, next()?, next()?, next()?]))
}

/// Reading a link does not touch the file's mount.
fn path_of(process: Process, call: &syscalls::SystemCall, arguments: [u64; 4]) -> Option<String> {
    let [descriptor, address] = call.operand().map(|index| arguments.get(index?).copied());
    let descriptor = descriptor.map(|it| it as i32).filter(|it| *it != libc::AT_FDCWD);
    let base =
        fs::read_link(process.path(&descriptor.map_or("cwd".into(), |it| format!("fd/{it}"))));
    let Some(address) = address else { return Some(base.ok()?.to_string_lossy().into()) };
    let mut bytes = [0; MAX_PATH_LENGTH];
    let length = File::open(process.path("mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let named = String::from_utf8_lossy(&bytes[..memchr::memchr(0, &bytes[..length])?]);
    Some(base.unwrap_or_default().join(&*named).to_string_lossy().into())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    #[test]
    fn an_open_that_waits_is_found_with_its_path_and_a_read_of_a_pipe_is_not() {
        let dir = tempfile::tempdir().unwrap();
        mkfifoat(CWD, dir.path().join("fifo"), Mode::RWXU).unwrap();
        let cat = |file| {
            Command::new("cat").arg(file).current_dir(&dir).stdin(Stdio::piped()).spawn().unwrap()
        };
        let (mut cats, mut before) = ([cat("-"), cat("fifo")], Memory::default());
        let pids = cats.each_ref().map(|cat| cat.id());
        let is_there = |found: &Vec<Blocked>| {
            found.iter().any(|it| it.path.as_ref().is_some_and(|path| path.ends_with("fifo")))
        };
        let found = (0..2000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(20));
            Some(look(&pids, &mut before)).filter(is_there)
        });
        cats.iter_mut().for_each(|cat| _ = cat.kill().and_then(|()| cat.wait()));
        let [only] = &found.unwrap()[..] else { panic!() };
        let path = dir.path().join("fifo");
        assert_eq!(
            (only.pid, only.name, only.path.as_deref()),
            (pids[1], "os.openat", path.to_str())
        );
    }
}
