//! Child processes that end with their owner, and waiting for what they do.

use std::{
    fs,
    net::TcpListener,
    ops::Range,
    os::fd::AsFd,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::{
    process::{Pid, kill_process},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use tempfile::NamedTempFile;

/// Generous, because it only matters when something is broken.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(25);

/// Polls until `probe` gives a value.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        sleep(POLL_PERIOD);
    }
}

/// Waits until no thread of these processes runs or waits for a drive, at three looks in a row.
/// A process that stays busy or hangs is given up on. Each is given by its directory in a `/proc`.
pub fn await_idle(processes: &[PathBuf]) {
    const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
    let is_busy = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['R', 'D']))
    };
    let (start, mut idle_looks) = (Instant::now(), 0);
    while idle_looks < 3 && start.elapsed() < BUSY_TIMEOUT {
        sleep(POLL_PERIOD);
        let threads = processes.iter().flat_map(|process| fs::read_dir(process.join("task")));
        idle_looks = if threads.flatten().flatten().any(is_busy) { 0 } else { idle_looks + 1 };
    }
}

/// For tests that each fill a small machine.
pub fn turn() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What all the threads of a process have used, its exited ones too.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the one value that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) != 0
            || libc::clock_gettime(clock, &mut time) != 0
    };
    ensure!(!failed, "process {pid} has gone");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

pub fn resident_bytes(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(size.context("it has no memory")?.trim().parse::<u64>()? << 10)
}

/// Returns a port that nothing listens on. It is below the kernel's ephemeral ports and is handed
/// out only once, so neither a client nor another test can take it first.
pub fn free_port() -> Result<u16> {
    const PORTS: Range<u32> = 20_000..32_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let first = std::process::id().wrapping_mul(997);
    let next =
        |_| PORTS.start + first.wrapping_add(TAKEN.fetch_add(1, Relaxed)) % PORTS.len() as u32;
    let mut ports = PORTS.map(next).map(|port| port as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).context("no port is free")
}

/// Gives this thread, and all that it starts from now on, a network with only a loopback.
pub fn isolate_network() -> Result<()> {
    // SAFETY: a new network namespace leaves the table of descriptors shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }?;
    output(Command::new("busybox").args(["ip", "link", "set", "lo", "up"])).map(drop)
}

pub struct NetworkNamespace(fs::File);

impl NetworkNamespace {
    /// That of the calling thread.
    pub fn current() -> Result<Self> {
        Ok(Self(fs::File::open("/proc/thread-self/ns/net")?))
    }

    /// Moves the calling thread into it.
    pub fn enter(&self) -> Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {:?}; is it installed? (see docs/contributing.md)", command.get_program())
}

/// Runs a command to its end and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.stdin(Stdio::null()).output().with_context(|| cannot_run(command))?;
    let [out, err] =
        [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(
        done.status.success(),
        "{:?} ended with {}:\n{out}{err}",
        command.get_program(),
        done.status
    );
    Ok(out)
}

/// Runs a command to its end with its output shown.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| cannot_run(command))?;
    ensure!(status.success(), "{:?} ended with {status}", command.get_program());
    Ok(())
}

/// Runs a command to its end. Its output is shown only if it fails.
pub fn run_quietly(command: &mut Command) -> Result<()> {
    output(command).map(drop)
}

/// A command that runs `program` through `wrapper`, such as `unshare`, if there is one.
pub fn wrapped(wrapper: &[String], program: impl AsRef<std::ffi::OsStr>) -> Command {
    let Some((first, rest)) = wrapper.split_first() else { return Command::new(program) };
    let mut command = Command::new(first);
    command.args(rest).arg(program);
    command
}

/// A process that does nothing, for tests that need a pid to trace.
pub fn bystander() -> Result<Running> {
    Running::start(Command::new("sleep").arg("600"))
}

pub struct Running {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command.stdin(Stdio::null()).stdout(stdout.reopen()?).stderr(stderr.reopen()?);
        let child = command.spawn().with_context(|| cannot_run(command))?;
        Ok(Self { name: command.get_program().to_string_lossy().into(), child, stdout, stderr })
    }

    /// The child and its descendants, through wrappers that fork.
    fn chain(&self) -> Vec<u32> {
        let first_child = |pid: &u32| {
            let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?;
            children.split_whitespace().next()?.parse().ok()
        };
        std::iter::successors(Some(self.child.id()), first_child).collect()
    }

    /// The pid of the program itself rather than of its wrapper.
    pub fn pid(&self) -> u32 {
        self.chain().pop().unwrap_or(self.child.id())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_raw(self.pid() as i32).context("no pid")?, signal)?)
    }

    /// Sends SIGSTOP, and returns once every thread has stopped.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("status"))
                .is_ok_and(|it| it.contains("(stopped)"))
        };
        wait_for("it to stop", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid()))?.flatten();
            Ok(threads.all(is_stopped).then_some(()))
        })
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap_or_default()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into()
    }

    /// Waits until `holds`, and fails at once if the process ends first.
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) -> Result<()> {
        let outcome = wait_for(what, || match (self.child.try_wait()?, holds(self)) {
            (Some(status), false) => bail!("it ended with {status} before {what}"),
            (_, holds) => Ok(holds.then_some(())),
        });
        outcome.with_context(|| format!("{} said:\n{}", self.name, self.stderr()))
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for(&format!("{} to end", self.name), || Ok(self.child.try_wait()?))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            for pid in self.chain().into_iter().rev().filter_map(|pid| Pid::from_raw(pid as i32)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = self.child.wait();
        }
    }
}
