//! Reads any bytes as an executable. The seeds are a few KiB, where a real Go program has MiBs.

use std::{io::Write, process::Command};

use object::elf;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    image::{MACHINE, RELATIVE},
    *,
};

pub fn read(bytes: &[u8]) -> usize {
    let mut file = File::from(memfd_create("program", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let sets = GoProgram::read(&file).map(|program| program.probes.sets).unwrap_or_default();
    let sites = sets
        .into_iter()
        .chain([openssl::probes, tokio::probes].into_iter().flat_map(|find| find(&file).sets))
        .flat_map(|set| set.sites);
    sites.inspect(|site| assert!(site.file_offset <= bytes.len() as u64)).count()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let go_program = cfg!(target_arch = "x86_64").then(go_program);
    go_program.into_iter().chain([tls_library("-O1")]).collect()
}

pub fn tls_library(optimisation: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let names = ["SSL_read", "SSL_write", "SSL_read_ex", "SSL_set_fd"];
    let source = names.map(|name| format!("int {name}(int *a) {{ return a ? *a : 1; }}\n"));
    std::fs::write(dir.path().join("a.c"), source.concat()).unwrap();
    let flags = "-shared -nostdlib -Wl,-z,noseparate-code,-z,max-page-size=16,-z,norelro a.c";
    let built =
        Command::new("cc").arg(optimisation).args(flags.split(' ')).current_dir(&dir).status();
    assert!(built.unwrap().success());
    std::fs::read(dir.path().join("a.out")).unwrap()
}

/// A file in which each address is the offset.
struct ImageBuilder(Vec<u8>);

impl ImageBuilder {
    fn add(&mut self, bytes: &[u8]) -> u64 {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.0.extend(bytes);
        (self.0.len() - bytes.len()) as u64
    }

    fn add_words(&mut self, words: &[u64]) -> u64 {
        self.add(bytemuck::cast_slice(words))
    }

    fn add_name(&mut self, name: &str) -> u64 {
        self.add(&[&[0, name.len() as u8], name.as_bytes()].concat())
    }

    /// Every wanted type is a struct with every field, and each field is such a struct.
    fn add_types(&mut self) -> [u64; 2] {
        let names = "stack conn fd goid m curg pfd Sysfd Method URL Host GetBody Uncompressed \
            StatusCode rws stream id";
        let names: Vec<_> = names.split(' ').map(|name| self.add_name(name)).collect();
        let fields = self.add(&[]);
        let (count, start) = (names.len() as u64, fields + 24 * names.len() as u64);
        for (index, name) in (0u64..).zip(names) {
            self.add_words(&[name, start, index.saturating_sub(2) * 8]);
        }
        let descriptor = |kind: u64, name| [0, 0, kind << 56, 0, 0, name, start, fields, count, 0];
        self.add_words(&descriptor(25, 0));
        for name in types::WANTED {
            let name = self.add_name(name) - start;
            self.add_words(&[descriptor(25, name), descriptor(22, name)].concat());
        }
        [start, self.add(&[0; 8]) + 8]
    }
}

pub fn go_program() -> Vec<u8> {
    let names = [
        "runtime.newproc.func1",
        "runtime.runqput",
        "github.com/minio/minio/cmd.serverMain",
        "github.com/minio/minio/cmd.(*xlStorage).CreateFile",
        "crypto/tls.(*Conn).Read",
        "crypto/tls.(*Conn).Write",
    ];
    // Makes a frame, keeps two arguments, calls the next function, and returns.
    let code = *b"\x55\x48\x89\xe5\x48\x89\x44\x24\x10\x48\x89\x5c\x24\x18\xe8\x02\0\0\0\x5d\xc3";
    let (size, count) = (code.len() as u32, names.len() as u32);
    let mut file = ImageBuilder(vec![0; 64 + 2 * 56]);
    let text = file.add(&code.repeat(names.len()));
    file.add(module::BUILD_INFO_MAGIC);
    let header = file.add_words(&[0x0801_0000_ffff_fff1, count.into(), 0, 0, 0, 0, 0, 0, 0]);
    let joined = names.join("\0") + "\0";
    let name_table = file.add(joined.as_bytes());
    let name_at = |name: &str| joined.find(name).unwrap() as u32;
    // At 1 the stack's sizes, and at 8 the inlined calls.
    let tables = file.add(&[0, 2, 1, 16, 19, 15, 1, 0, 0, 4, 2, 4, 1, 13, 0]);
    let index = (0..=count).flat_map(|it| [it * size, 8 * (count + 1) + 72 * it]);
    let record = |name| [0, name_at(name), 0, 0, 1, 0, 0, 3, 0, 0, 4 << 24, 0, 0, 8, 0, 0, 0, 0];
    let table: Vec<u32> = index.chain(names.into_iter().flat_map(record)).collect();
    let functions = file.add(bytemuck::cast_slice(&table));
    let trees = file.add(bytemuck::cast_slice(&[0, name_at(names[3]), 0, 0]));
    let mut module = [0; 48];
    [module[37], module[38]] = file.add_types();
    module[..4].copy_from_slice(&[header, name_table, joined.len() as u64, joined.len() as u64]);
    (module[10], module[11], module[13], module[14]) =
        (tables, 15, functions, 4 * table.len() as u64);
    module[40] = trees;
    let module = file.add_words(&module);
    let relocation = file.add_words(&[module + 22 * 8, RELATIVE.into(), text]);
    let dynamic = file.add_words(&[elf::DT_RELA as u64, relocation, elf::DT_RELASZ as u64, 24]);
    let (length, kind) = (file.0.len() as u64, 3 | u64::from(MACHINE) << 16 | 1 << 32);
    let headers = [
        &[
            u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
            0,
            kind,
            text,
            64,
            0,
            64 << 32 | 56 << 48,
            2,
        ][..],
        &[u64::from(elf::PT_LOAD) | 7 << 32, 0, 0, 0, length, length, 8],
        &[elf::PT_DYNAMIC.into(), dynamic, dynamic, 0, 32, 32, 8],
    ];
    file.0[..64 + 2 * 56].copy_from_slice(bytemuck::cast_slice(&headers.concat()));
    file.0
}
