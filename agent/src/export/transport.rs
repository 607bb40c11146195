//! One attempt to send a request, over either protocol.

use std::{
    io::{self, Write},
    time::Duration,
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;

use super::{Destination, Link, Protocol, grpc, http};

pub const USER_AGENT: &str = concat!("borehole/", env!("CARGO_PKG_VERSION"));

#[derive(Debug)]
pub struct SendError {
    pub cause: String,
    /// Whether the OTLP specification allows another attempt.
    pub retryable: bool,
    /// Whether the collector itself said so, as a busy one does.
    pub answered: bool,
    /// How long the collector asked us to wait.
    pub wait: Option<Duration>,
}

impl SendError {
    pub fn connection(error: &dyn std::error::Error) -> Self {
        Self {
            cause: crate::text::with_causes(error),
            retryable: true,
            answered: false,
            wait: None,
        }
    }
}

pub type Outcome = Result<ExportTraceServiceResponse, SendError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Traces,
    Metrics,
}

pub struct Transport {
    pub destination: Destination,
    client: Client,
}

enum Client {
    Http(Box<http::Client>),
    Grpc(Box<grpc::Client>),
}

impl Transport {
    /// Must be called inside a runtime. It connects at the first request.
    pub fn new(link: Link) -> Self {
        Self::of(Signal::Traces, link)
    }

    pub fn of(signal: Signal, Link { destination, connector }: Link) -> Self {
        let client = match destination.protocol {
            Protocol::Http => {
                Client::Http(http::Client::new(&destination, connector, signal).into())
            }
            Protocol::Grpc => {
                Client::Grpc(grpc::Client::new(&destination, connector, signal).into())
            }
        };
        Self { destination, client }
    }

    /// Takes an encoded request of its signal.
    pub async fn send(&self, mut request: Bytes) -> Outcome {
        if self.destination.gzip {
            request = gzip(&request).map_err(|error| SendError::connection(&error))?;
        }
        let attempt = async {
            match &self.client {
                Client::Http(client) => client.send(request).await,
                Client::Grpc(client) => client.send(request).await,
            }
        };
        let timeout = self.destination.timeout;
        let silent = || SendError {
            cause: format!("no answer in {timeout:?}"),
            retryable: true,
            answered: false,
            wait: None,
        };
        tokio::time::timeout(timeout, attempt).await.unwrap_or_else(|_| Err(silent()))
    }
}

fn gzip(plain: &[u8]) -> io::Result<Bytes> {
    let mut gzip = GzEncoder::new(Vec::with_capacity(plain.len() / 4), Compression::fast());
    gzip.write_all(plain)?;
    Ok(gzip.finish()?.into())
}
