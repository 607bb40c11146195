//! Fits the kernel program's maps to the host before they are created.
//!
//! aya cannot override a map's flags, so this edits the definitions in a copy of the object.

use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_LRU_HASH};
use bytemuck::{Pod, Zeroable};
use object::{Object, ObjectSection};

use super::btf::KernelTypes;

/// Each CPU takes up to this many free entries of an LRU map for itself (`LOCAL_FREE_TARGET`).
/// When the rest run out, the kernel evicts live entries although the map is not full.
const LRU_ENTRIES_PER_CPU: u32 = 128;
/// A map that has to be preallocated gets no more entries than fit in this many bytes.
const MAX_PREALLOCATED_BYTES: u32 = 64 << 20;

/// `struct bpf_map_def`, as aya-ebpf writes it into the section `maps`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MapDefinition {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    flags: u32,
    id: u32,
    pinning: u32,
}

#[derive(Clone, Copy)]
pub struct MapSizes {
    possible_cpus: u32,
    /// Before Linux 6.1, a uprobe program that uses a map which allocates makes the kernel WARN.
    must_preallocate: bool,
}

impl MapSizes {
    pub fn for_host(types: &KernelTypes, possible_cpus: usize) -> Self {
        let must_preallocate = types.struct_id("bpf_mem_alloc").is_none();
        Self { possible_cpus: possible_cpus as u32, must_preallocate }
    }

    /// Edits `object`, which must be the compiled kernel program, aligned to 8 bytes.
    pub fn apply(self, object: &mut [u8]) {
        let file = object::File::parse(&*object).ok();
        let range = file.and_then(|file| file.section_by_name("maps")?.file_range());
        let (start, length) = range.expect("the kernel program has a section of maps");
        let section = &mut object[start as usize..][..length as usize];
        bytemuck::cast_slice_mut(section).iter_mut().for_each(|map| self.fit(map));
    }

    fn fit(self, map: &mut MapDefinition) {
        if map.map_type == BPF_MAP_TYPE_LRU_HASH as u32 {
            map.max_entries += LRU_ENTRIES_PER_CPU * self.possible_cpus;
        }
        if self.must_preallocate && map.flags & BPF_F_NO_PREALLOC != 0 {
            map.flags &= !BPF_F_NO_PREALLOC;
            let entry_size = map.key_size + map.value_size;
            map.max_entries = map.max_entries.min(MAX_PREALLOCATED_BYTES / entry_size);
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::capture::probes::copy_of_object;

    pub const LINUX_5_15: MapSizes = MapSizes { possible_cpus: 2, must_preallocate: true };

    /// The maps as the loader reads them.
    fn maps(sizes: MapSizes) -> BTreeMap<String, aya_obj::Map> {
        let mut object = copy_of_object();
        sizes.apply(bytemuck::cast_slice_mut(&mut object));
        aya_obj::Object::parse(bytemuck::cast_slice(&object)).unwrap().maps.into_iter().collect()
    }

    #[test]
    fn no_map_allocates_at_run_time_before_linux_6_1() {
        let allocating = |sizes| {
            let maps = maps(sizes).into_iter();
            let maps = maps.filter(|(_, map)| map.map_flags() & BPF_F_NO_PREALLOC != 0);
            maps.map(|(name, _)| name).collect::<Vec<_>>()
        };
        let insn_patch = MapSizes { must_preallocate: false, ..LINUX_5_15 };
        assert_eq!(allocating(insn_patch), ["CALLS", "LATENCIES", "TASKS", "WORKSPACES"]);
        assert_eq!(allocating(LINUX_5_15), [""; 0]);
        let threads = maps(LINUX_5_15)["WORKSPACES"].max_entries();
        assert!((2_000..16_384).contains(&threads), "room for {threads} threads");
    }

    #[test]
    fn an_lru_map_holds_its_stated_number_of_entries_on_any_number_of_cpus() {
        let maps = maps(MapSizes { possible_cpus: 256, must_preallocate: false });
        assert_eq!(maps["CONNECTS"].max_entries(), 1024 + 256 * 128);
        assert_eq!(maps["PROCESSES"].max_entries(), 1024, "it is no LRU map");
    }
}
