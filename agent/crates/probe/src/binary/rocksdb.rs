//! Where RocksDB looks up a key.

use std::fs::File;

use borehole_common::hooks;

use super::{Image, Probes, Purpose};

/// `DBImpl::GetImpl`, which every lookup of one key passes through.
const GET: &str =
    "_ZN7rocksdb6DBImpl7GetImplERKNS_11ReadOptionsERKNS_5SliceERNS0_14GetImplOptionsE";
/// The key follows `this` and the options. On x86-64, the address of the result comes before them.
const KEY_ARGUMENT: u32 = if cfg!(target_arch = "x86_64") { 3 } else { 2 };

pub fn probes(library: &File) -> Probes {
    let entry = || {
        let image = Image::open(library).ok()?;
        let address = image.functions(&[GET]).get(GET)?.start;
        image.site(image.file_offset(address)?, hooks::ROCKSDB_GET, KEY_ARGUMENT)
    };
    let mut probes = Probes::default();
    probes.add(Purpose::RocksDb, &[entry().map(|site| vec![site]).ok_or("DBImpl::GetImpl")]);
    probes
}
