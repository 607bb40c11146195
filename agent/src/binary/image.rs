//! An ELF file read by address, as it would be once loaded and relocated.
//! It is read rather than mapped, since a mapped file that shrinks kills its reader.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use object::{
    LittleEndian as LE, ReadCache, elf,
    read::elf::{FileHeader, ProgramHeader},
};

use super::{BinaryError, u64_at};

/// The largest table that is read from a binary.
const LARGEST_READ: u64 = 256 << 20;
const RELOCATION_SIZE: usize = 24;

const MACHINE: u16 = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
const RELATIVE: u32 =
    if cfg!(target_arch = "aarch64") { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };

struct Segment {
    addresses: Range<u64>,
    file_offset: u64,
    writable: bool,
}

pub struct Image<'a> {
    file: &'a File,
    pub entry: u64,
    segments: Vec<Segment>,
    /// Addresses and the pointers that the loader would store there, sorted.
    relocations: Vec<(u64, u64)>,
}

impl<'a> Image<'a> {
    pub fn open(file: &'a File) -> Result<Self, BinaryError> {
        let cache = ReadCache::new(file);
        let header = elf::FileHeader64::<LE>::parse(&cache).map_err(|_| BinaryError::Foreign)?;
        // The kernel runs no program with more headers than fit in 64 KiB.
        if header.e_machine(LE) != MACHINE || header.e_phnum(LE) > 1170 {
            return Err(BinaryError::Foreign);
        }
        let headers = header.program_headers(LE, &cache).map_err(|_| BinaryError::Unreadable)?;
        let of_kind = |kind| headers.iter().filter(move |header| header.p_type(LE) == kind);
        let segments = of_kind(elf::PT_LOAD).map(|header| Segment {
            addresses: header.p_vaddr(LE)..header.p_vaddr(LE).saturating_add(header.p_filesz(LE)),
            file_offset: header.p_offset(LE),
            writable: header.p_flags(LE) & elf::PF_W != 0,
        });
        let segments = segments.collect();
        let mut image = Self { file, entry: header.e_entry(LE), segments, relocations: Vec::new() };
        if let Some(dynamic) = of_kind(elf::PT_DYNAMIC).next() {
            let dynamic = image.read(dynamic.p_vaddr(LE), dynamic.p_filesz(LE));
            image.relocations =
                dynamic.and_then(|tags| image.read_relocations(&tags)).unwrap_or_default();
        }
        Ok(image)
    }

    fn read_relocations(&self, dynamic: &[u8]) -> Option<Vec<(u64, u64)>> {
        let tag = |wanted: i64| {
            u64_at(dynamic.chunks_exact(16).find(|tag| u64_at(tag, 0) == Some(wanted as u64))?, 8)
        };
        let table = self.read(tag(elf::DT_RELA)?, tag(elf::DT_RELASZ)?)?;
        let mut relocations: Vec<_> = table
            .chunks_exact(RELOCATION_SIZE)
            .filter(|entry| u64_at(entry, 8) == Some(RELATIVE.into()))
            .filter_map(|entry| Some((u64_at(entry, 0)?, u64_at(entry, 16)?)))
            .collect();
        relocations.sort_unstable();
        Some(relocations)
    }

    fn segment(&self, address: u64) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        let segment = self.segment(address)?;
        segment.file_offset.checked_add(address - segment.addresses.start)
    }

    pub fn writable(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments
            .iter()
            .filter(|segment| segment.writable)
            .map(|segment| segment.addresses.clone())
    }

    pub fn read(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let end = address.checked_add(length)?;
        if length > LARGEST_READ || end > self.segment(address)?.addresses.end {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, self.file_offset(address)?).ok()?;
        let first = self.relocations.partition_point(|(at, _)| *at < address);
        for (at, pointer) in self.relocations[first..].iter().take_while(|(at, _)| *at < end) {
            if let Some(slot) = bytes[(at - address) as usize..].first_chunk_mut() {
                *slot = pointer.to_le_bytes();
            }
        }
        Some(bytes)
    }

    /// Like `read`, but stops short at the end of the segment.
    pub fn read_up_to(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.read(address, length.min(self.segment(address)?.addresses.end - address))
    }
}
