//! Runs in which nothing is wrong, but which could be mistaken for an incident.

use std::time::Duration;

use anyhow::Result;

use super::{
    Expected, Incident, Kind, Run,
    cluster::draw_node,
    limits::asking,
    run::Window,
    site::{Site, with_environment},
};
use crate::{
    clients::workload::Workload,
    faults::{auth_plugin::AuthPlugin, cpu_limit::CpuLimit},
    process::Running,
    servers::{
        minio::BUCKET,
        minio_cluster::{MinioCluster, Options},
    },
};

const fn healthy(name: &'static str, enact: fn(&mut Run) -> Result<Vec<Expected>>) -> Incident {
    Incident::new(name, "", enact).of_kind(Kind::Healthy)
}

pub const ALL: &[Incident] = &[
    healthy("steady", |run| beside_everyday_load(run, Site::in_memory()?, |_, it| it.wait())),
    healthy("mixed-sizes", mixed_sizes).alone(),
    healthy("boto3-multipart", boto3_multipart).alone(),
    healthy("s5cmd-multipart", s5cmd_multipart).alone(),
    healthy("subscriptions", subscriptions),
    healthy("bursts", bursts).alone(),
    healthy("paced-backup", paced_backup),
    healthy("cold-start", cold_start),
    healthy("hard-disks", hard_disks),
    healthy("one-hard-disk", one_hard_disk),
    healthy("probes-for-absent-keys", probes_for_absent_keys),
    healthy("listings", listings),
    healthy("fastest-scanner", fastest_scanner),
    healthy("roomy-cpu-limit", roomy_cpu_limit),
    healthy("quick-auth-plugin", quick_auth_plugin),
    healthy("full-speed", full_speed).alone(),
    healthy("cluster", cluster).alone(),
];

fn beside_everyday_load(
    run: &mut Run,
    site: Site,
    more: impl FnOnce(&Site, &Window) -> Result<()> + Send,
) -> Result<Vec<Expected>> {
    let load = run.everyday_load(40..=100);
    run.record(&site, &load, |window| more(&site, window)).map(|()| Vec::new())
}

fn with_newcomers(run: &mut Run, site: Site, newcomers: Vec<Workload>) -> Result<Vec<Expected>> {
    run.newcomers = newcomers;
    beside_everyday_load(run, site, |_, window| window.wait())
}

fn mixed_sizes(run: &mut Run) -> Result<Vec<Expected>> {
    let pair = |(bytes, rate): (usize, u64)| {
        let prefix = format!("size-{bytes}/");
        ["PUT", "GET"].map(|it| {
            Workload { keys: 5, ..Workload::new(it, &format!("{it}-{prefix}"), bytes) }.at(1, rate)
        })
    };
    let sizes = [(200_000, 10), (2 << 20, 3), (20 << 20, 1)];
    with_newcomers(run, Site::in_memory()?, sizes.into_iter().flat_map(pair).collect())
}

fn boto3_multipart(run: &mut Run) -> Result<Vec<Expected>> {
    let site = Site::in_memory()?;
    site.minio.local_file("large", (run.draw("mebibytes", 80..=160) << 20) as usize)?;
    beside_everyday_load(run, site, |site, window| {
        let upload = || site.minio.boto3("multipart_copy.py", &format!("large {BUCKET} large"));
        window.repeat(|| upload().map(|_| window.sleep(500)))
    })
}

fn s5cmd_multipart(run: &mut Run) -> Result<Vec<Expected>> {
    let site = Site::in_memory()?;
    site.minio.local_file("large", (run.draw("mebibytes", 80..=160) << 20) as usize)?;
    beside_everyday_load(run, site, |site, window| {
        let upload = || site.minio.s5cmd(&format!("cp --part-size 8 large s3://{BUCKET}/large"));
        window.repeat(|| upload().map(|_| window.sleep(1000)))
    })
}

fn subscriptions(run: &mut Run) -> Result<Vec<Expected>> {
    beside_everyday_load(run, Site::in_memory()?, |site, window| {
        let start = |line: &str| Running::start(&mut site.minio.mc_command(line)?);
        let _watcher = start(&format!("watch local/{BUCKET}"))?;
        window.repeat(|| start("admin trace --errors local").map(|_tracer| window.sleep(7000)))
    })
}

