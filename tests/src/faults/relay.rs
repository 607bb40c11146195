//! A TCP proxy that can hold bytes back, as a slow link does.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

/// All the connections that it carries have one delay.
#[derive(Default)]
pub struct Relay(Arc<AtomicU64>);

impl Relay {
    pub fn carry(&self, from: &str, to: String) -> Result<()> {
        let (listener, delay) = (TcpListener::bind(from)?, self.0.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if let Ok(far) = TcpStream::connect(&to) {
                    let (near, far) = (Arc::new(near), Arc::new(far));
                    pass(near.clone(), far.clone(), delay.clone());
                    pass(far, near, delay.clone());
                }
            }
        });
        Ok(())
    }

    /// In each direction.
    pub fn set_delay(&self, milliseconds: u64) {
        self.0.store(milliseconds, Relaxed);
    }
}

fn pass(from: Arc<TcpStream>, to: Arc<TcpStream>, delay: Arc<AtomicU64>) {
    let (hold, held) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = (&*from).read(&mut buffer) {
            let due = Instant::now() + Duration::from_millis(delay.load(Relaxed));
            if hold.send((due, buffer[..length].into())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let _ = held.into_iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            (&*to).write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Write);
    });
}
