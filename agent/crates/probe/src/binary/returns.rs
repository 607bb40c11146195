//! Finds a native function's returns by decoding it. A return probe would alter the server's stack.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};

use super::{Image, u32_at};

const MAX_FUNCTION_LENGTH: u64 = 4096;

/// What a jump to a computed address is taken for.
#[derive(Clone, Copy, PartialEq)]
pub enum IndirectJump {
    TailCall,
    /// One of a `match`, which stays inside the function.
    JumpTable,
}

/// The addresses of the returns of a function that is made of these pieces. Nothing if it has none.
pub fn returns_in(image: &Image, pieces: &[Range<u64>], jumps: IndirectJump) -> Option<Vec<u64>> {
    let is_inside = |address| pieces.iter().any(|piece| piece.contains(&address));
    let of_piece = |piece: &Range<u64>| {
        let size = Some(piece.end - piece.start).filter(|size| *size <= MAX_FUNCTION_LENGTH)?;
        let code = image.read(piece.start, size)?;
        match cfg!(target_arch = "aarch64") {
            true => arm64_returns(&code, piece.start, &is_inside),
            false => x86_returns(&code, piece.start, &is_inside, jumps),
        }
    };
    let returns = pieces.iter().map(of_piece).collect::<Option<Vec<_>>>()?.concat();
    Some(returns).filter(|returns| !returns.is_empty())
}

/// Nothing if the code can also leave its function by a jump, or cannot be decoded to its end.
fn x86_returns(
    code: &[u8],
    start: u64,
    is_inside: &dyn Fn(u64) -> bool,
    jumps: IndirectJump,
) -> Option<Vec<u64>> {
    let mut returns = Vec::new();
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        match instruction.flow_control() {
            _ if instruction.is_invalid() => return None,
            FlowControl::Return => returns.push(instruction.ip()),
            FlowControl::IndirectBranch if jumps == IndirectJump::TailCall => return None,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
                if !is_inside(instruction.near_branch_target()) =>
            {
                return None;
            }
            _ => {}
        }
    }
    Some(returns)
}

fn arm64_returns(code: &[u8], start: u64, is_inside: &dyn Fn(u64) -> bool) -> Option<Vec<u64>> {
    let mut returns = Vec::new();
    for at in (0..code.len()).step_by(4) {
        let address = start + at as u64;
        match u32_at(code, at)? {
            0xd65f_03c0 => returns.push(address),
            jump if jump >> 26 == 0b00_0101 => {
                let distance = ((jump << 6) as i32 >> 4).into();
                address.checked_add_signed(distance).filter(|to| is_inside(*to))?;
            }
            _ => {}
        }
    }
    Some(returns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operands_are_not_returns_and_a_tail_call_is_refused() {
        let x86 = |code: &[u8]| {
            x86_returns(code, 0, &|at| at < code.len() as u64, IndirectJump::TailCall)
        };
        assert_eq!(x86(&[0xb0, 0xc3, 0x74, 1, 0xc3, 0xc3]), Some(vec![4, 5]));
        assert_eq!(x86(&[0x74, 1, 0xc3, 0xe9, 0, 1, 0, 0]), None);
        assert_eq!(x86(&[0xc3, 0xb8, 0xc3]), None);
        let arm = |words: [u32; 2]| {
            arm64_returns(words.map(u32::to_le_bytes).as_flattened(), 0, &|at| at < 8)
        };
        assert_eq!(
            [arm([0x1400_0001, 0xd65f_03c0]), arm([0xd65f_03c0, 0x1400_0010])],
            [Some(vec![4]), None]
        );
    }

    #[test]
    fn an_indirect_jump_is_refused_unless_it_is_taken_for_a_jump_table() {
        let returns = |jumps| x86_returns(&[0xff, 0xe2, 0xc3], 0, &|_| true, jumps);
        assert_eq!(
            [IndirectJump::TailCall, IndirectJump::JumpTable].map(returns),
            [None, Some(vec![2])]
        );
    }

    #[test]
    fn a_jump_to_the_cold_part_of_a_function_stays_inside_it() {
        let is_inside = |at| (64..67).contains(&at) || at == 50;
        assert_eq!(
            x86_returns(&[0x77, 0xf0, 0xc3], 64, &is_inside, IndirectJump::TailCall),
            Some(vec![66])
        );
    }
}
