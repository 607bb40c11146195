//! Runs discovery on its own thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::Instant,
};

use borehole_model::event::Pid;
use borehole_probe::{
    capture::waker,
    discover::{Discovery, Found, SCAN_PERIOD},
};

pub enum DiscoveryEvent {
    Found(Found),
    /// Its pod is no longer chosen.
    Dropped(Pid),
    /// The first scan is over.
    Scanned,
    /// Nothing more can be found.
    Exhausted,
}

enum Hint {
    Departed(Pid),
    /// These have started a program.
    Started(Vec<Pid>),
}

pub struct Scanner {
    pub discovery_events: Receiver<DiscoveryEvent>,
    hints: Sender<Hint>,
    /// Keeps the queue of hints short while a dead mount holds the thread up.
    is_hinted: Arc<AtomicBool>,
}

impl Scanner {
    pub fn start(mut discovery: Discovery) -> Self {
        let (tell, discovery_events) = mpsc::sync_channel(64);
        let (hints, hinted) = mpsc::channel();
        let is_hinted = Arc::<AtomicBool>::default();
        let has_hint = is_hinted.clone();
        std::thread::spawn(move || {
            let (mut first, mut next_scan) = (Some(DiscoveryEvent::Scanned), Instant::now());
            loop {
                let hint = hinted.recv_timeout(next_scan.saturating_duration_since(Instant::now()));
                has_hint.fetch_and(!matches!(hint, Ok(Hint::Started(_))), Relaxed);
                let soon = Instant::now() + SCAN_PERIOD;
                let found = match hint {
                    Ok(Hint::Departed(pid)) => {
                        discovery.forget(pid);
                        next_scan = next_scan.min(soon);
                        continue;
                    }
                    Ok(Hint::Started(pids)) if Instant::now() < next_scan => {
                        next_scan = next_scan.min(soon);
                        discovery.scan_among(&pids.into_iter().collect())
                    }
                    Ok(_) | Err(RecvTimeoutError::Timeout) => {
                        let found = discovery.scan();
                        next_scan = Instant::now() + discovery.pause();
                        found
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                // Only this thread can hand back all that the reading of a program has freed.
                if !found.is_empty() {
                    mimalloc::collect(true);
                }
                let exhausted = discovery.is_exhausted().then_some(DiscoveryEvent::Exhausted);
                if found
                    .into_iter()
                    .map(DiscoveryEvent::Found)
                    .chain(discovery.dropped().into_iter().map(DiscoveryEvent::Dropped))
                    .chain(first.take())
                    .chain(exhausted)
                    .any(|discovery_events| {
                        tell.send(discovery_events).map(|()| waker::wake()).is_err()
                    })
                {
                    return;
                }
            }
        });
        Self { discovery_events, hints, is_hinted }
    }

    pub fn forget(&self, pid: Pid) {
        let _ = self.hints.send(Hint::Departed(pid));
    }

    /// Has these processes looked at now. If the thread is busy, its timer finds them.
    pub fn look_at(&self, pids: Vec<Pid>) {
        if !pids.is_empty() && !self.is_hinted.swap(true, Relaxed) {
            let _ = self.hints.send(Hint::Started(pids));
        }
    }
}
