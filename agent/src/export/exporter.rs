//! Sends a queue's traces to one collector, and says when that stops or starts working.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Runtime},
    sync::watch,
};

use super::{
    Destination, Link, Outbox, Outlet,
    encode::{self, Encoded, Packed},
    queue::Queue,
    retry,
    transport::{Outcome, Transport},
};
use crate::{
    loss::{Loss, Losses},
    text::{Inert, bounded},
};

const BATCH_SPANS: usize = 4096;
/// A request costs as much as hundreds of spans, so less than a batch goes out only this often.
const PERIOD: Duration = Duration::from_millis(250);

/// Changes where an exporter sends, also what it has already queued. Dropping it ends the retries.
pub struct Redirect(watch::Sender<Link>);

impl Redirect {
    pub fn to(&self, link: &Link) {
        // Certificates may have been renewed under the same names.
        if self.0.borrow().destination != link.destination
            || link.destination.tls != Default::default()
        {
            self.0.send_replace(link.clone());
        }
    }
}

/// The worker keeps connections alive while the exporter's own thread waits for traces.
pub(super) fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(1).enable_all().build()
}

pub fn start(link: Link, losses: Arc<Losses>) -> io::Result<(Outbox, Redirect)> {
    let runtime = runtime()?;
    let (redirect, links) = watch::channel(link.clone());
    let outlet = Outlet::spawn(losses, move |queue| {
        let mut exporter =
            Exporter { transport: runtime.block_on(async { Transport::new(link) }), links, queue };
        let mut due = Instant::now();
        while let Some(traces) = queue.await_any().gather(BATCH_SPANS, due) {
            due = Instant::now() + PERIOD;
            let resource = exporter.links.borrow().destination.resource.clone();
            for batch in encode::requests(traces, &resource) {
                runtime.block_on(exporter.deliver(batch));
            }
        }
    });
    Ok((Outbox::Packed(outlet, Default::default()), Redirect(redirect)))
}

struct Exporter<'a> {
    transport: Transport,
    links: watch::Receiver<Link>,
    queue: &'a Queue<Packed>,
}

impl Exporter<'_> {
    async fn attempt(&mut self, batch: &Encoded) -> Outcome {
        if self.links.has_changed().unwrap_or(false) {
            self.transport = Transport::new(self.links.borrow_and_update().clone());
        }
        let outcome = self.transport.send(batch.body.clone()).await;
        let problem = match &outcome {
            Ok(response) => {
                response.partial_success.as_ref().filter(|partial| partial.rejected_spans > 0).map(
                    |partial| {
                        format!(
                            "it rejected some spans: {}",
                            bounded(partial.error_message.as_bytes(), 200)
                        )
                    },
                )
            }
            Err(error) => Some(error.cause.clone()),
        };
        let destination = &self.transport.destination;
        match (self.queue.swap_problem(problem.clone()), problem) {
            (None, Some(cause)) => log::warn!("{}", advice(destination, &cause)),
            (Some(_), None) => log::info!("{} accepts spans again", destination.endpoint),
            _ => {}
        }
        outcome
    }

    async fn deliver(&mut self, batch: Encoded) {
        let (queue, mut links) = (self.queue, self.links.clone());
        // A new destination ends a pause at once.
        let pause =
            async |wait| !matches!(tokio::time::timeout(wait, links.changed()).await, Ok(Err(_)));
        let outcome = retry::persist(async || self.attempt(&batch).await, pause);
        match outcome.await {
            Ok(response) => {
                let rejected = response.partial_success.map_or(0, |partial| partial.rejected_spans);
                let rejected = rejected.clamp(0, batch.spans as i64) as usize;
                queue.settle(rejected, Some(Loss::ExportRefused));
                queue.settle(batch.spans - rejected, None);
            }
            Err(error) if error.retryable => queue.settle(batch.spans, Some(Loss::ExportFailed)),
            Err(_) => queue.settle(batch.spans, Some(Loss::ExportRefused)),
        }
    }
}

pub(super) fn advice(destination: &Destination, cause: &str) -> String {
    let fix = match cause.contains("certificate") {
        true => "give the collector's authority with --tls-ca, and a name that its certificate has",
        false => {
            "check that a collector listens there (usually 4318 for http/protobuf, 4317 for grpc), and its headers"
        }
    };
    format!(
        "cannot export to {} over {}: {}; {fix}",
        destination.endpoint,
        destination.protocol,
        Inert(cause)
    )
}

/// Sends one empty request, which a collector accepts and stores nothing of.
pub fn check(link: &Link) -> Result<(), String> {
    let runtime = runtime().map_err(|error| error.to_string())?;
    let outcome =
        runtime.block_on(async { Transport::new(link.clone()).send(Default::default()).await });
    outcome.map(drop).map_err(|error| advice(&link.destination, &error.cause))
}
