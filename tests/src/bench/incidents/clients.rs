//! Incidents that clients cause, or that lie on the way to them.

use std::time::Duration;

use anyhow::Result;

use super::{
    Expected, Incident, Kind, Run, expect,
    site::{Site, shell},
};
use crate::{
    clients::workload::{Signer, Workload},
    faults::cpu_limit::CpuLimit,
    hosts::network::ip,
};

pub const ALL: &[Incident] = &[
    Incident::new("request-flood", "minio/minio#13628", request_flood).alone(),
    Incident::new("hot-key", "minio/minio#16314", hot_key),
    Incident::new("writes-behind-a-download", "minio/minio#1798", writes_behind_a_download),
    Incident::new("slow-client", "minio/minio#4670", slow_client),
    Incident::new("packet-loss", "https://blog.nkorb.gr/blog/ceph-qsfp/", packet_loss),
    Incident::new("stale-secret", "awslabs/amazon-s3-data-replication-hub-plugin#87", stale_secret),
    Incident::new("larger-downloads", "minio/minio-js#757", larger_downloads).alone(),
    Incident::new("stale-secret-and-cpu-limit", "OpenHands/OpenHands-Cloud#970", secret_and_limit)
        .of_kind(Kind::TwoFaults),
];

fn request_flood(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(30..=60));
    let flood = Workload::new("PUT", "frames/", 4096).at(run.draw("cameras", 60..=120) as usize, 0);
    let flood = Workload { signer: None, keys: 5000, ..flood.from(6, "camera/0.9") };
    run.record(&site, &load, |window| window.run(&flood))?;
    expect("noisy-neighbor", &["127.0.0.6"])
}

fn hot_key(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(10..=20));
    site.set_disks(2, 150);
    let writers = Workload { keys: 1, ..Workload::new("PUT", "state/latest", 4096) };
    run.newcomers = vec![writers.at(run.draw("writers", 8..=24) as usize, 0).from(5, "worker/1.0")];
    run.record(&site, &load, |window| window.wait())?;
    expect("lock", &["state/latest0"])
}

fn writes_behind_a_download(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::in_memory()?, run.everyday_load(50..=100));
    let trickle = Duration::from_millis(run.draw("trickle_ms", 10..=25));
    let download = Workload { keys: 1, trickle, ..Workload::new("GET", "models/latest", 24 << 20) };
    let tags = Workload {
        target: format!("{}?tagging=", download.target),
        keys: 1,
        ..Workload::new("DELETE", "", 0)
    };
    download.store(&site.minio.address)?;
    load.push(tags.at(2, 4));
    run.record(&site, &load, |window| window.run(&download.from(4, "trainer/1.0")))?;
    expect("lock", &["models/latest0", "127.0.0.4"])
}

fn slow_client(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    let trickle = Duration::from_millis(run.draw("trickle_ms", 100..=300));
    run.newcomers =
        vec![Workload { trickle, ..Workload::new("PUT", "phones/", 1 << 20) }.from(8, "sync/3.1")];
    run.record(&site, &load, |window| window.wait())?;
    expect("slow-client", &["127.0.0.8"])
}

fn packet_loss(run: &mut Run) -> Result<Vec<Expected>> {
    ip(&[], "link set lo mtu 1500 gso_max_segs 1")?;
    let (site, mut load) = (Site::in_memory()?, run.everyday_load(30..=60));
    load.push(Workload::new("PUT", "scans/", 1 << 20).at(2, 3).from(3, "scanner/5.0"));
    let percent = run.draw("percent_lost", 8..=15);
    run.record(&site, &load, |window| {
        shell(&format!(
            "nft add table ip loss {{ chain some {{ type filter hook input priority 0; ip saddr 127.0.0.3 numgen random mod 100 < {percent} drop; }}; }}"
        ))?;
        window.wait().and_then(|()| shell("nft delete table ip loss"))
    })?;
    expect("network", &["127.0.0.3"])
}

fn with_stale_secret(run: &mut Run) -> Workload {
    let signer = Some(Signer { secret: "the-secret-of-last-year", ..Signer::ROOT });
    let uploads = Workload { signer, ..Workload::new("PUT", "reports/", 4096) };
    uploads.at(2, run.draw("refused", 10..=50)).from(2, "reporter/1.1")
}

fn stale_secret(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    run.newcomers = vec![with_stale_secret(run)];
    run.record(&site, &load, |window| window.wait())?;
    expect("request-errors", &["SignatureDoesNotMatch", "127.0.0.2"])
}

fn larger_downloads(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(60..=120));
    run.record_before(&site, &load)?;
    let bytes = (run.draw("megabytes", 8..=16) * 1_000_000) as usize;
    let originals = Workload { keys: 5, ..Workload::new("GET", "originals/", bytes) };
    run.newcomers = vec![originals.at(2, run.draw("downloads", 4..=10)).from(1, "shop/2.0")];
    run.starts_late = false;
    run.record(&site, &load, |window| window.wait())?;
    expect("workload-change", &["originals/", "shop/2.0", "MiB"])
}

fn secret_and_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(70..=120));
    let percent = run.draw("percent_of_a_core", 5..=12);
    run.newcomers = vec![with_stale_secret(run)];
    run.record(&site, &load, |window| {
        CpuLimit::set(site.minio.pid(), percent).and_then(|_limit| window.wait())
    })?;
    let refusals = expect("request-errors", &["SignatureDoesNotMatch"])?;
    Ok(refusals.into_iter().chain(expect("cpu", &["limit"])?).collect())
}
