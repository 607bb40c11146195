//! A service that MinIO asks whether to allow each signed request. It can be slow, or fail.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{sleep, spawn},
    time::Duration,
};

use anyhow::Result;

#[derive(Default)]
pub struct Faults {
    pub delay_ms: AtomicU64,
    /// It closes each connection without an answer.
    pub is_down: AtomicBool,
}

pub struct AuthPlugin {
    pub port: u16,
    pub faults: Arc<Faults>,
}

impl AuthPlugin {
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let plugin = Self { port: listener.local_addr()?.port(), faults: Arc::default() };
        let faults = plugin.faults.clone();
        spawn(move || {
            for connection in listener.incoming().flatten() {
                let faults = faults.clone();
                spawn(move || answer(connection, &faults));
            }
        });
        Ok(plugin)
    }
}

fn answer(connection: TcpStream, faults: &Faults) -> Result<()> {
    let (mut reader, mut head) = (BufReader::new(&connection), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    reader.read_exact(&mut vec![0; length.map_or(Ok(0), str::parse)?])?;
    sleep(Duration::from_millis(faults.delay_ms.load(Relaxed)));
    if !faults.is_down.load(Relaxed) {
        let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 15\r\n\r\n";
        (&connection).write_all([head, r#"{"result":true}"#].concat().as_bytes())?;
    }
    Ok(())
}
