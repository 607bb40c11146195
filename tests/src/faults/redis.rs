//! A MinIO whose uploads wait for a Redis that takes their events, and for that Redis's address.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::{sleep, spawn},
    time::Duration,
};

use anyhow::Result;

use super::name_server::NameServer;
use crate::{
    process::isolate_network,
    servers::minio::{Minio, Options},
};

/// In milliseconds.
pub static PUSH_DELAY: AtomicU64 = AtomicU64::new(0);

/// As much of Redis as MinIO's notifications need. It hangs up after each, so that MinIO has to
/// look it up again.
fn serve_list(mut stream: &TcpStream) -> Result<()> {
    for line in BufReader::new(stream).lines() {
        match &*line? {
            "TYPE" => stream.write_all(b"+none\r\n")?,
            "PING" => stream.write_all(b"+PONG\r\n")?,
            "CLIENT" => stream.write_all(b"+OK\r\n")?,
            event if event.contains("EventTime") => {
                sleep(Duration::from_millis(PUSH_DELAY.load(Relaxed)));
                return Ok(stream.write_all(b":1\r\n")?);
            }
            _ => {}
        }
    }
    Ok(())
}

/// Uploads whose keys start with `told` wait for a Redis, whose name MinIO has to look up.
pub fn with_redis() -> Result<(NameServer, Minio)> {
    isolate_network()?;
    let (names, database) = (NameServer::start()?, TcpListener::bind("127.0.0.1:6379")?);
    spawn(move || database.incoming().flatten().for_each(|it| _ = spawn(move || serve_list(&it))));
    let environment = [
        ("MINIO_API_SYNC_EVENTS", "on"),
        ("MINIO_NOTIFY_REDIS_ENABLE_EVENTS", "on"),
        ("MINIO_NOTIFY_REDIS_ADDRESS_EVENTS", "events.test:6379"),
        ("MINIO_NOTIFY_REDIS_KEY_EVENTS", "events"),
        ("MINIO_NOTIFY_REDIS_FORMAT_EVENTS", "access"),
    ];
    let minio = Minio::start_with(&Options {
        environment: environment.map(|(name, value)| (name, value.into())).into(),
        wrapper: names.wrapper(),
        in_memory: true,
        ..Options::default()
    })?;
    minio.mc("event add local/photos arn:minio:sqs::EVENTS:redis --event put --prefix told")?;
    Ok((names, minio))
}
