//! Holds back a change of the uprobes while it would stop every `fork()` on the host.
//! `ebpf/src/memory_locks.rs` says when that is.

use std::{
    error::Error,
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use aya::{Btf, Ebpf, programs::Iter};
use aya_obj::generated::{bpf_attach_type::BPF_TRACE_ITER, bpf_cmd};

use super::{bpf_syscall::bpf, program_named};
use crate::error::CaptureError;

/// Threads hold their memory's lock for moments all the time. One that hangs is found at every look.
const LOOKS: u32 = 25;
const LOOK_PERIOD: Duration = Duration::from_millis(4);
const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// How many removals are waiting. It outlives the probes, because exit would carry them out too.
static HELD_BACK: AtomicUsize = AtomicUsize::new(0);

pub struct ForkGuard {
    /// The link of the task iterator. Each look opens it anew.
    link: OwnedFd,
    was_blocked: AtomicBool,
}

impl ForkGuard {
    pub fn load(object: &mut Ebpf, btf: &Btf) -> Result<Self, Box<dyn Error>> {
        let iterator = program_named::<Iter>(object, "memory_locks");
        iterator.load("task", btf)?;
        let request = [iterator.fd()?.as_fd().as_raw_fd() as u32, 0, BPF_TRACE_ITER as u32];
        // SAFETY: these are the program, the target and the attach type of a link. None is a pointer.
        let link = unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &request) }?;
        Ok(Self { link, was_blocked: AtomicBool::new(false) })
    }

    /// Whether a thread now sleeps with a lock that the kernel needs in order to change a uprobe.
    /// The iterator also learns from each look which programs the servers run.
    pub fn look(&self) -> io::Result<bool> {
        // SAFETY: the command takes the descriptor of a link.
        let output = unsafe { bpf(bpf_cmd::BPF_ITER_CREATE, &self.link.as_raw_fd()) }?;
        Ok(File::from(output).read_to_end(&mut Vec::new())? > 0)
    }

    /// A look that fails proves nothing, and so counts as blocked.
    pub fn is_blocked(&self) -> bool {
        let looks = if self.was_blocked.load(Relaxed) { 1 } else { LOOKS };
        let is_blocked = (0..looks).all(|look| {
            thread::sleep(LOOK_PERIOD * look.min(1));
            self.look().unwrap_or(true)
        });
        self.was_blocked.store(is_blocked, Relaxed);
        is_blocked
    }

    /// Fails unless uprobes can be changed now. A probe that is attached again before its removal
    /// would fire twice, so removals that wait come first.
    pub fn check(&self) -> Result<(), CaptureError> {
        match HELD_BACK.load(Relaxed) > 0 || self.is_blocked() {
            true => Err(CaptureError::WouldBlockForks),
            false => Ok(()),
        }
    }

    /// Drops `links` on another thread, once that blocks nobody.
    pub fn hold_back(self: Arc<Self>, links: impl Send + 'static) {
        HELD_BACK.fetch_add(1, Relaxed);
        let remover = thread::Builder::new().name("held-back".into()).spawn(move || {
            while self.is_blocked() {
                thread::sleep(RETRY_PERIOD);
            }
            drop(links);
            HELD_BACK.fetch_sub(1, Relaxed);
        });
        // Without a thread, the links have been dropped here.
        HELD_BACK.fetch_sub(remover.is_err().into(), Relaxed);
    }
}

/// Waits until this process can exit without blocking the host. Call it once all is written.
pub fn await_safe_exit() {
    if HELD_BACK.load(Relaxed) > 0 {
        log::warn!(
            "all is written, but borehole cannot exit yet: {}",
            CaptureError::WouldBlockForks
        );
    }
    while HELD_BACK.load(Relaxed) > 0 {
        thread::sleep(RETRY_PERIOD);
    }
}
