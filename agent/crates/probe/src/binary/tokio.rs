//! Finds where a program spawns tokio's tasks, and where a thread may keep the id of the one that
//! it runs. This needs no symbols. The kernel program checks both against the running process.
//!
//! A spawn takes its id from one global counter, and tries again if that gave 0. tokio inlines this
//! for each type of future, so no other counter is used that way in as many places. Around each
//! poll, tokio swaps the task's id with the word in a thread-local.

use std::{cmp::Reverse, collections::HashMap, fs::File, ops::Range};

use borehole_common::{
    hooks,
    maps::{CALLEE_SAVED_REGISTERS, TOKIO_CANDIDATES},
};
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};
use memchr::memmem;

use super::{Image, Probes, Purpose};

/// A path in tokio's panic messages.
const SOURCE_FILE: &[u8] = b"/src/runtime/blocking/pool.rs";
const MAX_FUNCTION_LENGTH: u64 = 1 << 20;
const MAX_SPAWNS: usize = 4096;
/// How `lock xadd` on a word starts, and how a load of a word through `fs` does.
const SIGNS: [&[u8]; 4] =
    [b"\xf0\x48\x0f\xc1", b"\xf0\x4c\x0f\xc1", b"\x64\x48\x8b", b"\x64\x4c\x8b"];
/// In the order of x86-64's `struct pt_regs`.
const REGISTERS: [Register; 15] = {
    use Register::*;
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};

/// Offsets from the thread pointer, the likeliest first, and then zeroes.
pub type Candidates = [i32; TOKIO_CANDIDATES];

#[derive(Default)]
struct Sightings {
    /// For each counter, the jump after each use, and where in `pt_regs` the value then is.
    counters: HashMap<u64, Vec<(u64, u32)>>,
    /// How often each thread-local is swapped.
    swaps: HashMap<i32, usize>,
}

/// It has neither a set nor a missing one unless the program has tokio.
pub fn probes(file: &File) -> Probes {
    let mut probes = Probes::default();
    let Some(image) = Image::open(file).ok().filter(|it| it.contains(SOURCE_FILE)) else {
        return probes;
    };
    let mut sightings = Sightings::default();
    let functions = image.unwound_functions().filter(|_| cfg!(target_arch = "x86_64"));
    for Range { start, end } in functions.into_iter().flatten() {
        let code = image.read(start, (end - start).min(MAX_FUNCTION_LENGTH)).unwrap_or_default();
        if SIGNS.iter().any(|sign| memmem::find(&code, sign).is_some()) {
            sightings.add(&code, start);
        }
    }
    let site = |(address, register): &(u64, u32)| {
        image.site(image.file_offset(*address)?, hooks::TOKIO_SPAWNED, *register)
    };
    let candidates = sightings.candidates();
    let sites = sightings.spawns().and_then(|spawns| spawns.iter().map(site).collect());
    let sites = sites.filter(|_| candidates[0] != 0).ok_or("tokio's task ids");
    probes.add(Purpose::Tokio(candidates), &[sites]);
    probes
}

fn index_of(register: Register) -> Option<usize> {
    REGISTERS.iter().position(|it| *it == register.full_register())
}

/// For each register, how far past the thread pointer it points, if that is known.
#[derive(Default)]
struct ThreadPointers([Option<i32>; REGISTERS.len()]);

impl ThreadPointers {
    /// The thread-local that the instruction's memory operand is.
    fn operand_of(&self, instruction: &Instruction) -> Option<i32> {
        (instruction.memory_index() == Register::None).then_some(())?;
        let base = match (instruction.segment_prefix(), instruction.memory_base()) {
            (Register::FS, Register::None) => 0,
            (_, base) => self.0[index_of(base)?]?,
        };
        base.checked_add(instruction.memory_displacement32() as i32)
    }

    /// It takes no notice of jumps. A wrong guess fails the kernel program's check.
    fn follow(&mut self, instruction: &Instruction) {
        let value = match (instruction.code(), instruction.op1_kind()) {
            (Code::Mov_r64_rm64, OpKind::Memory) => {
                self.operand_of(instruction).filter(|it| *it == 0)
            }
            (Code::Lea_r64_m, _) => self.operand_of(instruction),
            (Code::Mov_r64_rm64 | Code::Mov_rm64_r64, OpKind::Register) => {
                index_of(instruction.op1_register()).and_then(|source| self.0[source])
            }
            _ => None,
        };
        if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            self.0[CALLEE_SAVED_REGISTERS..].fill(None);
        } else if let Some(target) = index_of(instruction.op0_register()) {
            self.0[target] = value;
        }
    }
}

