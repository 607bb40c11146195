//! Writes a large history for `cargo xtask bench history`: `fill SEED INTO ROWS RATE`.
//!
//! The rows are drawn to look like those of four common clients. The last hour also gets traces and
//! statistics, which are copies of those in the real history `SEED`, with new times and ids.

use std::{
    error::Error,
    io::{Read, Write},
    time::{Duration, UNIX_EPOCH},
};

use borehole_history::{Class, Detail, History, Kind, Limits, Writer, append_row};
use borehole_model::{
    humanize::moment,
    request_row::RequestRow,
    time::{MINUTE, SECOND, Window},
};
use fastrand::Rng;
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TRACE_ID: &str = r#""traceId":""#;
/// The digits of a time in nanoseconds.
const TIME_DIGITS: usize = 19;

fn hex(random: &mut Rng, digits: usize) -> String {
    (0..digits).map(|_| random.digit(16)).collect()
}

/// About as often in each doubling between these two.
fn spread(random: &mut Rng, least: f64, most: f64) -> u64 {
    (least * (most / least).powf(random.f64())) as u64
}

fn draw_row(random: &mut Rng, end: u64) -> RequestRow<'static> {
    let (tenant, share) = (random.usize(..20), random.u8(..100));
    let (bucket, user_agent, operation, key, size) = match share {
        // Every key is new, and is a SHA-256.
        0..15 => {
            let name = hex(random, 64);
            (
                "backups",
                "MinIO (linux; amd64) minio-go/v7.0.77 restic/0.17.3",
                "s3.PutObject",
                format!("data/{}/{name}", &name[..2]),
                spread(random, 1e6, 2e7),
            )
        }
        // Ranges of 50,000 files with UUIDs in their names.
        15..50 => {
            let mut file = Rng::with_seed(spread(random, 1.0, 5e4));
            let key = format!(
                "events/date=2026-12-{:02}/part-{:05}-{}.parquet",
                file.u8(1..31),
                file.u16(..200),
                hex(&mut file, 32)
            );
            (
                "lake",
                "aws-sdk-cpp/1.11.379 ua/2.0 os/Linux#6.8.0 lang/c++#C++17 pyarrow/18.0",
                "s3.GetObject",
                key,
                spread(random, 8e3, 8e6),
            )
        }
        50..80 => {
            let key =
                format!("users/{}/img_{:04}.jpg", spread(random, 1.0, 1e6), random.u16(..2000));
            let operation = if share < 55 { "s3.PutObject" } else { "s3.GetObject" };
            (
                "photos",
                "aws-cli/2.22.0 md/awscrt#0.22.0 ua/2.0 os/linux#6.8.0 lang/python#3.12.6",
                operation,
                key,
                spread(random, 2e4, 4e6),
            )
        }
        80..95 => (
            "files",
            "rclone/v1.68.2",
            "s3.HeadObject",
            format!("projects/{}/report-{}.pdf", random.u16(..3000), random.u16(..500)),
            0,
        ),
        _ => (
            "files",
            "rclone/v1.68.2",
            "s3.ListObjectsV2",
            format!("projects/{}/", random.u16(..3000)),
            spread(random, 400.0, 2e5),
        ),
    };
    let (status, error) = match random.u16(..1000) {
        0..30 => (404, "NoSuchKey"),
        30..33 => (403, "AccessDenied"),
        _ => (200, ""),
    };
    let duration_ns = spread(random, 3e5, 3e7) + size * 20;
    let (start, is_upload, is_kept) =
        (end - duration_ns, operation == "s3.PutObject", random.u8(..100) == 0);
    RequestRow {
        start_unix_ns: start - start % 1000,
        duration_ns,
        status,
        failed: false,
        request_bytes: if is_upload { size } else { 0 },
        response_bytes: if is_upload { 0 } else { size },
        // As MinIO makes them.
        request_id: format!("{:X}", start + random.u64(..100_000)).into(),
        trace_id: hex(random, if is_kept { 32 } else { 0 }).into(),
        node: "node1".into(),
        operation: operation.into(),
        bucket: format!("{bucket}-{tenant}").into(),
        key: key.into(),
        user: hex(&mut Rng::with_seed(tenant as u64), 20).to_uppercase().into(),
        tenant: format!("tenant-{tenant}").into(),
        client: format!("10.2.{tenant}.{}", random.u8(1..11)).into(),
        user_agent: user_agent.into(),
        error: error.into(),
    }
}

