//! Attaches and detaches the deep tier on a thread of its own. Either takes milliseconds, most of
//! them in waiting for the kernel, and capture must go on meanwhile.

use std::{
    io,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
};

use super::{fork_guard::ForkGuard, links::Links, waker};
use crate::error::CaptureError;

pub struct Switcher {
    orders: Option<Sender<bool>>,
    outcomes: Receiver<Result<(), CaptureError>>,
    thread: Option<JoinHandle<()>>,
    /// The order that the thread is carrying out.
    pending: Option<bool>,
    /// Nothing after the kernel has refused an order part of the way.
    is_attached: Option<bool>,
}

fn switch(links: &Mutex<Links>, guard: &ForkGuard, attaches: bool) -> Result<(), CaptureError> {
    // Once the deep tier is off, it stays off. So it is detached only once beside a hung process.
    if attaches { guard.check_repeated() } else { guard.check() }?;
    let mut links = links.lock().unwrap_or_else(PoisonError::into_inner);
    let (outcome, removals) = (links.set_deep_tier(attaches), links.take_removals());
    drop(links);
    // A probe that is attached again before it has gone would fire twice.
    removals.into_iter().for_each(|removal| _ = removal.join());
    outcome
}

impl Switcher {
    /// The deep tier is attached at first.
    pub(super) fn start(links: Arc<Mutex<Links>>, guard: Arc<ForkGuard>) -> io::Result<Self> {
        let ((orders, ordered), (done, outcomes)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("deep-tier".into()).spawn(move || {
            for attaches in ordered {
                let _ = done.send(switch(&links, &guard, attaches));
                waker::wake();
            }
        })?;
        Ok(Self {
            orders: Some(orders),
            outcomes,
            thread: Some(thread),
            pending: None,
            is_attached: Some(true),
        })
    }

    /// Whether all of the deep tier is attached, and none of it is on its way out.
    pub fn is_attached(&self) -> bool {
        self.is_attached == Some(true) && self.pending.is_none()
    }

    /// Begins to attach or to detach, and returns whether it did. It does not if that is done
    /// already, or if the last order is still being carried out.
    pub fn order(&mut self, attaches: bool) -> bool {
        let is_needed = self.pending.is_none() && self.is_attached != Some(attaches);
        if is_needed {
            self.pending = Some(attaches);
            self.orders.iter().for_each(|orders| _ = orders.send(attaches));
        }
        is_needed
    }

    /// Takes the outcome of the last order, once there is one.
    pub fn poll(&mut self) -> Option<Result<(), CaptureError>> {
        let ordered = self.pending?;
        let outcome = self.outcomes.try_recv().ok()?;
        self.pending = None;
        match outcome {
            Ok(()) => self.is_attached = Some(ordered),
            Err(CaptureError::WouldBlockForks) => {}
            Err(_) => self.is_attached = None,
        }
        Some(outcome)
    }
}

impl Drop for Switcher {
    /// The links go when the thread has let go of them.
    fn drop(&mut self) {
        self.orders = None;
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}
