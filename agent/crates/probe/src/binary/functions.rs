//! Go's function table: each function's name, addresses and inlining tables.

use std::{collections::HashMap, ops::Range};

use super::{Image, Module, module::TableFormat, u32_at};

/// Field offsets in the runtime's `_func`.
const NAME: usize = 4;
const STACK_SIZES: usize = 16;
const VALUE_TABLE_COUNT: usize = 28;
/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINE_INDEX_TABLE: usize = 2;
const INLINE_TREE: usize = 3;
const MAX_NAME_LENGTH: usize = 1024;

pub struct Functions {
    names: Vec<u8>,
    table: Vec<u8>,
    count: usize,
    text: u64,
}

pub struct Function<'a> {
    pub addresses: Range<u64>,
    /// The offset of its name, which also identifies it where it is inlined.
    pub name: u32,
    record: &'a [u8],
}

pub type Named<'a> = HashMap<&'static str, Function<'a>>;

impl Functions {
    pub fn read(image: &Image, module: &Module) -> Option<Self> {
        let read = |range: &Range<u64>| image.read(range.start, range.end - range.start);
        let (names, table) = (read(&module.names)?, read(&module.functions)?);
        let count = Some(module.function_count).filter(|count| *count < table.len() / 8)?;
        Some(Self { names, table, count, text: module.text })
    }

    pub fn iter(&self) -> impl Iterator<Item = Function<'_>> {
        (0..self.count).filter_map(|index| {
            let entry =
                |index: usize| self.text.checked_add(u32_at(&self.table, index * 8)?.into());
            let record = self.table.get(u32_at(&self.table, index * 8 + 4)? as usize..)?;
            let addresses =
                Some(entry(index)?..entry(index + 1)?).filter(|range| !range.is_empty())?;
            Some(Function { addresses, name: u32_at(record, NAME)?, record })
        })
    }

    pub fn name_of(&self, function: &Function) -> &[u8] {
        let rest = self.names.get(function.name as usize..).unwrap_or_default();
        let rest = &rest[..rest.len().min(MAX_NAME_LENGTH)];
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    /// Every name with its offset, also those of functions that exist only inlined.
    pub fn names(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut start = 0;
        memchr::memchr_iter(0, &self.names).map(move |end| {
            let start = std::mem::replace(&mut start, end + 1);
            (start as u32, &self.names[start..end])
        })
    }

    /// Those of the named functions that have code of their own.
    pub fn find_all(&self, names: impl Iterator<Item = &'static str>) -> Named<'_> {
        let wanted: foldhash::HashMap<_, _> = names.map(|name| (name.as_bytes(), name)).collect();
        let by_offset: foldhash::HashMap<_, _> =
            self.names().filter_map(|(offset, name)| Some((offset, *wanted.get(name)?))).collect();
        let mut found = HashMap::new();
        for function in self.iter() {
            if let Some(name) = by_offset.get(&function.name) {
                found.entry(*name).or_insert(function);
            }
        }
        found
    }
}

impl Function<'_> {
    /// Where its table of the stack's size by address is.
    pub fn stack_sizes(&self) -> Option<u64> {
        u32_at(self.record, STACK_SIZES).filter(|offset| *offset != 0).map(u64::from)
    }

    /// Where its table of inlined calls by address is, and where the calls are described.
    pub fn inlining(&self, format: &TableFormat) -> Option<(usize, u64)> {
        let tables = format.function_size;
        let value_tables = u32_at(self.record, VALUE_TABLE_COUNT)? as usize;
        if value_tables <= INLINE_INDEX_TABLE
            || usize::from(*self.record.get(tables - 1)?) <= INLINE_TREE
        {
            return None;
        }
        let table = u32_at(self.record, tables + 4 * INLINE_INDEX_TABLE)?;
        let tree = u32_at(self.record, tables + 4 * (value_tables + INLINE_TREE))?;
        (table != 0 && tree != u32::MAX).then_some((table as usize, tree.into()))
    }
}

/// Decodes one of Go's address-to-value tables into runs: where each ends, and its value.
pub fn value_runs(mut table: &[u8], quantum: u32) -> impl Iterator<Item = (u32, i32)> {
    let (mut end, mut value) = (0u32, -1i32);
    std::iter::from_fn(move || {
        let mut next = || u32::try_from(prost::encoding::decode_varint(&mut table).ok()?).ok();
        let change = next().filter(|change| *change != 0 || end == 0)?;
        let length = next()?.checked_mul(quantum).filter(|length| *length != 0)?;
        value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
        end = end.checked_add(length)?;
        Some((end, value))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_are_zigzag_changes_from_minus_one() {
        let runs: Vec<_> = value_runs(&[0, 5, 4, 0x81, 1, 3, 2, 0, 9, 9], 1).collect();
        assert_eq!(runs, [(5, -1), (134, 1), (136, -1)]);
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn runs_always_advance(table: Vec<u8>, quantum in 0..5u32) {
            let ends: Vec<_> = value_runs(&table, quantum).map(|(end, _)| end).collect();
            prop_assert!(ends.windows(2).all(|pair| pair[0] < pair[1]));
        }
    }
}
