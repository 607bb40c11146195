//! End-to-end tests against servers other than MinIO. Each fills a small machine, so they are apart
//! from the other tests, and take turns.

mod any_server;
mod hadoop;
mod ozone;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn turn() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}
