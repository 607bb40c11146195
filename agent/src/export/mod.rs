//! Delivers traces to a collector or a terminal. Each destination has a thread and a bounded
//! queue of its own, so a slow one costs only its own spans.

mod destination;
mod encode;
mod exporter;
mod grpc;
mod http;
mod queue;
mod retry;
pub mod terminal;
mod tls;
mod transport;

pub use destination::Destination;
use destination::{Header, Protocol};
pub use exporter::{Redirect, check, start};
pub use queue::Outlet;
pub use tls::{Link, Tls};