impl Sightings {
    /// A probe inside an instruction would crash the server, so a function counts only if all of it decodes.
    fn add(&mut self, code: &[u8], start: u64) {
        let all: Vec<_> =
            Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().collect();
        if all.iter().any(Instruction::is_invalid) {
            return;
        }
        let mut pointers = ThreadPointers::default();
        for [first, second, third] in all.array_windows() {
            let register = first.op1_register();
            if first.code() == Code::Xadd_rm64_r64
                && first.has_lock_prefix()
                && first.is_ip_rel_memory_operand()
                && second.code() == Code::Test_rm64_r64
                && [second.op0_register(), second.op1_register()] == [register; 2]
                && third.flow_control() == FlowControl::ConditionalBranch
            {
                let uses = self.counters.entry(first.ip_rel_memory_address()).or_default();
                uses.extend(index_of(register).map(|index| (third.ip(), 8 * index as u32)));
            }
            let is_load = first.code() == Code::Mov_r64_rm64 && first.op1_kind() == OpKind::Memory;
            let loaded = pointers.operand_of(first).filter(|offset| is_load && *offset < 0);
            pointers.follow(first);
            if second.code() == Code::Mov_rm64_r64
                && second.op0_kind() == OpKind::Memory
                && let Some(offset) = loaded.filter(|it| pointers.operand_of(second) == Some(*it))
            {
                *self.swaps.entry(offset).or_default() += 1;
            }
        }
    }

    /// The uses of the counter that has more than any other.
    fn spawns(&self) -> Option<&[(u64, u32)]> {
        let most = self.counters.values().max_by_key(|uses| uses.len())?;
        let equals = self.counters.values().filter(|uses| uses.len() == most.len());
        (equals.count() == 1 && most.len() <= MAX_SPAWNS).then_some(most)
    }

    fn candidates(&self) -> Candidates {
        let mut swaps: Vec<_> = self.swaps.iter().collect();
        swaps.sort_by_key(|(offset, count)| (Reverse(**count), **offset));
        std::array::from_fn(|index| swaps.get(index).map_or(0, |(offset, _)| **offset))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `lock xadd [rip + distance], rbx; test rbx, rbx; je`
    fn spawn(distance: u8) -> [u8; 14] {
        [0xf0, 0x48, 0x0f, 0xc1, 0x1d, distance, 0, 0, 0, 0x48, 0x85, 0xdb, 0x74, 0xf2]
    }

    fn sightings(code: &[&[u8]]) -> Sightings {
        let mut sightings = Sightings::default();
        sightings.add(&[code.concat(), vec![0xc3]].concat(), 0);
        sightings
    }

    #[test]
    fn the_counter_with_the_most_uses_is_taken_and_a_tie_or_a_function_that_does_not_decode_is_not()
    {
        let (first, same, other) = (spawn(100), spawn(100 - 14), spawn(200));
        assert_eq!(sightings(&[&first, &same, &other]).spawns(), Some(&[(12, 40), (26, 40)][..]));
        assert_eq!(sightings(&[&first, &other]).spawns(), None);
        assert_eq!(sightings(&[&first, &[0x06]]).spawns(), None);
    }

    #[test]
    fn a_swap_is_found_through_fs_and_through_a_register_that_no_call_has_changed() {
        let direct = b"\x64\x48\x8b\x04\x25\xf0\xff\xff\xff\x64\x48\x89\x0c\x25\xf0\xff\xff\xff";
        // mov rax, fs:0; lea rax, [rax - 64]
        let pointer = b"\x64\x48\x8b\x04\x25\0\0\0\0\x48\x8d\x40\xc0";
        // mov rdx, [rax + 8]; mov [rax + 8], rcx
        let swap = b"\x48\x8b\x50\x08\x48\x89\x48\x08";
        assert_eq!(sightings(&[direct, pointer, swap, swap]).candidates(), [-56, -16, 0, 0]);
        assert_eq!(sightings(&[pointer, b"\xe8\0\0\0\0", swap]).candidates(), [0; 4]);
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn a_site_is_always_the_start_of_a_jump(before in prop::collection::vec(any::<u8>(), 0..12)) {
            let sites = sightings(&[&before, &spawn(0)]).spawns().unwrap_or_default().to_vec();
            prop_assert!(sites.iter().all(|(at, _)| *at == before.len() as u64 + 12));
        }
    }
}
