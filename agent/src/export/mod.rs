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
mod pusher;
mod queue;
mod recorder;
mod retry;
mod tap;
pub mod terminal;
mod tls;
mod transport;

pub use batcher::{Batch, Batcher};
pub use courier::{Courier, Receipt};
pub use destination::Destination;
use destination::{Header, Protocol};
#[cfg(test)]
pub use encode::requests_of;
pub use exporter::{Redirect, check, start};
pub use flight::{Brief, FlightRecorder};
pub use flight_files::Shelf;
pub use outbox::Outbox;
pub use pusher::Pusher;
use queue::Outlet;
pub use recorder::{Full, Recorder, Tally, file_name};
pub use tap::Tapper;
pub use tls::{Link, Tls};
