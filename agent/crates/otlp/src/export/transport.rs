//! One attempt to send a request, over either protocol.

use std::{
    error::Error,
    io::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;

use super::{Destination, OtlpEndpoint, Protocol, grpc, http};

pub const USER_AGENT: &str = concat!("borehole/", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Debug, Default)]
pub struct SendError {
    pub cause: String,
    /// Whether the OTLP specification allows another attempt.
    pub retryable: bool,
    /// Whether the collector itself said so, as a busy one does.
    pub answered: bool,
    /// Whether the collector's certificate was not accepted.
    pub is_untrusted: bool,
    /// How long the collector asked us to wait.
    pub wait: Option<Duration>,
}

impl SendError {
    pub fn connection(error: &(dyn Error + 'static)) -> Self {
        // The source of an I/O error skips the error that it wraps.
        let mut causes =
            std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
                Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
                None => error.source(),
            });
        let is_untrusted = causes
            .any(|it| matches!(it.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))));
        Self { is_untrusted, ..Self::unanswered(borehole_model::text::with_causes(error)) }
    }

    /// No collector has said anything of the request.
    pub fn unanswered(cause: String) -> Self {
        Self { cause, retryable: true, ..Self::default() }
    }
}

pub type Outcome = Result<ExportTraceServiceResponse, SendError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Traces,
    Metrics,
}

pub struct Transport {
    link: OtlpEndpoint,
    signal: Signal,
    client: Mutex<Arc<Client>>,
}

enum Client {
    Http(Box<http::Client>),
    Grpc(Box<grpc::Client>),
}

impl Client {
    fn new(OtlpEndpoint { destination, connector }: &OtlpEndpoint, signal: Signal) -> Arc<Self> {
        let connector = connector.clone();
        Arc::new(match destination.protocol {
            Protocol::Http => Self::Http(http::Client::new(destination, connector, signal).into()),
            Protocol::Grpc => Self::Grpc(grpc::Client::new(destination, connector, signal).into()),
        })
    }

    async fn send(&self, request: Bytes) -> Outcome {
        match self {
            Self::Http(client) => client.send(request).await,
            Self::Grpc(client) => client.send(request).await,
        }
    }
}

impl Transport {
    /// Must be called inside a runtime. It connects at the first request.
    pub fn new(link: OtlpEndpoint) -> Self {
        Self::of(Signal::Traces, link)
    }

    pub fn of(signal: Signal, link: OtlpEndpoint) -> Self {
        Self { client: Client::new(&link, signal).into(), link, signal }
    }

    pub fn destination(&self) -> &Destination {
        &self.link.destination
    }

    fn client(&self) -> MutexGuard<'_, Arc<Client>> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes an encoded request of its signal.
    pub async fn send(&self, mut request: Bytes) -> Outcome {
        if self.destination().gzip {
            request = gzip(&request).map_err(|error| SendError::connection(&error))?;
        }
        let (client, timeout) = (self.client().clone(), self.destination().timeout);
        tokio::time::timeout(timeout, client.send(request)).await.unwrap_or_else(|_| {
            // A connection whose peer has vanished never fails by itself, so the next attempt dials anew.
            let mut current = self.client();
            if Arc::ptr_eq(&current, &client) {
                *current = Client::new(&self.link, self.signal);
            }
            Err(SendError::unanswered(format!("no answer in {timeout:?}")))
        })
    }
}

fn gzip(plain: &[u8]) -> io::Result<Bytes> {
    let mut gzip = GzEncoder::new(Vec::with_capacity(plain.len() / 4), Compression::fast());
    gzip.write_all(plain)?;
    Ok(gzip.finish()?.into())
}
