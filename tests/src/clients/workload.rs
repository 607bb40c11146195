//! Clients that send one kind of request at a steady pace, and that log what each one got.

use std::{
    io::Write,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{JoinHandle, sleep, spawn},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use hmac::{Hmac, Mac};
use rustix::net::{self, AddressFamily, SocketType};
use sha2::{Digest, Sha256};

use super::raw_client::{RawClient, head};
use crate::servers::minio::{BUCKET, PASSWORD, USER};

static BODY: [u8; 64 << 10] = [b'x'; 64 << 10];
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Signer {
    pub user: &'static str,
    pub secret: &'static str,
    /// How far its clock is behind.
    pub clock_lag: Duration,
}

impl Signer {
    pub const ROOT: Self = Self { user: USER, secret: PASSWORD, clock_lag: Duration::ZERO };

    /// The headers of AWS Signature Version 4. The query must be in canonical form.
    fn headers(&self, method: &str, target: &str) -> String {
        let time = humantime::format_rfc3339_seconds(SystemTime::now() - self.clock_lag);
        let time = time.to_string().replace(['-', ':'], "");
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let (names, payload) = ("host;x-amz-content-sha256;x-amz-date", "UNSIGNED-PAYLOAD");
        let signed = format!("host:localhost\nx-amz-content-sha256:{payload}\nx-amz-date:{time}\n");
        let request = Sha256::digest([method, path, query, &signed, names, payload].join("\n"));
        let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{request:x}");
        let sign = |key: &[u8], part: &str| {
            let mac = Hmac::<Sha256>::new_from_slice(key).expect("any key fits");
            mac.chain_update(part).finalize().into_bytes()
        };
        let secret = format!("AWS4{}", self.secret).into_bytes();
        let key = scope.split('/').fold(secret, |key, part| sign(&key, part).to_vec());
        format!(
            "x-amz-content-sha256: {payload}\r\nx-amz-date: {time}\r\nAuthorization: AWS4-HMAC-SHA256 \
             Credential={}/{scope}, SignedHeaders={names}, Signature={:x}\r\n",
            self.user,
            sign(&key, &text)
        )
    }
}

#[derive(Clone)]
pub struct Workload {
    pub method: &'static str,
    /// The path and the query. `#` stands for a number below `keys`.
    pub target: String,
    pub keys: usize,
    /// The size of each upload, or of each object that is stored for downloads.
    pub bytes: usize,
    pub clients: usize,
    /// The mean time from one of a client's requests to its next. Zero is as fast as it can.
    pub period: Duration,
    /// How long it waits after each 64 KiB of a body.
    pub trickle: Duration,
    /// The last byte of the loopback address that it comes from.
    pub source: u8,
    pub user_agent: &'static str,
    pub signer: Option<Signer>,
}

pub struct Logged {
    pub start: Instant,
    pub took: Duration,
    /// It is 0 if the connection broke.
    pub status: u16,
}

impl Workload {
    pub fn new(method: &'static str, prefix: &str, bytes: usize) -> Self {
        Self {
            method,
            target: format!("/{BUCKET}/{prefix}#"),
            keys: if method == "PUT" { 500 } else { 20 },
            bytes,
            clients: 1,
            period: Duration::ZERO,
            trickle: Duration::ZERO,
            source: 1,
            user_agent: "shop/1.4",
            signer: Some(Signer::ROOT),
        }
    }

    /// With this many clients, which send this many requests a second in all. 0 sets no pace.
    pub fn at(self, clients: usize, rate: u64) -> Self {
        let period = Duration::from_secs(clients as u64).checked_div(rate as u32);
        Self { clients, period: period.unwrap_or_default(), ..self }
    }

    /// From another address and program.
    pub fn from(self, source: u8, user_agent: &'static str) -> Self {
        Self { source, user_agent, ..self }
    }

    /// Uploads each of its keys once.
    pub fn store(&self, server: &str) -> Result<()> {
        let upload = Self { method: "PUT", trickle: Duration::ZERO, ..self.clone() };
        let mut client = upload.connect(server)?;
        (0..self.keys).try_for_each(|key| {
            let status = upload.send(&mut client, key, &AtomicBool::new(false))?;
            anyhow::ensure!(status == 200, "storing {} got {status}", self.target);
            Ok(())
        })
    }

    fn connect(&self, server: &str) -> Result<RawClient> {
        let server: SocketAddr = server.parse()?;
        let socket = net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            net::SocketFlags::CLOEXEC,
            None,
        )?;
        if server.ip().is_loopback() {
            net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, self.source), 0))?;
        }
        net::sockopt::set_socket_timeout(
            &socket,
            net::sockopt::Timeout::Send,
            Some(Duration::from_secs(60)),
        )?;
        net::connect(&socket, &server)?;
        RawClient::on(socket.into())
    }

    /// A slow client hurries once `is_over` is set.
    fn send(&self, client: &mut RawClient, key: usize, is_over: &AtomicBool) -> Result<u16> {
        let target = self.target.replace('#', &key.to_string());
        let mut headers = format!("User-Agent: {}\r\n", self.user_agent);
        headers.extend(self.signer.as_ref().map(|signer| signer.headers(self.method, &target)));
        let length = if self.method == "PUT" { self.bytes } else { 0 };
        headers += &format!("Content-Length: {length}\r\n");
        client.send(&head(&format!("{} {target}", self.method), &headers))?;
        let dawdle = || sleep(if is_over.load(Relaxed) { Duration::ZERO } else { self.trickle });
        let pieces = |length: usize| {
            (0..length).step_by(BODY.len()).map(move |at| BODY.len().min(length - at))
        };
        // A server that refuses an upload may close before it has all of it.
        let sent = pieces(length).try_for_each(|piece| {
            dawdle();
            client.0.get_mut().write_all(&BODY[..piece])
        });
        let reply = client.read_head()?;
        let length = if self.method == "HEAD" { 0 } else { reply.length as usize };
        pieces(length).try_for_each(|piece| client.skip(piece as u64).map(|()| dawdle()))?;
        if sent.is_err() || reply.header("connection") == Some("close") {
            *client = self.connect(&client.0.get_ref().peer_addr()?.to_string())?;
        }
        Ok(reply.status)
    }

    /// The clients take the servers in turn.
    pub fn start(&self, servers: &[String], random: &mut fastrand::Rng) -> Clients {
        let is_over = Arc::<AtomicBool>::default();
        let start = |server: &String| {
            let (work, server, is_over) = (self.clone(), server.clone(), is_over.clone());
            let mut random = random.fork();
            spawn(move || work.run(&server, &mut random, &is_over))
        };
        let threads = servers.iter().cycle().take(self.clients).map(start).collect();
        Clients { is_over, threads }
    }

    fn run(&self, server: &str, random: &mut fastrand::Rng, is_over: &AtomicBool) -> Vec<Logged> {
        let (mut log, mut client) = (Vec::new(), None);
        while !is_over.load(Relaxed) {
            let (start, key) = (Instant::now(), random.usize(..self.keys));
            let open = client.take().map_or_else(|| self.connect(server), Ok);
            let sent = open.and_then(|mut open| Ok((self.send(&mut open, key, is_over)?, open)));
            let status = sent.map_or(0, |(status, open)| (status, client = Some(open)).0);
            log.push(Logged { start, took: start.elapsed(), status });
            let least = if status == 0 { RECONNECT_PAUSE } else { Duration::ZERO };
            let period = self.period.mul_f64(0.5 + random.f64());
            sleep(period.saturating_sub(start.elapsed()).max(least));
        }
        log
    }
}

/// They stop when this is dropped.
pub struct Clients {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Vec<Logged>>>,
}

impl Clients {
    /// Waits for the requests in flight, and returns the log.
    pub fn stop(mut self) -> Result<Vec<Logged>> {
        self.is_over.store(true, Relaxed);
        let logs = self.threads.drain(..).map(|it| it.join().ok().context("a client has panicked"));
        Ok(logs.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}
