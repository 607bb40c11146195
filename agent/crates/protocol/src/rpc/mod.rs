//! Remote calls as either end sees them: Hadoop RPC, gRPC, Ratis's data streams, and what can be
//! told of encrypted ones. What their messages mean is left to `products`.

mod connection;
mod data_stream;
mod encrypted;
mod frame_buffer;
mod grpc;
mod hadoop;
mod pairing;
#[cfg(test)]
mod tests;

pub use connection::Connection;
pub use grpc::GRPC_SYSTEM;
pub(crate) use grpc::STATUSES as GRPC_STATUSES;
