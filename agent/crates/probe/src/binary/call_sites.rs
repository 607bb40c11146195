//! Finds the instructions at which one Go function calls another. The kernel emulates a call, so
//! a probe there costs a quarter of one at an entry.

use iced_x86::{Decoder, DecoderOptions};

use super::{Image, functions::Function, u32_at};

const MAX_FUNCTION_LENGTH: u64 = 16 << 10;
const MAX_CALLS: usize = 16;

/// Their file offsets. A probe in the wrong place would crash the server, so there are none
/// unless the whole of the caller can be decoded.
pub fn calls_of(image: &Image, caller: &Function, callee: &Function) -> Option<Vec<u64>> {
    let (start, end) = (caller.addresses.start, caller.addresses.end);
    let code = image.read(start, Some(end - start).filter(|it| *it <= MAX_FUNCTION_LENGTH)?)?;
    let calls = if cfg!(target_arch = "aarch64") {
        arm64_calls(&code, start)
    } else {
        x86_calls(&code, start)?
    };
    let calls = calls.into_iter().filter(|(_, target)| *target == callee.addresses.start);
    let sites: Vec<_> = calls.map(|(at, _)| image.file_offset(at)).collect::<Option<_>>()?;
    Some(sites).filter(|sites| sites.len() <= MAX_CALLS)
}

/// The address of each call, and of its target.
fn x86_calls(code: &[u8], start: u64) -> Option<Vec<(u64, u64)>> {
    let mut calls = Vec::new();
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        if instruction.is_invalid() {
            return None;
        } else if instruction.is_call_near() {
            calls.push((instruction.ip(), instruction.near_branch_target()));
        }
    }
    Some(calls)
}

fn arm64_calls(code: &[u8], start: u64) -> Vec<(u64, u64)> {
    let call = |at: usize| {
        let address = start.checked_add(at as u64).filter(|it| it.is_multiple_of(4))?;
        let word = u32_at(code, at).filter(|word| word >> 26 == 0b10_0101)?;
        Some((address, address.checked_add_signed((((word << 6) as i32) >> 4).into())?))
    };
    (0..code.len()).step_by(4).filter_map(call).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_call_instructions_have_a_target() {
        let back = [0xe8, 0xfb, 0xfe, 0xff, 0xff];
        assert_eq!(x86_calls(&back, 0x1100), Some(vec![(0x1100, 0x1000)]));
        assert_eq!(x86_calls(&[0xe9, 0xfb, 0xfe, 0xff, 0xff], 0x1100), Some(vec![]));
        let operand = [&[0x48, 0xb8][..], &back, &[0; 3]].concat();
        assert_eq!([&operand, &operand[..7]].map(|it| x86_calls(it, 0)), [Some(vec![]), None]);
        assert_eq!(arm64_calls(&0x97ff_ffc0_u32.to_le_bytes(), 0x1100), [(0x1100, 0x1000)]);
        assert_eq!(arm64_calls(&0x17ff_ffc0_u32.to_le_bytes(), 0x1100), []);
    }
}