/// The places and the values of the times in a line.
fn times_in(line: &str) -> impl Iterator<Item = (usize, u64)> {
    let numbers =
        line.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| it.len() == TIME_DIGITS);
    numbers.filter_map(|it| Some((it.as_ptr().addr() - line.as_ptr().addr(), it.parse().ok()?)))
}

fn gzip(text: &[u8]) -> Result<Vec<u8>> {
    let mut member = GzEncoder::new(Vec::new(), Compression::new(3));
    member.write_all(text)?;
    Ok(member.finish()?)
}

/// The lines of a real history, each with its last time, in order.
struct Seed {
    header: String,
    lines: Vec<(u64, String)>,
}

impl Seed {
    fn read(dir: &str) -> Result<Self> {
        let mut text = String::new();
        for recording in
            History::open(dir.as_ref())?.recordings(Window::ALL, Detail::AllTraces, 0)?
        {
            MultiGzDecoder::new(&*recording?).read_to_string(&mut text)?;
        }
        let timed =
            text.lines().filter_map(|line| Some((times_in(line).last()?.1, format!("{line}\n"))));
        let mut lines: Vec<_> = timed.collect();
        lines.sort();
        Ok(Self { header: text.split_inclusive('\n').next().unwrap_or_default().into(), lines })
    }

    /// Copies of its lines, one after another from `start`.
    fn copies(&self, start: u64) -> impl Iterator<Item = (u64, String)> {
        let (first, last) = (self.lines[0].0, self.lines[self.lines.len() - 1].0);
        (0..).flat_map(move |copy: u64| {
            let shift = move |time: u64| start + copy * (last - first + SECOND) + time - first;
            self.lines.iter().map(move |(time, line)| {
                let mut moved = line.clone();
                times_in(line).for_each(|(at, time)| {
                    moved.replace_range(at..at + TIME_DIGITS, &shift(time).to_string())
                });
                for (at, _) in line.match_indices(TRACE_ID) {
                    moved.replace_range(
                        at + TRACE_ID.len()..at + TRACE_ID.len() + 4,
                        &format!("{copy:04x}"),
                    );
                }
                (shift(*time), moved)
            })
        })
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, seed, into, rows, rate] = &arguments[..] else {
        return Err("give SEED INTO ROWS RATE".into());
    };
    let (seed, rate): (_, u64) = (Seed::read(seed)?, rate.parse()?);
    let (seconds, now) = (rows.parse::<u64>()? / rate, UNIX_EPOCH.elapsed()?.as_secs());
    let limits = Limits { max_bytes: u64::MAX, max_age: Duration::from_secs(7 * 86_400) };
    let (mut writer, mut random) = (Writer::open(into.as_ref(), limits)?, Rng::with_seed(1));
    writer.set_header(&gzip(seed.header.as_bytes())?)?;
    let mut lines = seed.copies((now - seconds.min(3600)) * SECOND).peekable();
    let window = Window { since: now * SECOND - 22 * MINUTE, until: now * SECOND - 12 * MINUTE };
    let (mut oldest_id, mut traced_id) = (None, None);
    for second in now - seconds..now {
        let (mut classes, time) = ([Vec::new(), Vec::new()], (second + 1) * SECOND);
        let mut kept = None;
        while let Some((_, line)) = lines.next_if(|(written, _)| *written < time) {
            let id = line.split_once(TRACE_ID).map(|(_, rest)| rest[..32].to_owned());
            let kind = if id.is_some() { Kind::Traces(Class::Ordinary) } else { Kind::Stats };
            writer.append(kind, &gzip(line.as_bytes())?, time)?;
            kept = kept.or(id.filter(|_| window.contains(time) && traced_id.is_none()));
        }
        for turn in 0..rate {
            let mut row = draw_row(&mut random, second * SECOND + turn * SECOND / rate);
            oldest_id.get_or_insert_with(|| row.request_id.to_string());
            if let Some(id) = kept.take() {
                (row.trace_id, traced_id) = (id.into(), Some(row.request_id.to_string()));
            }
            append_row(
                &mut classes[usize::from(row.status == 403 || row.duration_ns >= SECOND / 2)],
                &row,
            );
        }
        for (class, rows) in Class::ALL.into_iter().zip(classes) {
            writer.append(Kind::Requests(class), &rows, time)?;
        }
        writer.maintain(time)?;
    }
    writer.close_segments()?;
    let [since, until] = [window.since, window.until].map(moment);
    println!(
        "{}",
        serde_json::json!({ "oldest_id": oldest_id, "traced_id": traced_id, "since": since, "until": until })
    );
    Ok(())
}
