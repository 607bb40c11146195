//! Where a Go function can be probed. A probe inside an instruction would crash the server, so a
//! site must be where Go's table of stack sizes has a boundary, and hold the expected bytes.

use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use super::{
    Image, Module,
    functions::{Function, value_runs},
};

const MAX_FUNCTION_LENGTH: u64 = 256 << 10;
const MAX_TABLE_LENGTH: u64 = 4096;
const MAX_RETURNS: usize = 32;
const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// `push %rbp; mov %rsp,%rbp`, with which a frame begins since Go 1.21.
const X86_PROLOGUE: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const X86_RETURN: [u8; 1] = [0xc3];
/// Opcodes: `mov` from a register, and `lea`.
const X86_STORE: u8 = 0x89;
const X86_LOAD_ADDRESS: u8 = 0x8d;
const RAX: u8 = 0;
const RBX: u8 = 3;
const RBP: u8 = 5;
/// `sub x29, sp, #8`.
const ARM_SET_FRAME: [u8; 4] = 0xd100_23fd_u32.to_le_bytes();
const ARM_RETURN: [u8; 4] = 0xd65f_03c0_u32.to_le_bytes();

pub struct Frame {
    file_offset: u64,
    code: Vec<u8>,
    /// Where each run of one stack size starts, and that size.
    runs: Vec<(usize, i32)>,
}

impl Frame {
    pub fn read(image: &Image, module: &Module, function: &Function) -> Option<Self> {
        let addresses = &function.addresses;
        let code = image.read(
            addresses.start,
            Some(addresses.end - addresses.start).filter(|it| *it <= MAX_FUNCTION_LENGTH)?,
        )?;
        let table = image.read_up_to(
            module.value_tables.start.checked_add(function.stack_sizes()?)?,
            MAX_TABLE_LENGTH,
        )?;
        let mut start = 0;
        let runs = value_runs(&table, module.quantum)
            .map(|(end, size)| (std::mem::replace(&mut start, end as usize), size));
        Some(Self { file_offset: image.file_offset(addresses.start)?, runs: runs.collect(), code })
    }

    fn has(&self, at: usize, bytes: &[u8]) -> bool {
        self.code.get(at..).is_some_and(|code| code.starts_with(bytes))
    }

    /// Past the check for stack room, which can run twice, and with the frame pointer set.
    /// The arguments are still in their registers there.
    pub fn entry(&self) -> Option<u64> {
        let (start, size) = *self.runs.iter().find(|(_, size)| *size > 0)?;
        let site = match IS_ARM {
            true => (start..start + 16).step_by(4).find(|at| self.has(*at, &ARM_SET_FRAME))? + 4,
            false => self.x86_prologue_end(start, size as u32)?,
        };
        (site < self.code.len()).then_some(self.file_offset + site as u64)
    }

    /// `start` is just after the instruction that first moves the stack pointer, by `size`.
    fn x86_prologue_end(&self, start: usize, size: u32) -> Option<usize> {
        if let Some(push) = start.checked_sub(1).filter(|at| self.has(*at, &X86_PROLOGUE)) {
            return Some(push + X86_PROLOGUE.len());
        }
        // Before Go 1.21: `sub $size,%rsp; mov %rbp,size-8(%rsp); lea size-8(%rsp),%rbp`.
        let slot = size.checked_sub(8)?;
        let rest = [X86_STORE, X86_LOAD_ADDRESS].map(|opcode| x86_on_stack(opcode, RBP, slot));
        let rest = rest.concat();
        self.has(start, &rest).then_some(start + rest.len())
    }

    /// A return follows each taking down of the frame, perhaps after padding. Nothing if one does
    /// not, since the function could then end unseen.
    pub fn returns(&self) -> Option<Vec<u64>> {
        let unframed = self.runs.iter().enumerate().skip(1).filter(|(_, (_, size))| *size == 0);
        let sites = unframed.map(|(index, (start, _))| (index, self.return_from(*start)));
        // The last run can be just the call that grows the stack.
        let sites = sites.filter(|(index, site)| site.is_some() || index + 1 < self.runs.len());
        let returns: Vec<_> =
            sites.map(|(_, site)| Some(self.file_offset + site? as u64)).collect::<Option<_>>()?;
        (1..=MAX_RETURNS).contains(&returns.len()).then_some(returns)
    }

