//! Sends spans and metrics to a collector over OTLP/HTTP or OTLP/gRPC.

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

pub use blocking::{BlockingExporter, ExportResult};
use destination::Header;
pub use destination::{Destination, Protocol};
pub use exporter::{EndpointUpdater, check, forward, start};
pub use pusher::Pusher;
pub use tls::{OtlpEndpoint, Tls};
pub use transport::Signal;
