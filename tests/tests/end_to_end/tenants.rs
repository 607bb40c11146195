//! Who loads the drives, in `top`, `analyze` and the metrics.

use std::{fs, time::Duration};

use anyhow::Result;
use borehole_tests::{
    agent::Agent,
    clients::workload::{Signer, Workload},
    process::{Running, free_port, wait_for},
    service::metric_sum,
};
use serde_json::Value;

use crate::{findings::with_healthy_drives, history::left_on};

fn usage_of<'a>(report: &'a Value, by: &str) -> Vec<&'a Value> {
    report["usage"].as_array().unwrap().iter().filter(|row| row["by"] == by).collect()
}

#[test]
fn the_tenant_with_few_large_uploads_leads_the_drives_and_its_requests_and_bytes_are_exact()
-> Result<()> {
    let (minio, port) = (with_healthy_drives(false)?, free_port()?);
    minio.mc("admin user add local BACKUPKEY backup-secret")?;
    minio.mc("admin policy attach local readwrite --user BACKUPKEY")?;
    let tenants = minio.dir.path().join("tenants.toml");
    fs::write(&tenants, "\u{feff}acme = ['BACKUPKEY']\r\nshop = 'borehole-user'\r\n")?;
    let flags = format!(
        "--tenants {} --metrics-listen 127.0.0.1:{port} --sample-rate 0.5",
        tenants.display()
    );
    let service = left_on(&minio, &flags)?;
    let mut top =
        Agent(Running::start(&mut service.client("top --json --interval 1s --sort bytes")?)?);
    top.await_tracing(1)?;
    let signer =
        Some(Signer { user: "BACKUPKEY", secret: "backup-secret", clock_lag: Duration::ZERO });
    Workload { signer, keys: 60, ..Workload::new("PUT", "backup/", 4 << 20).from(7, "restic") }
        .store(&minio.address)?;
    Workload { keys: 80, ..Workload::new("PUT", "shop/", 100) }.store(&minio.address)?;
    let expected = [[60, 60 << 22], [80, 8000]];

    let report = wait_for("the totals", || {
        Ok(service.ask_json("analyze").ok().filter(|it| it["requests"] == 140))
    })?;
    for (by, names) in [
        ("tenant", ["acme", "shop"]),
        ("user", ["BACKUPKEY", "borehole-user"]),
        ("prefix", ["photos/backup/", "photos/shop/"]),
        ("client", ["127.0.0.7", "127.0.0.1"]),
    ] {
        let rows = usage_of(&report, by);
        assert_eq!(rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(), names, "{rows:#?}");
        assert_eq!(
            rows.iter().map(|row| [&row["requests"], &row["request_bytes"]]).collect::<Vec<_>>(),
            expected
        );
    }
    assert_eq!(service.rows("tenant:acme")?.len(), 60);

    let of = |name: &str, tenant| {
        metric_sum(port, &format!("borehole_user_{name}_total"), &format!("tenant=\"{tenant}\""))
            .unwrap()
    };
    assert_eq!(
        ["acme", "shop"]
            .map(|tenant| ["requests", "received_bytes"].map(|it| of(it, tenant) as u64)),
        expected
    );
    assert!(
        of("drive_time_seconds", "acme") > of("drive_time_seconds", "shop")
            && of("drive_calls", "shop") > 80.0
    );

    let in_frames = |field: &str, tenant: &str| {
        let frames: Vec<Value> = top.0.stdout().lines().flat_map(serde_json::from_str).collect();
        let rows = frames
            .iter()
            .flat_map(|frame| usage_of(frame, "tenant"))
            .filter(|row| row["name"] == tenant);
        rows.filter_map(|row| row[field].as_u64()).sum::<u64>()
    };
    wait_for("the frames", || Ok((in_frames("requests", "shop") == 80).then_some(())))?;
    assert_eq!(
        ["acme", "shop"]
            .map(|tenant| ["requests", "request_bytes"].map(|it| in_frames(it, tenant))),
        expected
    );
    wait_for("the drives' time", || Ok((in_frames("drive_ns", "acme") > 0).then_some(())))?;
    top.stop().map(drop)
}
