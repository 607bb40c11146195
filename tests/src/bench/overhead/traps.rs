//! Times the trap of a uprobe, which the kernel's statistics of a BPF program leave out.

use std::{
    arch::naked_asm,
    fs::{self, File},
    io::{self, Read},
    os::fd::FromRawFd,
};

use anyhow::{Context, Result, ensure};

use super::figures::nanoseconds_a_call;

/// Nanoseconds for one hit of a uprobe that runs no program.
#[derive(Clone, Copy)]
pub struct Traps {
    /// The kernel emulates a call.
    pub on_call: f64,
    /// On x86-64 it steps through most other instructions, which takes a second trap.
    pub on_return: f64,
}

// SAFETY: it changes no register, and leaves the stack as it was.
#[unsafe(naked)]
extern "C" fn returns() {
    naked_asm!("ret")
}

// SAFETY: as above. arm64 emulates a branch as it does a call, which would overwrite the link register.
#[unsafe(naked)]
extern "C" fn calls() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("call {}", "ret", sym returns);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("b {}", sym returns);
}

fn file_offset(address: u64) -> Result<u64> {
    let in_mapping = |line: &str| {
        let fields: Vec<_> = line.split([' ', '-']).take(2).chain(line.split(' ').nth(2)).collect();
        let hex = |index: usize| u64::from_str_radix(fields.get(index)?, 16).ok();
        let (start, offset) = (hex(0)?, hex(2)?);
        (start..hex(1)?).contains(&address).then(|| address - start + offset)
    };
    fs::read_to_string("/proc/self/maps")?.lines().find_map(in_mapping).context("no such code")
}

/// Counts this thread's calls of `function` with a uprobe, for as long as the file is open.
fn probe(function: extern "C" fn()) -> Result<File> {
    let kind = fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    // `perf_event_attr` has its type and its size first. The path and the offset are `config1` and `config2`.
    let mut request = [0_u64; 9];
    request[0] = kind.trim().parse::<u64>()? | (size_of_val(&request) as u64) << 32;
    request[7] = c"/proc/self/exe".as_ptr() as u64;
    request[8] = file_offset(function as usize as u64)?;
    // SAFETY: the kernel only reads the request and the path.
    let descriptor = unsafe { libc::syscall(libc::SYS_perf_event_open, &request, 0, -1, -1, 0) };
    ensure!(descriptor >= 0, "cannot attach a uprobe: {}", io::Error::last_os_error());
    // SAFETY: it is a new descriptor that nothing else owns.
    Ok(unsafe { File::from_raw_fd(descriptor as i32) })
}

fn time(function: extern "C" fn()) -> Result<f64> {
    let (mut counter, mut hits) = (probe(function)?, [0; 8]);
    let nanoseconds = nanoseconds_a_call(5000, || function());
    counter.read_exact(&mut hits)?;
    ensure!(hits != [0; 8], "the uprobe was never hit");
    Ok(nanoseconds)
}

impl Traps {
    pub fn measure() -> Result<Self> {
        Ok(Self { on_call: time(calls)?, on_return: time(returns)? })
    }
}
