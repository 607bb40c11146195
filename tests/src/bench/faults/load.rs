//! Clients that check every answer. Each request carries its number as its user agent.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::TcpStream,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{scope, sleep},
    time::Duration,
};

use anyhow::{Result, ensure};

const CLIENTS: usize = 4;
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Load {
    pub address: String,
    sent: AtomicU64,
    answered: Mutex<BTreeSet<u64>>,
    /// While it is set, a request that fails ends its client and is no error.
    pub expects_failures: AtomicBool,
}

impl Load {
    pub fn against(address: &str) -> Self {
        Self { address: address.into(), ..Self::default() }
    }

    /// The number of the next request.
    pub fn mark(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub fn answered(&self) -> BTreeSet<u64> {
        self.answered.lock().expect("no client panics").clone()
    }

    /// Gives `request` its number, and logs that if it succeeds.
    pub fn numbered<T>(&self, request: impl FnOnce(u64) -> Result<T>) -> Result<T> {
        let number = self.sent.fetch_add(1, Relaxed);
        let outcome = request(number)?;
        self.answered.lock().expect("no client panics").insert(number);
        Ok(outcome)
    }

    /// A new connection, over which a head has been sent.
    pub fn open(&self, line: &str, headers: &str, number: u64) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        let head =
            format!("{line} HTTP/1.1\r\nHost: localhost\r\nUser-Agent: {number}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes())?;
        Ok(stream)
    }

    /// Runs `fault` with a second of load on either side.
    pub fn during<T>(&self, fault: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_over = &AtomicBool::new(false);
        scope(|scope| {
            let clients: Vec<_> =
                (0..CLIENTS).map(|key| scope.spawn(move || self.client(key, is_over))).collect();
            sleep(Duration::from_secs(1));
            let outcome = fault();
            sleep(Duration::from_secs(1));
            is_over.store(true, Relaxed);
            for client in clients {
                client.join().expect("no client panics").or_else(|error| {
                    if self.expects_failures.load(Relaxed) { Ok(()) } else { Err(error) }
                })?;
            }
            outcome
        })
    }

    /// Writes an object, reads it three times, and so on.
    fn client(&self, key: usize, is_over: &AtomicBool) -> Result<()> {
        let (agent, url) = (ureq::agent(), format!("http://{}/photos/{key}", self.address));
        while !is_over.load(Relaxed) {
            let body = format!("{:8}", self.mark()).repeat(512);
            self.numbered(|number| {
                Ok(agent.put(&url).header("user-agent", number).send(&body)?)
            })?;
            for _ in 0..3 {
                sleep(PAUSE);
                self.numbered(|number| {
                    let mut reply = agent.get(&url).header("user-agent", number).call()?;
                    ensure!(reply.body_mut().read_to_string()? == body, "a download was altered");
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}

/// Reads a response's head, which must be a 200, and not a byte more.
pub fn expect_success(stream: &mut TcpStream) -> Result<()> {
    let (mut head, mut buffer) = (Vec::new(), [0; 1024]);
    while !head.ends_with(b"\r\n\r\n") {
        let seen = stream.peek(&mut buffer)?;
        ensure!(seen > 0, "the connection closed");
        let line =
            buffer[..seen].windows(4).position(|it| it == b"\r\n\r\n").map_or(1, |at| at + 4);
        stream.read_exact(&mut buffer[..line])?;
        head.extend(&buffer[..line]);
    }
    ensure!(head.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&head));
    Ok(())
}
