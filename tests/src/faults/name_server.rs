//! A name server that can be made slow, for a thread that has a network of its own.

use std::{
    fs,
    net::UdpSocket,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{sleep, spawn},
    time::Duration,
};

use anyhow::Result;
use tempfile::NamedTempFile;

pub const ADDRESS: &str = "127.0.0.53";
const HEADER: usize = 12;
/// Of the question's name, for a minute: 127.0.0.1.
const RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, 1];

#[derive(Default)]
pub struct State {
    pub delay: Duration,
    /// The name in each query so far.
    pub asked: Vec<String>,
}

/// Names that start with `missing` do not exist, and those with `silent` get no answer.
pub struct NameServer {
    state: Arc<Mutex<State>>,
    settings: NamedTempFile,
}

impl NameServer {
    pub fn start() -> Result<Self> {
        let (socket, settings) = (Arc::new(UdpSocket::bind((ADDRESS, 53))?), NamedTempFile::new()?);
        fs::write(&settings, format!("nameserver {ADDRESS}\noptions timeout:2 attempts:1\n"))?;
        let server = Self { state: Arc::default(), settings };
        let (state, mut query) = (server.state.clone(), [0; 512]);
        spawn(move || {
            while let Ok((_, asker)) = socket.recv_from(&mut query) {
                let (name, reply) = answer(&query);
                let (socket, mut state) =
                    (socket.clone(), state.lock().unwrap_or_else(PoisonError::into_inner));
                let delay = Some(state.delay).filter(|_| !name.starts_with("silent"));
                state.asked.push(name);
                spawn(move || delay.map(sleep).map(|()| socket.send_to(&reply, asker)));
            }
        });
        Ok(server)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a command that knows no other name server.
    pub fn wrapper(&self) -> Vec<String> {
        let script = r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#;
        let settings = self.settings.path().to_string_lossy();
        ["unshare", "--mount", "sh", "-c", script, &settings].map(String::from).into()
    }
}

fn answer(query: &[u8]) -> (String, Vec<u8>) {
    let (mut labels, mut at) = (Vec::new(), HEADER);
    while let length @ 1.. = usize::from(query[at]) {
        labels.push(String::from_utf8_lossy(&query[at + 1..][..length]));
        at += 1 + length;
    }
    let is_missing = labels.first().is_some_and(|label| label.starts_with("missing"));
    let has_record = !is_missing && query[at + 2] == 1;
    let header = [0x81, 0x80 + 3 * u8::from(is_missing), 0, 1, 0, has_record.into(), 0, 0, 0, 0];
    let record = if has_record { &RECORD[..] } else { &[] };
    (labels.join("."), [&query[..2], &header, &query[HEADER..at + 5], record].concat())
}
