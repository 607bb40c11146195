//! A server that is stopped, paused, throttled, or short of memory, descriptors or handlers.

use borehole_model::humanize::{count, counted, date_time, duration, percent, size};
use serde_json::json;

use super::cpu::hot_function;
use crate::analyze::{
    findings::{
        Candidate, Cause, Context, Severity, harm::Harm, holders::Holders, suspects::Source,
    },
    labels::Label,
    readings::times_of,
    time_set::{SECOND, TimeSet},
};

const MANY_OVERFLOWS: u64 = 20;
/// A node is down if connects to it fail this often, and for this long.
const UNREACHABLE: (u64, u64) = (3, 2_000_000_000);

pub fn explain<'a>(context: &Context<'a>, source: Source, harm: Harm<'a>) -> Option<Candidate<'a>> {
    let (analysis, times) = (context.analysis, harm.times.clone());
    let (Source::Stall(host)
    | Source::Memory(host)
    | Source::CpuLimit(host)
    | Source::OpenFiles(host)
    | Source::Pause(host)
    | Source::Queue(host)) = source
    else {
        return None;
    };
    let (name, (usage, length)) = (context.name(host), analysis.readings.usage(host, &times));
    let readings = || analysis.readings.during(host, &times);
    let (cause, claim) = match source {
        Source::Stall(_) if usage.stopped_ns > 0 => (
            Cause::ServerStall,
            format!(
                "The server on {name} was stopped by a signal, or frozen, for about {} in all.",
                duration(usage.stopped_ns)
            ),
        ),
        Source::Stall(_) => {
            let overflows = Some(usage.listen_overflows).filter(|count| *count > 0);
            let overflows = overflows
                .map(|it| format!(" Its accept queue overflowed {}.", counted(it, "time")));
            let claim = "left requests unread in their sockets, as when it is stopped or has no thread free.";
            (
                Cause::ServerStall,
                format!("The server on {name} {claim}{}", overflows.unwrap_or_default()),
            )
        }
        Source::Memory(_) => {
            let limit = readings().filter_map(|it| it.memory_limit_bytes).min();
            let limit = limit.map(|limit| format!(", under its cgroup's limit of {}", size(limit)));
            let stalled = percent(usage.memory_stall_ns as f64, length);
            (
                Cause::Memory,
                format!(
                    "The server on {name} is short of memory{}: tasks waited for memory {stalled} of the time.",
                    limit.unwrap_or_default()
                ),
            )
        }
        Source::CpuLimit(_) => {
            let limit = readings().filter_map(|it| it.cpu_limit_millicores).min().map(|limit| {
                let throttled = percent(usage.throttled_periods as f64, usage.cpu_periods as f64);
                format!(
                    " of {} CPUs: it used up its quota in {throttled} of the periods",
                    limit as f64 / 1000.0
                )
            });
            let holders = Holders::of_bystanders(context, &harm.victims, &times, |row| {
                row.cpu_samples.into()
            });
            let holders =
                holders.map(|(it, _)| format!(" {} the CPU that requests used.", it.in_words()));
            let function = holders.unwrap_or_default() + &hot_function(context, host, &times);
            (
                Cause::Cpu,
                format!(
                    "The server on {name} is throttled by its cgroup's CPU limit{}.{function}",
                    limit.unwrap_or_default()
                ),
            )
        }
        Source::OpenFiles(_) => return Some(out_of_descriptors(context, host, harm)),
        Source::Pause(_) => (
            Cause::RuntimePause,
            format!("The runtime of {name} stops the whole server, as it does to collect garbage."),
        ),
        _ => (
            Cause::Queue,
            format!("The RPC server on {name} has no handler free, so calls wait in its queue."),
        ),
    };
    let figures =
        if cause == Cause::Cpu { json!({ "throttled_ns": harm.lost as u64 }) } else { json!({}) };
    Some(Candidate::new(cause, name, claim, harm).with(figures))
}

