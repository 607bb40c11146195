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
use borehole_common::maps::locked_memory::{BLOCKS, MAY_BLOCK};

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
    /// For each of the two degrees, whether the last check found a hang.
    had_hang: [AtomicBool; 2],
}

impl ForkGuard {
    pub fn load(object: &mut Ebpf, btf: &Btf) -> Result<Self, Box<dyn Error>> {
        let iterator = program_named::<Iter>(object, "memory_locks");
        iterator.load("task", btf)?;
        let request = [iterator.fd()?.as_fd().as_raw_fd() as u32, 0, BPF_TRACE_ITER as u32];
        // SAFETY: these are the program, the target and the attach type of a link. None is a pointer.
        let link = unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &request) }?;
        Ok(Self { link, had_hang: Default::default() })
    }

    /// The gravest degree among the threads that now sleep while their memory is locked.
    /// The iterator also learns from each look which programs the servers run.
    pub fn look(&self) -> io::Result<Option<u8>> {
        // SAFETY: the command takes the descriptor of a link.
        let output = unsafe { bpf(bpf_cmd::BPF_ITER_CREATE, &self.link.as_raw_fd()) }?;
        let mut degrees = Vec::new();
        File::from(output).read_to_end(&mut degrees)?;
        Ok(degrees.into_iter().max())
    }

    /// A look that fails proves nothing, and so counts as a hang.
    fn has_hang(&self, degree: u8) -> bool {
        let had_hang = &self.had_hang[usize::from(degree)];
        let looks = if had_hang.load(Relaxed) { 1 } else { LOOKS };
        let has_hang = (0..looks).all(|look| {
            thread::sleep(LOOK_PERIOD * look.min(1));
            self.look().ok().is_none_or(|found| found >= Some(degree))
        });
        had_hang.store(has_hang, Relaxed);
        has_hang
    }

    pub fn is_blocked(&self) -> bool {
        self.has_hang(BLOCKS)
    }

    /// For a change that comes again with each slot. A process that hangs can begin to fork in the
    /// middle of a change, and in time one of so many changes would meet that.
    pub fn check_repeated(&self) -> Result<(), CaptureError> {
        match self.has_hang(MAY_BLOCK) {
            true => Err(CaptureError::WouldBlockForks),
            false => self.check(),
        }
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
