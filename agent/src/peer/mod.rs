//! How agents find and talk to each other: gRPC over TLS, keyed by a secret that they share.
//! It carries decision messages, requests and captured spans, and knows nothing of how they come about.

mod client;
mod clocks;
mod dial;
#[cfg(test)]
pub mod fuzz;
mod link;
mod listen;
mod mesh;
mod options;
mod sources;
#[cfg(test)]
mod tests;
mod wire;

pub use client::PeerClient;
pub use dial::Connection;
pub use listen::{Answerer, Answers};
pub use mesh::{Mesh, Route, allow_many_connections};
pub use options::{DEFAULT_PORT, Options, listening};
pub use sources::Source;
