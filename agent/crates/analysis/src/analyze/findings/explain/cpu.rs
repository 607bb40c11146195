//! A server that is short of CPU, and who uses it.

use std::collections::BTreeMap;

use borehole_model::{
    humanize::{counted, percent},
    stats::CpuSamples,
};
use serde_json::json;

use crate::analyze::{
    findings::{
        Candidate, Cause, Context,
        harm::Harm,
        holders::Holders,
        suspects::{Source, Suspects, Victim},
    },
    labels::Label,
    time_set::{MILLISECOND, SECOND, TimeSet},
};

/// Fewer samples of the CPU than this show nothing.
const ENOUGH_SAMPLES: u64 = 20;
/// The share of the samples, or of the CPUs, from which one user is named.
const MOST: f64 = 0.5;
/// CPUs that are in use for less than this share of the time are short only for moments.
const BUSY: f64 = 0.65;
/// A server that is merely busy with its clients' data is at fault from this much for each request.
const OVERLOAD: f64 = 25.0 * MILLISECOND;

/// The share of a server's samples of the CPU that the commonest key has, and its commonest sample.
pub fn top_samples<'a>(
    context: &Context<'a>,
    host: Label,
    times: &TimeSet,
    key: impl Fn(&'a CpuSamples) -> &'a str,
) -> Option<(f64, &'a CpuSamples)> {
    let readings = context.analysis.readings.servers.get(&host)?.iter();
    let during = readings.filter(|it| times.overlap([it.start_unix_ns, it.end_unix_ns]) > 0.0);
    let (mut by_key, mut by_function, mut all) =
        (BTreeMap::<_, u64>::new(), BTreeMap::new(), 0_u64);
    for samples in during.flat_map(|reading| &reading.cpu_samples) {
        let count = samples.count.min(u32::MAX.into());
        all += count;
        *by_key.entry(key(samples)).or_default() += count;
        by_function.entry((key(samples), &samples.function)).or_insert((0, samples)).0 += count;
    }
    let (top, count) =
        by_key.into_iter().filter(|(key, _)| !key.is_empty()).max_by_key(|(_, count)| *count)?;
    let own = by_function.into_iter().filter(|((key, _), _)| *key == top);
    let (_, (_, samples)) = own.max_by_key(|(_, (count, _))| *count)?;
    (all >= ENOUGH_SAMPLES || count >= 3).then_some((count as f64 / all as f64, samples))
}

/// The package of functions that stands out: its share, and its commonest sample.
fn hot_package<'a>(
    context: &Context<'a>,
    host: Label,
    times: &TimeSet,
) -> Option<(f64, &'a CpuSamples)> {
    let top =
        top_samples(context, host, times, |it| it.function.split('.').next().unwrap_or_default());
    // A server's main package has most of its functions, which says nothing.
    let single =
        top_samples(context, host, times, |it| &it.function).map_or(0.0, |(share, _)| share);
    top.filter(|(share, _)| *share >= 0.3 && single >= 0.15)
}

fn is_collector(samples: &CpuSamples) -> bool {
    samples.function.starts_with("runtime.gc")
}

/// A sentence on where the CPU went, if one package stands out.
pub fn hot_function(context: &Context, host: Label, times: &TimeSet) -> String {
    match hot_package(context, host, times) {
        Some((share, it)) if is_collector(it) => {
            format!(" Garbage collection ({}) has {} of its CPU.", it.function, percent(share, 1.0))
        }
        Some((share, it)) => format!(
            " {} of its CPU is in {} and the rest of that package.",
            percent(share, 1.0),
            it.function
        ),
        None => String::new(),
    }
}

pub fn short_of_cpu<'a>(context: &Context<'a>, suspects: &Suspects<'a>) -> Vec<Candidate<'a>> {
    let of_host = |(source, victims): (&Source, &Vec<Victim<'a>>)| {
        let Source::Cpu(host) = source else { return None };
        short_of_cpu_on(context, *host, victims)
    };
    suspects.iter().filter_map(of_host).collect()
}

