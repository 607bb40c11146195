//! Ends the capture thread's sleep when another thread has something for it, so that an idle
//! agent can sleep for long.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::LazyLock,
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// Without one, each sleep simply runs its course.
static BELL: LazyLock<Option<OwnedFd>> =
    LazyLock::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok());

pub fn wake() {
    BELL.iter().for_each(|waker| _ = rustix::io::write(waker, &1_u64.to_ne_bytes()));
}

/// Sleeps until the waker is woken, a signal comes or `other` is readable, or for `longest`.
pub fn sleep(longest: Duration, other: Option<BorrowedFd>) {
    let all = BELL.iter().map(AsFd::as_fd).chain(other);
    let mut all: Vec<_> = all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
    let _ = poll(&mut all, Some(&Timespec::try_from(longest).unwrap_or_default()));
    if let Some(waker) = BELL.as_ref().filter(|_| !all[0].revents().is_empty()) {
        let _ = rustix::io::read(waker, &mut [0; 8]);
    }
}
