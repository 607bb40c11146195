//! Turns a connection's bytes into requests and their outcomes. It does no I/O, reads no clock,
//! and trusts no length from the wire.

pub mod call;
mod correlation_key;
pub mod credentials;
pub mod dns;
mod forwarded;
pub mod grpc_go;
pub mod http;
mod http2;
pub mod iceberg;
pub mod products;
mod protobuf;
pub mod rpc;
pub mod s3;
pub mod session;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod trace_context;

pub use correlation_key::CorrelationKey;
