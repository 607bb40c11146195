//! An ELF file read by address, as it would be once loaded and relocated.
//! It is read rather than mapped, since a mapped file that shrinks kills its reader.

use std::{
    collections::HashMap,
    ffi::CStr,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use object::{
    LittleEndian as LE, ReadCache, elf,
    read::elf::{FileHeader, ProgramHeader},
};

use super::{BinaryError, Site, u32_at, u64_at};

/// All that is read of one binary. A sparse file can be of any size at no cost to its maker.
const MAX_READ: u64 = 256 << 20;
const CHUNK: usize = 1 << 20;
const SECTION_SIZE: u64 = 64;
const MAX_SYMBOL_LENGTH: usize = 512;
const SYMBOL_SIZE: usize = 24;
const RELOCATION_SIZE: usize = 24;

pub const MACHINE: u16 =
    if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
pub const RELATIVE: u32 =
    if cfg!(target_arch = "aarch64") { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };

struct Segment {
    addresses: Range<u64>,
    file_offset: u64,
    writable: bool,
    executable: bool,
}

pub struct Image<'a> {
    file: &'a File,
    size: u64,
    left_to_read: AtomicU64,
    pub entry: u64,
    /// Where the sections' headers are in the file, and their size.
    sections: (u64, u64),
    /// The address and the size of `.eh_frame_hdr`.
    unwind_index: Option<(u64, u64)>,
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
            executable: header.p_flags(LE) & elf::PF_X != 0,
        });
        let mut image = Self {
            file,
            size: file.metadata().map_err(|_| BinaryError::Unreadable)?.len(),
            left_to_read: MAX_READ.into(),
            entry: header.e_entry(LE),
            sections: (header.e_shoff(LE), u64::from(header.e_shnum(LE)) * SECTION_SIZE),
            unwind_index: of_kind(elf::PT_GNU_EH_FRAME)
                .next()
                .map(|it| (it.p_vaddr(LE), it.p_filesz(LE))),
            segments: segments.collect(),
            relocations: Vec::new(),
        };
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
        segment
            .file_offset
            .checked_add(address - segment.addresses.start)
            .filter(|at| *at < self.size)
    }

    pub fn site(&self, file_offset: u64, hook: u32, detail: u32) -> Option<Site> {
        Site::read(self.file, file_offset, hook, detail)
    }

    pub fn writable(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments
            .iter()
            .filter(|segment| segment.writable)
            .map(|segment| segment.addresses.clone())
    }

    /// Whether its constants have this text.
    pub fn contains(&self, text: &[u8]) -> bool {
        let mut constants: Vec<_> = self.segments.iter().filter(|it| !it.writable).collect();
        constants.sort_by_key(|it| it.executable);
        let chunks = constants.into_iter().flat_map(|it| it.addresses.clone().step_by(CHUNK));
        let mut chunks =
            chunks.map_while(|start| self.read_up_to(start, (CHUNK + text.len()) as u64));
        chunks.any(|chunk| memchr::memmem::find(&chunk, text).is_some())
    }

    /// The code from each function that the unwinder knows to the next. Stripping leaves this index.
    pub fn unwound_functions(&self) -> Option<Vec<Range<u64>>> {
        let (address, size) = self.unwind_index?;
        let index = self.read(address, size)?;
        // Version 1, and the encodings that every linker uses: 32-bit numbers, counted from the index.
        let entries = index.strip_prefix(&[1, 0x1b, 0x03, 0x3b])?.get(8..)?.chunks_exact(8);
        let start = |entry| address.checked_add_signed((u32_at(entry, 0)? as i32).into());
        let starts = entries.map(start).collect::<Option<Vec<_>>>()?;
        let is_code = |it: &Range<u64>| {
            !it.is_empty() && self.segment(it.start).is_some_and(|it| it.executable)
        };
        Some(starts.array_windows().map(|[start, end]| *start..*end).filter(is_code).collect())
    }

    fn read_file(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        offset.checked_add(length).filter(|end| *end <= self.size)?;
        self.left_to_read.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(length)).ok()?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }

    /// The addresses of each of these functions. An exported symbol comes before any other.
    pub fn functions<'n>(&self, names: &[&'n str]) -> HashMap<&'n str, Range<u64>> {
        let found = self.functions_by(|symbol| names.iter().copied().find(|name| *name == symbol));
        found.unwrap_or_default().into_iter().rev().collect()
    }

    /// The functions that `picks` knows by their symbols, each with its answer and their addresses.
    pub fn functions_by<T>(
        &self,
        picks: impl Fn(&str) -> Option<T>,
    ) -> Option<Vec<(T, Range<u64>)>> {
        let table = self.read_file(self.sections.0, self.sections.1)?;
        let sections: Vec<_> = table.chunks_exact(SECTION_SIZE as usize).collect();
        let content = |section| self.read_file(u64_at(section, 24)?, u64_at(section, 32)?);
        let mut found = Vec::new();
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            let section = sections.iter().find(|section| u32_at(section, 4) == Some(kind));
            let read = |it| content(it).zip(content(sections.get(u32_at(it, 40)? as usize)?));
            let Some((symbols, texts)) = section.copied().and_then(read) else { continue };
            let is_defined = |it: &&[u8]| it[4] & 15 == elf::STT_FUNC && it[6..8] != [0, 0];
            for symbol in symbols.chunks_exact(SYMBOL_SIZE).filter(is_defined) {
                let text = texts.get(u32_at(symbol, 0)? as usize..)?;
                let name = CStr::from_bytes_until_nul(&text[..text.len().min(MAX_SYMBOL_LENGTH)]);
                let picked = name.ok().and_then(|name| picks(name.to_str().ok()?));
                let (start, size) = (u64_at(symbol, 8)?, u64_at(symbol, 16)?);
                found.extend(picked.map(|it| (it, start..start.saturating_add(size))));
            }
        }
        Some(found)
    }

    pub fn read(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let end = address.checked_add(length)?;
        if end > self.segment(address)?.addresses.end {
            return None;
        }
        let mut bytes = self.read_file(self.file_offset(address)?, length)?;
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn no_more_is_read_than_the_file_holds_or_than_the_limit_however_large_it_is() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&super::super::fuzz::seeds()[0]).unwrap();
        assert!(Image::open(&file).unwrap().read_file(0, 1 << 20).is_none());
        file.set_len(1 << 40).unwrap();
        let image = Image::open(&file).unwrap();
        assert!(image.read_file(0, MAX_READ + 1).is_none());
        image.left_to_read.store(3 << 20, Relaxed);
        assert_eq!([(); 2].map(|()| image.read_file(0, 2 << 20).is_some()), [true, false]);
    }
}
