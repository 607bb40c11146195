//! Incidents that played no part in the design of the method. docs/analysis.md scores them apart.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;

use super::{
    Expected, Incident, Run,
    cluster::draw_node,
    expect,
    limits::asking,
    site::{Site, shell},
};
use crate::{
    clients::workload::{Signer, Workload},
    faults::auth_plugin::AuthPlugin,
    hosts::network::ip,
    process::Signal,
    servers::{
        minio::BUCKET,
        minio_cluster::{MinioCluster, NODES, Options},
    },
};

pub const ALL: &[Incident] = &[
    Incident::new("clock-skew", "minio/minio#12089", clock_skew),
    Incident::new("bucket-quota", "minio/minio#14712", bucket_quota),
    Incident::new("objects-deleted", "grafana/loki#7053", objects_deleted),
    Incident::new("auth-plugin-down", "minio/minio#15612", auth_plugin_down),
    Incident::new("read-only-drives", "minio/minio#7510", read_only_drives),
    Incident::new("frozen-file-system", "velero-io/velero#2113", frozen_file_system),
    Incident::new("permission-denied", "minio/minio#3349", permission_denied),
    Incident::new("killed-server", "minio/minio#10052", killed_server),
    Incident::new("narrow-link", "minio/minio#15226", narrow_link),
    Incident::new("quorum-lost", "minio/minio#14827", quorum_lost).alone(),
];

fn clock_skew(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    let clock_lag = Duration::from_secs(60 * run.draw("minutes_behind", 16..=90));
    let signer = Some(Signer { clock_lag, ..Signer::ROOT });
    let late = Workload { signer, ..load[0].clone() };
    run.newcomers = vec![late.at(2, run.draw("refused", 5..=30)).from(2, "shop/1.4")];
    run.record(&site, &load, |window| window.wait())?;
    expect("request-errors", &["RequestTimeTooSkewed", "127.0.0.2"])
}

/// The quota is below the size of one upload, so it need not wait for the scanner's count.
fn bucket_quota(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::in_memory()?, run.everyday_load(50..=100));
    load[0] = Workload::new("PUT", "orders/", 100_000).at(2, run.draw("uploads", 10..=30));
    run.record(&site, &load, |window| {
        site.minio.mc(&format!("quota set local/{BUCKET} --size 50KiB"))?;
        window.wait()
    })?;
    expect("request-errors", &["QuotaExceeded"])
}

fn objects_deleted(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    // Keys that were absent all along are a client's ordinary questions.
    run.starts_late = true;
    run.record(&site, &load, |window| {
        site.minio.mc(&format!("rm --recursive --force local/{BUCKET}/images/"))?;
        window.wait()
    })?;
    expect("request-errors", &["NoSuchKey", "images/"])
}

fn auth_plugin_down(run: &mut Run) -> Result<Vec<Expected>> {
    let plugin = AuthPlugin::start()?;
    let (site, load) = (Site::in_memory_with(asking(&plugin))?, run.everyday_load(30..=60));
    run.record(&site, &load, |window| {
        plugin.faults.is_down.store(true, Relaxed);
        window.wait()
    })?;
    expect("dependency", &[&format!("127.0.0.1:{}", plugin.port)])
}

/// The quorum would hide one.
fn read_only_drives(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(30..=60));
    let (index, _) = site.draw_drive(run);
    run.record(&site, &load, |window| {
        for drive in [index, (index + 1) % 4].map(|it| site.drive(it)) {
            // The kernel refuses while a file is open for writing.
            let remount = format!("mount -o remount,ro {}", drive.display());
            while window.is_open() && shell(&remount).is_err() {}
        }
        window.wait()
    })?;
    expect("drive-errors", &["read-only"])
}

fn frozen_file_system(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(1)?, run.everyday_load(30..=60));
    let drive = site.drive(0).to_string_lossy().into_owned();
    run.record(&site, &load, |window| {
        shell(&format!("fsfreeze --freeze {drive}"))?;
        window.wait().and(shell(&format!("fsfreeze --unfreeze {drive}")))
    })?;
    expect("hang", &[&drive])
}

/// The server runs as root, which only an immutable directory stops.
fn permission_denied(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(1)?, run.everyday_load(30..=60));
    let drive = site.drive(0).to_string_lossy().into_owned();
    run.record(&site, &load, |window| {
        shell(&format!("chattr +i {drive}/.minio.sys/tmp")).and_then(|()| window.wait())
    })?;
    expect("drive-errors", &[&drive, "not allowed"])
}

fn killed_server(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    run.starts_late = true;
    run.record(&site, &load, |window| {
        site.minio.process.signal(Signal::KILL).and_then(|()| window.wait())
    })?;
    expect("server-down", &[])
}

/// The server's link carries less than its clients send, and drops the rest.
fn narrow_link(run: &mut Run) -> Result<Vec<Expected>> {
    ip(&[], "link set lo mtu 1500 gso_max_segs 1")?;
    let (site, mut load) = (Site::in_memory()?, run.everyday_load(10..=20));
    let uploads = |source| Workload::new("PUT", "scans/", 1 << 20).at(1, 1).from(source, "scan/5");
    load.extend((3..7).map(uploads));
    let rate = run.draw("kilobytes_a_second", 1500..=2500);
    run.record(&site, &load, |window| {
        shell(&format!(
            "nft add table ip narrow {{ chain inbound {{ type filter hook input priority 0; ip daddr 127.0.0.1 limit rate over {rate} kbytes/second drop; }}; }}"
        ))?;
        window.wait().and_then(|()| shell("nft delete table ip narrow"))
    })?;
    expect("network", &[])
}

fn quorum_lost(run: &mut Run) -> Result<Vec<Expected>> {
    let (cluster, (node, load)) = (MinioCluster::start(Options::default())?, draw_node(run));
    let pair = [node, (node + 1) % NODES.len()].map(|node| &cluster.servers[node]);
    run.starts_late = true;
    run.record(&cluster, &load, |window| {
        pair.iter().try_for_each(|server| server.signal(Signal::STOP))?;
        window.wait().and(pair.iter().try_for_each(|server| server.signal(Signal::CONT)))
    })?;
    expect("server-stall", &["stopped"])
}
