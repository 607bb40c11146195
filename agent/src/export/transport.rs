//! One attempt to send a request, over either protocol.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};

use super::{
    Destination, Protocol, grpc, http,
    tls::{self, TlsError},
};

const TIMEOUT: Duration = Duration::from_secs(10);
pub const USER_AGENT: &str = concat!("borehole/", env!("CARGO_PKG_VERSION"));

#[derive(Debug)]
pub struct SendError {
    pub cause: String,
    /// Whether the OTLP specification allows another attempt.
    pub retryable: bool,
    /// How long the collector asked us to wait.
    pub wait: Option<Duration>,
}

impl SendError {
    pub fn connection(error: &dyn std::error::Error) -> Self {
        Self { cause: crate::text::with_causes(error), retryable: true, wait: None }
    }
}

pub type Outcome = Result<ExportTraceServiceResponse, SendError>;

pub enum Transport {
    Http(Box<http::Client>),
    Grpc(Box<grpc::Client>),
}

impl Transport {
    /// Must be called inside a runtime. It connects at the first request.
    pub fn new(destination: &Destination) -> Result<Self, TlsError> {
        let connector = tls::connector(destination)?;
        Ok(match destination.protocol {
            Protocol::Http => Self::Http(http::Client::new(destination, connector).into()),
            Protocol::Grpc => Self::Grpc(grpc::Client::new(destination, connector).into()),
        })
    }

    pub async fn send(&self, request: &ExportTraceServiceRequest) -> Outcome {
        let attempt = async {
            match self {
                Self::Http(client) => client.send(request).await,
                Self::Grpc(client) => client.send(request).await,
            }
        };
        let silent = || SendError {
            cause: format!("no answer in {TIMEOUT:?}"),
            retryable: true,
            wait: None,
        };
        tokio::time::timeout(TIMEOUT, attempt).await.unwrap_or_else(|_| Err(silent()))
    }
}
