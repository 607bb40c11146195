//! Measures `analyze` on recordings of any size, made by repeating a real one.

use std::{
    fs::File,
    io::{BufWriter, Write},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;

use crate::{agent, recording::Recording};

/// Longer than any recording that is repeated.
const COPY_NANOSECONDS: u64 = 300_000_000_000;

/// A line is text that each copy keeps, between values that it changes.
enum Piece<'a> {
    Text(&'a str),
    /// The first eight digits.
    Id(u32),
    Time(u64),
}

fn pieces(line: &str) -> Result<Vec<Piece<'_>>> {
    let (mut pieces, mut from) = (Vec::new(), 0);
    for (at, between) in line.match_indices("\":\"") {
        let (name, start) = (&line[..at], at + between.len());
        let (piece, length) = match () {
            _ if name.ends_with("Id") => {
                (Piece::Id(u32::from_str_radix(&line[start..][..8], 16)?), 8)
            }
            _ if name.ends_with("UnixNano") => (Piece::Time(line[start..][..19].parse()?), 19),
            _ => continue,
        };
        pieces.extend([Piece::Text(&line[from..start]), piece]);
        from = start + length;
    }
    pieces.extend([Piece::Text(&line[from..]), Piece::Text("\n")]);
    Ok(pieces)
}

/// At least `spans` spans. Each copy has ids of its own, and comes after the one before.
pub fn repeat(seed: &Recording, spans: usize) -> Result<Recording> {
    let (text, repeated) = (seed.text()?, Recording::reserve()?);
    let mut file = BufWriter::new(File::create(&repeated.path)?);
    let lines: Vec<_> = text.lines().map(pieces).collect::<Result<_>>()?;
    let mut written = 0;
    for (copy, pieces) in (1_u64..).flat_map(|copy| lines.iter().map(move |line| (copy, line))) {
        if written >= spans {
            break;
        }
        let mut line = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => line.write_all(text.as_bytes())?,
                Piece::Id(start) => {
                    write!(line, "{:08x}", start ^ (copy as u32).wrapping_mul(0x9e37_79b9))?
                }
                Piece::Time(time) => write!(line, "{}", time + copy * COPY_NANOSECONDS)?,
            }
        }
        written += pieces.iter().filter(|piece| matches!(piece, Piece::Time(_))).count() / 2;
        let mut member = GzEncoder::new(&mut file, Compression::new(3));
        member.write_all(&line)?;
        member.finish()?;
    }
    file.flush()?;
    Ok(repeated)
}

pub struct Cost {
    /// The JSON that it has printed.
    pub result: Value,
    pub time: Duration,
    pub peak_bytes: u64,
}

/// Of a command that prints JSON, from its start to its exit.
pub fn measure(arguments: &str) -> Result<Cost> {
    // A child starts with its parent's memory as its peak, so GNU time is the parent.
    let (result, peak) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    let timer =
        ["time".into(), "--format=%M".into(), format!("--output={}", peak.path().display())];
    let (mut command, start) = (agent::command(&timer, arguments)?, Instant::now());
    let status = command.stdout(File::create(&result)?).stderr(Stdio::null()).status()?;
    let time = start.elapsed();
    ensure!(status.success(), "`borehole {arguments}` ended with {status}");
    Ok(Cost {
        result: serde_json::from_slice(&std::fs::read(result)?)?,
        time,
        peak_bytes: std::fs::read_to_string(peak)?.trim().parse::<u64>()? * 1024,
    })
}
