//! Sends a queue's traces to one collector, and says when that stops or starts working.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_model::{
    loss::{Loss, Losses},
    text::{Escaped, bounded},
};
use tokio::{sync::watch, task::JoinSet};

use super::{
    Destination, OtlpEndpoint, retry,
    transport::{Outcome, SendError, Signal, Transport},
};
use crate::{
    encode::{self, Encoded, Packed},
    queue::{Queue, QueueSender, SpanBatch},
    runtime::runtime,
};

/// With one request at a time, a collector 100 ms away would get at most 41,000 spans a second.
const MAX_IN_FLIGHT: usize = 8;
const BATCH_SPANS: usize = 4096;
/// A request costs as much as hundreds of spans, so less than a batch goes out only this often.
const PERIOD: Duration = Duration::from_millis(250);

/// Changes where an exporter sends, also what it has already queued. Dropping it ends the retries.
pub struct EndpointUpdater(watch::Sender<OtlpEndpoint>);

impl EndpointUpdater {
    pub fn to(&self, link: &OtlpEndpoint) {
        // Certificates may have been renewed under the same names.
        if self.0.borrow().destination != link.destination
            || link.destination.tls != Default::default()
        {
            self.0.send_replace(link.clone());
        }
    }
}

pub fn start(
    link: OtlpEndpoint,
    losses: Arc<Losses>,
) -> io::Result<(QueueSender<Packed>, EndpointUpdater)> {
    let encode = |traces, to: &Destination| Vec::from_iter(encode::requests(traces, &to.resource));
    spawn(link, losses, encode)
}

/// The same, for requests that another agent has encoded.
pub fn forward(
    link: OtlpEndpoint,
    losses: Arc<Losses>,
) -> io::Result<(QueueSender<Encoded>, EndpointUpdater)> {
    spawn(link, losses, |requests, _| requests)
}

fn spawn<T: SpanBatch>(
    link: OtlpEndpoint,
    losses: Arc<Losses>,
    encode: fn(Vec<T>, &Destination) -> Vec<Encoded>,
) -> io::Result<(QueueSender<T>, EndpointUpdater)> {
    let runtime = runtime()?;
    let (updater, links) = watch::channel(link.clone());
    let sender = QueueSender::spawn(losses, move |queue| {
        let transport = Arc::new(runtime.block_on(async { Transport::new(link) }));
        let route = Route { links, transport, resume_at: Instant::now(), is_healthy: false };
        let exporter = Arc::new(Exporter { route: route.into(), queue: queue.clone() });
        let (mut due, mut in_flight) = (Instant::now(), JoinSet::new());
        while let Some(batches) = queue.await_any().gather(BATCH_SPANS, due) {
            due = Instant::now() + PERIOD;
            let destination = exporter.route().links.borrow().destination.clone();
            for batch in encode(batches, &destination) {
                in_flight.spawn_on(exporter.clone().deliver(batch), runtime.handle());
                while in_flight.try_join_next().is_some() {}
                // A collector that is new or failing gets one request at a time.
                while in_flight.len() >= if exporter.route().is_healthy { MAX_IN_FLIGHT } else { 1 }
                {
                    runtime.block_on(in_flight.join_next());
                }
            }
        }
        runtime.block_on(in_flight.join_all());
    });
    Ok((sender, EndpointUpdater(updater)))
}

/// What the requests in flight share.
struct Route {
    links: watch::Receiver<OtlpEndpoint>,
    transport: Arc<Transport>,
    /// The collector has asked for no request before this.
    resume_at: Instant,
    /// Whether it took the last request.
    is_healthy: bool,
}

impl Route {
    /// Only another endpoint ends a pause that the collector has asked for.
    fn follow_update(&mut self) {
        if self.links.has_changed().unwrap_or(false) {
            let link = self.links.borrow_and_update().clone();
            if link.destination.endpoint != self.transport.destination().endpoint {
                (self.resume_at, self.is_healthy) = (Instant::now(), false);
            }
            self.transport = Transport::new(link).into();
        }
    }
}

struct Exporter<T> {
    route: Mutex<Route>,
    queue: Arc<Queue<T>>,
}

/// Waits for this long, or for a redirect. Returns false if the retries are to end.
async fn pause(mut links: watch::Receiver<OtlpEndpoint>, wait: Duration) -> bool {
    !matches!(tokio::time::timeout(wait, links.changed()).await, Ok(Err(_)))
}

impl<T: SpanBatch> Exporter<T> {
    fn route(&self) -> MutexGuard<'_, Route> {
        self.route.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the collector may be sent a request. Returns nothing if the retries have ended.
    async fn transport(&self) -> Option<Arc<Transport>> {
        loop {
            let (links, wait) = {
                let mut route = self.route();
                route.follow_update();
                match route.resume_at.checked_duration_since(Instant::now()) {
                    Some(wait) => (route.links.clone(), wait),
                    None => return Some(route.transport.clone()),
                }
            };
            pause(links, wait).await.then_some(())?;
        }
    }

    async fn attempt(&self, body: bytes::Bytes) -> Outcome {
        let Some(transport) = self.transport().await else {
            return Err(SendError::unanswered("the target has been removed".into()));
        };
        let (outcome, destination) = (transport.send(body).await, transport.destination());
        let mut route = self.route();
        if destination.endpoint == route.transport.destination().endpoint {
            let error = outcome.as_ref().err().filter(|error| error.retryable);
            let wait =
                error.and_then(|error| error.wait).unwrap_or_default().min(retry::RETRY_TIMEOUT);
            route.resume_at = route.resume_at.max(Instant::now() + wait);
            route.is_healthy = error.is_none();
        }
        drop(route);
        let problem = match &outcome {
            Ok(response) => {
                let partial = response.partial_success.as_ref().filter(|it| it.rejected_spans > 0);
                let message = partial.map(|partial| bounded(partial.error_message.as_bytes(), 200));
                message.map(|it| SendError::unanswered(format!("it rejected some spans: {it}")))
            }
            Err(error) => Some(error.clone()),
        };
        match (self.queue.swap_problem(problem.as_ref().map(|it| it.cause.clone())), problem) {
            (None, Some(error)) => log::warn!("{}", advice(destination, &error)),
            (Some(_), None) => log::info!("{} accepts spans again", destination.endpoint),
            _ => {}
        }
        outcome
    }

    async fn deliver(self: Arc<Self>, batch: Encoded) {
        let queue = &self.queue;
        let outcome = retry::persist(
            retry::RETRY_TIMEOUT,
            || self.attempt(batch.body.clone()),
            |_, wait| pause(self.route().links.clone(), wait),
        );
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

pub(super) fn advice(destination: &Destination, error: &SendError) -> String {
    let fix = match error.is_untrusted {
        true => "give the collector's authority with --tls-ca, and a name that its certificate has",
        false => {
            "check that a collector listens there (usually 4318 for http/protobuf, 4317 for grpc), and its headers"
        }
    };
    format!(
        "cannot export to {} over {}: {}; {fix}",
        destination.endpoint,
        destination.protocol,
        Escaped(&error.cause)
    )
}

/// Sends one empty request, which a collector accepts and stores nothing of.
pub fn check(signal: Signal, link: &OtlpEndpoint) -> Result<(), String> {
    let runtime = runtime().map_err(|error| error.to_string())?;
    let request = async { Transport::of(signal, link.clone()).send(Default::default()).await };
    runtime.block_on(request).map(drop).map_err(|error| advice(&link.destination, &error))
}
