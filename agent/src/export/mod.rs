//! Delivers traces to a collector, a file or a terminal. Each destination has a thread and a bounded
//! queue of its own, so a slow one costs only its own spans.

mod batcher;
mod courier;
mod destination;
mod encode;
mod exporter;
mod flight;
mod flight_files;
mod grpc;
mod http;
mod outbox;
mod proxy;
mod pusher;
mod queue;
mod recorder;
mod retry;
mod tap;
pub mod terminal;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

pub use batcher::{Batch, Batcher};
pub use courier::{Courier, Receipt};
use destination::Header;
pub use destination::{Destination, Protocol};
pub use encode::Encoded;
#[cfg(test)]
pub use encode::requests_of;
pub use exporter::{Redirect, check, forward, start};
pub use flight::{Brief, FlightRecorder};
pub use flight_files::Shelf;
pub use outbox::Outbox;
pub use pusher::Pusher;
use queue::Outlet;
pub use recorder::{Full, Recorder, Tally, file_name};
pub use tap::Tapper;
pub use tls::{Link, Tls};
pub use transport::Signal;
