//! The agent's status, as metrics.

use std::collections::BTreeMap;

use borehole_probe::clock::own_cpu_time;
use procfs_core::FromRead;

use super::family::{Family, Labels, Series, Unit};
use crate::control::{HistoryStatus, Status, TargetStatus};

type Readings = BTreeMap<Labels, f64>;

fn counter(name: &'static str, help: &'static str, readings: Readings) -> Family {
    Family { name, unit: Unit::None, help, series: Series::Counters(readings) }
}

fn gauge(name: &'static str, help: &'static str, readings: Readings) -> Family {
    Family { name, unit: Unit::None, help, series: Series::Gauges(readings) }
}

fn only(value: f64) -> Readings {
    [(Vec::new(), value)].into()
}

/// How many are true and how many false, under these two states.
fn by_state(states: [&str; 2], all: impl Iterator<Item = bool> + Clone) -> Readings {
    let count = |(state, wanted): (&str, bool)| {
        (vec![("state", state.into())], all.clone().filter(|it| *it == wanted).count() as f64)
    };
    states.into_iter().zip([true, false]).map(count).collect()
}

fn by_cause(above: Labels, losses: &BTreeMap<String, u64>) -> Readings {
    let labels = |cause: &String| [&above[..], &[("cause", cause.clone())]].concat();
    losses.iter().map(|(cause, count)| (labels(cause), *count as f64)).collect()
}

fn resident_bytes() -> Option<f64> {
    let status = procfs_core::process::Status::from_file("/proc/self/status").ok()?;
    Some(status.vmrss? as f64 * 1024.0)
}

pub fn findings(status: &Status, with_subjects: bool) -> Family {
    let labels = status.findings.iter().map(|finding| {
        finding
            .labels()
            .into_iter()
            .filter(|(name, _)| with_subjects || *name != "subject")
            .collect()
    });
    gauge("finding", "1 for each live finding that is open.", labels.map(|it| (it, 1.0)).collect())
}

pub fn families(status: &Status) -> Vec<Family> {
    let targets = || status.targets.iter().filter(|target| target.enabled);
    let named = |target: &TargetStatus| vec![("target", target.name.clone())];
    let by_target =
        |value: fn(&TargetStatus) -> f64| targets().map(|it| (named(it), value(it))).collect();
    let version = [(vec![("version", status.version.clone())], 1.0)].into();
    let servers = by_state(["traced", "untraced"], status.servers.iter().map(|it| it.traced));
    let peers = by_state(["joined", "away"], status.peers.iter().map(|it| it.problem.is_none()));
    let lost = targets().flat_map(|it| by_cause(named(it), &it.losses)).collect();
    let of_history = |value: fn(&HistoryStatus) -> f64| {
        status.history.as_ref().map(value).map(only).unwrap_or_default()
    };
    let cpu = own_cpu_time();
    let resident = resident_bytes().map(only).unwrap_or_default();
    let ceiling = only(status.rate_ceiling.unwrap_or(1.0));
    let deep_tier = status.deep_tier.as_ref();
    let seconds_on = deep_tier.into_iter().flat_map(|it| &it.seconds_on);
    let seconds_on =
        seconds_on.map(|(reason, seconds)| (vec![("reason", reason.clone())], *seconds));
    vec![
        gauge("build.info", "The version of the agent.", version),
        gauge("servers", "The servers that the agent has found.", servers),
        gauge(
            "history.up",
            "0 while the history cannot be written.",
            of_history(|it| it.problem.is_none().into()),
        ),
        Family {
            unit: Unit::Bytes,
            ..gauge(
                "history.size",
                "The space that the history takes.",
                of_history(|it| it.bytes as f64),
            )
        },
        gauge("peers", "The other agents.", peers),
        counter("events", "Events that the kernel has sent.", only(status.events as f64)),
        counter("losses", "All that was lost.", by_cause(Vec::new(), &status.losses)),
        gauge("rate.ceiling", "The most that --max-cpu allows of any rate.", ceiling),
        Family {
            unit: Unit::Seconds,
            ..counter("deep.tier", "The time for which the deep tier was on.", seconds_on.collect())
        },
        gauge(
            "drive.call.estimated",
            "1 while the drives' histograms are estimated from the deep tier's slots.",
            only(deep_tier.is_some_and(|it| it.uses_slots).into()),
        ),
        gauge("target.rate", "The share of traces that it keeps.", by_target(|it| it.sample_rate)),
        gauge(
            "target.up",
            "0 while its last export of spans has failed.",
            by_target(|it| it.problem.is_none().into()),
        ),
        gauge("target.queued.spans", "Spans that wait.", by_target(|it| it.spans_queued as f64)),
        counter(
            "target.delivered.spans",
            "Spans that it has accepted.",
            by_target(|it| it.spans_delivered as f64),
        ),
        counter("target.losses", "Its own share of the losses.", lost),
        Family {
            unit: Unit::Seconds,
            ..counter("cpu", "The agent's own time, without the probes'.", only(cpu.as_secs_f64()))
        },
        Family {
            unit: Unit::Bytes,
            ..gauge("resident.memory", "The agent's, with the ring mapped twice.", resident)
        },
    ]
}
