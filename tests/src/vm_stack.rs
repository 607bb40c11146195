//! Traces a write through device-mapper and RAID, in a virtual machine whose kernel has them.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{recording::spans_in, tools, vm::OLDEST};

const MODULES: [&str; 4] = ["block/loop.ko", "md/md-mod.ko", "md/raid1.ko", "md/dm-mod.ko"];
const SCRIPT: &str = r#"
for module in loop md-mod raid1 dm-mod; do insmod /data/$module.ko; done
mkdir -p /run /mnt
for n in 0 1; do truncate -s 100M /data/$n; losetup /dev/loop$n /data/$n; done
mdadm --create /dev/md0 --run --assume-clean --level 1 --raid-devices 2 /dev/loop0 /dev/loop1
dmsetup create vg-data --noudevsync --table '0 131072 linear /dev/md0 0'
mke2fs /dev/dm-0 >/dev/null && mount -t ext4 /dev/dm-0 /mnt
mkfifo /tmp/pipe
dd if=/tmp/pipe of=/mnt/object bs=4M count=1 iflag=fullblock conv=fsync &
writer=$!
borehole record --pid $writer -o /tmp/recording 2>/tmp/log &
for try in $(seq 120); do grep -q tracing /tmp/log && break; sleep 1; done
head -c 4194304 /dev/zero >/tmp/pipe
wait
cat /tmp/log
zcat /tmp/recording
"#;

/// Returns the stack that the sync's span gives.
pub fn check(borehole: PathBuf) -> Result<String> {
    let (data, drivers) = (tempfile::tempdir()?, OLDEST.drivers()?);
    for module in MODULES.map(|module| drivers.join(module)) {
        fs::copy(&module, data.path().join(module.file_name().context("no name")?))?;
    }
    let tool = |name| tools::on_path(name).map(|path| (name, path)).context(name);
    let programs = [("borehole", borehole), tool("mdadm")?, tool("dmsetup")?];
    let console = OLDEST.run(&programs, data.path(), SCRIPT)?;
    let lines: Vec<_> = console.lines().filter(|line| line.starts_with('{')).collect();
    let spans = spans_in(&lines.join("\n"))?;
    let sync = spans.all.iter().find(|span| span.name == "os.fsync").context(console.clone())?;
    let stack = sync.line(&[
        "system.filesystem.mountpoint",
        "system.filesystem.type",
        "borehole.device_stack",
    ]);
    ensure!(
        stack == "os.fsync /mnt ext4 dm-0 (vg-data) on md0 (raid1) on [loop0, loop1]",
        "{sync:?}"
    );
    for device in ["dm-0", "md0"] {
        // A stacked device has no queue.
        let mut requests = spans.below(sync).filter(|span| span.get("system.device") == device);
        let is_right = requests.any(|it| !it.attributes.contains_key("borehole.queue_ns"));
        ensure!(is_right, "no request of {device} in:\n{console}");
    }
    let below: std::collections::BTreeSet<_> =
        spans.below(sync).map(|it| it.line(&["system.device", "code.function.name"])).collect();
    Ok(format!("{stack}, above {below:?}"))
}
