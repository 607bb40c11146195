//! Incidents of CPUs, memory, descriptors, the server's own limits, and the services that it calls.

use std::{fs, net::TcpStream, process::Command, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;

use super::{
    Expected, Incident, Kind, Run, expect,
    site::{Site, shell, with_environment},
};
use crate::{
    clients::workload::Workload,
    faults::{
        auth_plugin::AuthPlugin, cgroup::Cgroup, cpu_limit::CpuLimit, name_server,
        redis::with_redis,
    },
    process::{Running, Signal},
    servers::minio::Options,
};

pub const ALL: &[Incident] = &[
    Incident::new("cpu-limit", "OpenHands/OpenHands-Cloud#970", cpu_limit),
    Incident::new("cpu-hog", "minio/minio#13628", cpu_hog).alone(),
    Incident::new("admin-poller", "minio/minio#13222", admin_poller).alone(),
    Incident::new("memory-limit", "moby/moby#49801", memory_limit).alone(),
    Incident::new("garbage-collection", "golang/go#58106", garbage_collection).alone(),
    Incident::new("out-of-descriptors", "minio/minio#3593", out_of_descriptors),
    Incident::new("io-limit", "GSA/data.gov#3875", io_limit),
    Incident::new("admission-limit", "minio/minio#11147", admission_limit),
    Incident::new("frozen-server", "minio/minio#20641", frozen_server),
    Incident::new("slow-auth-plugin", "minio/minio#20717", slow_auth_plugin),
    Incident::new("slow-name-server", "curtis0x/fake-s3#182", slow_name_server),
    Incident::new("slow-auth-plugin-and-slow-drive", "minio/minio#20717", slow_plugin_and_drive)
        .of_kind(Kind::TwoFaults),
];

fn cpu_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(70..=120));
    let percent = run.draw("percent_of_a_core", 5..=12);
    run.record(&site, &load, |window| {
        CpuLimit::set(site.minio.pid(), percent).and_then(|_limit| window.wait())
    })?;
    expect("cpu", &["limit"])
}

fn cpu_hog(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(100..=200));
    let count =
        run.draw("hogs_per_cpu", 6..=12) as usize * std::thread::available_parallelism()?.get();
    run.record(&site, &load, |window| {
        let hog = |_| Running::start(Command::new("sha256sum").arg("/dev/zero"));
        (0..count).map(hog).collect::<Result<Vec<_>>>().and_then(|_hogs| window.wait())
    })?;
    expect("cpu", &["other processes"])
}

/// MinIO encrypts the answer with a key that it derives with Argon2.
fn admin_poller(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(60..=120));
    let poller =
        Workload { target: "/minio/admin/v3/list-users".into(), ..Workload::new("GET", "", 0) };
    let clients =
        run.draw("pollers_per_cpu", 1..=2) as usize * std::thread::available_parallelism()?.get();
    run.record(&site, &load, |window| window.run(&poller.at(clients, 0).from(9, "poller/1.0")))?;
    expect("noisy-neighbor", &["admin.ListUsers", "127.0.0.9", "argon2"])
}

/// The objects that are read no longer fit in the cgroup's page cache.
fn memory_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let site = Site::on_disks_with(1, with_environment(&[("GOGC", "20")]))?;
    let cgroup = Cgroup::enter(site.minio.pid(), "memory")?;
    let reads = Workload { keys: 2500, ..Workload::new("GET", "images/", 100_000) };
    reads.store(&site.minio.address)?;
    let load = [Workload { bytes: 0, ..reads }.at(4, run.draw("gets", 150..=250))];
    let room = run.draw("cache_mib", 70..=110) << 20;
    site.set_disks(6, 150);
    run.record(&site, &load, |window| {
        let limit = (cgroup.counter("memory.stat", ["rss", "anon"])?.1 + room).to_string();
        cgroup.set(["memory.limit_in_bytes", &limit], ["memory.max", &limit])?;
        window.wait()
    })?;
    expect("memory", &[])
}

/// The Go runtime's memory limit is below what the server needs, so it collects all the time.
fn garbage_collection(run: &mut Run) -> Result<Vec<Expected>> {
    let (load, limit) = (run.everyday_load(100..=200), run.draw("limit_mib", 16..=40));
    run.try_on(&Site::in_memory()?, &load)?;
    let site = Site::in_memory_with(with_environment(&[("GOMEMLIMIT", &format!("{limit}MiB"))]))?;
    run.record(&site, &load, |window| window.wait())?;
    expect("cpu runtime-pause", &["arbage"])
}

