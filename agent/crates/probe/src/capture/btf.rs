//! Reads struct layouts and enum values from the kernel's BTF.

use std::collections::HashMap;

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNCTION: u32 = 12;
/// typedef, volatile, const, restrict and type tag: other names for another type.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
const MAX_NESTING_DEPTH: usize = 16;

struct Type<'a> {
    name: u32,
    kind: u32,
    has_bitfields: bool,
    size_or_type: u32,
    /// The members or values.
    body: &'a [u8],
}

pub struct KernelTypes<'a> {
    /// Type `n` is at index `n - 1`.
    types: Vec<Type<'a>>,
    structs: HashMap<&'a [u8], u32>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

impl<'a> KernelTypes<'a> {
    pub fn parse(btf: &'a [u8]) -> Option<Self> {
        if u16::from_ne_bytes(*btf.first_chunk()?) != MAGIC {
            return None;
        }
        let section = |index| {
            let sections = btf.get(word(btf, 1)? as usize..)?;
            sections.get(word(btf, index)? as usize..)?.get(..word(btf, index + 1)? as usize)
        };
        let mut rest = section(2)?;
        let mut all = Self { types: Vec::new(), structs: HashMap::new(), strings: section(4)? };
        while !rest.is_empty() {
            let info = word(rest, 1)?;
            let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            let length = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                ENUM | 13 => 8 * count,
                STRUCT | UNION | 15 | 19 => 12 * count,
                // A newer kind, of unknown length. What came before it may be enough.
                _ => break,
            };
            let body = rest.get(12..12 + length)?;
            let has_bitfields = info >> 31 == 1;
            let (name, size_or_type) = (word(rest, 0)?, word(rest, 2)?);
            all.types.push(Type { name, kind, has_bitfields, size_or_type, body });
            if kind == STRUCT {
                all.structs.entry(all.string(name)?).or_insert(all.types.len() as u32);
            }
            rest = &rest[12 + length..];
        }
        Some(all)
    }

    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        let tail = self.strings.get(offset as usize..)?;
        Some(&tail[..memchr::memchr(0, tail)?])
    }

    fn resolve(&self, mut id: u32) -> Option<&Type<'a>> {
        for _ in 0..MAX_NESTING_DEPTH {
            let found = self.types.get((id as usize).checked_sub(1)?)?;
            if !ALIASES.contains(&found.kind) {
                return Some(found);
            }
            id = found.size_or_type;
        }
        None
    }

    /// A member's offset in bits and its type, looking inside anonymous structs and unions.
    fn member(&self, id: u32, wanted: &str, depth: usize) -> Option<(u32, u32)> {
        let owner = self.resolve(id).filter(|owner| matches!(owner.kind, STRUCT | UNION))?;
        owner.body.chunks_exact(12).find_map(|member| {
            let (name, id) = (self.string(word(member, 0)?)?, word(member, 1)?);
            let bits = word(member, 2)? & if owner.has_bitfields { 0xff_ffff } else { u32::MAX };
            if name.is_empty() && depth < MAX_NESTING_DEPTH {
                let (inner, id) = self.member(id, wanted, depth + 1)?;
                return Some((bits.checked_add(inner)?, id));
            }
            (name == wanted.as_bytes()).then_some((bits, id))
        })
    }

    /// The byte offset of a member written as `struct.member.inner`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.');
        let start = (0u32, *self.structs.get(names.next()?.as_bytes())?);
        let (bits, _) = names.try_fold(start, |(bits, id), name| {
            let (inner, id) = self.member(id, name, 0)?;
            Some((bits.checked_add(inner)?, id))
        })?;
        Some(bits / 8)
    }

    /// Whether any type or function has this name.
    pub fn has_name(&self, name: &str) -> bool {
        memchr::memmem::find(self.strings, format!("\0{name}\0").as_bytes()).is_some()
    }

    pub fn struct_id(&self, name: &str) -> Option<u32> {
        self.structs.get(name.as_bytes()).copied()
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        let is_it =
            |it: &Type| it.kind == FUNCTION && self.string(it.name) == Some(name.as_bytes());
        Some(self.types.iter().position(is_it)? as u32 + 1)
    }

    pub fn size(&self, name: &str) -> Option<u32> {
        Some(self.resolve(*self.structs.get(name.as_bytes())?)?.size_or_type)
    }

    pub fn enum_value(&self, name: &str) -> Option<u32> {
        let enums = self.types.iter().filter(|found| found.kind == ENUM);
        enums.flat_map(|found| found.body.chunks_exact(8)).find_map(|value| {
            (self.string(word(value, 0)?)? == name.as_bytes()).then(|| word(value, 1))?
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct s { int a; const union { int b; }; }; enum { e = 7 };`
    fn sample() -> Vec<u8> {
        let strings = b"\0s\0a\0b\0e\0";
        let types: [&[u32]; 5] = [
            &[0, 1 << 24, 4, 32],
            &[0, UNION << 24 | 1, 4, 5, 1, 0],
            &[0, 10 << 24, 2],
            &[1, STRUCT << 24 | 2, 16, 3, 1, 0, 0, 3, 64],
            &[0, ENUM << 24 | 1, 4, 7, 7],
        ];
        let length = types.concat().len() as u32 * 4;
        let header = [0x1_eb9f, 24, 0, length, length, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types.concat()), &strings[..]]
            .concat()
    }

    #[test]
    fn members_are_found_inside_anonymous_unions() {
        let bytes = sample();
        let types = KernelTypes::parse(&bytes).unwrap();
        assert_eq!(
            [types.offset("s.a"), types.offset("s.b"), types.offset("s.c")],
            [Some(0), Some(8), None]
        );
        assert_eq!((types.size("s"), types.enum_value("e")), (Some(16), Some(7)));
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn damage_gives_no_answer_or_one_that_fits_in_bits(at in 0..sample().len(), byte: u8) {
            let mut bytes = sample();
            bytes[at] = byte;
            let offset = KernelTypes::parse(&bytes).and_then(|types| types.offset("s.b"));
            prop_assert!(offset.is_none_or(|offset| offset <= u32::MAX / 8));
        }
    }
}
