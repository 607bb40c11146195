//! Sends spans and metrics to a collector over OTLP/HTTP or OTLP/gRPC.

mod courier;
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

pub use courier::{Courier, Receipt};
use destination::Header;
pub use destination::{Destination, Protocol};
pub use exporter::{Redirect, check, forward, start};
pub use pusher::Pusher;
pub use tls::{Link, Tls};
pub use transport::Signal;
