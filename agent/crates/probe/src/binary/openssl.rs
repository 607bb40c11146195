//! Where OpenSSL's reads and writes begin and return, in a library or in a program that has it.
//! The returns are found by decoding: a return probe would alter the server's stack.

use std::fs::File;

use borehole_common::hooks;
use iced_x86::{Decoder, DecoderOptions, FlowControl};

use super::{Image, Probes, Purpose, sites::Part, u32_at};

const MAX_FUNCTION_LENGTH: u64 = 4096;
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
    let names = [&TRANSFERS.map(|(name, ..)| name)[..], &[SET_DESCRIPTOR]].concat();
    let found = image.functions(&names).unwrap_or_default();
    let site = |address, hook, detail| image.site(image.file_offset(address)?, hook, detail);
    let sites_in = |name, hook, count| {
        let (address, size) = *found.get(name).filter(|(_, size)| *size <= MAX_FUNCTION_LENGTH)?;
        let code = image.read(address, size)?;
        let returns =
            if cfg!(target_arch = "aarch64") { arm64_returns(&code) } else { x86_returns(&code) };
        let returns = returns
            .filter(|returns| !returns.is_empty())?
            .into_iter()
            .map(|at| site(address + at, hook, 0));
        returns.chain([site(address, hooks::OPENSSL_ENTERED, count)]).collect::<Option<_>>()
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

/// Nothing if the function can also leave by a jump, or cannot be decoded to its end.
fn x86_returns(code: &[u8]) -> Option<Vec<u64>> {
    let mut returns = Vec::new();
    for instruction in Decoder::with_ip(64, code, 0, DecoderOptions::NONE) {
        match instruction.flow_control() {
            _ if instruction.is_invalid() => return None,
            FlowControl::Return => returns.push(instruction.ip()),
            FlowControl::IndirectBranch => return None,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
                if instruction.near_branch_target() >= code.len() as u64 =>
            {
                return None;
            }
            _ => {}
        }
    }
    Some(returns)
}

fn arm64_returns(code: &[u8]) -> Option<Vec<u64>> {
    let mut returns = Vec::new();
    for at in (0..code.len()).step_by(4) {
        match u32_at(code, at)? {
            0xd65f_03c0 => returns.push(at as u64),
            jump if jump >> 26 == 0b00_0101 => {
                at.checked_add_signed(((jump << 6) as i32 >> 4) as isize)
                    .filter(|to| *to < code.len())?;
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
        assert_eq!(x86_returns(&[0xb0, 0xc3, 0x74, 1, 0xc3, 0xc3]), Some(vec![4, 5]));
        assert_eq!(x86_returns(&[0x74, 1, 0xc3, 0xe9, 0, 1, 0, 0]), None);
        assert_eq!(x86_returns(&[0xc3, 0xb8, 0xc3]), None);
        let arm = |words: [u32; 2]| arm64_returns(words.map(u32::to_le_bytes).as_flattened());
        assert_eq!(
            [arm([0x1400_0001, 0xd65f_03c0]), arm([0xd65f_03c0, 0x1400_0010])],
            [Some(vec![4]), None]
        );
    }
}
