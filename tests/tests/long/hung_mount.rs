//! A mount that hangs while one agent switches its deep tier, one starts and one stops. A mistake
//! here stops every `fork()` on the host, so the host is a virtual machine.

use anyhow::Result;
use borehole_tests::{agent, hosts::vm::Machine, recording::spans_on_console, tools};

const SCRIPT: &str = r#"
export MINIO_CI_CD=1 MINIO_UPDATE=off MINIO_BROWSER=off
mkdir /drive; mount -t tmpfs drive /drive
minio server --address 127.0.0.1:9000 /drive/d >/dev/null 2>&1 &
server=$!
ask() { wget -qO- http://127.0.0.1:9000/minio/health/cluster 2>/dev/null; }
for try in $(seq 120); do ask && break; sleep 1; done
await() { for try in $(seq 120); do [ $(grep -c "$2" /tmp/$1.log) -ge ${3:-1} ] && break; sleep 1; done; }
start() {
  name=$1; shift
  BOREHOLE_LOG=debug borehole record --pid $server -o /tmp/$name "$@" 2>/tmp/$name.log &
}
start slots --sample-rate 0.1 --slot-period 2s; slots=$!
await slots tracing
start leaving --type s3; leaving=$!
await leaving tracing
while true; do wget -qO- $(yes http://127.0.0.1:9000/minio/health/cluster | head -50); done &
await slots "was detached" 3
hung_fork /data/file 60 &
hung=$!
(sleep 11; grep -q "not switched for now" /tmp/slots.log && echo "it held back before the fork") &
(
  sleep 16
  kill $leaving
  await leaving "cannot exit yet"
  zcat /tmp/leaving >/dev/null && kill -0 $leaving $hung && echo "it has written its file, and waits"
) &
(sleep 16; start late --type s3; late=$!; await late "attached now"; kill $late; wait $late) &
late=$!
longest=0
while kill -0 $hung 2>/dev/null; do
  before=$(date +%s); sleep 0.1; took=$(($(date +%s) - before))
  [ $took -gt $longest ] && longest=$took
done
echo "longest fork: $longest"
await slots "switched again"
wait $leaving && echo "it has exited"
wait $late
kill $slots; wait $slots
cat /tmp/*.log
zcat /tmp/slots
"#;

#[test]
fn no_fork_waits_for_a_uprobe_while_a_process_hangs_on_a_mount() -> Result<()> {
    let programs = [
        ("borehole", agent::binary()?),
        ("minio", tools::minio()?),
        ("hung_fork", env!("CARGO_BIN_EXE_hung_fork").into()),
    ];
    let machine = Machine { architecture: "amd64", linux: "6.12" };
    let console = machine.run(&programs, tempfile::tempdir()?.path(), SCRIPT)?;
    let said: Vec<_> = console.lines().filter(|line| !line.starts_with('{')).collect();
    let after = |words: &str| said.iter().find_map(|line| Some(line.split_once(words)?.1));
    for words in [
        "the fork hung",
        "it held back before the fork",
        "switched again",
        "it has written its file, and waits",
        "it has exited",
        "held back are attached now",
    ] {
        assert!(after(words).is_some(), "no {words:?} in {said:#?}");
    }
    // A fork that waited for the mount would take most of the 60 s.
    assert!(after("longest fork: ").unwrap().parse::<u32>()? < 10, "{said:#?}");
    assert!(spans_on_console(&console)?.all.iter().any(|span| span.served), "{said:#?}");
    Ok(())
}
