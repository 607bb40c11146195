//! Incidents of drives, of file systems, and of the work that competes for them.

use std::{fs, process::Command};

use anyhow::Result;

use super::{
    Expected, Incident, Kind, Run, expect,
    site::{Site, shell},
};
use crate::{
    clients::workload::Workload,
    process::Running,
    servers::minio::{BUCKET, Options},
    tools,
};

pub const ALL: &[Incident] = &[
    Incident::new("one-slow-drive", "minio/minio#14174", one_slow_drive),
    Incident::new("one-slow-hard-disk", "minio/minio#9325", one_slow_hard_disk),
    Incident::new("only-drive-slow", "minio/minio#13797", only_drive_slow),
    Incident::new("drive-stalls", "minio/minio#19659", drive_stalls),
    Incident::new("out-of-iops", "minio/minio#17007", out_of_iops),
    Incident::new("tenant-fills-drives", "minio/minio#10052", tenant_fills_drives).alone(),
    Incident::new("delete-storm", "minio/minio#8840", delete_storm).alone(),
    Incident::new("io-errors", "minio/minio#19596", io_errors),
    Incident::new("drive-nearly-full", "minio/minio#18639", drive_nearly_full),
    Incident::new("out-of-inodes", "minio/minio#10268", out_of_inodes),
    Incident::new("hung-drive", "minio/minio#16422", hung_drive),
    Incident::new("backup-on-drive", "etcd-io/etcd#6490", backup_on_drive),
    Incident::new("healing", "minio/minio#21680", healing).alone(),
    Incident::new("cold-listing", "minio/minio#9653", cold_listing),
    Incident::new("slow-drive-and-full-drive", "minio/minio#14174", slow_and_full)
        .of_kind(Kind::TwoFaults),
];

fn one_slow_drive(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(30..=60));
    let ((index, drive), seek) = (site.draw_drive(run), run.draw("seek_ms", 10..=40));
    run.record(&site, &load, |window| {
        site.disks[index].set_disk(seek, 0);
        window.wait()
    })?;
    expect("slow-drive", &[&drive])
}

fn one_slow_hard_disk(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(10..=25));
    let ((index, drive), seek) = (site.draw_drive(run), run.draw("seek_ms", 30..=70));
    site.set_disks(5, 150);
    run.record(&site, &load, |window| {
        site.disks[index].set_disk(seek, 150);
        window.wait()
    })?;
    expect("slow-drive", &[&drive])
}

fn only_drive_slow(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(1)?, run.everyday_load(20..=80));
    let seek = run.draw("seek_ms", 25..=50);
    run.record(&site, &load, |window| {
        site.set_disks(seek, 0);
        window.wait()
    })?;
    expect("slow-drive", &[&site.drive(0).to_string_lossy()])
}

fn drive_stalls(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(30..=60));
    let ((index, drive), stall) = (site.draw_drive(run), run.draw("stall_ms", 400..=2000));
    run.record(&site, &load, |window| {
        window.repeat(|| {
            site.disks[index].set_delay(60_000);
            window.sleep(stall);
            site.disks[index].set_delay(0);
            window.sleep(5000);
            Ok(())
        })
    })?;
    expect("slow-drive", &[&drive])
}

fn out_of_iops(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::on_disks(4)?, run.everyday_load(40..=70));
    let iops = run.draw("iops", 30..=60);
    load[0] = load[0].clone().at(12, 80);
    site.set_disks(1, 0);
    run.record(&site, &load, |window| {
        site.set_disks(1000 / iops, 0);
        window.wait()
    })?;
    expect("drive-saturation", &[])
}

fn tenant_fills_drives(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(15..=30));
    let bulk = Workload { keys: 40, ..Workload::new("PUT", "exports/", 4 << 20) };
    let bulk = bulk.at(run.draw("uploaders", 4..=8) as usize, 0).from(7, "exporter/2.0");
    site.set_disks(2, run.draw("megabytes_a_second", 15..=30));
    run.record(&site, &load, |window| window.run(&bulk))?;
    expect("noisy-neighbor", &["127.0.0.7"])
}

fn delete_storm(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(1)?, run.everyday_load(10..=20));
    let old = Workload { keys: 5000, ..Workload::new("PUT", "expired/", 10) };
    old.store(&site.minio.address)?;
    let site = site.restart_cold()?;
    let deletes = Workload { method: "DELETE", bytes: 0, ..old }.from(7, "janitor/1.0");
    let deletes = deletes.at(run.draw("deleters", 8..=16) as usize, 0);
    site.set_disks(8, 150);
    run.record(&site, &load, |window| window.run(&deletes))?;
    expect("noisy-neighbor", &["127.0.0.7"])
}

/// One failed drive is hidden by the quorum, so here it is the only one.
fn io_errors(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(1)?, run.everyday_load(30..=80));
    run.record(&site, &load, |window| {
        site.disks[0].fail();
        window.wait()
    })?;
    expect("drive-errors", &[&site.drive(0).to_string_lossy()])
}

