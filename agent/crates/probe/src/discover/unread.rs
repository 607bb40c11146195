//! Finds, in `/proc`, the connections whose bytes a server has not read. No probe fires for those,
//! since the server does nothing with them.
//!
//! It has its own thread, because the kernel walks all the host's sockets to list a namespace's.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use borehole_model::{
    event::{Pid, UnreadSocket},
    time::KernelTime,
};
use procfs_core::net::{TcpNetEntry, TcpState};
use rustix::time::{ClockId, clock_gettime};

use super::procfs::Process;
use crate::clock::Clock;

const MIN_PERIOD: Duration = Duration::from_millis(250);
/// The thread sleeps at least this many times as long as its last scan used the CPU.
const SLEEP_RATIO: u32 = 100;
const MAX_SOCKETS: usize = 4096;

#[derive(Default)]
struct Shared {
    pids: Vec<Pid>,
    period: Duration,
    found: Option<Vec<UnreadSocket>>,
}

/// Its thread ends when it is dropped.
pub struct UnreadScanner(Arc<Mutex<Shared>>);

impl UnreadScanner {
    pub fn start() -> Self {
        let scanner = Self(Arc::default());
        let shared = Arc::downgrade(&scanner.0);
        std::thread::spawn(move || {
            let (clock, mut found) = (Clock::default(), Vec::new());
            let cpu_time =
                || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
            while let Some(shared) = shared.upgrade() {
                let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
                let (pids, before) = (lock().pids.clone(), cpu_time());
                found = scan(&pids, &found, clock.now().kernel);
                lock().found =
                    Some(found.iter().copied().filter(|it| it.seen > it.since).collect());
                let period = lock().period.max(MIN_PERIOD);
                std::thread::sleep(period.max((cpu_time() - before) * SLEEP_RATIO));
            }
        });
        scanner
    }

    /// Sets the processes to scan, and how often. If a scan has ended since the last call, returns
    /// the sockets that stayed unread between two scans.
    pub fn exchange(&self, pids: Vec<Pid>, period: Duration) -> Option<Vec<UnreadSocket>> {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (shared.pids, shared.period) = (pids, period);
        shared.found.take()
    }
}

fn scan(pids: &[Pid], before: &[UnreadSocket], now: KernelTime) -> Vec<UnreadSocket> {
    let before: HashMap<_, _> = before.iter().map(|it| ((it.client, it.server), it)).collect();
    let (mut tables, mut found) = (HashMap::new(), HashMap::new());
    for process in pids.iter().map(|pid| Process(*pid)) {
        let table: &Vec<_> = tables.entry(process.network_namespace()).or_insert_with(|| {
            let sockets = process.tcp_tables().flatten();
            let wanted = sockets.filter(|it| it.state == TcpState::Listen || has_bytes(it));
            wanted.take(4 * MAX_SOCKETS).collect()
        });
        for socket in unread_of(process, table) {
            let (client, server) =
                (canonical(socket.remote_address), canonical(socket.local_address));
            let same = before.get(&(client, server)).filter(|it| it.bytes <= socket.rx_queue);
            // A client that has given up still shows a stall. But a server may also leave the last
            // bytes of an ended connection unread for good, so those must have been seen before.
            let is_live = socket.state == TcpState::Established || socket.inode == 0;
            if (is_live || same.is_some()) && found.len() < MAX_SOCKETS {
                found.entry((client, server)).or_insert(UnreadSocket {
                    pid: process.0,
                    connection: socket.inode as u32,
                    client,
                    server,
                    bytes: socket.rx_queue,
                    since: same.map_or(now, |it| it.since),
                    seen: now,
                });
            }
        }
    }
    found.into_values().collect()
}

fn has_bytes(socket: &TcpNetEntry) -> bool {
    match socket.state {
        TcpState::Established => socket.rx_queue > 0,
        // The client's FIN counts as one byte.
        TcpState::CloseWait => socket.rx_queue > 1,
        _ => false,
    }
}

/// The connections to the ports that a process listens on, which hold bytes for it.
fn unread_of(process: Process, table: &[TcpNetEntry]) -> Vec<&TcpNetEntry> {
    let listeners: Vec<_> = table.iter().filter(|it| it.state == TcpState::Listen).collect();
    let is_listener_of = |listener: &TcpNetEntry, socket: &TcpNetEntry| {
        let (own, bound) = (socket.local_address, listener.local_address);
        own == bound || own.port() == bound.port() && bound.ip().is_unspecified()
    };
    let mut unread: Vec<_> = table.iter().filter(|it| has_bytes(it)).collect();
    unread.retain(|socket| listeners.iter().any(|listener| is_listener_of(listener, socket)));
    if !unread.is_empty() {
        let own: HashSet<_> = process.socket_inodes().collect();
        unread.retain(|socket| {
            (socket.inode == 0 || own.contains(&socket.inode))
                && listeners.iter().any(|it| is_listener_of(it, socket) && own.contains(&it.inode))
        });
    }
    unread
}

/// An IPv4 client of an IPv6 socket is written as IPv4, as in other spans.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::{TcpListener, TcpStream},
    };

    use super::*;

    #[test]
    fn a_request_is_found_from_the_accept_queue_until_it_is_read() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let [mut client, _silent] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
        client.write_all(b"GET /").unwrap();
        let own = |pid: Pid, before: &[UnreadSocket], time| {
            let mut found = scan(&[pid], before, KernelTime(time));
            found.retain(|it| [it.client, it.server].contains(&address));
            found
        };
        let pid = std::process::id();
        let queued = own(pid, &[], 1);
        let [UnreadSocket { connection: 0, bytes: 5, .. }] = queued[..] else { panic!() };
        assert!(own(std::os::unix::process::parent_id(), &[], 1).is_empty(), "not its port");

        let mut accepted = listener.accept().unwrap().0;
        accepted.write_all(b"a reply that the client does not read").unwrap();
        let [unread] = own(pid, &queued, 2)[..] else { panic!() };
        assert_eq!((unread.client, unread.since.0), (client.local_addr().unwrap(), 1));

        accepted.read_exact(&mut [0; 2]).unwrap();
        assert_eq!(own(pid, &[unread], 3)[0].since.0, 3, "the server is reading");
        accepted.read_exact(&mut [0; 3]).unwrap();
        assert!(own(pid, &[unread], 4).is_empty());
    }
}
