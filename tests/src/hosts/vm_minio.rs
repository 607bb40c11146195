//! Traces uploads to a MinIO in a virtual machine, where the clock can be stepped between them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{
    hosts::{tls, vm::Machine},
    recording::spans_on_console,
    spans::budget_share,
};

const SCRIPT: &str = r#"
export MINIO_CI_CD=1 MINIO_UPDATE=off MINIO_BROWSER=off MINIO_ROOT_USER=someone MINIO_ROOT_PASSWORD=password
export MC_INSECURE=true MC_HOST_local=$scheme://someone:password@127.0.0.1:9000
borehole doctor --pid 1 || poweroff -f
date -s "2030-01-01 03:00:00" >/dev/null
minio server --certs-dir /data/certs --address 127.0.0.1:9000 '/data/d{1...4}' >/dev/null 2>&1 &
server=$!
for try in $(seq 120); do mc mb local/photos >/dev/null 2>&1 && break; sleep 1; done
borehole doctor --pid $server
borehole watch --pid $server >/tmp/trees 2>/tmp/log &
agent=$!
for try in $(seq 120); do grep -q borehole: /tmp/log && break; sleep 1; done
head -c 600000 /dev/zero >/tmp/file
put() {
  mc cp /tmp/file local/photos/$1 >/dev/null
  for try in $(seq 60); do grep -q "PutObject  photos/$1" /tmp/trees && break; sleep 1; done
}
put before
date -s "2030-01-01 17:00:00" >/dev/null
put after
kill $agent; wait $agent
borehole record --pid $server -o /tmp/recording 2>/tmp/later &
agent=$!
for try in $(seq 120); do grep -q borehole: /tmp/later && break; sleep 1; done
mc cp /tmp/file local/photos/recorded >/dev/null
mkdir /tmp/many; for name in $(seq 12); do echo $name >/tmp/many/$name; done
mc cp /tmp/many/* local/photos/ >/dev/null
sleep 2; kill $agent; wait $agent
cat /tmp/log /tmp/trees
zcat /tmp/recording
"#;

/// Takes `borehole`, `minio` and `mc`, built for the machine. Returns what `doctor` says of the kernel.
pub fn check(
    machine: Machine,
    [borehole, minio, mc]: [PathBuf; 3],
    has_tls: bool,
) -> Result<String> {
    let data = tempfile::tempdir()?;
    if has_tls {
        tls::certify(&data.path().join("certs"))?;
    }
    let script = format!("scheme={}{SCRIPT}", if has_tls { "https" } else { "http" });
    let console = machine.run(
        &[("borehole", borehole), ("minio", minio), ("mc", mc)],
        data.path(),
        &script,
    )?;
    let line = |words: &str| {
        let found = console.lines().find(|line| line.contains(words));
        found.with_context(|| format!("no {words:?} in:\n{console}"))
    };
    for (key, hour) in [("before", "  03:0"), ("after", "  17:0")] {
        let root = line(&format!("s3.PutObject  photos/{key}  200"))?;
        ensure!(root.contains(hour), "{root}");
        let tree = console.split("\n\n").find(|tree| tree.contains(root)).unwrap_or_default();
        for (words, count) in [
            ("object.PutObject", 1),
            ("storage.CreateFile  /data/d", 4),
            ("os.fdatasync", 4),
            ("disk.write  nvme0n1  292.0 KiB", 4),
        ] {
            ensure!(tree.matches(words).count() == count, "not {count} of {words:?} in:\n{tree}");
        }
    }
    let spans = spans_on_console(&console)?;
    let upload = spans.request("s3.PutObject", "recorded").context(console.clone())?;
    ensure!(["cpu", "disk"].iter().all(|part| budget_share([upload], &[part]) > 0.0), "{upload:?}");
    // Which thread starts a goroutine is chance, and must not matter.
    let commits = spans.named("storage.RenameData");
    let commits = commits.map(|it| spans.lineage(it)).filter(|it| it.starts_with("s3."));
    let commits: Vec<_> = commits.collect();
    let whole = "s3.PutObject > object.PutObject > storage.RenameData";
    ensure!(commits == [whole; 13 * 4], "{commits:#?}");
    line("lost: nothing")?;
    ensure!(!console.contains("cannot be traced"), "{console}");
    line(&format!("Linux {}.", machine.linux))?;
    Ok(line("accepts the probes")?.into())
}
