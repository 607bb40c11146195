//! Hangs inside `fork()`, as a process does when another of its threads waits for a dead mount.
//!
//! It freezes the file system of the file that it is given, and thaws it after some seconds. So it
//! is for a virtual machine only.

use std::{env, fs::File, os::fd::AsRawFd, ptr, thread, time::Duration};

use anyhow::{Context, Result, ensure};

const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;
const LENGTH: usize = 4096;

fn main() -> Result<()> {
    let (path, seconds) =
        env::args().nth(1).zip(env::args().nth(2)).context("give FILE SECONDS")?;
    let (file, pause) = (File::create_new(path)?, Duration::from_secs(seconds.parse()?));
    file.set_len(LENGTH as u64)?;
    let (descriptor, access) = (file.as_raw_fd(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is new, and nothing reads or writes it as Rust's memory.
    let page =
        unsafe { libc::mmap(ptr::null_mut(), LENGTH, access, libc::MAP_SHARED, descriptor, 0) };
    let page = page as usize;
    // Each thread is started first, since starting one needs the lock that is about to be held.
    let after = |delay, act: Box<dyn FnOnce() + Send>| {
        thread::spawn(move || {
            thread::sleep(Duration::from_secs(delay));
            act();
        })
    };
    let populate = move || {
        // SAFETY: it only faults in the page that was mapped above.
        unsafe { libc::madvise(page as *mut _, LENGTH, libc::MADV_POPULATE_WRITE) };
    };
    // SAFETY: the child does nothing but exit.
    let fork = || unsafe {
        if libc::fork() == 0 {
            libc::_exit(0)
        }
    };
    // A change of uprobes that is under way when the hang begins can end before the fork.
    let threads = [after(2, Box::new(populate)), after(12, Box::new(fork))];
    // SAFETY: neither request takes an argument.
    let request = |request| unsafe { libc::ioctl(descriptor, request, 0) } == 0;
    ensure!(request(FIFREEZE), "the file system cannot be frozen");
    thread::sleep(pause);
    let has_hung = threads.iter().all(|thread| !thread.is_finished());
    ensure!(request(FITHAW) && has_hung, "the fork did not hang");
    println!("the fork hung");
    Ok(())
}
