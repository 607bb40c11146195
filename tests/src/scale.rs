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

/// At least `spans` spans. Each copy has ids of its own, and comes after the one before.
pub fn repeat(seed: &Recording, spans: usize) -> Result<Recording> {
    let (text, repeated) = (seed.text()?, Recording::reserve()?);
    let mut file = BufWriter::new(File::create(&repeated.path)?);
    let copies = (1_u64..).flat_map(|copy| text.lines().map(move |line| (copy, line)));
    let mut written = 0;
    for (copy, line) in copies {
        if written >= spans {
            break;
        }
        let mut parts: Vec<_> = line.split('"').map(std::borrow::Cow::from).collect();
        for index in 2..parts.len() {
            parts[index] = match &*parts[index - 2] {
                "traceId" | "spanId" | "parentSpanId" => {
                    let start = u32::from_str_radix(&parts[index][..8], 16)?
                        ^ (copy as u32).wrapping_mul(0x9e37_79b9);
                    format!("{start:08x}{}", &parts[index][8..]).into()
                }
                "startTimeUnixNano" | "endTimeUnixNano" => {
                    (parts[index].parse::<u64>()? + copy * COPY_NANOSECONDS).to_string().into()
                }
                _ => continue,
            };
        }
        written += parts.iter().filter(|part| *part == "traceId").count();
        let mut member = GzEncoder::new(&mut file, Compression::new(3));
        member.write_all((parts.join("\"") + "\n").as_bytes())?;
        member.finish()?;
    }
    file.flush()?;
    Ok(repeated)
}

pub struct Cost {
    pub spans: u64,
    pub time: Duration,
    pub peak_bytes: u64,
}

/// Of `analyze --json`, from its start to its exit.
pub fn measure(recording: &Recording) -> Result<Cost> {
    let (result, start) = (recording.folder.path().join("result"), Instant::now());
    let mut command = agent::command(&[], &format!("analyze --json {recording}"))?;
    let pid = command.stdout(File::create(&result)?).stderr(Stdio::null()).spawn()?.id();
    // SAFETY: all zeroes is a valid `rusage`, and both pointers outlive the call.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    let time = start.elapsed();
    ensure!(status == 0, "analyze ended with status {status}");
    let result: Value = serde_json::from_reader(File::open(result)?)?;
    Ok(Cost {
        spans: result["spans"].as_u64().unwrap_or(0),
        time,
        peak_bytes: usage.ru_maxrss as u64 * 1024,
    })
}
