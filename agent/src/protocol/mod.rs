//! Turns a connection's bytes into requests and their outcomes. It does no I/O, reads no clock,
//! and trusts no length from the wire.

pub mod caller;
mod clue;
pub mod credentials;
pub mod dns;
mod forwarded;
pub mod http;
mod http2;
pub mod iceberg;
pub mod minio;
pub mod ozone;
mod protobuf;
mod proxy_header;
pub mod rpc;
pub mod s3;
mod session;

pub use clue::Clue;
pub use session::Session;