fn bursts(run: &mut Run) -> Result<Vec<Expected>> {
    let burst = Workload::new("PUT", "batch/", 4096).at(run.draw("burst", 16..=48) as usize, 0);
    beside_everyday_load(run, Site::in_memory()?, |_, window| {
        let burst = burst.from(6, "batch/1.0");
        window.repeat(|| window.run_for(1500, &burst).map(|()| window.sleep(5000)))
    })
}

fn paced_backup(run: &mut Run) -> Result<Vec<Expected>> {
    let trickle = Duration::from_millis(run.draw("trickle_ms", 5..=20));
    let backup = Workload { trickle, keys: 5, ..Workload::new("PUT", "backup/", 16 << 20) };
    with_newcomers(run, Site::in_memory()?, vec![backup.from(8, "backup/7.0")])
}

fn cold_start(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, reads) =
        (Site::on_disks(4)?, Workload { keys: 300, ..Workload::new("GET", "old/", 20_000) });
    reads.store(&site.minio.address)?;
    let site = site.restart_cold()?;
    site.set_disks(4, 150);
    run.newcomers = vec![Workload { bytes: 0, ..reads }.at(2, 20)];
    run.starts_late = true;
    run.record(&site, &[], |window| window.wait()).map(|()| Vec::new())
}

fn on_hard_disks(run: &mut Run, count: usize) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::on_disks(count)?, run.everyday_load(40..=100));
    load[0] = load[0].clone().at(2, run.draw("light_puts", 4..=10));
    load.push(Workload::new("PUT", "scans/", 1 << 20).at(1, 1));
    site.set_disks(8, 150);
    run.record(&site, &load, |window| window.wait()).map(|()| Vec::new())
}

fn hard_disks(run: &mut Run) -> Result<Vec<Expected>> {
    on_hard_disks(run, 4)
}

fn one_hard_disk(run: &mut Run) -> Result<Vec<Expected>> {
    on_hard_disks(run, 1)
}

fn probes_for_absent_keys(run: &mut Run) -> Result<Vec<Expected>> {
    let probe = |method| Workload { keys: 10_000, ..Workload::new(method, "cache/", 0) }.at(2, 40);
    let probes = ["HEAD", "GET"].map(|method| probe(method).from(5, "builder/4.2"));
    with_newcomers(run, Site::in_memory()?, probes.into())
}

fn listings(run: &mut Run) -> Result<Vec<Expected>> {
    let site = Site::in_memory()?;
    site.minio.put_many("catalog", run.draw("keys", 200..=900) as usize)?;
    let target = format!("/{BUCKET}?list-type=2&prefix=catalog%2F");
    with_newcomers(run, site, vec![Workload { target, ..Workload::new("GET", "", 0) }.at(1, 1)])
}

fn fastest_scanner(run: &mut Run) -> Result<Vec<Expected>> {
    let site = Site::in_memory_with(with_environment(&[("MINIO_SCANNER_SPEED", "fastest")]))?;
    site.minio.put_many("catalog", 1000)?;
    with_newcomers(run, site, Vec::new())
}

fn roomy_cpu_limit(run: &mut Run) -> Result<Vec<Expected>> {
    beside_everyday_load(run, Site::in_memory()?, |site, window| {
        CpuLimit::set(site.minio.pid(), 80).and_then(|_limit| window.wait())
    })
}

fn quick_auth_plugin(run: &mut Run) -> Result<Vec<Expected>> {
    let plugin = AuthPlugin::start()?;
    plugin.faults.delay_ms.store(run.draw("delay_ms", 2..=8), std::sync::atomic::Ordering::Relaxed);
    with_newcomers(run, Site::in_memory_with(asking(&plugin))?, Vec::new())
}

fn full_speed(run: &mut Run) -> Result<Vec<Expected>> {
    let load =
        ["PUT", "GET"].map(|method| Workload::new(method, &format!("{method}/"), 4096).at(4, 0));
    run.record(&Site::in_memory()?, &load, |window| window.wait()).map(|()| Vec::new())
}

fn cluster(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (_, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    run.record(&cluster, &load, |window| window.wait()).map(|()| Vec::new())
}
