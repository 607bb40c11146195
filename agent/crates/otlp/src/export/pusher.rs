//! Sends a target's metrics. Each request holds all that those before it did, so only the latest
//! waits, and none is sent twice.

use std::{
    io,
    sync::{Arc, mpsc},
    time::Instant,
};

use borehole_model::{
    loss::{Loss, Losses},
    text::bounded,
};
use bytes::Bytes;
use tokio::sync::watch;

use super::{
    OtlpEndpoint,
    transport::{Signal, Transport},
};
use crate::runtime::runtime;

pub struct Pusher {
    latest: watch::Sender<Option<(OtlpEndpoint, Bytes)>>,
    ended: mpsc::Receiver<()>,
}

async fn problem_of(link: OtlpEndpoint, request: Bytes) -> Option<String> {
    // The answer has the same fields as one for spans.
    match Transport::of(Signal::Metrics, link).send(request).await {
        Ok(answer) => answer.partial_success.filter(|it| it.rejected_spans > 0).map(|partial| {
            format!("it rejected some: {}", bounded(partial.error_message.as_bytes(), 200))
        }),
        Err(error) => Some(error.cause),
    }
}

impl Pusher {
    pub fn start(losses: Arc<Losses>) -> io::Result<Self> {
        let runtime = runtime()?;
        let (latest, mut requests) = watch::channel(None::<(OtlpEndpoint, Bytes)>);
        let (running, ended) = mpsc::channel();
        let work = async move {
            let (_running, mut was_failing) = (running, false);
            while requests.changed().await.is_ok() {
                let Some((link, request)) = requests.borrow_and_update().clone() else { continue };
                let endpoint = link.destination.endpoint.clone();
                let problem = problem_of(link, request).await;
                losses.add(Loss::MetricsUnsent, problem.is_some().into());
                match (std::mem::replace(&mut was_failing, problem.is_some()), problem) {
                    (false, Some(cause)) => log::warn!(
                        "cannot export metrics to {endpoint}: {cause}; give the collector a pipeline for them, or set metrics=off"
                    ),
                    (true, None) => log::info!("{endpoint} accepts metrics again"),
                    _ => {}
                }
            }
        };
        std::thread::spawn(move || runtime.block_on(work));
        Ok(Self { latest, ended })
    }

    pub fn push(&self, link: OtlpEndpoint, request: Bytes) {
        self.latest.send_replace(Some((link, request)));
    }

    /// Waits until the last request has been sent.
    pub fn finish(self, deadline: Instant) {
        drop(self.latest);
        let _ = self.ended.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
