//! Repeats an attempt as the OTLP specification lays down: with exponential backoff and jitter,
//! and never sooner than the collector asked.

use std::time::Duration;

use tokio::time::Instant;

use super::transport::{Outcome, SendError};

const FIRST_WAIT: Duration = Duration::from_millis(250);
const MAX_WAIT: Duration = Duration::from_secs(5);
pub const RETRY_TIMEOUT: Duration = Duration::from_secs(300);

/// Never ends.
fn backoffs() -> impl Iterator<Item = Duration> {
    let doubling = std::iter::successors(Some(FIRST_WAIT), |wait| Some((*wait * 2).min(MAX_WAIT)));
    doubling.map(|wait| wait.mul_f64(0.5 + fastrand::f64()))
}

/// `pause` waits between attempts. It may return early, and returns false to give up.
pub async fn persist<A: Future<Output = Outcome>, P: Future<Output = bool>>(
    timeout: Duration,
    mut attempt: impl FnMut() -> A,
    mut pause: impl FnMut(SendError, Duration) -> P,
) -> Outcome {
    let (start, mut backoffs) = (Instant::now(), backoffs());
    loop {
        let error = match attempt().await {
            Err(error) if error.retryable => error,
            settled => return settled,
        };
        let wait = backoffs.next().max(error.wait).unwrap_or_default();
        if wait > timeout.saturating_sub(start.elapsed()) || !pause(error.clone(), wait).await {
            return Err(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each attempt is made, on a simulated clock, if all fail alike.
    async fn attempts(retryable: bool, wait: Option<u64>) -> Vec<Duration> {
        let (start, mut times) = (Instant::now(), Vec::new());
        let outcome = persist(
            RETRY_TIMEOUT,
            || {
                times.push(start.elapsed());
                std::future::ready(Err(SendError {
                    cause: String::new(),
                    retryable,
                    answered: true,
                    is_untrusted: false,
                    wait: wait.map(Duration::from_secs),
                }))
            },
            |_, wait| async move {
                tokio::time::sleep(wait).await;
                true
            },
        );
        assert!(outcome.await.is_err());
        times
    }

    #[tokio::test(start_paused = true)]
    async fn waits_grow_follow_advice_and_end() {
        assert_eq!(attempts(false, None).await.len(), 1);
        assert_eq!(attempts(true, Some(120)).await, [0, 120, 240].map(Duration::from_secs));
        assert_eq!(attempts(true, Some(u64::MAX)).await.len(), 1);
        let times = attempts(true, None).await;
        assert!(times[1] < FIRST_WAIT * 2 && times[9] - times[8] >= MAX_WAIT / 2);
        assert!(times[times.len() - 1] > RETRY_TIMEOUT - MAX_WAIT * 2);
    }
}
