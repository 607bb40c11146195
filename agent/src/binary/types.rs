//! Reads field offsets of the Go runtime's structs from its type descriptors.

use super::{Image, Module, u32_at, u64_at};

/// Offsets in `abi.Type` and the descriptors that extend it.
const KIND: usize = 23;
const NAME: usize = 40;
const POINTEE: usize = 48;
const FIELDS: usize = 56;
const DESCRIPTOR_SIZE: usize = 80;
const FIELD_SIZE: u64 = 24;
const STRUCT: u8 = 25;
const MOST_FIELDS: u64 = 512;

/// The offsets of `g.goid`, `g.m` and `m.curg`.
pub fn runtime_offsets(image: &Image, module: &Module) -> Option<[u32; 3]> {
    let types =
        image.read(module.types.start, module.types.end.checked_sub(module.types.start)?)?;
    // A name is a byte of flags, a length and the text. A type shares its pointer's name.
    let names = memchr::memmem::find_iter(&types, b"\x0a*runtime.g").take(8);
    let names: Vec<_> = names.filter_map(|at| Some(at.checked_sub(1)? as u32)).collect();
    let descriptors =
        (0..types.len()).step_by(8).filter_map(|at| types.get(at..at + DESCRIPTOR_SIZE));
    let named = descriptors.filter(|descriptor| {
        descriptor[KIND] & 0x1f == STRUCT
            && u32_at(descriptor, NAME).is_some_and(|name| names.contains(&name))
    });
    named.take(8).find_map(|g| {
        let read = |address| image.read(address, DESCRIPTOR_SIZE as u64);
        // The kernel program expects the stack's bounds at the start.
        field(image, g, "stack").filter(|(offset, _)| *offset == 0)?;
        let (m_offset, m_pointer) = field(image, g, "m")?;
        let m = read(u64_at(&read(m_pointer)?, POINTEE)?)?;
        Some([field(image, g, "goid")?.0, m_offset, field(image, &m, "curg")?.0])
    })
}

/// A field's offset, and the address of its type.
fn field(image: &Image, descriptor: &[u8], wanted: &str) -> Option<(u32, u64)> {
    let count = u64_at(descriptor, FIELDS + 8)?.min(MOST_FIELDS);
    let fields = image.read(u64_at(descriptor, FIELDS)?, count * FIELD_SIZE)?;
    fields.chunks_exact(FIELD_SIZE as usize).find_map(|field| {
        let name = image.read(u64_at(field, 0)?, 2 + wanted.len() as u64)?;
        if usize::from(name[1]) != wanted.len() || &name[2..] != wanted.as_bytes() {
            return None;
        }
        Some((u64_at(field, 16)?.try_into().ok()?, u64_at(field, 8)?))
    })
}
