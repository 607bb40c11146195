//! Runs discovery on its own thread.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::Duration,
};

use crate::{
    capture::event::Pid,
    discover::{Discovery, Found},
};

const SCAN_PERIOD: Duration = Duration::from_millis(200);

pub enum News {
    Found(Found),
    /// The first scan is over.
    Scanned,
    /// Nothing more can be found.
    Exhausted,
}

pub struct Scanner {
    pub news: Receiver<News>,
    departures: Sender<Pid>,
}

impl Scanner {
    pub fn start(mut discovery: Discovery) -> Self {
        let (tell, news) = mpsc::sync_channel(64);
        let (departures, departed) = mpsc::channel();
        std::thread::spawn(move || {
            let mut first = Some(News::Scanned);
            loop {
                let found = discovery.scan().into_iter().map(News::Found);
                let exhausted = discovery.is_exhausted().then_some(News::Exhausted);
                if found.chain(first.take()).chain(exhausted).any(|news| tell.send(news).is_err()) {
                    return;
                }
                match departed.recv_timeout(SCAN_PERIOD) {
                    Ok(pid) => discovery.forget(pid),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        Self { news, departures }
    }

    pub fn forget(&self, pid: Pid) {
        let _ = self.departures.send(pid);
    }
}