fn out_of_descriptors(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, load) = (Site::in_memory()?, run.everyday_load(50..=100));
    let limit = run.draw("descriptors", 150..=400);
    run.record(&site, &load, |window| {
        shell(&format!("prlimit --pid {} --nofile={limit}:{limit}", site.minio.pid()))?;
        let leaked = (0..limit).map(|_| TcpStream::connect(&site.minio.address));
        leaked.collect::<Result<Vec<_>, _>>().map(|_leaked| window.wait())?
    })?;
    expect("open-files", &[])
}

fn io_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::on_disks(1)?, run.everyday_load(40..=80));
    load[0] = Workload::new("PUT", "orders/", 300_000).at(4, 30);
    let bytes = run.draw("megabytes_a_second", 2..=5) * 1_000_000;
    run.record(&site, &load, |window| {
        let numbers = fs::read_to_string(format!("/sys/block/{}/dev", site.disks[0].device))?;
        let (cgroup, device) = (Cgroup::enter(site.minio.pid(), "blkio")?, numbers.trim());
        cgroup.set(
            ["blkio.throttle.write_bps_device", &format!("{device} {bytes}")],
            ["io.max", &format!("{device} wbps={bytes}")],
        )?;
        window.wait()
    })?;
    expect("io-limit", &[&site.drive(0).to_string_lossy()])
}

fn admission_limit(run: &mut Run) -> Result<Vec<Expected>> {
    let slots = run.draw("slots", 2..=6);
    let site =
        Site::in_memory_with(with_environment(&[("MINIO_API_REQUESTS_MAX", &slots.to_string())]))?;
    let load = run.everyday_load(40..=80);
    let trickle = Duration::from_millis(run.draw("trickle_ms", 100..=400));
    let slow = Workload { trickle, ..Workload::new("PUT", "phones/", 1 << 20) };
    run.record(&site, &load, |window| window.run(&slow.at(slots as usize, 0).from(8, "sync/3.1")))?;
    expect("admission-limit", &["127.0.0.8"])
}

fn frozen_server(run: &mut Run) -> Result<Vec<Expected>> {
    let (site, mut load) = (Site::in_memory()?, run.everyday_load(50..=100));
    load.push(Workload { keys: 20, ..Workload::new("PUT", "videos/", 8 << 20) }.at(1, 1));
    let stop = run.draw("stop_ms", 700..=2500);
    run.record(&site, &load, |window| {
        window.repeat(|| {
            site.minio.process.signal(Signal::STOP)?;
            window.sleep(stop);
            site.minio.process.signal(Signal::CONT).map(|()| window.sleep(4000))
        })
    })?;
    expect("server-stall", &[])
}

pub fn asking(plugin: &AuthPlugin) -> Options {
    with_environment(&[("MINIO_POLICY_PLUGIN_URL", &format!("http://127.0.0.1:{}", plugin.port))])
}

fn slow_auth_plugin(run: &mut Run) -> Result<Vec<Expected>> {
    let plugin = AuthPlugin::start()?;
    let (site, load) = (Site::in_memory_with(asking(&plugin))?, run.everyday_load(30..=60));
    let delay = run.draw("delay_ms", 40..=300);
    run.record(&site, &load, |window| {
        plugin.faults.delay_ms.store(delay, Relaxed);
        window.wait()
    })?;
    expect("dependency", &[&format!("127.0.0.1:{}", plugin.port)])
}

fn slow_name_server(run: &mut Run) -> Result<Vec<Expected>> {
    let ((names, minio), mut load) = (with_redis()?, run.everyday_load(30..=60));
    load[0].target = load[0].target.replace("orders", "told");
    let delay = Duration::from_millis(run.draw("delay_ms", 80..=600));
    run.record(&minio, &load, |window| {
        names.state().delay = delay;
        window.wait()
    })?;
    expect("dns", &[name_server::ADDRESS])
}

fn slow_plugin_and_drive(run: &mut Run) -> Result<Vec<Expected>> {
    let plugin = AuthPlugin::start()?;
    let (site, load) = (Site::on_disks_with(4, asking(&plugin))?, run.everyday_load(30..=50));
    let (index, drive) = site.draw_drive(run);
    let (delay, seek) = (run.draw("delay_ms", 50..=120), run.draw("seek_ms", 25..=50));
    run.record(&site, &load, |window| {
        plugin.faults.delay_ms.store(delay, Relaxed);
        site.disks[index].set_disk(seek, 0);
        window.wait()
    })?;
    let plugin = expect("dependency", &[&format!("127.0.0.1:{}", plugin.port)])?;
    Ok(plugin.into_iter().chain(expect("slow-drive", &[&drive])?).collect())
}
