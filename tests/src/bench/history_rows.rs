//! Compares a history's rows with the log of the clients that made the requests.

use std::{
    path::Path,
    process::Command,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    clients::raw_client::{RawClient, head},
    process::output,
    servers::minio::{BUCKET, Minio},
    tools,
};

const CLIENTS: usize = 8;
const KEYS_PER_CLIENT: usize = 40;

/// Each request's id, with its status and the sizes of its body and of its response's. It is sorted.
/// MinIO makes an id from the clock, so two requests can have the same one.
pub type Log = Vec<(String, [u64; 3])>;

fn send(
    client: &mut RawClient,
    number: usize,
    random: &mut fastrand::Rng,
) -> Result<(String, [u64; 3])> {
    let path = format!("/{BUCKET}/c{number}/{}", random.usize(..KEYS_PER_CLIENT));
    let (line, headers, size) = match random.u8(..20) {
        0..4 => {
            let largest = 1 << random.u8(4..18);
            (format!("PUT {path}"), "", random.usize(..largest))
        }
        4 => (format!("DELETE {path}"), "", 0),
        5 | 6 => (format!("HEAD {path}"), "", 0),
        7 => (format!("GET /{BUCKET}?list-type=2&prefix=c{number}/1"), "", 0),
        8 => (format!("GET /private/{number}"), "", 0),
        9 | 10 => (format!("GET {path}"), "Range: bytes=10-99\r\n", 0),
        _ => (format!("GET {path}"), "", 0),
    };
    client
        .send(&head(&line, &format!("{headers}Content-Length: {size}\r\n")))?
        .send(&"x".repeat(size))?;
    let reply = client.read_head()?;
    let received = if line.starts_with("HEAD") { 0 } else { reply.length };
    client.skip(received)?;
    let id = reply.header("x-amz-request-id").context("the reply has no id")?;
    Ok((id.into(), [reply.status.into(), size as u64, received]))
}

/// Sends a mix that also gets 403, 404 and 416, at about `rate` requests a second.
pub fn mixed_load(minio: &Minio, requests: usize, rate: u32) -> Result<Log> {
    let client = |number: usize| {
        let (mut client, mut random) =
            (RawClient::connect(&minio.address)?, fastrand::Rng::with_seed(number as u64));
        let (start, period) = (Instant::now(), Duration::from_secs(CLIENTS as u64) / rate);
        let paced = |turn: u32| {
            sleep((period * turn).saturating_sub(start.elapsed()));
            send(&mut client, number, &mut random)
        };
        (0..(requests / CLIENTS) as u32).map(paced).collect::<Result<Vec<_>>>()
    };
    let logs = scope(|scope| {
        let clients: Vec<_> =
            (0..CLIENTS).map(|number| scope.spawn(move || client(number))).collect();
        clients
            .into_iter()
            .map(|it| it.join().ok().context("a client has panicked")?)
            .collect::<Result<Vec<_>>>()
    })?;
    let mut log = logs.concat();
    log.sort();
    Ok(log)
}

/// The rows as DuckDB reads them from the Parquet files.
pub fn by_duckdb(history: &Path) -> Result<Vec<Value>> {
    let query = "SELECT request_id, status, request_bytes, response_bytes FROM 'requests/*.parquet' WHERE time < now()";
    let mut duckdb = Command::new(tools::duckdb()?);
    Ok(serde_json::from_str(&output(duckdb.args(["-json", "-c", query]).current_dir(history))?)?)
}

/// Fails unless each request has exactly one row, with its status and its sizes.
pub fn compare(rows: &[Value], log: &Log) -> Result<()> {
    let entry = |row: &Value| {
        let figures = ["status", "request_bytes", "response_bytes"]
            .map(|it| row[it].as_u64().unwrap_or(u64::MAX));
        (row["request_id"].as_str().unwrap_or_default().to_owned(), figures)
    };
    let mut found: Log = rows.iter().map(entry).collect();
    found.sort();
    ensure!(
        found == *log,
        "{} rows for {} requests; the first that differ are {:?}",
        rows.len(),
        log.len(),
        found.iter().zip(log).find(|(row, logged)| row != logged)
    );
    Ok(())
}