    fn return_from(&self, start: usize) -> Option<usize> {
        if IS_ARM {
            return self.has(start, &ARM_RETURN).then_some(start);
        }
        let mut instructions =
            Decoder::with_ip(64, self.code.get(start..)?, start as u64, DecoderOptions::NONE)
                .into_iter();
        let at =
            instructions.find(|instruction| instruction.mnemonic() != Mnemonic::Nop)?.ip() as usize;
        self.has(at, &X86_RETURN).then_some(at)
    }

    /// Whether it stores its first two arguments in the places that its caller keeps for them.
    pub fn keeps_arguments(&self) -> bool {
        let size = self.runs.iter().map(|(_, size)| *size).max().unwrap_or(0) as u32;
        let store = |index: u32| {
            let offset = size.saturating_add(8 + 8 * index);
            // `str xN, [sp, #offset]`, or `mov %rax` or `%rbx` to `offset(%rsp)`.
            match IS_ARM {
                true => (0xf900_03e0 | (offset / 8) << 10 | index).to_le_bytes().to_vec(),
                false => x86_on_stack(X86_STORE, [RAX, RBX][index as usize], offset),
            }
        };
        [0, 1].into_iter().all(|index| memchr::memmem::find(&self.code, &store(index)).is_some())
    }
}

/// Encodes a 64-bit instruction whose operands are `register` and `offset(%rsp)`.
fn x86_on_stack(opcode: u8, register: u8, offset: u32) -> Vec<u8> {
    let (mode, width) = match offset {
        0 => (0x04, 0),
        1..0x80 => (0x44, 1),
        _ => (0x84, 4),
    };
    [&[0x48, opcode, mode | register << 3, 0x24], &offset.to_le_bytes()[..width]].concat()
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_site_needs_both_a_boundary_and_the_right_bytes() {
        // A stack check, the prologue, an operand that looks like a return, a return, and a call.
        let code = vec![0x76, 9, 0x55, 0x48, 0x89, 0xe5, 0xb0, 0xc3, 0x5d, 0xc3, 0x90, 0xe8];
        let mut frame =
            Frame { file_offset: 100, code, runs: vec![(0, 0), (3, 8), (9, 0), (10, 8), (11, 0)] };
        assert_eq!((frame.entry(), frame.returns()), (Some(106), Some(vec![109])));
        frame.code.splice(9..9, [0x66, 0x90]);
        frame.runs = vec![(0, 0), (3, 8), (9, 0), (12, 8), (13, 0)];
        assert_eq!(frame.returns(), Some(vec![111]), "Go pads a return to align it");
        frame.runs = vec![(0, 0), (3, 8), (6, 0), (8, 8), (9, 0)];
        assert_eq!(frame.returns(), None);
        frame.runs = vec![(0, 0), (4, 8), (8, 0)];
        assert_eq!((frame.entry(), frame.returns(), frame.keeps_arguments()), (None, None, false));
    }

    #[test]
    fn before_go_1_21_the_entry_follows_a_sub_a_mov_and_a_lea() {
        let entry = |code: &[u8], sub_length, size| {
            Frame { file_offset: 0, code: code.into(), runs: vec![(0, 0), (sub_length, size)] }
                .entry()
        };
        let tiny = b"\x48\x83\xec\x08\x48\x89\x2c\x24\x48\x8d\x2c\x24\x90";
        let small = b"\x48\x83\xec\x18\x48\x89\x6c\x24\x10\x48\x8d\x6c\x24\x10\x90";
        let large =
            b"\x48\x81\xec\x88\0\0\0\x48\x89\xac\x24\x80\0\0\0\x48\x8d\xac\x24\x80\0\0\0\x90";
        assert_eq!(
            [entry(tiny, 4, 8), entry(small, 4, 0x18), entry(large, 7, 0x88)],
            [12, 14, 23].map(Some)
        );
        assert_eq!([entry(small, 4, 0x20), entry(small, 3, 0x18)], [None, None]);
    }
}