fn out_of_descriptors<'a>(context: &Context<'a>, host: Label, harm: Harm<'a>) -> Candidate<'a> {
    let times =
        context.condition(Source::OpenFiles(host)).map(|it| it.times.clone()).unwrap_or_default();
    let limit = context
        .analysis
        .readings
        .during(host, &times)
        .filter_map(|it| it.max_open_files)
        .min()
        .unwrap_or(0);
    let name = context.name(host);
    let claim = format!(
        "The server on {name} has reached its limit of {} open files, so it cannot open files or accept connections.",
        count(limit)
    );
    Candidate {
        times,
        ..Candidate::new(Cause::OpenFiles, name, claim, harm).with(json!({ "limit": limit }))
    }
}

/// Adds what is wrong with a server even if no request was seen to wait for it.
pub fn add_faults<'a>(context: &Context<'a>, found: &mut Vec<Candidate<'a>>) {
    let analysis = context.analysis;
    for (host, readings) in &analysis.readings.servers {
        let (name, has) = (context.name(*host), |found: &[Candidate], cause, name| {
            found.iter().any(|it| it.cause == cause && it.subject == name)
        });
        if context.condition(Source::OpenFiles(*host)).is_some()
            && !has(found, Cause::OpenFiles, name)
        {
            found.push(out_of_descriptors(context, *host, Harm::default()));
        }
        // A server that is stopped all along answers nobody, and so has no victims to show.
        if let Some(stopped) =
            context.condition(Source::Stall(*host)).filter(|it| it.times.total() >= 4.0 * SECOND)
            && !has(found, Cause::ServerStall, name)
        {
            let harm = Harm { times: stopped.times.clone(), ..Harm::default() };
            found.extend(explain(context, Source::Stall(*host), harm));
        }
        let overflowed = readings.iter().filter(|it| it.usage.listen_overflows > 0);
        let overflows: u64 = overflowed.clone().map(|it| it.usage.listen_overflows).sum();
        // Another process in the server's network namespace can have had them.
        let times = TimeSet::new(overflowed.map(times_of), 0.0);
        let is_felt = context.rows_during(&times).any(|row| f64::from(row.unread) >= 0.1 * SECOND);
        if overflows >= MANY_OVERFLOWS
            && is_felt
            && found.iter().all(|it| it.severity == Severity::Info)
        {
            let claim = format!(
                "The accept queue of {name} overflowed {}, so clients had to wait and connect again.",
                counted(overflows, "time")
            );
            found.push(Candidate {
                times,
                ..Candidate::new(Cause::ServerStall, name, claim, Harm::default())
            });
        }
        // A server that nobody was using has been shut down.
        let was_in_use = |exit: u64| {
            context
                .rows_during(&TimeSet::new([[exit.saturating_sub(5 * SECOND as u64), exit]], 0.0))
                .next()
                .is_some()
        };
        if let Some(exit) = readings
            .iter()
            .rfind(|it| it.has_exited && was_in_use(it.end_unix_ns))
            .map(|it| it.end_unix_ns)
        {
            let claim = format!(
                "The server on {name} exited at {}, while requests were coming.",
                date_time(exit)
            );
            let back = readings.iter().map(|it| it.start_unix_ns).find(|start| *start > exit);
            let until = back.unwrap_or(analysis.extent.end.max(exit));
            let times = TimeSet::new([[exit.saturating_sub(SECOND as u64), until]], 0.0);
            found.push(Candidate {
                severity: Severity::Critical,
                times,
                ..Candidate::new(Cause::ServerDown, name, claim, Harm::default())
            });
        }
    }
    let is_known = found.iter().any(|it| it.cause == Cause::ServerDown);
    for ((address, port), failed) in analysis.links.failed_connects.iter().filter(|_| !is_known) {
        if analysis.links.s3_ports.contains(port)
            && failed.count >= UNREACHABLE.0
            && failed.times[1] - failed.times[0] >= UNREACHABLE.1
        {
            let address = context.name(*address);
            let claim = format!(
                "The node {address} cannot be reached: {} to its port {port} failed with {}.",
                counted(failed.count, "connect"),
                failed.error
            );
            let (times, example) = (TimeSet::new([failed.times], 0.0), Some(failed.example));
            found.push(Candidate {
                severity: Severity::Critical,
                times,
                example,
                ..Candidate::new(Cause::ServerDown, address, claim, Harm::default())
            });
        }
    }
}
