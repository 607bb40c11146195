//! Sends a queue's traces to one collector, and says when that stops or starts working.

use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};

use super::{
    Destination, Outlet,
    encode::{self, Batch},
    queue::Queue,
    retry,
    tls::TlsError,
    transport::Transport,
};
use crate::{
    loss::{Loss, Losses},
    text::{Inert, bounded},
};

const BATCH_SPANS: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot start the exporter: {0}")]
    Runtime(#[from] std::io::Error),
    #[error("{0}")]
    Unreachable(String),
}

pub struct Exporter {
    runtime: Runtime,
    transport: Transport,
    destination: Destination,
}

impl Exporter {
    pub fn new(destination: &Destination) -> Result<Self, ExportError> {
        // The worker keeps connections alive while the exporter's own thread waits for traces.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let transport = runtime.block_on(async { Transport::new(destination) })?;
        Ok(Self { runtime, transport, destination: destination.clone() })
    }

    pub fn start(self, losses: Arc<Losses>) -> Outlet {
        Outlet::spawn(losses, move |queue| {
            let mut trouble = None;
            while let Some(traces) = queue.take(BATCH_SPANS) {
                for batch in encode::batches(traces) {
                    self.runtime.block_on(self.deliver(batch, queue, &mut trouble));
                }
            }
        })
    }

    async fn deliver(&self, batch: Batch, queue: &Queue, trouble: &mut Option<String>) {
        let outcome = retry::persist(async || {
            let outcome = self.transport.send(&batch.request).await;
            let now = match &outcome {
                Ok(response) => response
                    .partial_success
                    .as_ref()
                    .filter(|partial| partial.rejected_spans > 0)
                    .map(|partial| {
                        format!(
                            "it rejected some spans: {}",
                            bounded(partial.error_message.as_bytes(), 200)
                        )
                    }),
                Err(error) => Some(error.cause.clone()),
            };
            match (std::mem::replace(trouble, now), &*trouble) {
                (None, Some(cause)) => log::warn!("{}", advice(&self.destination, cause)),
                (Some(_), None) => log::info!("{} accepts spans again", self.destination.endpoint),
                _ => {}
            }
            outcome
        });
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

fn advice(destination: &Destination, cause: &str) -> String {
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
pub fn check(destination: &Destination) -> Result<(), ExportError> {
    let exporter = Exporter::new(destination)?;
    let outcome = exporter.runtime.block_on(exporter.transport.send(&Default::default()));
    outcome.map(drop).map_err(|error| ExportError::Unreachable(advice(destination, &error.cause)))
}
