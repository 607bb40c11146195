//! Reports the key that a thread looks up in RocksDB, which says whose reads of tables follow.

use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};

use crate::{
    calls,
    memory::{cookie, kernel, user},
    preemption::forbid_private_stack,
    processes::selected,
    settings::setting,
    sockets, tier,
};

const MAX_KEY_LENGTH: u64 = 64;

// At the entry of rocksdb::DBImpl::GetImpl(const ReadOptions&, const Slice& key, GetImplOptions&)
#[uprobe]
fn rocksdb_get(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let Some((pid, _)) = tier::on_since().and_then(|_| selected()) else { return 0 };
    let register = match cookie(&probe) >> 32 {
        2 => setting!(registers.c_arguments[2]),
        _ => setting!(registers.c_arguments[3]),
    };
    let slice = kernel::<u64>(probe.as_ptr() as u64 + register);
    let [key, length]: [u64; 2] = user(slice);
    if let Some(workspace) = calls::workspace() {
        sockets::report_key(pid, &mut workspace.socket, key, length.min(MAX_KEY_LENGTH));
    }
    0
}
