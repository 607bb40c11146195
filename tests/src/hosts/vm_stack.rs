//! Traces writes to device-mapper on RAID and to NFS, in a virtual machine whose kernel has them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{hosts::vm::OLDEST, recording::spans_on_console, tools};

/// It answers what the kernel's NFS server would ask `rpc.mountd`: /mnt is the root, for loopback.
const SCRIPT: &str = r#"
for module in loop md-mod raid1 dm-mod sunrpc grace lockd nfs_acl auth_rpcgss nfsd netfs fscache nfs dns_resolver nfsv4
do insmod $(find /data -name $module.ko); done
mkdir -p /run /mnt /remote
for n in 0 1; do truncate -s 100M /data/$n; losetup /dev/loop$n /data/$n; done
mdadm --create /dev/md0 --run --assume-clean --level 1 --raid-devices 2 /dev/loop0 /dev/loop1
dmsetup create vg-data --noudevsync --table '0 131072 linear /dev/md0 0'
mke2fs /dev/dm-0 >/dev/null && mount -t ext4 /dev/dm-0 /mnt

mount -t nfsd nfsd /proc/fs/nfsd
cd /proc/fs/nfsd
echo '-3 +4' >versions; echo 'tcp 2049' >portlist; echo 2 >threads
cd /proc/net/rpc
echo 'nfsd 127.0.0.1 2147483647 local' >auth.unix.ip/channel
echo '0 2147483647 0' >auth.unix.gid/channel
echo 'local /mnt 2147483647 9216 65534 65534 0' >nfsd.export/channel
echo 'local 1 \x00000000 2147483647 /mnt' >nfsd.fh/channel
cd /tmp
timeout 60 mount -t nfs4 -o vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1 127.0.0.1:/ /remote

for folder in mnt remote; do
    mkfifo $folder
    dd if=$folder of=/$folder/from-$folder bs=4M count=1 iflag=fullblock conv=fsync &
    writers="$writers --pid $!"
done
borehole record $writers -o recording 2>log &
for try in $(seq 120); do grep -q tracing log && break; sleep 1; done
for folder in mnt remote; do head -c 4194304 /dev/zero >$folder; done
wait
cat log
zcat recording
"#;
const STACKS: [&str; 2] =
    ["os.fsync /mnt ext4 dm-0 (vg-data) on md0 (raid1) on [loop0, loop1]", "os.fsync /remote nfs4"];

/// Returns the stacks that the syncs' spans give.
pub fn check(borehole: PathBuf) -> Result<String> {
    let tool = |name| tools::on_path(name).map(|path| (name, path)).context(name);
    let programs = [("borehole", borehole), tool("mdadm")?, tool("dmsetup")?];
    let console = OLDEST.run(&programs, &OLDEST.modules()?, SCRIPT)?;
    let spans = spans_on_console(&console)?;
    let shown = ["system.filesystem.mountpoint", "system.filesystem.type", "borehole.device_stack"];
    let [local, remote] = STACKS.map(|stack| {
        let sync = spans.all.iter().find(|span| span.line(&shown) == stack);
        sync.with_context(|| format!("no {stack} in:\n{console}"))
    });
    let (local, _) = (local?, remote?);
    // A stacked device has no queue.
    for (device, has_queue) in [("dm-0", false), ("md0", false), ("loop0", true), ("loop1", true)] {
        let requests = spans.below(local).filter(|span| span.get("system.device") == device);
        let writes: Vec<_> = requests.filter(|span| span.name == "disk.write").collect();
        let bytes: u64 = writes.iter().map(|span| span.number("borehole.bytes")).sum();
        ensure!((4 << 20..5 << 20).contains(&bytes), "{bytes} bytes on {device} in:\n{console}");
        ensure!(writes.iter().all(|it| it.get("borehole.queue_ns").is_empty() != has_queue));
    }
    Ok(STACKS.join("; "))
}
