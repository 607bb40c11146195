//! Sends spans and metrics to a collector over OTLP/HTTP or OTLP/gRPC, and JSON to a webhook.

mod blocking;
mod destination;
mod exporter;
mod grpc;
mod http;
mod proxy;
mod pusher;
mod retry;
#[cfg(test)]
mod tests;
mod tls;
mod transport;
mod webhook;

pub use blocking::{BlockingExporter, ExportResult};
pub use destination::{Destination, Endpoint, Header, Protocol};
pub use exporter::{EndpointUpdater, check, forward, start};
pub use pusher::Pusher;
pub use tls::{OtlpEndpoint, Tls};
pub use transport::Signal;
pub use webhook::Webhook;
