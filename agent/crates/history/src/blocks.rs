//! Lets a reader skip to a time within a recording, and tell a whole write from a cut one.
//!
//! Each write begins with an empty gzip member, whose header has the time and the length of what
//! follows. To any other tool the file is plain gzip.

use std::{fs::File, io, os::unix::fs::FileExt};

use borehole_model::time::{SECOND, Window};

/// An empty member with the flag FEXTRA, and a subfield `BH` of four bytes (RFC 1952).
const MARKER: [u8; 30] = [
    0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 255, 8, 0, b'B', b'H', 4, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0,
    0, 0, 0,
];
/// The places of MTIME, and of the subfield's data.
const TIME: usize = 4;
const LENGTH: usize = 16;

fn marker(seconds: u32, length: u32) -> [u8; MARKER.len()] {
    let mut marker = MARKER;
    marker[TIME..][..4].copy_from_slice(&seconds.to_le_bytes());
    marker[LENGTH..][..4].copy_from_slice(&length.to_le_bytes());
    marker
}

/// A block without a time is part of every excerpt.
pub fn block(members: &[u8], unix_nanos: Option<u64>) -> Vec<u8> {
    let seconds = unix_nanos.map_or(0, |time| (time / SECOND).clamp(1, u32::MAX.into()) as u32);
    [&marker(seconds, members.len() as u32)[..], members].concat()
}

/// Calls `each` with the time, the offset and the length of every whole block's members.
/// Returns where the last of them ends.
fn walk(file: &File, mut each: impl FnMut(u64, u64, usize) -> io::Result<()>) -> io::Result<u64> {
    let (size, mut offset, mut found) = (file.metadata()?.len(), 0, MARKER);
    while offset + MARKER.len() as u64 <= size {
        file.read_exact_at(&mut found, offset)?;
        let [seconds, length] =
            [TIME, LENGTH].map(|at| u32::from_le_bytes(std::array::from_fn(|it| found[at + it])));
        let start = offset + MARKER.len() as u64;
        if found != marker(seconds, length) || start + u64::from(length) > size {
            break;
        }
        each(u64::from(seconds) * SECOND, start, length as usize)?;
        offset = start + u64::from(length);
    }
    Ok(offset)
}

/// The length of a file without a write that was cut.
pub fn whole_length(file: &File) -> io::Result<u64> {
    walk(file, |_, _, _| Ok(()))
}

/// A recording of what was written in this window. Nothing if that is nothing.
pub fn excerpt(file: &File, window: Window) -> io::Result<Option<Vec<u8>>> {
    let (mut members, mut has_data) = (Vec::new(), false);
    walk(file, |time, offset, length| {
        if time > 0 && !window.overlaps([time, time + SECOND]) {
            return Ok(());
        }
        has_data |= time > 0;
        let before = members.len();
        members.resize(before + length, 0);
        file.read_exact_at(&mut members[before..], offset)
    })?;
    Ok(has_data.then_some(members))
}
