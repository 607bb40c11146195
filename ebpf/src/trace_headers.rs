//! A bounded look through the start of a request for a caller that wants it traced.

use core::hint::black_box;

use bytemuck::{Pod, Zeroable};

use crate::{
    memory::{copy_user, fresh},
    steps::steps,
};

const MAX_LENGTH: usize = 4096;
/// A step passes eight bytes or one line break.
const MAX_STEPS: usize = 300;
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
const LOWER_CASE: u64 = 0x20 * EACH_BYTE;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scan {
    // The state lives here, where the verifier does not track it.
    at: u64,
    address: u64,
    length: u64,
    verdict: u64,
    /// With room to look past the end.
    text: [u8; MAX_LENGTH + 128],
}

const UNDECIDED: u64 = 0;
const UNWANTED: u64 = 1;
const WANTED: u64 = 2;

impl Scan {
    /// Says which bytes `run` is to look through. A length of 0 makes it do nothing.
    #[inline(always)]
    pub fn aim(&mut self, address: u64, length: u64) {
        (self.address, self.length) = (address, length.min(MAX_LENGTH as u64));
        (self.at, self.verdict) = (0, if length == 0 { UNWANTED } else { UNDECIDED });
    }

    #[inline(never)]
    pub fn run(&mut self) {
        let last = (fresh(&self.length) as usize).wrapping_sub(1) % MAX_LENGTH;
        if fresh(&self.verdict) != UNDECIDED || !copy_user(&mut self.text[..=last], self.address) {
            return;
        }
        for _ in steps(MAX_STEPS) {
            step(self);
            if fresh(&self.verdict) != UNDECIDED {
                return;
            }
        }
    }

    /// True unless the whole head was there and had no sampled W3C or B3 context.
    #[inline(always)]
    pub fn may_be_wanted(&self) -> bool {
        fresh(&self.verdict) != UNWANTED
    }
}

#[inline(always)]
fn word(text: &[u8]) -> u64 {
    u64::from_le_bytes([text[0], text[1], text[2], text[3], text[4], text[5], text[6], text[7]])
}

/// 1 when `value` is 0. Headers are compared without branches, since the verifier would walk each of them
/// once for every turn of the loop; the barrier keeps the compiler from putting them back.
#[inline(always)]
pub fn is_zero(value: u64) -> u64 {
    black_box((black_box(value.wrapping_sub(1)) & !value) >> 63)
}

#[inline(always)]
fn step(scan: &mut Scan) {
    let at = fresh(&scan.at);
    let zero_at_breaks =
        word(&scan.text[at as usize % MAX_LENGTH..]) ^ (u64::from(b'\n') * EACH_BYTE);
    let breaks = (zero_at_breaks.wrapping_sub(EACH_BYTE) & !zero_at_breaks) >> 7 & EACH_BYTE;
    // Counts the bytes up to and with the first break, or all eight.
    scan.at = at + (((breaks ^ breaks.wrapping_sub(1)) & EACH_BYTE).wrapping_mul(EACH_BYTE) >> 56);
    let past_end = black_box(1 ^ fresh(&scan.at).wrapping_sub(scan.length) >> 63);

    scan.verdict = past_end * WANTED;
    if breaks == 0 {
        return;
    }
    let line = &scan.text[fresh(&scan.at) as usize % MAX_LENGTH..];
    let name = word(line) | LOWER_CASE;
    let is_name = |wanted: &[u8; 8]| is_zero(name ^ word(wanted));
    let is_byte = |index: usize, wanted: u8| is_zero((line[index] ^ wanted).into());
    // "traceparent: ", then 55 characters that end in "-" and two digits of flags.
    let w3c_declines = is_zero(u64::from(line[65] ^ b'-') | u64::from(line[67] & !2 ^ b'0'));
    let asks = is_name(b"tracepar") & (1 ^ w3c_declines)
        | is_name(b"x-b3-sam") & (1 ^ is_byte(14, b'0'))
        | is_name(b"x-b3-fla")
        | is_zero((name ^ word(b"b3:     ")) << 40);
    scan.verdict |= is_byte(0, b'\r') * UNWANTED + asks * WANTED;
}