/// This release refuses an upload that one of its drives has no room for.
fn newest() -> Result<Options> {
    Ok(Options { program: Some(tools::newest_minio()?), ..Options::default() })
}

fn fill(drive: &str, left: u64) -> Result<()> {
    let space = rustix::fs::statvfs(drive)?;
    let size = (space.f_blocks - space.f_bavail) * space.f_frsize;
    shell(&format!("mount -o remount,size={} {drive}", size + left))
}

fn drive_nearly_full(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::in_memory_with(newest()?)?, run.everyday_load(60..=120));
    let (_, drive) = site.draw_drive(run);
    load[0] = Workload::new("PUT", "orders/", 4 << 20).at(2, run.draw("uploads", 2..=4));
    run.record(&site, &load, |window| fill(&drive, 1 << 20).and_then(|()| window.wait()))?;
    expect("drive-full drive-errors", &[&drive])
}

fn out_of_inodes(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory_with(newest()?)?, run.everyday_load(50..=100));
    let (_, drive) = site.draw_drive(run);
    run.record(&site, &load, |window| {
        let space = rustix::fs::statvfs(&*drive)?;
        let inodes = space.f_files - space.f_ffree + 500;
        shell(&format!("mount -o remount,nr_inodes={inodes} {drive}"))?;
        window.wait()
    })?;
    expect("drive-full", &[&drive, "inodes"])
}

fn hung_drive(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(40..=80));
    let (index, drive) = site.draw_drive(run);
    run.record(&site, &load, |window| {
        site.disks[index].set_delay(600_000);
        window.wait().map(|()| site.disks[index].set_delay(0))
    })?;
    expect("hang", &[&drive])
}

fn backup_on_drive(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(20..=40));
    let (_, drive) = site.draw_drive(run);
    site.set_disks(2, run.draw("megabytes_a_second", 15..=30));
    run.record(&site, &load, |window| {
        let mut dd = Command::new("dd");
        dd.args("if=/dev/zero of=backup bs=4M count=400 oflag=direct".split(' '));
        Running::start(dd.current_dir(&drive)).and_then(|_dd| window.wait())
    })?;
    expect("drive-contention", &[&drive, "dd"])
}

fn healing(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::on_disks(4)?, run.everyday_load(20..=40));
    let (index, _) = site.draw_drive(run);
    Workload { keys: 130, ..Workload::new("PUT", "archive/", 4 << 20) }
        .store(&site.minio.address)?;
    fs::remove_dir_all(site.drive(index).join(BUCKET).join("archive"))?;
    site.set_disks(2, run.draw("megabytes_a_second", 10..=14));
    run.record(&site, &load, |window| {
        let heal = format!("admin heal --recursive --force --scan deep local/{BUCKET}/archive");
        Running::start(&mut site.minio.mc_command(&heal)?).and_then(|_mc| window.wait())
    })?;
    expect("background-work", &["healing"])
}

fn cold_listing(run: &mut Run) -> Result<Vec<Expected>> {
    const FOLDERS: usize = 16;
    let site = Site::on_disks(1)?;
    for folder in 0..FOLDERS {
        site.minio.put(&format!("logs/{folder}/0"), 10)?;
        let first = site.drive(0).join(format!("{BUCKET}/logs/{folder}/0"));
        for copy in (1..250).map(|index| first.with_file_name(index.to_string())) {
            fs::create_dir(&copy)?;
            fs::copy(first.join("xl.meta"), copy.join("xl.meta"))?;
        }
    }
    shell(&format!("sync --file-system {}", site.drive(0).display()))?;
    let (site, mut load) = (site.restart_cold()?, run.everyday_load(60..=150));
    let (target, seek) =
        (format!("/{BUCKET}?list-type=2&prefix=logs%2F#%2F"), run.draw("seek_ms", 10..=15));
    run.newcomers =
        vec![Workload { target, keys: FOLDERS, ..Workload::new("GET", "", 0) }.at(1, 1)];
    run.record(&site, &load.split_off(1), |window| {
        site.set_disks(seek, 150);
        window.wait()
    })?;
    expect("large-listing", &["logs/", &site.drive(0).to_string_lossy()])
}

fn slow_and_full(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::on_disks_with(4, newest()?)?, run.everyday_load(30..=60));
    let ((index, slow), seek) = (site.draw_drive(run), run.draw("seek_ms", 20..=40));
    let full = site.drive((index + 1) % 4).to_string_lossy().into_owned();
    load.push(Workload { keys: 4, ..Workload::new("PUT", "videos/", 40 << 20) }.at(2, 1));
    let space = rustix::fs::statvfs(&*full)?;
    run.newcomers = load.split_off(2);
    shell(&format!(
        "fallocate --length {} {full}/ballast",
        space.f_bavail * space.f_frsize - (18 << 20)
    ))?;
    run.record(&site, &load, |window| {
        site.disks[index].set_disk(seek, 0);
        window.wait()
    })?;
    Ok([expect("slow-drive", &[&slow])?, expect("drive-full", &[&full])?]
        .into_iter()
        .flatten()
        .collect())
}