fn short_of_cpu_on<'a>(
    context: &Context<'a>,
    host: Label,
    victims: &[Victim<'a>],
) -> Option<Candidate<'a>> {
    let harm = Harm::of(context, victims.iter().copied());
    let (name, times) = (context.name(host), harm.times.clone());
    let (usage, length) = context.analysis.readings.usage(host, &times);
    let saturated = context.condition(Source::Cpu(host)).map(|it| &it.times);
    let cpus = context.analysis.readings.during(host, &times).map(|it| it.cpus).max().unwrap_or(0);
    let share = |time: u64| time as f64 / (cpus as f64 * length).max(1.0);
    // Short bursts can follow each other so closely that their victims seem to be one stretch.
    let is_burst = cpus > 0 && share(usage.host_cpu_ns.saturating_add(usage.steal_ns)) < BUSY
        || saturated.is_some_and(|it| it.longest() < (8.0 * SECOND).min(context.length() / 2.0));
    if !harm.is_incident()
        || !harm.is_sustained(context)
        || is_burst && harm.mean_excess() < 250.0 * MILLISECOND
    {
        return None;
    }
    let (own, stolen) = (share(usage.cpu_ns), share(usage.steal_ns));
    let others = share(usage.host_cpu_ns.saturating_sub(usage.cpu_ns));
    let function = hot_function(context, host, &times);
    let is_overloaded = harm.mean_excess() >= OVERLOAD && harm.share >= 0.2;
    let short = |evidence: String| {
        let claim = format!("The server on {name} is short of CPU{evidence}");
        Candidate::new(Cause::Cpu, name, claim, harm.clone()).with(json!({ "throttled_ns": 0 }))
    };
    let of_cpus = |share| format!("{} of its {}", percent(share, 1.0), counted(cpus, "CPU"));
    if stolen >= 0.25 {
        return Some(short(format!(": the hypervisor takes {}.", of_cpus(stolen))));
    }
    let holders = Holders::of_bystanders(context, victims, &times, |row| row.cpu_samples.into());
    let is_own_doing = own >= 0.3 && holders.as_ref().is_some_and(|(it, _)| it.is_service);
    if others > own && !is_own_doing {
        // Clients on the same machine use some too, but leave the server its share.
        let is_crowded_out =
            others >= 0.75 && usage.cpu_wait_ns >= 2 * usage.cpu_ns && !context.is_cluster;
        let evidence = format!(
            ": other processes use {}, and it gets {}.",
            of_cpus(others),
            percent(own, 1.0)
        );
        return (is_overloaded || is_crowded_out).then(|| short(evidence));
    }
    if let Some((share, samples)) =
        top_samples(context, host, &times, |it| &it.work).filter(|(share, _)| *share >= MOST)
    {
        let work = &samples.work;
        let claim = format!(
            "Background work uses the CPUs of {name}: {work} has {} of the server's CPU.{function}",
            percent(share, 1.0)
        );
        return Some(
            Candidate::new(Cause::BackgroundWork, work, claim, harm).with(json!({ "node": name })),
        );
    }
    if let Some((holders, harm)) =
        holders.filter(|(it, harm)| it.is_service || harm.mean_excess() >= OVERLOAD)
    {
        let claim = format!(
            "Some requests use up the CPUs of {name}: {} the CPU that requests used.{function}",
            holders.in_words()
        );
        return Some(
            Candidate::new(Cause::NoisyNeighbor, holders.subject(), claim, harm)
                .with(json!({ "resource": "cpu" })),
        );
    }
    let collects_garbage =
        hot_package(context, host, &times).is_some_and(|(_, it)| is_collector(it));
    let evidence =
        if cpus == 0 { ".".into() } else { format!(": it uses {}.{function}", of_cpus(own)) };
    (is_overloaded || collects_garbage).then(|| short(evidence))
}
