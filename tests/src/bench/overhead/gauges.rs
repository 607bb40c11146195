//! What the kernel says of an agent's memory, and of the time that its probes take.

use std::{
    collections::HashMap,
    fs,
    os::fd::{FromRawFd, OwnedFd},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::process::{cpu_time, output, resident_bytes};

const BPF_PROG_TYPE_KPROBE: u64 = 2;

pub struct ProbeTime {
    pub name: String,
    pub runs: u64,
    pub nanoseconds: u64,
    pub is_uprobe: bool,
}

/// The fields of each of its descriptors that has this one, by that one's value.
fn descriptors(pid: u32, id: &str) -> Result<HashMap<u64, HashMap<String, u64>>> {
    let field = |line: &str| {
        line.split_once(':')
            .and_then(|(name, value)| Some((name.to_owned(), value.trim().parse().ok()?)))
    };
    let read = |entry: fs::DirEntry| {
        let fields: HashMap<String, u64> =
            fs::read_to_string(entry.path()).ok()?.lines().filter_map(field).collect();
        Some((
            *fields.get(id).filter(|_| id == "link_id" || !fields.contains_key("link_id"))?,
            fields,
        ))
    };
    Ok(fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten().filter_map(read).collect())
}

/// The programs, maps and links that it holds, each with the command that opens one by its id.
pub fn kernel_objects(pid: u32) -> Result<Vec<(libc::c_long, u64)>> {
    let mut objects = Vec::new();
    for (command, field) in [(13, "prog_id"), (14, "map_id"), (30, "link_id")] {
        objects.extend(descriptors(pid, field)?.into_keys().map(|id| (command, id)));
    }
    Ok(objects)
}

/// The descriptors of a process that are BPF links.
pub fn links(pid: u32) -> Result<impl Iterator<Item = fs::DirEntry>> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    Ok(descriptors
        .filter(|it| fs::read_link(it.path()).is_ok_and(|to| to.ends_with("anon_inode:bpf_link"))))
}

/// Whether the kernel lists a link of this process to the tracepoint.
pub fn has_tracepoint(pid: u32, name: &str) -> Result<bool> {
    let is_it = |line: &str| line.strip_prefix("tp_name:").is_some_and(|it| it.trim() == name);
    Ok(links(pid)?.any(|it| {
        let info = format!("/proc/{pid}/fdinfo/{}", it.file_name().display());
        fs::read_to_string(info).is_ok_and(|info| info.lines().any(is_it))
    }))
}

pub fn exists((command, id): (libc::c_long, u64)) -> bool {
    let request = [id as u32, 0, 0];
    // SAFETY: the call reads the three numbers that it is given.
    let descriptor =
        unsafe { libc::syscall(libc::SYS_bpf, command, &request, size_of_val(&request)) };
    // SAFETY: it is a new descriptor that nothing else owns.
    (descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(descriptor as i32) }).is_some()
}

/// Its own pages and its kernel maps. The ring is mapped twice over, and counted once.
pub fn memory(pid: u32) -> Result<u64> {
    let maps: u64 = descriptors(pid, "map_id")?.values().filter_map(|it| it.get("memlock")).sum();
    let mappings = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    let of_maps = mappings.split("bpf-map").skip(1).filter_map(|rest| {
        rest.split_once("\nRss:")?.1.split_whitespace().next()?.parse::<u64>().ok()
    });
    Ok(resident_bytes(pid)? - (of_maps.sum::<u64>() << 10) + maps)
}

/// The CPU time of the kernel's own threads. One that exits takes its time with it.
pub fn kernel_threads_time() -> Result<Duration> {
    let threads = fs::read_to_string("/proc/2/task/2/children")?;
    Ok(threads.split_whitespace().filter_map(|pid| cpu_time(pid.parse().ok()?).ok()).sum())
}

pub fn probe_times(pid: u32) -> Result<Vec<ProbeTime>> {
    let mut times = Vec::new();
    for (id, fields) in descriptors(pid, "prog_id")?.into_iter().filter(|(_, it)| it["run_cnt"] > 0)
    {
        let shown = output(Command::new("bpftool").args([
            "--json",
            "prog",
            "show",
            "id",
            &id.to_string(),
        ]))?;
        let name =
            serde_json::from_str::<Value>(&shown)?["name"].as_str().unwrap_or("unnamed").to_owned();
        let (runs, nanoseconds) = (fields["run_cnt"], fields["run_time_ns"]);
        let is_uprobe = fields["prog_type"] == BPF_PROG_TYPE_KPROBE;
        times.push(ProbeTime { name, runs, nanoseconds, is_uprobe });
    }
    times.sort_by_key(|time| std::cmp::Reverse(time.nanoseconds));
    Ok(times)
}

/// The kernel times its BPF programs for as long as this is open.
pub fn time_probes() -> Result<OwnedFd> {
    const BPF_ENABLE_STATS: libc::c_long = 32;
    let run_time = 0_u32;
    // SAFETY: the call reads the one number that it is given.
    let descriptor = unsafe {
        libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &run_time, size_of_val(&run_time))
    };
    ensure!(descriptor >= 0, "cannot time the probes: {}", std::io::Error::last_os_error());
    // SAFETY: it is a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}
