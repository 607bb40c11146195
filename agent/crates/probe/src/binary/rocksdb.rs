//! Where RocksDB looks up a key.

use std::fs::File;

use borehole_common::hooks;

use super::{Image, Probes, Purpose};

/// `DBImpl::GetImpl`, which every lookup of one key passes through.
const GET: &str =
    "_ZN7rocksdb6DBImpl7GetImplERKNS_11ReadOptionsERKNS_5SliceERNS0_14GetImplOptionsE";

pub fn probes(library: &File) -> Probes {
    let entry = || {
        let image = Image::open(library).ok()?;
        let (address, _) = *image.functions(&[GET])?.get(GET)?;
        image.site(image.file_offset(address)?, hooks::ROCKSDB_GET, 0)
    };
    let mut probes = Probes::default();
    probes.add(Purpose::RocksDb, &[entry().map(|site| vec![site]).ok_or("DBImpl::GetImpl")]);
    probes
}
