//! The tokio runtime that each networked part of the agent starts for itself.

use tokio::runtime::{Builder, Runtime};

/// Its one worker keeps connections alive while the thread that owns it waits for other things.
pub fn runtime() -> std::io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(1).max_blocking_threads(8).enable_all().build()
}
