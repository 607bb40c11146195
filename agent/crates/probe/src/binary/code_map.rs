//! Which of a profile's marks each address lies in, inlined calls included.
//! It is worked out once, so that naming a stack needs neither I/O nor the whole symbol table.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use borehole_model::profile::FrameRule;

use super::{
    Image, Module,
    functions::{Functions, value_runs},
    module::TableFormat,
    u32_at,
};

const MAX_INLINING_DEPTH: usize = 64;
/// These bound the time and memory that a hostile binary can cost.
const MAX_RUNS: usize = 20_000_000;
const MAX_RANGES: usize = 100_000;
const MAX_FUNCTION_DATA_SIZE: u64 = 128 << 20;
const STRETCH: u64 = 512;
const FILTER_WORDS: usize = 2048;
/// A longer range is rare enough to turn the filter off.
const MAX_FILTERED_LENGTH: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct CodeMap {
    /// Sorted by address, each with its marks from the outermost call inwards.
    ranges: Vec<(Range<u64>, Vec<&'static FrameRule>)>,
    /// A bit for each stretch of code that may be in a range, since most frames are in none.
    filter: Vec<u64>,
}

fn bit_of(address: u64) -> (usize, u64) {
    let stretch = address / STRETCH;
    ((stretch / 64) as usize % FILTER_WORDS, 1 << (stretch % 64))
}

impl CodeMap {
    pub fn frame_rules_at(&self, address: u64) -> &[&'static FrameRule] {
        let (word, bit) = bit_of(address);
        if self.filter.get(word).is_some_and(|word| word & bit == 0) {
            return &[];
        }
        let index = self.ranges.partition_point(|(range, _)| range.end <= address);
        self.ranges
            .get(index)
            .filter(|(range, _)| range.contains(&address))
            .map_or(&[], |(_, frame_rules)| frame_rules)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Ranges must come in order of address.
    pub fn push(&mut self, range: Range<u64>, frame_rules: Vec<&'static FrameRule>) {
        let has_room = self.ranges.len() < MAX_RANGES;
        match self.ranges.last_mut() {
            _ if frame_rules.is_empty() || range.is_empty() => {}
            Some((last, same)) if last.end == range.start && *same == frame_rules => {
                last.end = range.end
            }
            Some((last, _)) if last.end > range.start => {}
            _ if has_room => self.ranges.push((range, frame_rules)),
            _ => {}
        }
    }

    /// Also returns the marked functions that the program does not have.
    pub(super) fn build(
        image: &Image,
        module: &Module,
        functions: &Functions,
        frame_rules: &'static BTreeMap<String, FrameRule>,
    ) -> (Self, Vec<&'static str>) {
        let format = module.format;
        let mut unmatched: BTreeSet<&str> = frame_rules.keys().map(String::as_str).collect();
        let by_text: foldhash::HashMap<_, _> =
            frame_rules.iter().map(|entry| (entry.0.as_bytes(), entry)).collect();
        let mut by_name = BTreeMap::new();
        for (offset, name) in functions.names() {
            if let Some((function, mark)) = by_text.get(name) {
                unmatched.remove(function.as_str());
                by_name.insert(offset, *mark);
            }
        }
        let tables = &module.value_tables;
        let tables = image.read(tables.start, tables.end - tables.start).unwrap_or_default();
        let mut starts: Vec<_> =
            functions.iter().filter_map(|function| Some(function.inlining(format)?.1)).collect();
        starts.sort_unstable();
        let last_tree = starts.last().copied();
        let length = (last_tree.unwrap_or(0) + (1 << 20)).min(MAX_FUNCTION_DATA_SIZE);
        let trees = image.read_up_to(module.function_data, length).unwrap_or_default();

        // Decoding every function's table is slow, so first find the trees that can name a mark.
        let names: foldhash::HashSet<_> = by_name.keys().copied().collect();
        let calls =
            starts.iter().zip(starts.iter().skip(1).chain([&length])).filter(|(start, end)| {
                let tree = trees
                    .get(**start as usize..(**end as usize).min(trees.len()))
                    .unwrap_or_default();
                tree.chunks_exact(format.call_size).any(|call| {
                    u32_at(call, format.call_name).is_some_and(|name| names.contains(&name))
                })
            });
        let candidates: foldhash::HashSet<_> = calls.map(|(start, _)| *start).collect();

        let mut map = Self::default();
        let mut runs_left = MAX_RUNS;
        let mut runs = Vec::new();
        for function in functions.iter() {
            let Range { mut start, end } = function.addresses;
            let (entry, own) = (start, by_name.get(&function.name).copied());
            let inlining =
                function.inlining(format).filter(|(_, tree)| candidates.contains(tree)).and_then(
                    |(table, tree)| Some((tables.get(table..)?, trees.get(tree as usize..)?)),
                );
            if let Some((table, tree)) = inlining {
                runs.clear();
                runs.extend(value_runs(table, module.quantum).take(runs_left.min(1 << 16)));
                runs_left -= runs.len();
                let frame_rule_of =
                    |call: i32| by_name.get(&field(format, tree, call, format.call_name)?).copied();
                if runs.iter().any(|(_, call)| frame_rule_of(*call).is_some()) {
                    for (run_end, call) in &runs {
                        let inlined = callers(format, &runs, tree, *call).filter_map(frame_rule_of);
                        let mut frame_rules: Vec<_> = inlined.chain(own).collect();
                        frame_rules.reverse();
                        let run_end = entry.saturating_add((*run_end).into()).min(end);
                        map.push(std::mem::replace(&mut start, run_end)..run_end, frame_rules);
                    }
                }
            }
            map.push(start..end, own.into_iter().collect());
        }
        map.make_filter();
        (map, unmatched.into_iter().collect())
    }

    fn make_filter(&mut self) {
        if self.ranges.iter().all(|(range, _)| range.end - range.start <= MAX_FILTERED_LENGTH) {
            self.filter = vec![0; FILTER_WORDS];
            for (range, _) in &self.ranges {
                for address in range.clone().step_by(STRETCH as usize).chain([range.end - 1]) {
                    let (word, bit) = bit_of(address);
                    self.filter[word] |= bit;
                }
            }
        }
    }
}

fn field(format: &TableFormat, tree: &[u8], call: i32, offset: usize) -> Option<u32> {
    u32_at(tree, usize::try_from(call).ok()? * format.call_size + offset)
}

/// An inlined call, and then those that it was inlined into.
fn callers(
    format: &TableFormat,
    runs: &[(u32, i32)],
    tree: &[u8],
    call: i32,
) -> impl Iterator<Item = i32> {
    let outer = move |call: &i32| {
        let site = field(format, tree, *call, format.call_name + 4)?;
        Some(runs.get(runs.partition_point(|(end, _)| *end <= site))?.1)
    };
    std::iter::successors(Some(call), outer).take(MAX_INLINING_DEPTH)
}
