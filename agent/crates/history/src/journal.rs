//! The newest rows, before they become Parquet, which cannot be read until it is closed.
//! Each write is one zstd frame of whole rows, after its length.

use std::{fs::File, io, os::unix::fs::FileExt};

use borehole_model::request_row::RequestRow;

const COMPRESSION_LEVEL: i32 = -1;
/// No write is larger, so a longer frame is damage.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// Adds a row to those that are to be written together.
pub fn append_row(rows: &mut Vec<u8>, row: &RequestRow) {
    postcard::to_io(row, rows).expect("a vector grows");
}

pub fn frame(rows: &[u8]) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
    compressor.include_checksum(true)?;
    let compressed = compressor.compress(rows)?;
    Ok([&(compressed.len() as u32).to_le_bytes()[..], &compressed].concat())
}

/// The rows of each write. It ends at a write that was cut.
pub fn frames(file: File) -> impl Iterator<Item = Vec<u8>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let mut length = [0; 4];
        file.read_exact_at(&mut length, offset).ok()?;
        let length = u32::from_le_bytes(length) as usize;
        let mut compressed = (1..=MAX_FRAME_BYTES).contains(&length).then(|| vec![0; length])?;
        file.read_exact_at(&mut compressed, offset + 4).ok()?;
        offset += 4 + length as u64;
        let size = zstd::zstd_safe::get_frame_content_size(&compressed).ok()??;
        zstd::bulk::decompress(&compressed, (size as usize).min(MAX_FRAME_BYTES)).ok()
    })
}

pub fn rows_in(mut frame: &[u8]) -> impl Iterator<Item = RequestRow<'_>> {
    std::iter::from_fn(move || {
        let row;
        (row, frame) = postcard::take_from_bytes(frame).ok()?;
        Some(row)
    })
}
