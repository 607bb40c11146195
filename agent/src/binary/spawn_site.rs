//! Finds the instruction at which Go has made a goroutine and is about to queue it.
//! It is a call, which the kernel emulates: a probe there costs a quarter of one at an entry.

use super::{Image, functions::Named, u32_at};

pub const FUNCTIONS: [&str; 2] = ["runtime.newproc.func1", "runtime.runqput"];
const LONGEST_FUNCTION: u64 = 1024;

/// The file offset of the call. A probe in the wrong place would crash the server, so the bytes
/// there must be a call of the right function, and the only one.
pub fn find(image: &Image, named: &Named) -> Option<u64> {
    let (caller, callee) =
        (&named.get(FUNCTIONS[0])?.addresses, named.get(FUNCTIONS[1])?.addresses.start);
    let code = image.read(caller.start, (caller.end - caller.start).min(LONGEST_FUNCTION))?;
    let target = if cfg!(target_arch = "aarch64") { arm64_call } else { x86_call };
    let mut sites = (caller.start..)
        .zip(0..code.len())
        .filter_map(|(address, at)| (target(&code[at..], address)? == callee).then_some(address));
    let site = sites.next()?;
    sites.next().is_none().then(|| image.file_offset(site))?
}

fn x86_call(code: &[u8], address: u64) -> Option<u64> {
    let distance = u32_at(code.strip_prefix(&[0xe8])?, 0)? as i32;
    address.checked_add_signed(i64::from(distance) + 5)
}

fn arm64_call(code: &[u8], address: u64) -> Option<u64> {
    let instruction =
        u32_at(code, 0).filter(|word| word >> 26 == 0b10_0101 && address.is_multiple_of(4))?;
    address.checked_add_signed((((instruction << 6) as i32) >> 4).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_call_instructions_have_a_target() {
        assert_eq!(x86_call(&[0xe8, 0xfb, 0xfe, 0xff, 0xff], 0x1100), Some(0x1000));
        assert_eq!(x86_call(&[0xe9, 0xfb, 0xfe, 0xff, 0xff], 0x1100), None);
        assert_eq!(arm64_call(&0x97ff_ffc0_u32.to_le_bytes(), 0x1100), Some(0x1000));
        assert_eq!(arm64_call(&0x17ff_ffc0_u32.to_le_bytes(), 0x1100), None);
    }
}
