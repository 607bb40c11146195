//! The same binary on Linux 6.1, where the clock can also be stepped without harm.

use anyhow::Result;
use borehole_tests::{
    agent,
    process::{bystander, output},
    tools, vm,
};

const SLOWER_FORM: &str = "in their slower form";

const SCRIPT: &str = r#"
export MINIO_CI_CD=1 MINIO_UPDATE=off MINIO_BROWSER=off MINIO_ROOT_USER=someone MINIO_ROOT_PASSWORD=password
export MC_HOST_local=http://someone:password@127.0.0.1:9000
borehole doctor --pid 1 || poweroff -f
date -s "2030-01-01 03:00:00" >/dev/null
minio server --address 127.0.0.1:9000 '/data/d{1...4}' >/dev/null 2>&1 &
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
cat /tmp/log /tmp/trees
"#;

#[test]
fn linux_6_1_verifies_the_probes_and_traces_minio_across_a_clock_step() -> Result<()> {
    let console = vm::run_script(
        &[("borehole", agent::binary()?), ("minio", tools::minio()?), ("mc", tools::mc()?)],
        SCRIPT,
    )?;
    let line = |words: &str| {
        console
            .lines()
            .find(|line| line.contains(words))
            .unwrap_or_else(|| panic!("no {words:?} in:\n{console}"))
    };

    let verdict = line("accepts the probes");
    let verified: u32 =
        verdict.split("at most ").nth(1).unwrap().split(' ').next().unwrap().parse()?;
    assert!(
        verdict.contains("Linux 6.1.") && verified < 200_000,
        "the kernel's limit is a million: {verdict}"
    );
    assert!(verdict.contains(SLOWER_FORM), "{verdict}");
    for (key, hour) in [("before", "  03:0"), ("after", "  17:0")] {
        let root = line(&format!("s3.PutObject  photos/{key}  200"));
        assert!(root.contains(hour), "{root}");
        let tree = console.split("\n\n").find(|tree| tree.contains(root)).unwrap();
        for (words, count) in
            [("storage.CreateFile  /data/d", 4), ("os.fdatasync", 4), ("object.PutObject", 1)]
        {
            assert_eq!(tree.matches(words).count(), count, "{tree}");
        }
        assert!(tree.matches("disk.write  nvme0n1  292.0 KiB").count() == 4, "{tree}");
    }
    line("lost: nothing");
    Ok(())
}

#[test]
fn the_faster_probes_are_used_wherever_the_kernel_has_their_instructions() -> Result<()> {
    let types = std::fs::read("/sys/kernel/btf/vmlinux")?;
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let version: Vec<u32> = release.split(['.', '-']).map_while(|it| it.parse().ok()).collect();
    let is_backported = String::from_utf8_lossy(&types).contains("may_goto_depth");
    let has_them = version >= vec![6, 9] || is_backported;
    let process = bystander()?;
    let said = output(&mut agent::command(&[], &format!("doctor --pid {}", process.pid()))?)?;
    assert_eq!(said.contains(SLOWER_FORM), !has_them, "{said}");
    Ok(())
}
