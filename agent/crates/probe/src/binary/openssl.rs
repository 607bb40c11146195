//! Where OpenSSL's reads and writes begin and return, in a library or in a program that has it.
//! The returns are found by decoding: a return probe would alter the server's stack.

use std::{fs::File, ops::Range};

use borehole_common::hooks;
use iced_x86::{Decoder, DecoderOptions, FlowControl};

use super::{Image, Probes, Purpose, sites::Part, u32_at};

const MAX_FUNCTION_LENGTH: u64 = 4096;
/// GCC moves the rare paths of a function to a symbol with this suffix.
const COLD: &str = ".cold";
const SET_DESCRIPTOR: &str = "SSL_set_fd";
/// Each with its hook, and the index of the argument that points to its count of bytes.
const TRANSFERS: [(&str, u32, u32); 5] = [
    ("SSL_write", hooks::OPENSSL_WROTE, 0),
    ("SSL_read", hooks::OPENSSL_READ, 0),
    ("SSL_write_ex", hooks::OPENSSL_WROTE, 3),
    ("SSL_write_ex2", hooks::OPENSSL_WROTE, 4),
    ("SSL_read_ex", hooks::OPENSSL_READ, 3),
];

/// There are none unless both `SSL_read` and `SSL_write` can be probed.
pub fn probes(file: &File) -> Probes {
    let mut probes = Probes::default();
    let Ok(image) = Image::open(file) else { return probes };
    let cold_names = TRANSFERS.map(|(name, ..)| format!("{name}{COLD}"));
    let names = TRANSFERS.iter().map(|(name, ..)| *name).chain([SET_DESCRIPTOR]);
    let names: Vec<_> = names.chain(cold_names.iter().map(String::as_str)).collect();
    let found = image.functions(&names).unwrap_or_default();
    let site = |address, hook, detail| image.site(image.file_offset(address)?, hook, detail);
    let sites_in = |name: &str, hook, count| {
        let (entry, _) = *found.get(name)?;
        let pieces = [name, &format!("{name}{COLD}")].map(|name| found.get(name).copied());
        let pieces = pieces.into_iter().flatten().map(|(at, size)| at..at.saturating_add(size));
        let returns = returns_in(&image, &pieces.collect::<Vec<_>>())?;
        let returns = returns.into_iter().map(|address| site(address, hook, 0));
        returns.chain([site(entry, hooks::OPENSSL_ENTERED, count)]).collect::<Option<_>>()
    };
    let mut parts: Vec<Part> =
        TRANSFERS.map(|(name, hook, count)| sites_in(name, hook, count).ok_or(name)).into();
    if !parts[..2].iter().all(Result::is_ok) {
        return probes;
    }
    let given = found
        .get(SET_DESCRIPTOR)
        .and_then(|(address, _)| site(*address, hooks::OPENSSL_GIVEN_SOCKET, 0));
    parts.insert(0, given.map(|site| vec![site]).ok_or(SET_DESCRIPTOR));
    // Older releases lack some of the functions, so no server can call those.
    parts.retain(|part| part.as_ref().err().is_none_or(|name| found.contains_key(name)));
    probes.note_missing(Purpose::Tls, &parts);
    parts.retain(Result::is_ok);
    probes.add(Purpose::Tls, &parts);
    probes
}

/// The addresses of the returns of a function that is made of these pieces. Nothing if it has none.
fn returns_in(image: &Image, pieces: &[Range<u64>]) -> Option<Vec<u64>> {
    let decode = if cfg!(target_arch = "aarch64") { arm64_returns } else { x86_returns };
    let is_inside = |address| pieces.iter().any(|piece| piece.contains(&address));
    let of_piece = |piece: &Range<u64>| {
        let size = Some(piece.end - piece.start).filter(|size| *size <= MAX_FUNCTION_LENGTH)?;
        decode(&image.read(piece.start, size)?, piece.start, &is_inside)
    };
    let returns = pieces.iter().map(of_piece).collect::<Option<Vec<_>>>()?.concat();
    Some(returns).filter(|returns| !returns.is_empty())
}

/// Nothing if the code can also leave its function by a jump, or cannot be decoded to its end.
fn x86_returns(code: &[u8], start: u64, is_inside: &dyn Fn(u64) -> bool) -> Option<Vec<u64>> {
    let mut returns = Vec::new();
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        match instruction.flow_control() {
            _ if instruction.is_invalid() => return None,
            FlowControl::Return => returns.push(instruction.ip()),
            FlowControl::IndirectBranch => return None,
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
        let x86 = |code: &[u8]| x86_returns(code, 0, &|at| at < code.len() as u64);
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
    fn a_jump_to_the_cold_part_of_a_function_stays_inside_it() {
        let is_inside = |at| (64..67).contains(&at) || at == 50;
        assert_eq!(x86_returns(&[0x77, 0xf0, 0xc3], 64, &is_inside), Some(vec![66]));
    }
}
