//! What `/proc` says of a process's use of CPUs, descriptors and the network.

use std::fs;

use borehole_model::stats::{Resources, Usage};
use procfs_core::process::{LimitValue, Limits, Stat};
use rustix::thread::sched_getaffinity;

use crate::{clock::cpu_time_of, discover::procfs::Process};

const MAX_THREADS: usize = 2048;
/// `/proc/stat` counts in hundredths of a second.
const TICK_NANOSECONDS: u64 = 10_000_000;

/// The first thread's own file is read, because the process's file visits every thread.
pub fn is_stopped(process: Process) -> bool {
    let stat = process.parsed::<Stat>(&format!("task/{}/stat", process.0));
    stat.is_some_and(|stat| stat.state == 'T')
}

/// Its counters are totals since the process, or the host, started.
pub fn read(process: Process) -> Option<Resources> {
    let stat: Stat = process.parsed("stat")?;
    let allowed = sched_getaffinity(rustix::process::Pid::from_raw(process.0 as i32)).ok()?;
    let host = fs::read_to_string("/proc/stat").unwrap_or_default();
    let [cpus, host_cpu_ns, steal_ns] = cpu_times(&host, |cpu| allowed.is_set(cpu));
    let run_delays =
        process.of_threads("schedstat", |it| it.split(' ').nth(1)?.parse::<u64>().ok());
    let [tcp, extended] = ["net/snmp", "net/netstat"].map(|name| process.text(name));
    let limit = process.parsed::<Limits>("limits").map(|limits| limits.max_open_files.soft_limit);
    // From Linux 6.2, the directory's size is the count of its entries. Before that it is 0.
    let open_files = fs::metadata(process.path("fd")).ok().map(|directory| directory.len());
    Some(Resources {
        usage: Usage {
            cpu_ns: cpu_time_of(process.0)?.as_nanos() as u64,
            cpu_wait_ns: run_delays.take(MAX_THREADS).flatten().map(|(_, delay)| delay).sum(),
            host_cpu_ns,
            steal_ns,
            major_faults: stat.majflt,
            listen_overflows: counter(&extended, "TcpExt:", "ListenOverflows").unwrap_or(0),
            tcp_segments: counter(&tcp, "Tcp:", "OutSegs").unwrap_or(0),
            tcp_retransmits: counter(&tcp, "Tcp:", "RetransSegs").unwrap_or(0),
            ..Usage::default()
        },
        cpus,
        open_files: open_files.filter(|count| *count > 0),
        max_open_files: if let Some(LimitValue::Value(most)) = limit { Some(most) } else { None },
        ..Resources::default()
    })
}

/// How many CPUs are allowed, for how long they have run processes, and how long was stolen.
fn cpu_times(stat: &str, is_allowed: impl Fn(usize) -> bool) -> [u64; 3] {
    let of_line = |line: &str| {
        let mut words = line.strip_prefix("cpu")?.split(' ');
        let cpu = words.next()?.parse().ok().filter(|cpu| *cpu < rustix::thread::CpuSet::MAX_CPU);
        cpu.filter(|cpu| is_allowed(*cpu))?;
        let ticks: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
        let [user, nice, system, _idle, _iowait, irq, softirq, steal] = *ticks.first_chunk()?;
        Some([
            1,
            (user + nice + system + irq + softirq) * TICK_NANOSECONDS,
            steal * TICK_NANOSECONDS,
        ])
    };
    let add = |sums: [u64; 3], more: [u64; 3]| std::array::from_fn(|at| sums[at] + more[at]);
    stat.lines().filter_map(of_line).fold([0; 3], add)
}

/// The kernel's tables of network counters have a line of names, and then a line of values.
fn counter(table: &str, protocol: &str, name: &str) -> Option<u64> {
    let mut lines = table.lines().filter(|line| line.starts_with(protocol));
    let mut pairs = lines.next()?.split(' ').zip(lines.next()?.split(' '));
    pairs.find(|(found, _)| *found == name)?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_allowed_cpus_count() {
        let stat =
            "cpu  9 9 9 9 9 9 9 9\ncpu0 5 5 5 5 5 5 5 5\ncpu1 1 2 3 900 900 4 5 6 0 0\nintr 7";
        assert_eq!(cpu_times(stat, |cpu| cpu == 1), [1, 150_000_000, 60_000_000]);
    }

    #[test]
    fn this_process_has_used_a_cpu_and_is_not_stopped() {
        let own = Process(std::process::id());
        let Resources { usage, cpus, max_open_files, .. } = read(own).unwrap();
        assert!(usage.cpu_ns > 0 && cpus > 0 && max_open_files > Some(2) && !is_stopped(own));
        assert_eq!(counter("Ip: A\nIp: 1\nTcp: A B\nTcp: 2 3", "Tcp:", "B"), Some(3));
    }
}
